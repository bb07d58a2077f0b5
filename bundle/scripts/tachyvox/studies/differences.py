"""Paired differences between two results on the same cases, with 95% bootstrap intervals over subjects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tachyvox.errors import UserError, listing
from tachyvox.metrics.bootstrap import RESAMPLES, SEED, mean_with_interval
from tachyvox.metrics.classification import PROBABILITY, WEIGHTS_AT_ONCE, Outcomes
from tachyvox.settings import CLASSIFICATION
from tachyvox.studies.score_table import METRICS, ScoreTable


@dataclass(frozen=True)
class Difference:
    metric: str
    label: str  # empty for all labels or classes together
    cases: int  # those for which both results have this score
    one_sided: int  # scores that only one of the results has, and that were left out
    baseline_score: float | None
    score: float | None
    difference: float | None  # the score less the baseline's
    low: float | None
    high: float | None


def differences(baseline: ScoreTable, other: ScoreTable, cases: Sequence[str]) -> list[Difference]:
    subjects = subjects_of(baseline, cases)
    find = _of_classifiers if baseline.task == CLASSIFICATION else _of_means
    return list(find(baseline, other, cases, subjects))


def subjects_of(table: ScoreTable, cases: Sequence[str]) -> list[str]:
    return [table.row(case).get("subject") or case for case in cases]


def _of_means(
    baseline: ScoreTable, other: ScoreTable, cases: Sequence[str], subjects: Sequence[str]
) -> Iterator[Difference]:
    labels = baseline.labels
    parts = {"": slice(None), **{label: slice(i, i + 1) for i, label in enumerate(labels) if len(labels) > 1}}
    for metric in (name for name in METRICS[baseline.task] if name in baseline.first_row and name in other.first_row):
        pair = np.array(
            [
                [[table.cases[case].get(label, {}).get(metric) for label in labels] for case in cases]
                for table in (baseline, other)
            ],
            float,
        )
        for label, part in parts.items():
            known = np.isfinite(pair[..., part])
            both = known.all(axis=0)
            first, second = np.where(both, pair[..., part], np.nan)
            interval = mean_with_interval(second - first, subjects)
            counts = int(both.any(axis=1).sum()), int((known[0] != known[1]).sum())
            scores = _mean(first), _mean(second), interval["mean"], interval["low"], interval["high"]
            yield Difference(metric, label, *counts, *scores)


def _mean(table: np.ndarray) -> float | None:
    """Over cases and then over labels, as in an evaluation."""
    scored = table[:, ~np.isnan(table).all(axis=0)]
    return float(np.nanmean(scored, axis=0).mean()) if scored.size else None


def _of_classifiers(
    baseline: ScoreTable, other: ScoreTable, cases: Sequence[str], subjects: Sequence[str]
) -> Iterator[Difference]:
    """These scores are no means over cases, so both are worked out anew on each resample."""
    first, second = (_outcomes(table, cases, baseline.labels) for table in (baseline, other))
    second = replace(second, positive_name=first.positive_name)
    if first.multi_label != second.multi_label or (first.true != second.true).any():
        differing = [
            case for case, *pair in zip(cases, first.true, second.true, strict=True) if (pair[0] != pair[1]).any()
        ]
        raise UserError(listing(f"{baseline.path} and {other.path} disagree on the true classes:", differing))
    parts = [[one.scores_and_by_class(weights) for one in (first, second)] for weights in _weightings(subjects)]
    labels = baseline.labels if first.positive is None else ()
    for metric in METRICS[CLASSIFICATION]:
        whole, by_class = (np.hstack([[scores[kind][metric] for scores in part] for part in parts]) for kind in (0, 1))
        yield _resampled(metric, "", len(cases), whole)
        for index, label in enumerate(labels):
            yield _resampled(metric, label, len(cases), by_class[..., index])


def _outcomes(table: ScoreTable, cases: Sequence[str], classes: Sequence[str]) -> Outcomes:
    order = dict.fromkeys(PROBABILITY + name for name in classes)
    return Outcomes.of_rows([{**order, **table.row(case)} for case in cases])


def _weightings(subjects: Sequence[str]) -> Iterator[np.ndarray]:
    """(weightings, cases), a few at a time: first every case once, then the resamples of the subjects."""
    names, subject_of = np.unique(subjects, return_inverse=True)
    rng, step = np.random.default_rng(SEED), max(1, WEIGHTS_AT_ONCE // len(subjects))
    yield np.ones((1, len(subjects)))
    for start in range(0, RESAMPLES, step):
        times = rng.multinomial(len(names), np.full(len(names), 1 / len(names)), min(step, RESAMPLES - start))
        yield times[:, subject_of].astype(float)


def _resampled(metric: str, label: str, cases: int, scores: np.ndarray) -> Difference:
    """`scores` are (the two results, weightings)."""
    gaps = scores[1] - scores[0]
    if np.isnan(gaps[0]):
        return Difference(metric, label, 0, 0, None, None, None, None, None)
    low, high = np.nanpercentile(gaps[1:], [2.5, 97.5], method="nearest").tolist()
    first, second = scores[:, 0].tolist()
    return Difference(metric, label, cases, 0, first, second, second - first, low, high)
