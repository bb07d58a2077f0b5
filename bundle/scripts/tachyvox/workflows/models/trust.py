"""What a model's plan may ask for. Only the user's own run, or `trust`, lets it name any installed class."""

import math
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import nn

from tachyvox.errors import UserError, listing
from tachyvox.networks.build import TARGET
from tachyvox.networks.vetting import outline, require_vetted
from tachyvox.plan import Plan
from tachyvox.records import Count, convert
from tachyvox.tasks import task_named
from tachyvox.workflows.continuation import plan_fingerprint
from tachyvox.workflows.models.archives import SMALL_BYTES
from tachyvox.workflows.models.contents import Weights
from tachyvox.workflows.models.sources import Source

MAX_REPEATS = 8  # a network may list one tensor under several names
MAX_PATCH_VOXELS = 384**3  # eight times the largest that we plan


def is_own(source: Source, plan: Plan) -> bool:
    """Whether this is a run's folder, whose record says that training was given this network."""
    if not (source.is_run and source.folder.record.is_file()):
        return False
    record = source.folder.read_record()
    override = record.overrides.get("network_def")
    named = isinstance(override, Mapping) and override.get(TARGET) == plan.network.name
    return named or record.plan == plan_fingerprint(plan)


def require_harmless(source: Source, plan: Plan, weights: Weights) -> None:
    """So that the network that is built later runs no strange code, and is no larger than the weights file."""
    sizes = convert(plan.recipe.get("patch") or plan.recipe.get("frame") or (), tuple[Count, ...], "The plan's patch")
    if math.prod(sizes) > MAX_PATCH_VOXELS:  # every image would be padded to it
        raise UserError(
            f"model: the plan of {source.name} asks for inputs of more than {MAX_PATCH_VOXELS:,} voxels. "
            "If you trust whoever wrote it, and have the memory, add --trust true."
        )
    architectures = task_named(plan.task).architectures
    try:
        require_vetted(plan.network, architectures)
    except UserError as error:
        advice = "If you trust whoever wrote it to run code here, add --trust true."
        raise UserError(f"model: the plan of {source.name} is refused: {error}. {advice}") from error
    network = outline(plan.network, architectures, len(weights))
    require_fit(network, weights, source.name)
    needed = max(_bytes(weights.values()), _bytes([*network.parameters(), *network.buffers()]))
    if needed > SMALL_BYTES + MAX_REPEATS * source.weights.stat().st_size:
        raise UserError(f"model: the network of {source.name} needs {needed:,} bytes, far more than its weights file.")


def require_fit(network: nn.Module, weights: Weights, name: str, skipping: Collection[str] = ()) -> None:
    """Strictly: a weight that is missing, surplus or of another shape is an error."""
    own = network.state_dict()
    misfits = [
        key
        for key in sorted((own.keys() | weights.keys()) - set(skipping))
        if key not in own or key not in weights or own[key].shape != weights[key].shape
    ]
    if misfits:
        heading = f"The weights file of {name} does not fit the plan's network. These differ:"
        raise UserError(listing(heading, misfits[:5]))


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
