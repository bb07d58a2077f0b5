"""A run's report.html."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ignite.engine import Events
from tqdm import tqdm

from tachyvox.data.split import Split
from tachyvox.engine.evaluator import SupervisedEvaluator, Sweep
from tachyvox.engine.notes import sparing_results
from tachyvox.engine.run_folder import RunFolder, RunRecord, load_tensors
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.errors import UserError
from tachyvox.planning.traits import range_in_words
from tachyvox.report.blocks import facts, tiles
from tachyvox.report.page import Section, write_page
from tachyvox.report.run_page import curve_sections
from tachyvox.report.score_page import detail_sections, headline_section, worst_section
from tachyvox.tasks.protocol import Task
from tachyvox.workflows.announcements import plan_in_words, split_in_words
from tachyvox.workflows.provenance import provenance_in_words

logger = logging.getLogger(__name__)


class RunReport:
    """Holds on to the best epoch's validation as training goes, and draws nothing before the end."""

    def __init__(self, trainer: SupervisedTrainer, validator: SupervisedEvaluator, folder: RunFolder) -> None:
        self._trainer, self._validator, self._folder = trainer, validator, folder
        self._best: Sweep | None = None  # in the lead process
        self._kept_epoch: int | None = None
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._keep_if_best)

    def catch_up(self) -> None:
        """Validates the best weights again if an earlier sitting made them. All processes call it."""
        progress, network = self._trainer.progress, self._trainer.network
        if progress.best_score is None or self._kept_epoch == progress.best_epoch:
            return
        try:
            network.load_plain_state(self._trainer.group.by_lead(lambda: load_tensors(self._folder.weights)))
            self._validator.run(progress.best_epoch or 1)
            self._best = self._validator.latest
        except UserError as error:  # which all processes raise together
            logger.warning("The report lacks the validation of the best epoch: %s", error)

    def write(self, task: Task, split: Split, record: RunRecord) -> None:
        with sparing_results(str(self._folder.report)):
            progress = self._trainer.progress
            figures = {
                "best epoch": f"{progress.best_epoch} of {progress.epochs}",
                "training time": tqdm.format_interval(progress.seconds),
            }
            top, *rest = self._validation_sections(figures)
            best_epoch = None if progress.best_score is None else progress.best_epoch
            learning, speed = curve_sections(progress.history, task.key_score, best_epoch)
            ranges = "\n".join(f"{name}: {range_in_words(ends)}" for name, ends in task.plan.traits.items())
            plan = {"Recipe": "\n".join(plan_in_words(task))}
            problems = task.shortcomings(record.result["scores"])
            sections = [
                *(top, learning, *rest, speed),
                Section("Plan", [facts({**plan, **({"Training scans": ranges} if ranges else {})})]),
                Section("Provenance", [facts(_provenance(record))]),
            ]
            subtitle = f"Training for {task.plan.task}: {split_in_words(task, split)}"
            write_page(self._folder.report, self._folder.path.absolute().name, subtitle, sections, problems)
            logger.info("The report is %s", self._folder.report)

    def _keep_if_best(self) -> None:
        progress = self._trainer.progress
        if progress.best_epoch == progress.epochs == self._validator.state.epoch:
            self._best, self._kept_epoch = self._validator.latest, progress.best_epoch

    def _validation_sections(self, figures: Mapping[str, Any]) -> list[Section]:
        best = self._best
        review = best and best.results and self._validator.procedure.review(best.results, best.conclusion)
        if not (best and review):
            return [Section("Result", [tiles(figures)], "There is no validation score.")]
        headline = headline_section(review.summary, "Validation at the best epoch", **figures)
        note = f"{headline.note} These cases chose the epoch, so for a paper, evaluate on others."
        return [
            replace(headline, note=note),
            worst_section(best.notes.examples),
            *review.sections,
            *detail_sections(review.summary, review.cases),
        ]


def _provenance(record: RunRecord) -> dict[str, Any]:
    earlier = {"Earlier sittings": f"{len(record.sittings) - 1}, listed in run.json"} if record.sittings[1:] else {}
    return {**provenance_in_words(record.sittings[-1]), **earlier, "Data fingerprint": record.data_fingerprint}
