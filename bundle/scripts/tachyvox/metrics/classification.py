"""Scores a classifier, as scikit-learn does. Cases may have weights, which is how a bootstrap draws them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tachyvox.metrics.bootstrap import RESAMPLES, SEED

METRICS = ("balanced_accuracy", "auc", "sensitivity", "specificity", "accuracy")
PROBABILITY = "probability_"  # before a class's name, in a table's header
SEPARATOR = "|"  # between the classes of one case
LEAST_PROBABILITY = float(np.finfo(float).eps)
WEIGHTS_AT_ONCE = 2**18
ABSENCE = re.compile(
    r"(0|-1|no|not|non\w*|false|neg|negative|absent|without|normal|healthy|controls?|benign|others?|na?evus|na?evi|nv)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
POSITIVE = "positive_class"  # the column of metrics.csv, where the class was set

Scores = dict[str, np.ndarray]
Summary = dict[str, dict[str, float | None]]


def positive_class(classes: Sequence[str], name: str | None = None) -> int | None:
    """Returns which of two classes is positive: the named one, else the one beside a word like `normal`, or None."""
    if name is not None:
        merits = [one.lower() == name.lower() for one in classes]
    else:
        merits = [not ABSENCE.match(one) for one in classes]
    return merits.index(max(merits)) if len(merits) == 2 and merits[0] != merits[1] else None


def membership(named: Sequence[Sequence[str]], classes: Sequence[str]) -> np.ndarray:
    """Returns a (cases, classes) table of whether each case names each class, whatever the letter case."""
    wanted = [name.lower() for name in classes]
    sets = ({name.lower() for name in names} for names in named)
    return np.array([[name in has for name in wanted] for has in sets], bool).reshape(len(named), len(classes))


@dataclass(frozen=True)
class Outcomes:
    """The true and the predicted classes of some cases. The arrays are (cases, classes)."""

    classes: tuple[str, ...]
    multi_label: bool
    true: np.ndarray
    predicted: np.ndarray  # a tie predicts no class, and so is wrong
    probabilities: np.ndarray  # NaN where a tool gave none
    positive_name: str | None = None  # if it was set

    @staticmethod
    def of_rows(rows: Sequence[Mapping[str, Any]]) -> "Outcomes":
        """Returns the outcomes that `rows` gave, also after they were read back from metrics.csv as text."""
        classes = tuple(name.removeprefix(PROBABILITY) for name in rows[0] if name.startswith(PROBABILITY))

        def numbers(prefix: str) -> np.ndarray:
            cells = ([row[prefix + name] for name in classes] for row in rows)
            return np.array([[np.nan if cell == "" else float(cell) for cell in line] for line in cells])

        if f"true_{classes[0]}" in rows[0]:
            return Outcomes(classes, True, numbers("true_") > 0, numbers("predicted_") > 0, numbers(PROBABILITY))
        true, predicted = (membership([[row[column]] for row in rows], classes) for column in ("true", "predicted"))
        return Outcomes(classes, False, true, predicted, numbers(PROBABILITY), rows[0].get(POSITIVE))

    def rows(self) -> list[dict[str, Any]]:
        """Returns a row of metrics.csv for each case."""
        marks = {"true_": self.true.astype(int), "predicted_": self.predicted.astype(int)} if self.multi_label else {}
        columns = {
            "true": joined(self.true, self.classes),
            "predicted": joined(self.predicted, self.classes),
            "correct": self.correct.astype(int).tolist(),
            "log_loss": self.log_loss.tolist(),
            **({POSITIVE: [self.positive_name] * len(self.true)} if self.positive_name else {}),
            **{
                prefix + name: column.tolist()
                for prefix, table in {PROBABILITY: self.probabilities, **marks}.items()
                for name, column in zip(self.classes, table.T, strict=True)
            },
        }
        return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]

    def among(self, cases: Sequence[int] | np.ndarray) -> "Outcomes":
        """Returns the outcomes of only these cases."""
        return replace(
            self, true=self.true[cases], predicted=self.predicted[cases], probabilities=self.probabilities[cases]
        )

    @property
    def positive(self) -> int | None:
        """With two exclusive classes, the one that sensitivity and specificity are of."""
        return None if self.multi_label else positive_class(self.classes, self.positive_name)

    @cached_property
    def correct(self) -> np.ndarray:
        return np.all(self.true == self.predicted, axis=1)

    @property
    def log_loss(self) -> np.ndarray:
        """The cross-entropy of each case; a mean over the classes where a case may have several."""
        if self.multi_label:
            given = np.where(self.true, self.probabilities, 1 - self.probabilities)
            return np.log(1 / np.maximum(given, LEAST_PROBABILITY)).mean(axis=1)
        total = np.maximum(self.probabilities.sum(axis=1), LEAST_PROBABILITY)  # another tool's need not be 1
        return np.log(1 / np.maximum((self.probabilities * self.true).sum(axis=1) / total, LEAST_PROBABILITY))

    def soft_balanced_accuracy(self) -> float:
        """Returns the balanced accuracy, with the probability of the right answer in place of 1 or 0."""
        means = [_ratio((self.probabilities * self.true).sum(axis=0), self.true.sum(axis=0))]
        if self.multi_label:
            means.append(_ratio(((1 - self.probabilities) * ~self.true).sum(axis=0), (~self.true).sum(axis=0)))
        return float(_mean_of_defined(np.concatenate(means)))

    def scores(self, weights: np.ndarray | None = None) -> Scores:
        """Returns each metric, as (...) for weights of (..., cases). It is NaN where it is undefined."""
        return self.scores_and_by_class(np.ones(len(self.true)) if weights is None else weights)[0]

    def scores_and_by_class(self, weights: np.ndarray) -> tuple[Scores, Scores]:
        """Returns the overall scores, and each class's against the rest. Means leave out undefined scores."""
        total = weights.sum(axis=-1, keepdims=True, dtype=float)
        present, found, false_alarms = np.split(weights @ self._counted, 3, axis=-1)
        sensitivity, specificity = _ratio(found, present), _ratio(total - present - false_alarms, total - present)
        by_class = {
            "balanced_accuracy": (sensitivity + specificity) / 2,
            "auc": np.stack([ranking.auc(weights) for ranking in self._rankings], axis=-1),
            "sensitivity": sensitivity,
            "specificity": specificity,
            "accuracy": _ratio(total - present + found - false_alarms, total),
        }
        means = {
            name: _mean_of_defined(values) if self.positive is None else values[..., self.positive]
            for name, values in by_class.items()
        }
        means["accuracy"] = _ratio(weights @ self.correct, total[..., 0])
        if not self.multi_label:
            means["balanced_accuracy"] = _mean_of_defined(sensitivity)
        return means, by_class

    @cached_property
    def _counted(self) -> np.ndarray:
        return np.hstack([self.true, self.true & self.predicted, ~self.true & self.predicted]).astype(float)

    @cached_property
    def _rankings(self) -> list["_Ranking"]:
        return [_Ranking(*columns) for columns in zip(self.true.T, self.probabilities.T, strict=True)]


