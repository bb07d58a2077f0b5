"""Writes a run as a MONAI bundle, with a model card. The same run and release give the same bytes."""

import json
import logging
import re
import shlex
import stat
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from tachyvox.bundle_files import BUNDLE_ROOT, CODE_LICENCE, CONFIG_FILES, PACKAGE, code_licence
from tachyvox.draws import file_digest
from tachyvox.errors import UserError, counted
from tachyvox.formats.documents import write_yaml
from tachyvox.formats.refusal import reading
from tachyvox.models.downloads import CALIBRATION, PLANS, WEIGHTS
from tachyvox.models.trained_model import TrainedModel, joined_plans
from tachyvox.networks.vetting import require_vetted
from tachyvox.outputs import Outputs
from tachyvox.quality.calibration import write_calibrations
from tachyvox.runs.folder import save_tensors
from tachyvox.sharing.metadata import Credit, as_text, metadata, public_plan, training_of
from tachyvox.workflows.trained import open_models

logger = logging.getLogger(__name__)

OTHER_CONFIGS = ("logging.conf", "metadata_schema.json")

# MONAI's `run` puts the bundle on sys.path, but its `load` and `verify_net_in_out` do not, and they tell a config
# nothing of its file. These lines find the bundle's code where tachyvox is not installed, so they cannot be in it.
IMPORTS = ["$import inspect", "$import pathlib", "$import sys"]
FROM_COMMAND_LINE = (
    "$sys.path.extend(str(pathlib.Path(word.split('=')[-1]).resolve().parent.parent) "
    "for word in sys.argv if word.endswith(('inference.yaml', 'inference.json')))"
)
FROM_LOAD = (  # which has no command line: only its workflow, on the stack, knows the folder
    "$sys.path.extend(str(own.config_root_path.resolve().parent) for entry in inspect.stack(0) "
    "if isinstance(own := entry.frame.f_locals.get('self'), monai.bundle.ConfigWorkflow))"
)

HUB_LICENCES = r"apache-2\.0|mit|bsd-[23]-clause|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|[al]?gpl-3\.0"
USE = """\
With tachyvox, which reads only the weights, the plan and the calibration:

```sh
tachyvox predict SCANS --model {archive} --output_dir OUT
```

Without it, after unpacking. This runs the code in the bundle:

```sh
pip install monai torch {packages}
python -m monai.bundle run inference --config_file {config} --dataset_dir SCANS --output_dir OUT
```

The network alone, with its weights:

```python
network = monai.bundle.load({name!r}, bundle_dir=".", workflow_type="inference").eval()
```"""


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
    if not (model.files.is_run and model.weights):
        raise UserError(f"{model.name} is not a training run. A bundle is passed on as it is, with its own credit.")
    model.load_into(model.network())  # MONAI's `load` would skip the weights that do not fit
    try:
        require_vetted(model.plan.network, model.task.networks)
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
        "configs/inference.yaml": _inference_yaml().encode(),
        "configs/inference.json": _json(_inference_json()),
        "configs/train.json": _json(_train_json()),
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
        if calibrations := [member.calibration for member in model.members if member.calibration]:
            write_calibrations(Path(folder, CALIBRATION), calibrations)
        return {name: _read(Path(folder, name)) for name in (PLANS[0], WEIGHTS, *[CALIBRATION] * bool(calibrations))}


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


def _inference_yaml() -> str:
    """Returns inference.yaml with a line that finds the bundle's code. It is changed as text, to keep its comments."""
    finding = f"imports: {json.dumps(IMPORTS[1:])}\nbundle_root:\n  _requires_: {json.dumps(FROM_COMMAND_LINE)}\n"
    return CONFIG_FILES["inference"].read_text(encoding="utf-8").replace("\nbundle_root:\n", f"\n{finding}")


def _inference_json() -> dict[str, Any]:
    """Returns the same for MONAI's `load`, which reads only JSON."""
    config = yaml.safe_load(_inference_yaml())
    root = {**config["bundle_root"], "_requires_": [FROM_COMMAND_LINE, FROM_LOAD]}
    return {**config, "imports": IMPORTS, "bundle_root": root}


