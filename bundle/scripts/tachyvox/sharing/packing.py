"""Writes a run as a MONAI bundle. The same run and release give the same bytes."""

import json
import logging
import re
import stat
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from tachyvox.bundle_files import BUNDLE_ROOT, CODE_LICENCE, CONFIG_FILES, PACKAGE, code_licence
from tachyvox.draws import file_digest
from tachyvox.errors import UserError
from tachyvox.formats.documents import write_yaml
from tachyvox.formats.refusal import reading
from tachyvox.models.contents import joined_plans
from tachyvox.models.downloads import PLANS, WEIGHTS
from tachyvox.networks.vetting import require_vetted
from tachyvox.outputs import Outputs
from tachyvox.runs.folder import save_tensors
from tachyvox.sharing.card import Credit, model_card
from tachyvox.sharing.metadata import as_text, metadata
from tachyvox.sharing.record import public_plan
from tachyvox.workflows.trained import TrainedModel, open_models

logger = logging.getLogger(__name__)

OTHER_CONFIGS = ("logging.conf", "metadata_schema.json")

IMPORTS = ["$import inspect", "$import pathlib", "$import pydoc", "$import sys"]
# This must find the package, so it cannot be in the package. MONAI tells a config nothing of its own file, which is
# therefore taken from the workflow, or from a tool such as verify_net_in_out, on the stack. Our API has neither.
_CONFIG_FILE = (
    "next(filter(None, (scope['self'].config_root_path / 'config' "
    "if isinstance(scope.get('self'), monai.bundle.ConfigWorkflow) else scope.get('config_file_') "
    "for scope in (entry.frame.f_locals for entry in inspect.stack(0)))), None) "
    "or pydoc.locate('tachyvox.bundle_files').CONFIG_FILES['inference']"
)
FINDING_THE_ROOT = (
    "$(lambda root: sys.path.append(root) or root)"
    f"(str(pathlib.Path(monai.utils.ensure_tuple({_CONFIG_FILE})[0]).resolve().parents[1]))"
)


def pack(locations: Sequence[str], output: Path, credit: Credit, trust: bool = False) -> str:
    """Returns the zip's SHA-256."""
    if output.suffix != ".zip" or not output.stem.strip(". ") or "\\" in output.stem:
        raise UserError(f"output must be NAME.zip, where NAME becomes the bundle's name, not {output.name}.")
    model = open_models(locations, trust=trust)
    for member in model.members:
        _check(member)
    if not credit.licence:
        logger.warning("The bundle names no licence for the model, so nobody knows what they may do. See --licence.")
    _write_zip(output, {**_code(), **_model(model), **_documents(output.stem, model, credit)})
    return file_digest(output)


def _check(model: TrainedModel) -> None:
    if not (model.source.is_run and model.weights):
        raise UserError(f"{model.name} is not a training run. A bundle is passed on as it is, with its own credit.")
    model.load_into(model.network())  # MONAI's `load` would skip the weights that do not fit
    try:
        require_vetted(model.plan.network, model.task.architectures)
    except UserError as error:
        logger.warning("Its users will need --trust true, and the network's own code if it is yours: %s.", error)


def _code() -> dict[str, bytes]:
    configs = [*CONFIG_FILES.values(), *(BUNDLE_ROOT / "configs" / name for name in OTHER_CONFIGS)]
    package = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*") if path.is_file()]
    paths = {
        "tachyvox.py": BUNDLE_ROOT / "tachyvox.py",
        CODE_LICENCE: code_licence(),
        **{f"configs/{path.name}": path for path in configs},
        **{f"scripts/tachyvox/{path.as_posix()}": PACKAGE / path for path in package if _is_source(path)},
    }
    return {
        **{name: _read(path) for name, path in paths.items()},
        "configs/inference.yaml": inference_yaml().encode(),
        "configs/inference.json": _json(inference_config()),
        "configs/train.json": _json(network_config()),
    }


def _is_source(path: Path) -> bool:
    """Compiled files hold the paths of this machine, and a wheel's `_bundle` holds the included model."""
    generated = any(part in ("__pycache__", "_bundle") or part.startswith(".") for part in path.parts)
    return not (generated or path.name.endswith((".pyc", "~")))


def _model(model: TrainedModel) -> dict[str, bytes]:
    with TemporaryDirectory(prefix="tachyvox-") as folder:
        write_yaml(Path(folder, PLANS[0]), joined_plans([public_plan(member) for member in model.members]))
        # Copies, since a view would bring along the whole of its storage.
        save_tensors(Path(folder, WEIGHTS), {name: one.contiguous().clone() for name, one in model.weights.items()})
        return {name: _read(Path(folder, name)) for name in (PLANS[0], WEIGHTS)}


def _documents(name: str, model: TrainedModel, credit: Credit) -> dict[str, bytes]:
    """The card is both where MONAI and where Hugging Face looks for it."""
    facts = metadata(name, model, credit)
    card = model_card(facts, model, credit).encode()
    return {
        "configs/metadata.json": _json(as_text(facts)),
        "README.md": card,
        "docs/README.md": card,
        "LICENSE": credit.licence_text().encode(),
    }


def _read(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


def _json(content: Any) -> bytes:
    return (json.dumps(content, indent=2, allow_nan=False) + "\n").encode()  # ASCII: MONAI reads it in any locale


def _write_zip(output: Path, files: Mapping[str, bytes]) -> None:
    with Outputs(output.parent, "pack").writing() as stage, zipfile.ZipFile(stage / output.name, "w") as archive:
        for name, content in sorted(files.items()):
            member = zipfile.ZipInfo(f"{output.stem}/{name}")  # dated 1980
            member.create_system, member.external_attr = 3, (stat.S_IFREG | 0o644) << 16  # as on Unix, everywhere
            archive.writestr(member, content, zipfile.ZIP_STORED if name == WEIGHTS else zipfile.ZIP_DEFLATED)


def inference_yaml() -> str:
    """Changed as text, which keeps its comments."""
    text = CONFIG_FILES["inference"].read_text(encoding="utf-8")
    root = (
        f"imports: {json.dumps(IMPORTS)}\n"
        "# The folder above this file's, which also joins sys.path so that the bundle's code is found.\n"
        f"bundle_root: {json.dumps(FINDING_THE_ROOT)}\n"
    )
    text = re.sub(r"^bundle_root:\n(  .*\n)+", root, text, flags=re.MULTILINE)
    # MONAI builds a node's references in order, and the others need the package.
    return re.sub(r"^(trained:.*\n)((?:  .*\n)*)(  bundle_root: .*\n)", r"\1\3\2", text, flags=re.MULTILINE)


def inference_config() -> dict[str, Any]:
    return dict(yaml.safe_load(inference_yaml()))


def network_config() -> dict[str, Any]:
    """For train.json, which `load` reads by default. The network of train.yaml depends on a dataset."""
    return {
        "imports": IMPORTS,
        "bundle_root": FINDING_THE_ROOT,
        "trained": {"_target_": "tachyvox.workflows.trained.open_models", "locations": ["@bundle_root"], "trust": True},
        "network_def": inference_config()["network_def"],
        "training": "$sys.exit('train.json is only for monai.bundle.load. To train, give train.yaml as config_file.')",
        "run": "@training",
    }
