"""Joins the folds' scores into one evaluation, in which each case was scored by the model that has not seen it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from tachyvox.engine.procedure import Review
from tachyvox.errors import listing
from tachyvox.formats.documents import read_json
from tachyvox.report.blocks import table
from tachyvox.report.charts import interval_chart
from tachyvox.report.page import Section, shown
from tachyvox.report.score_page import write_score_page
from tachyvox.report.scores import summarise, worst_first, write_results
from tachyvox.studies.crossval_folder import CrossvalFolder
from tachyvox.studies.own_tables import read_as_written
from tachyvox.tasks.classification import scoring as classification
from tachyvox.tasks.classification.review import review_of

logger = logging.getLogger(__name__)


def pool(folder: CrossvalFolder, count: int) -> None:
    summaries = {folder.run(fold).name: read_json(folder.scores(fold) / "summary.json") for fold in range(count)}
    metrics = list(next(iter(summaries.values()))["metrics"])
    columns = list(dict.fromkeys(column for one in summaries.values() for column in one.get("groups", {})))
    rows = [
        {**dict.fromkeys(columns, "n/a"), **row, "fold": fold}
        for fold in range(count)
        for row in read_as_written(folder.scores(fold) / "metrics.csv", columns)
    ]
    rows.sort(key=lambda row: row["case"])
    if "confusion_matrix" in summaries[folder.run(0).name]:  # a classifier's scores are no means over cases
        summary = classification.summarise(rows, columns)
        classification.write_confusion(folder.path, summary)
        review = review_of(rows, summary)
    else:
        summary = summarise(rows, metrics, columns)
        review = Review(summary, worst_first(rows, metrics))
    summary["folds"] = {name: {"cases": one["cases"], "metrics": one["metrics"]} for name, one in summaries.items()}
    if leaked := sorted(case for one in summaries.values() for case in one.get("in_training", ())):
        warning = listing(f"{len(leaked)} case(s) were in the training data, so the scores flatter the model:", leaked)
        logger.warning(warning)
        summary.update(warnings=[warning], in_training=leaked)
    logger.info("Out-of-fold scores:")
    for name, one in summaries.items():
        logger.info("  %s: %s %s", name, metrics[0], shown(one["metrics"][metrics[0]]["mean"]))
    summary = write_results(folder.path, summary, rows)
    subtitle = f"{folder.path.name}: {count} folds, each scored on the cases that it was not trained on."
    sections = [_fold_section(summary["folds"], metrics), *review.sections]
    write_score_page(folder.path / "report.html", "Cross-validation", subtitle, summary, review.cases, (), sections)


def _fold_section(folds: Mapping[str, Any], metrics: Sequence[str]) -> Section:
    chart = interval_chart(metrics[0], {name: fold["metrics"][metrics[0]] for name, fold in folds.items()})
    rows = [{"fold": name, "cases": fold["cases"], **fold["metrics"]} for name, fold in folds.items()]
    note = (
        "Each fold keeps the weights that did best on these same cases, which flatters the scores a little. "
        "Its worst cases are pictured in FOLD/validation/report.html."
    )
    return Section("By fold", [chart, table(rows)], note)
