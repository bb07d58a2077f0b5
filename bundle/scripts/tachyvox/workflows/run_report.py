"""What training says of a run: in the log before its first step and after its last, and in report.html."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tachyvox.data.split import Split
from tachyvox.engine.evaluator import LoopOutput
from tachyvox.engine.notes import sparing_results
from tachyvox.errors import counted, listing
from tachyvox.outputs import Outputs
from tachyvox.planning.fingerprint import range_in_words
from tachyvox.report.blocks import facts, tiles
from tachyvox.report.page import Section, write_page
from tachyvox.report.scores import group_columns, score_rows
from tachyvox.report.sections import curve_sections, detail_sections, headline_section, left_out_section, worst_section
from tachyvox.runs.folder import Progress, RunFolder, RunRecord
from tachyvox.tasks.base import Task
from tachyvox.workflows.provenance import provenance_in_words

logger = logging.getLogger(__name__)


def write_run_report(
    folder: RunFolder, task: Task, split: Split, record: RunRecord, progress: Progress, validated: LoopOutput | None
) -> None:
    """Writes report.html. `validated` is the validation of the weights that the run keeps."""
    with sparing_results(str(folder.report)), Outputs(folder.path, "train").writing() as stage:
        duration = tqdm.format_interval(progress.seconds)
        figures = {"best epoch": f"{progress.best_epoch} of {progress.epochs}", "training time": duration}
        top, *rest = _validation_sections(task, validated, figures)
        best_epoch = None if progress.best_score is None else progress.best_epoch
        learning, speed = curve_sections(progress.history, task.key_metric, best_epoch)
        ranges = "\n".join(f"{name}: {range_in_words(ends)}" for name, ends in task.plan.traits.items())
        plan = {"Recipe": "\n".join(_plan_in_words(task))}
        if task.calibration and (words := task.describe_calibration()):
            plan["Calibration"] = words
        sections = [
            *(top, learning, *rest, left_out_section(record.left_out), speed),
            Section("Plan", [facts({**plan, **({"Training scans": ranges} if ranges else {})})]),
            Section("Provenance", [facts(_provenance(record))]),
        ]
        subtitle = f"Training for {task.plan.task}: {_split_in_words(task, split)}"
        title, shortcomings = folder.path.absolute().name, task.shortcomings(record.result["scores"])
        write_page(stage / folder.report.name, title, subtitle, sections, shortcomings)
        logger.info("The report is %s", folder.report)


def _validation_sections(task: Task, validated: LoopOutput | None, figures: Mapping[str, Any]) -> list[Section]:
    if not (validated and validated.results):
        return [Section("Result", [tiles(figures)], "There is no validation score.")]
    scored, board = task.case_rows(validated.results), task.scoreboard()
    columns = group_columns([case for case, _ in scored])
    summary = board.summarise(rows := score_rows(scored, columns), columns)
    headline = headline_section(summary, "Validation at the best epoch", **figures)
    note = f"{headline.note} These cases helped to choose the model, so for a paper, evaluate on others."
    return [
        replace(headline, note=note),
        worst_section(validated.notes.worst.examples),
        *board.sections(summary),
        *detail_sections(summary, board.worst_cases(rows)),
    ]


def _provenance(record: RunRecord) -> dict[str, Any]:
    earlier = {"Earlier sessions": f"{len(record.sittings) - 1}, listed in run.json"} if record.sittings[1:] else {}
    return {**provenance_in_words(record.sittings[-1]), **earlier, "Hash of the data": record.data_fingerprint}


def announce_plan(task: Task, split: Split) -> None:
    """Logs the split and the plan."""
    logger.info("Split: %s", _split_in_words(task, split))
    logger.info(listing(f"Plan for {task.plan.task}:", _plan_in_words(task)))


def _split_in_words(task: Task, split: Split) -> str:
    test = f", {len(split.test)} held out" if split.test else ""
    scored = task.plan.training.validation_cases or len(split.validation)
    sides = f"{counted(len(split.train), 'case')} to train on, {len(split.validation)} to validate on{test}."
    saving = f" To save time, each epoch scores {scored} of the validation cases."
    return sides + saving if scored < len(split.validation) else sides


def _plan_in_words(task: Task) -> list[str]:
    plan, training = task.plan, task.plan.training
    limits = [counted(training.epochs, "epoch")] if training.epochs else []
    limits += [counted(training.max_minutes, "minute")] if training.max_minutes else []
    optimizer = {"adamw": "AdamW", "muon": "Muon"}[training.optimizer]
    schedule = (
        f"{plan.network.name}; batches of {training.batch_size}; {counted(training.steps_per_epoch, 'step')} an epoch, "
        f"for {' or '.join(limits)}; {optimizer} at a learning rate of {training.learning_rate:g}"
    )
    tuned = [f"chosen on the validation cases: {task.describe_tuned()}"] if plan.tuned else []
    return [*task.describe(), schedule, *tuned]


def announce_result(result: dict[str, Any], key_metric: str, weights: Path) -> None:
    """Logs the best score, and where its weights are."""
    score, epoch = result["best_score"], result["best_epoch"]
    if score is None:
        logger.info("No validation score; the weights of epoch %d are in %s", epoch, weights)
    else:
        logger.info("Best validation %s %.4f at epoch %d; its weights are in %s", key_metric, score, epoch, weights)
