"""Tables of scores: metrics.csv, summary.json with means and intervals, and paired differences between results."""

import csv
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tachyvox.case import Case
from tachyvox.errors import UserError, counted
from tachyvox.formats.documents import read_json
from tachyvox.formats.tables import read_rows, write_rows
from tachyvox.layouts.columns import column_value
from tachyvox.metrics.bootstrap import defined_mean, mean_with_interval
from tachyvox.outputs import Outputs
from tachyvox.quality.verdicts import DOUBTS_FILE
from tachyvox.report.page import Section, is_our_page
from tachyvox.system.atomic import write_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RESULT_FILES: tuple[str, ...] = ("metrics.csv", "summary.json", "confusion_matrix.csv", DOUBTS_FILE)
IN_TRAINING, CALIBRATION_ERROR = "in_training", "calibration_error"
NOT_LABELLED = "not labelled"  # in the column `empty`, for a class that a case's reference says nothing of
LENGTHS = ("hd95", "surface_dice")  # the scores that depend on the unit
HIGHER, LOWER, NEITHER = 1, -1, 0  # which way a metric is better
Row = dict[str, Any]
Rows = Sequence[Mapping[str, Any]]
Scored = Sequence[tuple[Case, Rows]]

TEXT_COLUMNS = ("case", "subject", "label", "true", "predicted", "empty", "positive_class", "reason")


def unseen(rows: Rows) -> Rows:
    """Returns the rows of the cases that the model was not trained on; all, if there are no such."""
    return [row for row in rows if str(row.get(IN_TRAINING, "")) not in ("1", "1.0")] or rows


def score_outputs(folder: Path, command: str) -> Outputs:
    """Returns the folder's outputs. Scores of 0.1.0 count among them, unless one was saved after their summary."""
    outputs, path = Outputs(folder, command), folder / "summary.json"
    with suppress(UserError, OSError):
        if not outputs.has_ledger and path.is_file():
            match read_json(path):
                case {"format_version": 1, "cases": _, "metrics": _} as summary if "left_out" not in summary:
                    tables = (name for name in RESULT_FILES if (folder / name).is_file())
                    outputs.adopt(name for name in tables if (folder / name).stat().st_mtime <= path.stat().st_mtime)
                    pages = ["scores.html" if (folder / "run.json").exists() else "report.html"]
                    outputs.adopt(name for name in pages if is_our_page(folder / name))
    return outputs


def write_results(
    outputs: Outputs, summary: Mapping[str, Any], rows: Rows, left_out: Mapping[str, str]
) -> dict[str, Any]:
    """Writes metrics.csv and summary.json, logs the headline, and returns what summary.json holds.

    `summary` is {"cases": N, "metrics": {name: {"mean", "low", "high"}}}, the headline first. It may hold more of the
    same shape in "labels": {label: ...} and "groups": {column: {value: ...}}, and anything else under other keys.
    """
    content = {"format_version": FORMAT_VERSION, **summary, "left_out": dict(left_out)}
    outputs.remove(outputs.names)  # no page or table of earlier scores may outlive them
    with outputs.writing() as folder:
        fullest = dict.fromkeys(
            max(rows, key=lambda row: len(row))
        )  # for the columns' order, as a row may lack its scores
        write_rows(folder / "metrics.csv", [{**fullest, **row} for row in rows])
        write_json(folder / "summary.json", content)
        if matrix := summary.get("confusion_matrix"):
            lines = zip(matrix["true"], matrix["counts"], strict=True)
            columns = ["true \\ predicted", *matrix["predicted"]]
            table = [dict(zip(columns, [name, *counts], strict=True)) for name, counts in lines]
            write_rows(folder / "confusion_matrix.csv", table)
    _announce(summary, next(iter(summary["metrics"])))
    logger.info("The scores are in %s and summary.json beside it.", outputs.folder / "metrics.csv")
    return content


def group_columns(cases: Sequence[Case], group_by: Sequence[str] | None = None) -> list[str]:
    """What scores are broken down by: the columns asked for, and the contrast if there are several."""
    contrasts = {case.columns.get("contrast") for case in cases}
    return list(dict.fromkeys([*(["contrast"] if len(contrasts) > 1 else []), *(group_by or ())]))


def score_rows(scored: Scored, columns: Sequence[str]) -> list[dict[str, Any]]:
    """As in metrics.csv."""
    return [
        {"case": case.name, **row, "subject": case.subject, **{name: column_value(case, name) for name in columns}}
        for case, rows in scored
        for row in rows
    ]


def summarise(rows: Rows, metrics: Sequence[str], columns: Sequence[str] = ()) -> dict[str, Any]:
    """Means over cases with their intervals: in all, by label, and by each of `columns`. Rows are metrics.csv's."""
    units = sorted({row["unit"] for row in rows if isinstance(row.get("unit"), str)})
    if len(units) > 1:  # voxels cannot be averaged with millimetres, so only those count
        rows = [row if row.get("unit") == units[0] else {**row, **dict.fromkeys(LENGTHS, np.nan)} for row in rows]
    summary = {**_summary(rows, metrics), **({"unit": units[0]} if units else {})}
    if "label" in rows[0]:
        summary["labels"] = {label: _summary(own, metrics) for label, own in _grouped(rows, "label").items()}
    if unknown := _grouped([row for row in rows if row.get("empty") == NOT_LABELLED], "label"):
        summary["not_labelled"] = {label: [row["case"] for row in own] for label, own in unknown.items()}
    if columns:
        summary["groups"] = {
            column: {value: _summary(own, metrics) for value, own in sorted(_grouped(rows, column).items())}
            for column in columns
        }
    return summary


