"""Scores classes: a row for each case, their summary and confusion matrix, and the comparison of two results."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from tachyvox.case import Case, DatasetInfo
from tachyvox.errors import UserError, listing
from tachyvox.metrics import classification
from tachyvox.metrics.bootstrap import RESAMPLES, SEED
from tachyvox.metrics.calibration import calibration_error, probability_of
from tachyvox.metrics.classification import PROBABILITY, Outcomes, joined, membership, scores_with_intervals
from tachyvox.report.blocks import confusion_section, table, tiles
from tachyvox.report.page import Section
from tachyvox.report.pictures import Panel
from tachyvox.report.scores import CALIBRATION_ERROR, Difference, Row, Rows, Scoreboard, ScoreTable
from tachyvox.tasks.classification.predict import CONFIDENCE, Classified

logger = logging.getLogger(__name__)

# Balanced accuracy itself can reach 1 in the first epoch by luck, and no later model could then beat it.
KEY_METRIC = "soft_balanced_accuracy"

UNDECIDED = "(tie)"

SHOWN_COLUMNS = ("case", "true", "predicted", "log_loss")


@dataclass(frozen=True)
class TrueClasses:
    """A case's classes, and what shows it."""

    classes: tuple[str, ...]
    panels: Callable[[], Sequence[Panel]]
    known: Sequence[str] | None = None  # those that the dataset says anything of, where a case may have several


class ClassScoreboard(Scoreboard):
    """A classifier's scores are no means over cases, so they are worked out anew for each resample of the subjects."""

    def summarise(self, rows: Rows, columns: Sequence[str] = ()) -> dict[str, Any]:
        outcomes, subjects = Outcomes.of_rows(rows), [row["subject"] for row in rows]
        whole, each = scores_with_intervals(outcomes, subjects)
        by_class = zip(outcomes.classes, outcomes.true.sum(axis=0).tolist(), each, strict=True)
        summary = {
            "cases": len(subjects),
            "metrics": whole,
            **({} if outcomes.positive is None else {"positive_class": outcomes.classes[outcomes.positive]}),
            "labels": {name: {"cases": count, "metrics": metrics} for name, count, metrics in by_class},
            "confusion_matrix": confusion_matrix(outcomes),
        }
        if all(isinstance(row.get(CONFIDENCE), float) for row in rows):
            raw = probability_of(outcomes.probabilities, outcomes.predicted, outcomes.multi_label)
            both = {"before": raw, "after": np.array([row[CONFIDENCE] for row in rows])}
            summary[CALIBRATION_ERROR] = {name: calibration_error(own, outcomes.correct) for name, own in both.items()}
        if columns:
            summary["groups"] = {name: _by_value(outcomes, subjects, [row[name] for row in rows]) for name in columns}
        return summary

    def worst_cases(self, rows: Rows) -> Rows:
        order = np.argsort(merits(Outcomes.of_rows(rows)), kind="stable")
        return [{name: rows[index][name] for name in SHOWN_COLUMNS} for index in order]

    def sections(self, summary: Mapping[str, Any]) -> list[Section]:
        errors = {f"{when} calibration": error for when, error in summary.get(CALIBRATION_ERROR, {}).items()}
        note = "The mean gap between an answer's probability and how often such answers are right."
        return [confusion(summary), Section("Calibration error", [tiles(errors)], note)]

    def fit(self, columns: Collection[str]) -> tuple[float, int]:
        count = len(_classes_in(columns)) if {"true", "predicted"} <= set(columns) else 0
        return float(count > 0), count

    def numeric_columns(self, columns: Collection[str]) -> list[str]:
        names = (prefix + name for prefix in (PROBABILITY, "true_", "predicted_") for name in _classes_in(columns))
        return [name for name in names if name in columns]

    def labels(self, cases: Mapping[str, Mapping[str, Row]]) -> tuple[str, ...]:
        return _classes_in(next(row for own in cases.values() for row in own.values()))

    def differences(self, baseline: ScoreTable, other: ScoreTable, cases: Sequence[str]) -> Iterator[Difference]:
        first, second = (_outcomes(table, cases, baseline.labels) for table in (baseline, other))
        second = replace(second, positive_name=first.positive_name)
        differing = list(compress(cases, (first.true != second.true).any(axis=1)))
        if differing or first.multi_label != second.multi_label:
            raise UserError(listing(f"{baseline.path} and {other.path} disagree on the true classes:", differing))
        weightings = _weightings(baseline.subjects(cases))
        parts = [[one.scores_and_by_class(weights) for one in (first, second)] for weights in weightings]
        for metric in self.metrics:
            whole, by_class = (np.hstack([[own[kind][metric] for own in part] for part in parts]) for kind in (0, 1))
            yield _resampled(metric, "", len(cases), whole)
            for index, label in enumerate(baseline.labels if first.positive is None else ()):
                yield _resampled(metric, label, len(cases), by_class[..., index])


