"""Joins the folds' scores into one evaluation, in which each case was scored by the model that has not seen it."""

import csv
import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tachyvox.formats.documents import read_json
from tachyvox.formats.tables import read_rows
from tachyvox.report.blocks import table
from tachyvox.report.charts import interval_chart
from tachyvox.report.page import Section, shown
from tachyvox.report.score_page import write_score_page
from tachyvox.report.scores import summarise, worst_first, write_results
from tachyvox.studies.crossval_folder import CrossvalFolder

logger = logging.getLogger(__name__)

NAMING_COLUMNS = ("case", "subject", "label", "true", "predicted")


def pool(folder: CrossvalFolder, count: int) -> None:
    summaries = {folder.run(fold).name: read_json(folder.scores(fold) / "summary.json") for fold in range(count)}
    metrics = list(next(iter(summaries.values()))["metrics"])
    columns = list(dict.fromkeys(column for one in summaries.values() for column in one.get("groups", {})))
    rows = [
        {**dict.fromkeys(columns, "n/a"), **row, "fold": fold}
        for fold in range(count)
        for row in _read(folder.scores(fold) / "metrics.csv", {*NAMING_COLUMNS, *columns})
    ]
    rows.sort(key=lambda row: row["case"])
    summary = summarise(rows, metrics, columns)
    summary["folds"] = {name: {"cases": one["cases"], "metrics": one["metrics"]} for name, one in summaries.items()}
    logger.info("Out-of-fold scores:")
    for name, one in summaries.items():
        logger.info("  %s: %s %s", name, metrics[0], shown(one["metrics"][metrics[0]]["mean"]))
    summary = write_results(folder.path, summary, rows)
    subtitle = f"{folder.path.name}: {count} folds, each scored on the cases that it was not trained on."
    sections = [_fold_section(summary["folds"], metrics)]
    write_score_page(folder.path, "Cross-validation", subtitle, summary, worst_first(rows, metrics), (), sections)


def _read(path: Path, texts: Collection[str]) -> list[dict[str, Any]]:
    """As it was written: with numbers as numbers, and the columns' names in their own letter case."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        names = {name.lower(): name for name in next(csv.reader(file))}
    rows = ({names.get(name, name): cell for name, cell in row.items()} for row in read_rows(path))
    return [{name: cell if name in texts else _number(cell) for name, cell in row.items()} for row in rows]


def _number(cell: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(cell or "nan")
    return cell


def _fold_section(folds: Mapping[str, Any], metrics: Sequence[str]) -> Section:
    chart = interval_chart(metrics[0], {name: fold["metrics"][metrics[0]] for name, fold in folds.items()})
    rows = [{"fold": name, "cases": fold["cases"], **fold["metrics"]} for name, fold in folds.items()]
    note = (
        "Each fold keeps the weights that did best on these same cases, which flatters the scores a little. "
        "Its worst cases are pictured in FOLD/validation/report.html."
    )
    return Section("By fold", [chart, table(rows)], note)
