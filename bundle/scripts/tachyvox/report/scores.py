"""An evaluation's files: metrics.csv with every figure, and summary.json with means and intervals."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tachyvox.atomic import write_json
from tachyvox.case import Case
from tachyvox.data.split import column_value
from tachyvox.formats.tables import read_rows, write_rows
from tachyvox.metrics.bootstrap import defined_mean, mean_with_interval
from tachyvox.settings import Settings

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
Rows = Sequence[Mapping[str, Any]]
Scored = Sequence[tuple[Case, Rows]]


def write_scores(scored: Scored, metrics: Sequence[str], settings: Settings) -> dict[str, Any]:
    """Each case has the same number of rows: one, or one for each `label`. The first metric is the headline."""
    columns = group_columns([case for case, _ in scored], settings.group_by)
    rows = score_rows(scored, columns)
    return write_results(settings.output, summarise(rows, metrics, columns), rows)


def write_results(folder: Path, summary: Mapping[str, Any], rows: Rows) -> dict[str, Any]:
    """Writes metrics.csv and summary.json, logs the headline, and returns what summary.json holds.

    `summary` is {"cases": N, "metrics": {name: {"mean", "low", "high"}}}, the headline first. It may hold more of the
    same shape in "labels": {label: ...} and "groups": {column: {value: ...}}, and anything else under other keys.
    """
    write_rows(folder / "metrics.csv", rows)
    summary = write_summary(folder, summary)
    _announce(summary, next(iter(summary["metrics"])))
    logger.info("The scores are in %s and summary.json beside it.", folder / "metrics.csv")
    return summary


def write_summary(folder: Path, summary: Mapping[str, Any]) -> dict[str, Any]:
    content = {"format_version": FORMAT_VERSION, **summary}
    write_json(folder / "summary.json", content)
    return content


def read_scores(path: Path, metrics: Sequence[str]) -> list[dict[str, Any]]:
    """The rows of a metrics.csv, with these columns as numbers, so that several files' can be summarised together."""
    return [{**row, **{name: float(row[name] or "nan") for name in metrics}} for row in read_rows(path)]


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
    summary = _summary(rows, metrics)
    if "label" in rows[0]:
        summary["labels"] = {label: _summary(own, metrics) for label, own in _grouped(rows, "label").items()}
    if columns:
        summary["groups"] = {
            column: {value: _summary(own, metrics) for value, own in sorted(_grouped(rows, column).items())}
            for column in columns
        }
    return summary


def reviewed(scored: Scored, metrics: Sequence[str]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The summary, and the cases worst first, of scores that go into no file."""
    columns = group_columns([case for case, _ in scored])
    rows = score_rows(scored, columns)
    return summarise(rows, metrics, columns), worst_first(rows, metrics)


def worst_first(rows: Rows, metrics: Sequence[str]) -> list[dict[str, Any]]:
    """A row for each case, with its means over the labels, by rising headline."""
    cases: list[dict[str, Any]] = [
        {"case": name, **{metric: defined_mean([row[metric] for row in own]) for metric in metrics}}
        for name, own in _grouped(rows, "case").items()
    ]
    return sorted(cases, key=lambda case: (np.nan_to_num(case[metrics[0]], nan=np.inf), case["case"]))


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
        values = np.array(
            [[own[label][metric] if label in own else None for label in labels] for own in by_label], float
        )
        return mean_with_interval(np.where(np.isinf(values), np.nan, values), subjects)

    return {"cases": len(cases), "metrics": {metric: summarised(metric) for metric in metrics}}


def _announce(summary: Mapping[str, Any], headline: str) -> None:
    parts = dict(summary.get("labels", {})) if len(summary.get("labels", {})) > 1 else {}
    for column, groups in summary.get("groups", {}).items():
        parts.update({f"{column} {value}": group for value, group in groups.items()})
    for name, part in parts.items():
        if headline in part["metrics"]:
            logger.info("  %s: %s", name, _in_words(part, headline))
    logger.info("Mean %s", _in_words(summary, headline))


def _in_words(summary: Mapping[str, Any], metric: str) -> str:
    score = summary["metrics"][metric]
    if score["mean"] is None:
        return f"{metric} is undefined for all {summary['cases']} case(s)."
    interval = f"95% interval {score['low']:.4f} to {score['high']:.4f}"
    return f"{metric} {score['mean']:.4f} ({interval}) over {summary['cases']} case(s)."