def _train_json() -> dict[str, Any]:
    """Returns what `load` reads by default. It builds the model's network, since train.yaml's depends on a dataset."""
    return {
        **{id: _inference_json()[id] for id in ("imports", "bundle_root", "network_def")},
        "trained": {"_target_": "tachyvox.workflows.trained.open_models", "locations": ["@bundle_root"], "trust": True},
        "training": "$sys.exit('train.json is only for monai.bundle.load. To train, give train.yaml as config_file.')",
        "run": "@training",
    }


def model_card(facts: Mapping[str, Any], model: TrainedModel, credit: Credit) -> str:
    """Returns the card's text. `facts` is the bundle's metadata."""
    name, scores = facts["name"], facts["eval_metrics"]
    table = ["| Score | Value |", "|---|---|", *(f"| {_text(key)} | {value:.4g} |" for key, value in scores.items())]
    use = USE.format(
        name=name,
        archive=shlex.quote(f"{name}.zip"),
        config=shlex.quote(f"{name}/configs/inference.yaml"),
        packages=" ".join(facts["required_packages_version"]),
    )
    parts = [
        _front_matter(model.plan.task, credit),
        f"# {_text(name)}",
        _text(facts["description"]),
        _items([f"Authors: {facts['authors']}", f"Data: {facts['data_source']}", f"Version: {facts['version']}"]),
        f"{facts['intended_use']} It may fail on scans unlike those that it was trained on, and may not notice.",
        *("## Use", use),
        *("## Scores", facts["eval_metrics_note"], *(["\n".join(table)] if scores else [])),
        *("## Training", _items(_training(model))),
        *("## Input and output", *_interface(facts)),
        *("## Licence", _text(facts["copyright"])),
    ]
    return "\n\n".join(parts) + "\n"


def _front_matter(task: str, credit: Credit) -> str:
    """Returns the card's YAML header. The hub refuses a licence that is not on its list."""
    name = (credit.licence_name or "").lower()
    licence = name if re.fullmatch(HUB_LICENCES, name) else "other" if credit.licence else "unknown"
    return f"---\nlicense: {licence}\ntags: [monai, tachyvox, medical-imaging, {task}]\n---"


def _training(model: TrainedModel) -> Iterable[str]:
    for index, member in enumerate(model.members):
        training, pretrained = training_of(member), member.plan.training.pretrained
        origin = [
            *([f"trained on {counted(training.train_cases, 'case')}"] if training else []),
            *(["fine-tuned from another model, whose licence may apply"] if training and training.fine_tuned else []),
            *(["started from ImageNet weights, whose licence may apply"] if pretrained else []),
        ]
        label = f"Member {index}" if len(model.members) > 1 else "Network"
        plan_in_words = type(member.task)(public_plan(member)).describe()
        yield "; ".join([f"{label}: {member.plan.network.name}", *origin, *plan_in_words])


def _interface(facts: Mapping[str, Any]) -> list[str]:
    formats = facts["network_data_format"]
    tensors = {"Input": formats["inputs"]["image"], "Output": formats["outputs"]["pred"]}
    shapes = [
        f"{role}: {one['dtype']}, ({', '.join(map(str, ['batch', one['num_channels'], *one['spatial_shape']]))}). "
        f"Channels: {', '.join(one['channel_def'].values())}."
        for role, one in tensors.items()
    ]
    differing = (
        "The members each need an input of their own. This is for `network(image, member=0)`; "
        "`members` in configs/metadata.json describes the others."
    )
    return [
        *([differing] if "members" in facts else []),
        _items(shapes),
        "The workflows take these steps themselves. Before the network:",
        _items(facts["preprocessing"]),
        "After it:",
        _items(facts["postprocessing"]),
    ]


def _items(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _text(text: str) -> str:
    """Escapes a name or description, so that it stays text whatever Markdown or HTML it resembles."""
    escaped = re.sub(r"[\\`*\[\]|#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")
