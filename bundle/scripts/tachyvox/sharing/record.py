"""What a run's files say of its training, as far as that names no case and no path."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from statistics import fmean
from typing import Any

from tachyvox.errors import UserError, counted
from tachyvox.formats.documents import read_json
from tachyvox.plan import Plan
from tachyvox.runs.folder import CROSSVAL_RECORD
from tachyvox.workflows.trained import TrainedModel

OPTIMISTIC = "These cases also helped to choose the model, so expect somewhat less on new data."


@dataclass(frozen=True)
class TrainingFacts:
    scores: dict[str, float]  # on the validation cases, at the epoch whose weights were kept
    train_cases: int
    validation_cases: int
    fine_tuned: bool


def training_of(model: TrainedModel) -> TrainingFacts | None:
    """None unless these are the weights that a finished run chose."""
    folder = model.folder
    if not (folder.record.is_file() and folder.split.is_file() and model.source.weights == folder.weights):
        return None
    record, split = folder.read_record(), read_json(folder.split)
    if not record.result:
        return None
    scores = _finite(record.result.get("scores", {}))
    validated = min(len(split["validation"]), model.plan.training.validation_cases or len(split["validation"]))
    validated = record.result.get("scored_cases", validated)
    return TrainingFacts(scores, len(split["train"]), validated, record.fine_tuned_from is not None)


def scores_of(model: TrainedModel) -> tuple[dict[str, float], str]:
    """With a note that says what they were measured on."""
    return _out_of_fold_scores(model) or _validation_scores(model) or ({}, "No scores are known for this model.")


def _out_of_fold_scores(model: TrainedModel) -> tuple[dict[str, float], str] | None:
    """If the members are all the folds of a cross-validation, and none has been trained since it was scored."""
    path, runs = model.folder.path.with_name("summary.json"), [member.folder.path for member in model.members]
    if not (path.with_name(CROSSVAL_RECORD).is_file() and path.is_file()):
        return None
    summary, trained = read_json(path), max(member.source.weights.stat().st_mtime for member in model.members)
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
    """Without the file that the encoder started from. Any other path could not be left out, so it is refused."""
    defaults = {name: value for name, value in model.plan.defaults.items() if name != "subject_pattern"}
    plan = replace(model.plan, defaults=defaults)  # the pattern tells of the cases' names
    if (plan.training.pretrained or "").endswith(".safetensors"):
        plan = replace(plan, training=replace(plan.training, pretrained=None))
    for key, text in _texts(plan.network.arguments, "network.arguments"):
        if len(PureWindowsPath(text).parts) > 1:
            raise UserError(f"The plan of {model.name} holds a path, which a bundle must not: {key} is {text}.")
    return plan


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _texts(item, f"{key}.{name}")
