"""Computes a mean over cases, with an interval that treats the subject as the unit of sampling."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

RESAMPLES = 2000
SEED = 0
DRAWS_AT_ONCE = 250_000


def defined_mean(values: Sequence[float]) -> float:
    """Returns the mean of the finite values; NaN if there is none."""
    defined = [value for value in values if math.isfinite(value)]
    return math.fsum(defined) / len(defined) if defined else math.nan


def mean_with_interval(
    values: Sequence[float] | Sequence[Sequence[float]] | np.ndarray, subjects: Sequence[str]
) -> dict[str, float | None]:
    """Returns the `mean` of the values that are not NaN, and `low` and `high` of its 95% percentile bootstrap.

    A table of cases × classes is averaged over cases and then over classes. The order of the cases does not matter.
    Without any value (NaN is what two empty masks score) all three are None; with one subject all three are equal.
    """
    table = np.asarray(values, dtype=float)
    if np.isnan(table).all():
        return {"mean": None, "low": None, "high": None}
    sums, counts = _subject_totals(table.reshape(len(table), -1), np.asarray(subjects))
    means = np.concatenate([_means(sums, counts, times) for times in _resamples(len(sums))])
    low, high = np.percentile(means, [2.5, 97.5], method="nearest")
    return {"mean": float(_means(sums, counts, np.ones((1, len(sums))))[0]), "low": float(low), "high": float(high)}


def _subject_totals(table: np.ndarray, subjects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sum of the values and their number, per class and per subject that has a value."""
    order = np.lexsort([*table.T, subjects])  # Sorting the values too makes even the rounding repeatable.
    table, starts = table[order], np.unique(subjects[order], return_index=True)[1]
    known = ~np.isnan(table)
    sums, counts = np.add.reduceat(np.where(known, table, 0), starts), np.add.reduceat(known.astype(float), starts)
    scored = counts.any(axis=1)
    return sums[scored], counts[scored]


def _resamples(subjects: int) -> Iterator[np.ndarray]:
    """Yields tables of resamples × subjects: how many times each subject is drawn."""
    rng, step = np.random.default_rng(SEED), max(1, DRAWS_AT_ONCE // subjects)
    for first in range(0, RESAMPLES, step):
        rows = min(step, RESAMPLES - first)
        cells = rng.integers(subjects, size=(rows, subjects)) + subjects * np.arange(rows)[:, None]
        yield np.bincount(cells.ravel(), minlength=cells.size).reshape(cells.shape).astype(float)


def _means(sums: np.ndarray, counts: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Returns each resample's mean over classes of the mean over cases, with each subject taken so many `times`."""
    finite = np.isfinite(sums)  # An infinite score, such as a perfect PSNR, times 0 would be NaN.
    total, number = (np.einsum("rs,sc->rc", times, table) for table in (np.where(finite, sums, 0), counts))
    for subject, column in zip(*np.nonzero(~finite), strict=True):
        total[times[:, subject] > 0, column] += sums[subject, column]
    return (total / np.maximum(number, 1)).sum(axis=1) / (number > 0).sum(axis=1)
