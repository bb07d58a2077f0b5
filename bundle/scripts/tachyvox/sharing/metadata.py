"""A packed bundle's metadata.json: its network, and what a run's files say of its training without naming any case."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path, PureWindowsPath
from statistics import fmean
from typing import Any

import monai
import numpy as np
import torch

from tachyvox import __version__
from tachyvox.bundle_files import BUNDLE_ROOT
from tachyvox.errors import UserError, counted
from tachyvox.formats.documents import read_json
from tachyvox.formats.refusal import read_text
from tachyvox.models.trained_model import TrainedModel, take_one_input
from tachyvox.plan import Plan
from tachyvox.records import home_expanded, map_leaves, nodes
from tachyvox.report.scores import caveats
from tachyvox.runs.folder import CROSSVAL_RECORD
from tachyvox.runs.overrides import is_expression
from tachyvox.tasks.interface import Interface, Port

FORMAT_VERSION = 1
NOT_STATED = "Not stated"
ACTIVATIONS = {
    "softmax": "The output is logits: a softmax over the channels gives probabilities.",
    "sigmoid": "The output is logits: a sigmoid gives each class's probability.",
    "relu": "Set the output's negative values to 0, and divide each sample by its maximum where that is above 1.",
}

OPTIMISTIC = "These cases also helped to choose the model, so expect somewhat less on new data."

NO_LICENCE = "Its authors have named no licence for it, so ask them before you use it or pass it on."
CODE_TERMS = "The code and the configs are tachyvox's, under the Apache License 2.0: see docs/code_license.txt."


@dataclass(frozen=True)
class TrainingFacts:
    """What a bundle may say of a finished run."""

    scores: dict[str, float]  # on the validation cases, at the epoch whose weights were kept
    train_cases: int
    validation_cases: int
    fine_tuned: bool


@dataclass(frozen=True)
class Credit:
    """Who made a model, from which data, and on what terms it is shared."""

    authors: str | None = None
    description: str | None = None
    data_source: str | None = None
    licence: str | None = None  # a name, such as CC-BY-4.0, or a file with the text
    version: str = "1.0.0"

    def __post_init__(self) -> None:
        if self.licence and not self._licence_file and _looks_like_a_file(self.licence):
            raise UserError(f"licence: the file {self.licence} does not exist. Give a file, or a name such as MIT.")

    @property
    def licence_name(self) -> str | None:
        return None if self._licence_file else self.licence

    @property
    def terms(self) -> str:
        """The terms on which the model is shared, in a sentence or two."""
        if not self.licence:
            return f"The model is in models/. {NO_LICENCE}"
        return f"The model, in models/, is shared under {self.licence_name or 'the licence in the file LICENSE'}."

    def licence_text(self) -> str:
        """Returns the text of the bundle's LICENSE."""
        own = [read_text(self._licence_file, limit_mb=1)] if self._licence_file else []
        return "\n\n".join([self.terms, CODE_TERMS, *own]).rstrip() + "\n"

    @property
    def _licence_file(self) -> Path | None:
        path = home_expanded(self.licence or "")
        return path if len(str(path)) < 255 and path.is_file() else None


def metadata(name: str, model: TrainedModel, credit: Credit) -> dict[str, Any]:
    """Returns what a packed bundle's metadata.json holds."""
    shipped, interface = read_json(BUNDLE_ROOT / "configs" / "metadata.json"), model.interface()
    (scores, scores_note), members = scores_of(model), model.interfaces
    tested = shipped["required_packages_version"]
    return {
        "schema": shipped["schema"],
        "format_version": FORMAT_VERSION,
        "name": name,
        "version": credit.version,
        "changelog": {credit.version: f"Packed by tachyvox {__version__}"},
        "tachyvox_version": __version__,
        "monai_version": monai.__version__,
        "pytorch_version": torch.__version__.partition("+")[0],
        "numpy_version": np.__version__,
        "required_packages_version": {package: _installed(package) or tested[package] for package in tested},
        "task": model.plan.task.capitalize(),
        "description": credit.description or f"This model {interface.summary}.",
        "authors": credit.authors or NOT_STATED,
        "copyright": f"{credit.terms} {CODE_TERMS}",
        "data_source": credit.data_source or NOT_STATED,
        "intended_use": "Research. Not for diagnosis or treatment.",
        "eval_metrics": scores,
        "eval_metrics_note": scores_note,
        **usage(interface),
        **({} if take_one_input(members) else {"members": [usage(member) for member in members]}),
    }


