"""A run's report.html."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from tachyvox.data.split import Split
from tachyvox.engine.notes import sparing_results
from tachyvox.outputs import Outputs
from tachyvox.planning.traits import range_in_words
from tachyvox.report.blocks import facts, tiles
from tachyvox.report.page import Section, write_page
from tachyvox.report.sections import curve_sections, detail_sections, headline_section, left_out_section, worst_section
from tachyvox.runs.folder import RunFolder, RunRecord
from tachyvox.runs.progress import Progress
from tachyvox.tasks.base import Task
from tachyvox.workflows.announcements import plan_in_words, split_in_words
from tachyvox.workflows.final_validation import Validated
from tachyvox.workflows.provenance import provenance_in_words

logger = logging.getLogger(__name__)


def write_run_report(
    folder: RunFolder, task: Task, split: Split, record: RunRecord, progress: Progress, validated: Validated
) -> None:
    with sparing_results(str(folder.report)), Outputs(folder.path, "train").writing() as stage:
        figures = {
            "best epoch": f"{progress.best_epoch} of {progress.epochs}",
            "training time": tqdm.format_interval(progress.seconds),
        }
        top, *rest = _validation_sections(validated, figures)
        best_epoch = None if progress.best_score is None else progress.best_epoch
        learning, speed = curve_sections(progress.history, task.key_metric, best_epoch)
        ranges = "\n".join(f"{name}: {range_in_words(ends)}" for name, ends in task.plan.traits.items())
        plan = {"Recipe": "\n".join(plan_in_words(task))}
        sections = [
            *(top, learning, *rest, left_out_section(record.left_out), speed),
            Section("Plan", [facts({**plan, **({"Training scans": ranges} if ranges else {})})]),
            Section("Provenance", [facts(_provenance(record))]),
        ]
        subtitle = f"Training for {task.plan.task}: {split_in_words(task, split)}"
        write_page(
            stage / folder.report.name,
            folder.path.absolute().name,
            subtitle,
            sections,
            task.shortcomings(validated.scores),
        )
        logger.info("The report is %s", folder.report)


def _validation_sections(validated: Validated, figures: Mapping[str, Any]) -> list[Section]:
    if not (validated.sweep and (review := validated.review())):
        return [Section("Result", [tiles(figures)], "There is no validation score.")]
    headline = headline_section(review.summary, "Validation at the best epoch", **figures)
    note = f"{headline.note} These cases helped to choose the model, so for a paper, evaluate on others."
    return [
        replace(headline, note=note),
        worst_section(validated.sweep.notes.examples),
        *review.sections,
        *detail_sections(review.summary, review.cases),
    ]


def _provenance(record: RunRecord) -> dict[str, Any]:
    earlier = {"Earlier sittings": f"{len(record.sittings) - 1}, listed in run.json"} if record.sittings[1:] else {}
    return {**provenance_in_words(record.sittings[-1]), **earlier, "Data fingerprint": record.data_fingerprint}
