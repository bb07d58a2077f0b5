"""How a task's rows of scores are summed up, and set against another result's."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tachyvox.metrics.bootstrap import mean_with_interval
from tachyvox.report.page import Section
from tachyvox.report.scores import HIGHER, Row, Rows, summarise, worst_first


@dataclass(frozen=True)
class ScoreTable:
    """A metrics.csv, as read for a comparison."""

    path: Path
    task: str
    labels: tuple[str, ...]  # of its rows, or its classes
    cases: dict[str, dict[str, Row]]  # by case, then by label, which is empty where a case has one row

    @property
    def first_row(self) -> Row:
        return self.row(next(iter(self.cases)))

    def row(self, case: str) -> Row:
        """Returns the case's first row."""
        return next(iter(self.cases[case].values()))

    def subjects(self, cases: Sequence[str]) -> list[str]:
        """Returns each case's subject, or its own name where it has none."""
        return [self.row(case).get("subject") or case for case in cases]


@dataclass(frozen=True)
class Difference:
    """How one score differs between two results."""

    metric: str
    label: str  # empty for all labels or classes together
    cases: int  # those for which both results have this score
    one_sided: int  # scores that only one of the results has, and that were left out
    baseline_score: float | None
    score: float | None
    difference: float | None  # the score less the baseline's
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Scoreboard:
    """Sums up and compares the rows of a metrics.csv whose scores are means over cases."""

    metrics: Mapping[str, int]  # name -> which way is better; the first ranks the cases
    further: tuple[str, ...] = ()  # columns that are summed up too, but not compared, such as a baseline's
    listed: tuple[str, ...] = ()  # the columns of the report's table of cases; all by default
    reference_columns: tuple[str, ...] = ()  # that are of the case itself, whichever model is scored

    def summarise(self, rows: Rows, columns: Sequence[str] = ()) -> dict[str, Any]:
        """Returns what summary.json holds, broken down by these columns."""
        return summarise(rows, [name for name in (*self.metrics, *self.further) if name in rows[0]], columns)

    def worst_cases(self, rows: Rows) -> Rows:
        """Returns the report's table of cases, worst first."""
        names = [name for name in self.listed or (*self.metrics, *self.further) if name in rows[0]]
        return worst_first(rows, names, self.metrics[names[0]] or HIGHER)

    def sections(self, summary: Mapping[str, Any]) -> list[Section]:
        """Returns further sections for the report."""
        return []

    def fit(self, columns: Collection[str]) -> tuple[float, int]:
        """Returns how well a table with these columns fits: the share and the number of the metrics that it has."""
        count = len(self.metrics.keys() & columns)
        return count / len(self.metrics), count

    def numeric_columns(self, columns: Collection[str]) -> list[str]:
        """Returns those of a table's columns that a comparison reads as numbers."""
        return [name for name in (*self.metrics, *self.reference_columns) if name in columns]

    def labels(self, cases: Mapping[str, Mapping[str, Row]]) -> tuple[str, ...]:
        """Returns what a table's scores are broken down by."""
        return tuple(dict.fromkeys(label for own in cases.values() for label in own))

    def differences(self, baseline: ScoreTable, other: ScoreTable, cases: Sequence[str]) -> Iterator[Difference]:
        """Yields each metric's paired difference over all labels, and for each."""
        labels, subjects = baseline.labels, baseline.subjects(cases)
        parts = {"": slice(None), **{label: slice(i, i + 1) for i, label in enumerate(labels) if len(labels) > 1}}
        for metric in (name for name in self.metrics if name in baseline.first_row and name in other.first_row):
            cells = [
                [[table.cases[case].get(label, {}).get(metric) for label in labels] for case in cases]
                for table in (baseline, other)
            ]
            pair = np.array(cells, float)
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