def usage(interface: Interface) -> dict[str, Any]:
    """Returns how to feed the network, and how to read its output."""
    activation = [ACTIVATIONS[interface.activation]] if interface.activation else []
    ports = {"inputs": {"image": _tensor(interface.input)}, "outputs": {"pred": _tensor(interface.output)}}
    return {
        "network_data_format": ports,
        "preprocessing": list(interface.preprocessing),
        "postprocessing": [*activation, *interface.postprocessing],
        "parameters": {**interface.facts, "activation": interface.activation},
    }


def as_text(content: Any) -> Any:
    """Puts a space before each leading $, @ or %, which MONAI would read in metadata as code or a reference."""
    return map_leaves(lambda leaf: f" {leaf}" if is_expression(leaf) else leaf, content)


def _tensor(port: Port) -> dict[str, Any]:
    return {
        "type": port.type,
        "format": port.format,
        "modality": {"hounsfield": "CT", "kspace": "MR"}.get(port.format, "n/a"),
        "num_channels": len(port.channels),
        "spatial_shape": list(port.spatial_shape),
        "dtype": port.dtype,
        "value_range": list(port.value_range),
        "is_patch_data": port.is_patch_data,
        "channel_def": {str(index): name for index, name in enumerate(port.channels)},
    }


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def training_of(model: TrainedModel) -> TrainingFacts | None:
    """Returns what the run says of its training; None unless these are the weights that a finished run chose."""
    folder = model.folder
    if not (folder.record.is_file() and folder.split.is_file() and model.files.weights == folder.weights):
        return None
    record, split = folder.read_record(), read_json(folder.split)
    if not record.result:
        return None
    scores = _finite(record.result.get("scores", {}))
    validated = min(len(split["validation"]), model.plan.training.validation_cases or len(split["validation"]))
    validated = record.result.get("scored_cases", validated)
    return TrainingFacts(scores, len(split["train"]), validated, record.fine_tuned_from is not None)


def scores_of(model: TrainedModel) -> tuple[dict[str, float], str]:
    """Returns the model's scores, with a note that says what they were measured on."""
    scores, note = (
        _out_of_fold_scores(model) or _validation_scores(model) or ({}, "No scores are known for this model.")
    )
    return scores, " ".join([note, *caveats({"metrics": scores})])


def _out_of_fold_scores(model: TrainedModel) -> tuple[dict[str, float], str] | None:
    """Returns the pooled scores, if the members are all the folds and none has been trained since it was scored."""
    path, runs = model.folder.path.with_name("summary.json"), [member.folder.path for member in model.members]
    if not (path.with_name(CROSSVAL_RECORD).is_file() and path.is_file()):
        return None
    summary, trained = read_json(path), max(member.files.weights.stat().st_mtime for member in model.members)
    if {path.with_name(name) for name in summary.get("folds", ())} != set(runs) or trained > path.stat().st_mtime:
        return None
    return _finite({name: score["mean"] for name, score in summary["metrics"].items()}), (
        f"Out-of-fold scores on {counted(summary['cases'], 'case')}, each predicted by the one member that was not "
        "trained on it. The ensemble itself was not scored."
    )


def _validation_scores(model: TrainedModel) -> tuple[dict[str, float], str] | None:
    trainings = [training for training in map(training_of, model.members) if training and training.scores]
    if len(trainings) < len(model.members):
        return None
    names = [name for name in trainings[0].scores if all(name in one.scores for one in trainings)]
    whose = "The model's scores" if len(trainings) == 1 else f"The mean of the {len(trainings)} members' own scores"
    cases = ", ".join(counted(training.validation_cases, "case") for training in trainings)
    means = {name: fmean(one.scores[name] for one in trainings) for name in names}
    return means, f"{whose}, from validation on {cases} during training. {OPTIMISTIC}"


def _finite(scores: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in scores.items() if isinstance(value, int | float) and math.isfinite(value)}


def public_plan(model: TrainedModel) -> Plan:
    """Returns the plan without the subject pattern and the encoder's file. Any other path in it is refused."""
    defaults = {name: value for name, value in model.plan.defaults.items() if name != "subject_pattern"}
    plan = replace(model.plan, defaults=defaults)  # the pattern tells of the cases' names
    if (plan.training.pretrained or "").endswith(".safetensors"):
        plan = replace(plan, training=replace(plan.training, pretrained=None))
    for path, text in nodes(plan.network.arguments, ("network", "arguments")):
        if isinstance(text, str) and len(PureWindowsPath(text).parts) > 1:
            key = ".".join(path)
            raise UserError(f"The plan of {model.name} holds a path, which a bundle must not: {key} is {text}.")
    return plan


def _looks_like_a_file(text: str) -> bool:
    is_path = "/" in text and "://" not in text and " " not in text
    return is_path or text.lower().endswith((".txt", ".md")) or text.upper() in ("LICENSE", "LICENCE", "COPYING")
