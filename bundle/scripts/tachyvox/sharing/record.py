"""What a run's files say of its training, as far as that names no case and no path."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from statistics import fmean
from typing import Any

from tachyvox.errors import UserError
from tachyvox.formats.documents import read_json
from tachyvox.plan import Plan
from tachyvox.workflows.trained import TrainedModel


@dataclass(frozen=True)
class Training:
    scores: dict[str, float]  # on the validation cases, at the epoch whose weights were kept
    train_cases: int
    validation_cases: int
    fine_tuned: bool


def training_of(model: TrainedModel) -> Training | None:
    """None unless these are the weights that a finished run chose."""
    folder = model.folder
    if not (folder.record.is_file() and folder.split.is_file() and model.source.weights == folder.weights):
        return None
    record, split = folder.read_record(), read_json(folder.split)
    if not record.result:
        return None
    scores = {
        name: value
        for name, value in record.result.get("scores", {}).items()
        if isinstance(value, int | float) and math.isfinite(value)
    }
    validated = min(len(split["validation"]), model.plan.training.validation_cases or len(split["validation"]))
    return Training(scores, len(split["train"]), validated, record.fine_tuned_from is not None)


def mean_scores(trainings: list[Training | None]) -> dict[str, float]:
    """Of the scores that every member has."""
    each = [training.scores if training else {} for training in trainings]
    return {name: fmean(one[name] for one in each) for name in each[0] if all(name in one for one in each)}


def scores_note(trainings: list[Training | None]) -> str:
    if not mean_scores(trainings):
        return "No validation scores are known for this model."
    cases = sum(training.validation_cases for training in trainings if training)
    whose = "The model's scores" if len(trainings) == 1 else f"The mean of the {len(trainings)} members' own scores"
    return (
        f"{whose}, from validation on {cases} case(s) during training. The best epoch was chosen by these cases, so "
        "expect somewhat less on new data."
    )


def public_plan(model: TrainedModel) -> Plan:
    """Without the file that the encoder started from. Any other path could not be left out, so it is refused."""
    plan = model.plan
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