def outcome_of(prediction: Classified, reference: TrueClasses) -> Outcomes:
    """Returns what is true of one case, and what was predicted."""
    decision, known = prediction.decision, reference.known
    scored = np.flatnonzero(membership([decision.classes if known is None else known], decision.classes)[0])
    classes = tuple(decision.classes[index] for index in scored)
    predicted = prediction.chosen[None, scored], prediction.probabilities[None, scored]
    true = membership([reference.classes], classes)
    return Outcomes(classes, decision.multi_label, true, *predicted, decision.positive)


def _classes_in(columns: Collection[str]) -> tuple[str, ...]:
    return tuple(name.removeprefix(PROBABILITY) for name in columns if name.startswith(PROBABILITY))


def note_unknown_classes(classes: Sequence[str], info: DatasetInfo) -> None:
    """Says which classes are not scored. Where a case may have several, one that is not mentioned is not absent."""
    mentioned = membership([info.classes], classes)[0]
    if not mentioned.any():
        raise UserError(f"The dataset has none of the model's classes: {', '.join(classes)}.")
    if unknown := ", ".join(compress(classes, ~mentioned)):
        logger.warning("The dataset says nothing of these classes, so they are not scored: %s.", unknown)


def require_classes(cases: Sequence[Case], classes: Sequence[str], multi_label: bool) -> None:
    """Refuses cases that a model of these classes could never get right."""
    known = {name.lower() for name in classes}
    unknown = {one: case.name for case in cases for one in case.classes if one.lower() not in known}
    if unknown:
        heading = f"The model's classes are {', '.join(classes)}, but the data also has:"
        raise UserError(listing(heading, (f"{name} (such as {case})" for name, case in sorted(unknown.items()))))
    odd = [f"{case.name}: {', '.join(case.classes) or 'none'}" for case in cases if len(case.classes) != 1]
    if odd and not multi_label:
        raise UserError(listing("The model gives each case one class, but these have another number:", odd))


def confusion_matrix(outcomes: Outcomes) -> dict[str, Any]:
    """Returns the matrix as `counts`, with a row for each of `true` and a column for each of `predicted`.

    Where a case may have several classes, each class has two rows: the cases that have it, and those that do not.
    """
    classes, true, predicted = list(outcomes.classes), outcomes.true, outcomes.predicted
    if outcomes.multi_label:
        halves = [(has, predicted[:, index]) for index, column in enumerate(true.T) for has in (column, ~column)]
        return {
            "true": [row for name in classes for row in (name, f"not {name}")],
            "predicted": ["present", "absent"],
            "counts": [[int((has & found).sum()), int((has & ~found).sum())] for has, found in halves],
        }
    tied = ~predicted.any(axis=1, keepdims=True)
    counts = true.T.astype(float) @ (np.hstack([predicted, tied]) if tied.any() else predicted)
    columns = [*classes, UNDECIDED][: counts.shape[1]]
    return {"true": classes, "predicted": columns, "counts": counts.astype(int).tolist()}


