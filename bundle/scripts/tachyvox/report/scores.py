"""An evaluation's files: metrics.csv with every figure, and summary.json with means and intervals."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tachyvox.atomic import write_json
from tachyvox.case import Case
from tachyvox.data.split import column_value
from tachyvox.formats.tables import write_rows
from tachyvox.metrics.bootstrap import mean_with_interval
from tachyvox.settings import Settings

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
Rows = Sequence[Mapping[str, Any]]


def write_scores(scored: Sequence[tuple[Case, Rows]], metrics: Sequence[str], settings: Settings) -> dict[str, Any]:
    """Each case has the same number of rows: one, or one for each `label`. The first metric is the headline."""
    contrasts = {case.columns.get("contrast") for case, _ in scored}
    columns = list(dict.fromkeys([*(["contrast"] if len(contrasts) > 1 else []), *(settings.group_by or ())]))
    summary = {"format_version": FORMAT_VERSION, **_summary(scored, metrics)}
    labels = [row["label"] for row in scored[0][1] if "label" in row]
    if labels:
        summary["labels"] = {
            label: _summary([(case, rows[index : index + 1]) for case, rows in scored], metrics)
            for index, label in enumerate(labels)
        }
    if columns:
        summary["groups"] = {column: _by_value(scored, metrics, column) for column in columns}
    table = [
        {"case": case.name, **row, "subject": case.subject, **{name: column_value(case, name) for name in columns}}
        for case, rows in scored
        for row in rows
    ]
    write_rows(settings.output / "metrics.csv", table)
    write_json(settings.output / "summary.json", summary)
    _announce(summary, metrics[0])
    logger.info("The scores are in %s and summary.json beside it.", settings.output / "metrics.csv")
    return summary


def _by_value(scored: Sequence[tuple[Case, Rows]], metrics: Sequence[str], column: str) -> dict[str, Any]:
    groups: dict[str, list[tuple[Case, Rows]]] = {}
    for case, rows in scored:
        groups.setdefault(column_value(case, column), []).append((case, rows))
    return {value: _summary(group, metrics) for value, group in sorted(groups.items())}


def _summary(scored: Sequence[tuple[Case, Rows]], metrics: Sequence[str]) -> dict[str, Any]:
    subjects = [case.subject for case, _ in scored]

    def summarised(metric: str) -> dict[str, float | None]:
        values = np.array([[row[metric] for row in rows] for _, rows in scored], float)
        return mean_with_interval(np.where(np.isinf(values), np.nan, values), subjects)

    return {"cases": len(scored), "metrics": {metric: summarised(metric) for metric in metrics}}


def _announce(summary: Mapping[str, Any], headline: str) -> None:
    parts = dict(summary.get("labels", {})) if len(summary.get("labels", {})) > 1 else {}
    for column, groups in summary.get("groups", {}).items():
        parts.update({f"{column} {value}": group for value, group in groups.items()})
    for name, part in parts.items():
        logger.info("  %s: %s", name, _in_words(part, headline))
    logger.info("Mean %s", _in_words(summary, headline))


def _in_words(summary: Mapping[str, Any], metric: str) -> str:
    score = summary["metrics"][metric]
    if score["mean"] is None:
        return f"{metric} is undefined for all {summary['cases']} case(s)."
    interval = f"95% interval {score['low']:.4f} to {score['high']:.4f}"
    return f"{metric} {score['mean']:.4f} ({interval}) over {summary['cases']} case(s)."