def worst_first(rows: Rows, metrics: Sequence[str], direction: int = HIGHER) -> list[Row]:
    """Returns a row for each case with its means over the labels, worst by the first metric first."""
    cases: list[Row] = [
        {"case": name, **{metric: defined_mean([row.get(metric, np.nan) for row in own]) for metric in metrics}}
        for name, own in _grouped(rows, "case").items()
    ]
    return sorted(cases, key=lambda case: (np.nan_to_num(direction * case[metrics[0]], nan=np.inf), case["case"]))


def _grouped(rows: Rows, column: str) -> dict[str, list[Mapping[str, Any]]]:
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        groups.setdefault(row[column], []).append(row)
    return groups


def _summary(rows: Rows, metrics: Sequence[str]) -> dict[str, Any]:
    cases = list(_grouped(rows, "case").values())
    labels = list(dict.fromkeys(row.get("label") for row in rows))
    by_label = [{row.get("label"): row for row in own} for own in cases]
    subjects = [own[0]["subject"] for own in cases]

    def summarised(metric: str) -> dict[str, float | None]:
        values = np.array([[own.get(one, {}).get(metric) for one in labels] for own in by_label], float)
        return mean_with_interval(np.where(np.isinf(values), np.nan, values), subjects)

    # The cases behind the first metric. A scribbled one has no unit, as it has no lengths.
    known = [row for row in rows if row.get("empty") != NOT_LABELLED]
    full = [row for row in known if isinstance(row.get("unit"), str)] if "agreement" in metrics[1:] else known
    return {"cases": len(_grouped(full, "case")), "metrics": {metric: summarised(metric) for metric in metrics}}


def _announce(summary: Mapping[str, Any], headline: str) -> None:
    parts = dict(summary.get("labels", {})) if len(summary.get("labels", {})) > 1 else {}
    for column, groups in summary.get("groups", {}).items():
        parts.update({f"{column} {value}": group for value, group in groups.items()})
    for name, part in parts.items():
        if headline in part["metrics"]:
            logger.info("  %s: %s", name, _in_words(part, headline))
    for note in caveats(summary):
        logger.warning("%s", note)
    if errors := summary.get(CALIBRATION_ERROR):
        logger.info("Calibration error {before:.4f} before calibration, {after:.4f} after.".format(**errors))
    if summary["metrics"].get("auc", {}).get("mean") is not None:
        logger.info("AUC {mean:.4f} (95% interval {low:.4f} to {high:.4f}).".format(**summary["metrics"]["auc"]))
    logger.info("Mean %s", _in_words(summary, headline))


def caveats(summary: Mapping[str, Any]) -> list[str]:
    """Says what the references could not show."""
    unknown = [f"{label} in {counted(len(cases), 'case')}" for label, cases in summary.get("not_labelled", {}).items()]
    notes = [f"Not labelled, and so left out of the scores: {', '.join(unknown)}."] if unknown else []
    scribbles = (
        "Scribbles show neither a structure's size nor its border, so their cases have only the score agreement. It "
        "counts the marked voxels alone, and is far higher than a score against full labels would be."
    )
    return [*notes, scribbles] if "agreement" in summary["metrics"] else notes


def _in_words(summary: Mapping[str, Any], metric: str) -> str:
    score = summary["metrics"][metric]
    if score["mean"] is None:
        return f"{metric} is undefined for all {counted(summary['cases'], 'case')}."
    interval = f"95% interval {score['low']:.4f} to {score['high']:.4f}"
    return f"{metric} {score['mean']:.4f} ({interval}) over {counted(summary['cases'], 'case')}."


def read_as_written(path: Path, further_texts: Iterable[str] = ()) -> list[dict[str, Any]]:
    """With numbers as numbers, NaN for those that are undefined, and the columns' names in their own letter case."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        names = {name.lower(): name for name in next(csv.reader(file), [])}
    texts = {*TEXT_COLUMNS, *further_texts}
    rows = ({names.get(name, name): cell for name, cell in row.items()} for row in (read_rows(path) if names else ()))
    return [{name: cell if name in texts else _number(cell) for name, cell in row.items()} for row in rows]


def _number(cell: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(cell or "nan")
    return cell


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
        return summarise(rows, [name for name in (*self.metrics, *self.further) if _has(rows, name)], columns)

    def worst_cases(self, rows: Rows) -> Rows:
        """Returns the report's table of cases, worst first."""
        names = [name for name in self.listed or (*self.metrics, *self.further) if _has(rows, name)]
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


def _has(rows: Rows, column: str) -> bool:
    return any(column in row for row in rows)


def _mean(table: np.ndarray) -> float | None:
    """Over cases and then over labels, as in an evaluation."""
    scored = table[:, ~np.isnan(table).all(axis=0)]
    return float(np.nanmean(scored, axis=0).mean()) if scored.size else None