def _by_value(outcomes: Outcomes, subjects: Sequence[str], cells: list[str]) -> dict[str, Any]:
    groups: dict[str, list[int]] = {}
    for index, value in enumerate(cells):
        groups.setdefault(value, []).append(index)
    return {
        value: {"cases": len(own), "metrics": scores_with_intervals(outcomes.among(own), [subjects[i] for i in own])[0]}
        for value, own in sorted(groups.items())
    }


def merits(outcomes: Outcomes) -> np.ndarray:
    """Returns a rank for each case: lowest for the most confident mistake, and highest for right answers."""
    return outcomes.correct + np.nan_to_num(np.exp(-outcomes.log_loss))


def caption(outcome: Outcomes) -> str:
    """Says what was predicted for a single case, and what is true."""
    said = answer(outcome.classes, outcome.predicted[0], outcome.probabilities[0])
    verdict = "Right" if outcome.correct[0] else "Wrong"
    return f"{verdict}: predicted {said}; true {joined(outcome.true, outcome.classes)[0] or 'none'}"


def answer(classes: Sequence[str], predicted: np.ndarray, probabilities: np.ndarray) -> str:
    """Returns the predicted classes with their probabilities, such as "ring (93%)"."""
    chosen = [(classes[index], probabilities[index]) for index in np.flatnonzero(predicted).tolist()]
    return ", ".join(name if np.isnan(share) else f"{name} ({share:.0%})" for name, share in chosen) or "none"


def confusion(summary: Mapping[str, Any]) -> Section:
    """Returns the report's confusion matrix; a row of counts for each class, where a case may have several."""
    matrix = summary["confusion_matrix"]
    names, counts = matrix["predicted"], np.array(matrix["counts"])
    if matrix["true"] == names[: len(counts)]:
        positive = summary.get("positive_class")
        section = confusion_section(names, np.pad(counts, ((0, len(names) - len(counts)), (0, 0))))
        meaning = f" Sensitivity and specificity are those of finding {positive}." if positive else ""
        return Section(section.title, section.blocks, section.note + meaning)
    columns = ("found", "missed", "false alarms", "rightly absent")
    rows = [
        {"class": name, **dict(zip(columns, own, strict=True))}
        for name, own in zip(matrix["true"][::2], counts.reshape(-1, 4).tolist(), strict=True)
    ]
    return Section("Confusion matrix", [table(rows)], "A case may have several classes, so each is counted by itself.")


def _outcomes(table: ScoreTable, cases: Sequence[str], classes: Sequence[str]) -> Outcomes:
    order = dict.fromkeys(PROBABILITY + name for name in classes)
    return Outcomes.of_rows([{**order, **table.row(case)} for case in cases])


def _weightings(subjects: Sequence[str]) -> Iterator[np.ndarray]:
    """Yields (weightings, cases), a few at a time: first every case once, then the resamples of the subjects."""
    names, subject_of = np.unique(subjects, return_inverse=True)
    rng, step = np.random.default_rng(SEED), max(1, classification.WEIGHTS_AT_ONCE // len(subjects))
    yield np.ones((1, len(subjects)))
    for start in range(0, RESAMPLES, step):
        times = rng.multinomial(len(names), np.full(len(names), 1 / len(names)), min(step, RESAMPLES - start))
        yield times[:, subject_of].astype(float)


def _resampled(metric: str, label: str, cases: int, scores: np.ndarray) -> Difference:
    """Returns the difference with its interval, from `scores` as (the two results, weightings)."""
    gaps = scores[1] - scores[0]
    if np.isnan(gaps[0]):
        return Difference(metric, label, 0, 0, None, None, None, None, None)
    low, high = np.nanpercentile(gaps[1:], [2.5, 97.5], method="nearest").tolist()
    first, second = scores[:, 0].tolist()
    return Difference(metric, label, cases, 0, first, second, second - first, low, high)