def joined(marked: np.ndarray, classes: Sequence[str]) -> list[str]:
    """Returns, for each case, the names of its marked classes in one cell."""
    return [SEPARATOR.join(classes[index] for index in np.flatnonzero(row).tolist()) for row in marked]


def scores_with_intervals(outcomes: Outcomes, subjects: Sequence[str]) -> tuple[Summary, list[Summary]]:
    """Returns the overall and each class's metrics, with 95% percentile bootstraps over subjects; None if undefined."""
    names, subject_of = np.unique(subjects, return_inverse=True)
    rng, step = np.random.default_rng(SEED), max(1, WEIGHTS_AT_ONCE // len(subject_of))
    parts = [outcomes.scores_and_by_class(np.ones((1, len(subject_of))))]
    for start in range(0, RESAMPLES, step):
        picks = rng.integers(len(names), size=(min(step, RESAMPLES - start), len(names)))
        times = np.array([np.bincount(row, minlength=len(names)) for row in picks], float)
        parts.append(outcomes.scores_and_by_class(times.take(subject_of, axis=1)))
    whole, by_class = ({name: np.concatenate([part[i][name] for part in parts]) for name in METRICS} for i in range(2))
    each = [{name: _interval(by_class[name][:, index]) for name in METRICS} for index in range(len(outcomes.classes))]
    return {name: _interval(whole[name]) for name in METRICS}, each


class _Ranking:
    """One class's cases, sorted once, so that an AUC costs a single pass however they are weighted."""

    def __init__(self, true: np.ndarray, scores: np.ndarray) -> None:
        self.positives, negatives = np.flatnonzero(true & ~np.isnan(scores)), np.flatnonzero(~true)
        self.negatives = negatives[np.argsort(scores[negatives])]
        self.below = np.searchsorted(scores[self.negatives], scores[self.positives], "left")
        self.not_above = np.searchsorted(scores[self.negatives], scores[self.positives], "right")

    def auc(self, weights: np.ndarray) -> np.ndarray:
        """Returns the share of (positive, negative) pairs that are in the right order; a tie counts as half."""
        running = np.zeros((*weights.shape[:-1], len(self.negatives) + 1))
        np.cumsum(weights.take(self.negatives, axis=-1), axis=-1, out=running[..., 1:])
        own = weights.take(self.positives, axis=-1)
        beaten = (running.take(self.below, axis=-1) + running.take(self.not_above, axis=-1)) / 2
        return _ratio((own * beaten).sum(axis=-1), own.sum(axis=-1) * running[..., -1])


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.nan)


def _mean_of_defined(values: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(values, axis=-1), (~np.isnan(values)).sum(axis=-1))


def _interval(values: np.ndarray) -> dict[str, float | None]:
    """Returns the score and its interval, given the score followed by its resamples."""
    if np.isnan(values[0]):
        return {"mean": None, "low": None, "high": None}
    low, high = np.nanpercentile(values[1:], [2.5, 97.5], method="nearest")
    return {"mean": float(values[0]), "low": float(low), "high": float(high)}
