"""Joins the folds' scores into one evaluation, in which each case was scored by the model that has not seen it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from tachyvox.formats.documents import read_json
from tachyvox.report.blocks import interval_chart, table
from tachyvox.report.page import Section, shown
from tachyvox.report.scores import (
    IN_TRAINING,
    read_as_written,
    score_outputs,
    unseen,
    write_results,
)
from tachyvox.report.sections import write_score_page
from tachyvox.runs.folder import RunFolder, read_plan, save_tensors
from tachyvox.studies.crossval_folder import POOLED, CrossvalFolder
from tachyvox.tasks import task_class
from tachyvox.workflows.leakage import leak_warning

logger = logging.getLogger(__name__)


def save_last_weights(folder: CrossvalFolder, fold: int) -> None:
    """Saves the weights that a fold is scored with. Those in model.pt were picked on the very cases."""
    weights = RunFolder(folder.run(fold)).read_checkpoint().network
    save_tensors(folder.last_weights(fold), {name: tensor.contiguous() for name, tensor in weights.items()})


def discard_pooled(folder: CrossvalFolder) -> None:
    """Removes the pooled scores, for when they are of an earlier state of a run."""
    outputs = score_outputs(folder.path, "crossval")
    outputs.require_free(POOLED)
    outputs.remove(outputs.names)


def require_same_data(folder: CrossvalFolder, count: int, now: Mapping[str, str] | None = None) -> None:
    """Refuses folds that were trained on other content than each other, or than the dataset has `now`."""
    runs = [RunFolder(folder.run(fold)) for fold in range(count)]
    known, changes = {name: (own, "the dataset") for name, own in (now or {}).items()}, []
    for run in (run for run in runs if run.record.is_file() and run.checkpoint.is_file()):
        for name, own in run.read_record().cases.items():
            if (first := known.setdefault(name, (own, run.path.name)))[0] != own:
                changes.append(f"the case {name} differs between {first[1]} and {run.path.name}")
    folder.refuse_if_any(changes)


def pool(folder: CrossvalFolder, count: int, warnings: Sequence[str] = ()) -> None:
    """Writes the tables and the report of all folds together."""
    require_same_data(folder, count)
    summaries = {folder.run(fold).name: read_json(folder.scores(fold) / "summary.json") for fold in range(count)}
    first = summaries[folder.run(0).name]
    metrics = list(first["metrics"])
    columns = list(dict.fromkeys(column for one in summaries.values() for column in one.get("groups", {})))
    rows = [
        {**dict.fromkeys(columns, "n/a"), **row, "fold": fold}
        for fold in range(count)
        for row in read_as_written(folder.scores(fold) / "metrics.csv", columns)
    ]
    rows.sort(key=lambda row: row["case"])
    board, fair = task_class(read_plan(RunFolder(folder.run(0)).plan).task).scoreboard(), unseen(rows)
    summary = {
        **board.summarise(fair, columns),
        **{key: first[key] for key in ("headline", "tolerance") if key in first},
    }
    summary["folds"] = {name: {"cases": one["cases"], "metrics": one["metrics"]} for name, one in summaries.items()}
    if leaked := sorted(case for one in summaries.values() for case in one.get(IN_TRAINING, ())):
        warnings = [*warnings, leak_warning(dict.fromkeys(leaked, ""), len({row["case"] for row in rows}))]
    for warning in warnings:
        logger.warning(warning)
    summary |= {"warnings": list(warnings), IN_TRAINING: leaked} if warnings else {}
    logger.info("Out-of-fold scores:")
    for name, one in summaries.items():
        logger.info("  %s: %s %s", name, metrics[0], shown(one["metrics"][metrics[0]]["mean"]))
    outputs = score_outputs(folder.path, "crossval")
    outputs.require_free(POOLED)
    summary = write_results(outputs, summary, rows, RunFolder(folder.run(0)).read_record().left_out)
    subtitle = f"{folder.path.name}: {count} folds, each scored on the cases that it was not trained on."
    parts = board.worst_cases(fair), (), [_fold_section(summary["folds"], metrics), *board.sections(summary)]
    with outputs.writing() as stage:
        write_score_page(stage / "report.html", "Cross-validation", subtitle, summary, *parts)


def _fold_section(folds: Mapping[str, Any], metrics: Sequence[str]) -> Section:
    chart = interval_chart(metrics[0], {name: fold["metrics"][metrics[0]] for name, fold in folds.items()})
    rows = [{"fold": name, "cases": fold["cases"], **fold["metrics"]} for name, fold in folds.items()]
    note = (
        "Each fold is scored with its last weights, which these cases had no say in. "
        "Its worst cases are pictured in FOLD/validation/report.html."
    )
    return Section("By fold", [chart, table(rows)], note)
