"""What a model's plan may ask for. Only the user's own run, or `trust`, lets it name any installed class."""

import hmac
import math
import os
import secrets
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from torch import nn

from tachyvox.draws import digest
from tachyvox.errors import UserError, listing
from tachyvox.models.sources import SMALL_BYTES, ModelFiles, Weights
from tachyvox.networks.vetting import outline, require_vetted
from tachyvox.plan import Plan
from tachyvox.records import to_plain
from tachyvox.runs.folder import RunFolder
from tachyvox.system.machine import user_cache_dir
from tachyvox.tasks import from_plan, task_class

KEY_BYTES = 32
MAX_REPEATS = 8  # a network may list one tensor under several names
MAX_PATCH_VOXELS = 384**3  # eight times the largest that we plan


def is_own(folder: RunFolder, plan: Plan) -> bool:
    """Returns whether this user trained the run with this network: its record is signed with their private key."""
    key = _key_file()
    if not (needs_trust(plan) and folder.record.is_file() and key.is_file()):
        return False
    return hmac.compare_digest(folder.read_record().signature.encode(), _signed(plan, key).encode())


def signature(plan: Plan) -> str:
    """Returns what lets the user's own run name any network later on; nothing if it needs no trust, or has no key."""
    key = _key_file()
    with suppress(OSError):
        if needs_trust(plan):
            key.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=key.parent) as file, suppress(FileExistsError):  # for the owner alone
                file.write(secrets.token_bytes(KEY_BYTES))
                file.flush()
                os.link(file.name, key)  # whole or not at all, and never over another process's
            return _signed(plan, key)
    return ""


def needs_trust(plan: Plan) -> bool:
    """Returns whether the plan would be refused if it came from a stranger."""
    try:
        require_modest(plan, "")
    except UserError:
        return True
    return False


def _key_file() -> Path:
    return user_cache_dir() / "signing-key"


def _signed(plan: Plan, key: Path) -> str:
    content = digest(to_plain(plan.network), from_plan(plan).input_size)
    return hmac.new(key.read_bytes(), content.encode(), "sha256").hexdigest()


def require_modest(plan: Plan, name: str) -> None:
    """Refuses a plan that names a network which could run strange code, or inputs that could fill the memory."""
    if math.prod(from_plan(plan).input_size) > MAX_PATCH_VOXELS:  # every image would be padded to it
        raise UserError(
            f"model: the plan of {name} asks for inputs of more than {MAX_PATCH_VOXELS:,} voxels. "
            "If you trust whoever wrote it, and have the memory, add --trust true."
        )
    try:
        require_vetted(plan.network, task_class(plan.task).networks)
    except UserError as error:
        advice = "If you trust whoever wrote it to run code here, add --trust true."
        raise UserError(f"model: the plan of {name} is refused: {error}. {advice}") from error


def require_harmless(source: ModelFiles, plan: Plan, weights: Weights) -> None:
    """Refuses a plan whose network could run strange code, or would be far larger than the weights file."""
    require_modest(plan, source.name)
    network = outline(plan.network, task_class(plan.task).networks, len(weights))
    require_fit(network, weights, source.name)
    tensors = [*network.parameters(), *network.buffers()]
    needed = max(sum(one.nbytes for one in weights.values()), sum(one.nbytes for one in tensors))
    if needed > SMALL_BYTES + MAX_REPEATS * source.weights.stat().st_size:
        raise UserError(f"model: the network of {source.name} needs {needed:,} bytes, far more than its weights file.")


def require_fit(network: nn.Module, weights: Weights, name: str, skipping: Collection[str] = ()) -> None:
    """Refuses weights that are missing, surplus, or of another shape than the network's."""
    own = network.state_dict()
    names = sorted((own.keys() | weights.keys()) - set(skipping))
    misfits = [key for key in names if key not in own or key not in weights or own[key].shape != weights[key].shape]
    if misfits:
        heading = f"The weights file of {name} does not fit the plan's network. These differ:"
        raise UserError(listing(heading, misfits[:5]))
