"""What inference and evaluation gather before their evaluator runs."""

import logging
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

from tachyvox.case import Cohort
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.engine.evaluator import SupervisedEvaluator, Sweep, require_no_failure
from tachyvox.engine.inference import Origins
from tachyvox.engine.notes import sparing_results
from tachyvox.engine.procedure import Procedure
from tachyvox.errors import UserError, counted, listing
from tachyvox.formats.documents import read_json
from tachyvox.layouts.columns import require_column
from tachyvox.left_out import LEFT_OUT_FILE, in_rows
from tachyvox.outputs import FolderLock, Outputs
from tachyvox.planning.traits import oddities, trait_ranges
from tachyvox.report.blocks import facts
from tachyvox.report.page import Section
from tachyvox.report.scores import IN_TRAINING, RESULT_FILES, ScoreSheet, score_outputs, unseen, write_results
from tachyvox.report.sections import write_score_page
from tachyvox.runs.folder import CROSSVAL_RECORD, RunFolder
from tachyvox.system.atomic import require_writable
from tachyvox.system.redaction import without_folders
from tachyvox.tasks import task_named
from tachyvox.tasks.base import Assignment
from tachyvox.workflows.cohort import collect
from tachyvox.workflows.config import Request
from tachyvox.workflows.leakage import leak_warning, leaks, seen_by
from tachyvox.workflows.provenance import provenance, provenance_in_words
from tachyvox.workflows.screening import (
    SHEET_CASES,
    SHEET_FILE,
    flag_warning,
    write_contact_sheet,
    write_flags,
    write_list,
)
from tachyvox.workflows.trained import TrainedModel

logger = logging.getLogger(__name__)

NOT_SHAPING = ("probabilities", "nifti")  # they add files, and change none


class ApplyingJob(ABC):
    procedure: Procedure
    last_stage: str  # what the procedure's `finish` does

    def __init__(self, request: Request, group: Group, trained: TrainedModel | None, labelled: bool) -> None:
        given, self.group = request.settings, group
        self._request, self._trained, self._start = request, trained, time.perf_counter()
        self.result: dict[str, Any] | None = None
        self.settings = given.inheriting(trained.plan.defaults) if trained else given
        self.task = trained and trained.task
        self._lock = FolderLock(self.settings.output)
        self.cohort = collect(
            given, self.settings, labelled, group, trained.task.query if trained else lambda query: query
        )
        if trained and trained.plan.task != self.cohort.task:
            baselines = "".join(f" or {name}" for name in task_named(self.cohort.task).untrained_models)
            raise UserError(
                f"The model {trained.name} is for {trained.plan.task}, but the data is for "
                f"{self.cohort.task}. Give a run{baselines} as --model."
            )

        if trained and not self.settings.predictions:
            trained.task.require_fitting(self.cohort.info)
        try:
            group.on_rank_zero(self._lock.take)
            self._begin()
        except BaseException:
            self.close()
            raise

    def check_nodes(self) -> None:  # noqa: B027
        pass

    def run(self, evaluator: SupervisedEvaluator) -> None:
        if self._trained and not self.settings.predictions:
            ranges = trait_ranges(member.plan.traits for member in self._trained.members)
            self.procedure.notes.judge = partial(oddities, ranges)
            if self.group.is_rank_zero:
                logger.info("Precision: %s.", evaluator.precision)
        dataset = evaluator.loader.dataset
        dataset.transform = evaluator.stopwatch.timing("reading", dataset.transform)  # type: ignore[assignment]
        evaluator.run()
        self.result = {**self._conclude(evaluator), "seconds": self._seconds(evaluator.stopwatch.seconds)}

    def close(self) -> None:
        self._lock.release()

    @abstractmethod
    def _begin(self) -> None:
        """Makes the procedure, once no other command can write to the folder."""

    @abstractmethod
    def _conclude(self, evaluator: SupervisedEvaluator) -> dict[str, Any]:
        """Writes what all tasks have in common, and gives the result in every process."""

    def _seconds(self, stages: dict[str, float]) -> dict[str, float]:
        """Each stage's in the process that spent most on it."""
        own = stages["reading"], stages["network"], stages["finishing"], time.perf_counter() - self._start
        reading, network, finishing, wall = self.group.largest(*own)
        if self.group.is_rank_zero:
            parts = f"reading {reading:.1f} s, network {network:.1f} s, {self.last_stage} {finishing:.1f} s"
            logger.info("Took %.1f s: %s, which overlap.", wall, parts)
        return {"reading": reading, "network": network, self.last_stage: finishing, "wall": wall}


class InferenceJob(ApplyingJob):
    last_stage = "writing"

    def __init__(self, request: Request, group: Group, trained: TrainedModel) -> None:
        super().__init__(request, group, trained, labelled=False)

    def _begin(self) -> None:
        trained, settings = self._trained, self.settings
        assert trained is not None
        if self.group.is_rank_zero:
            logger.info("Model: %s", trained.name)
        given = settings.given(free=False)
        shaping = {name: value for name, value in given.items() if name not in NOT_SHAPING}
        now, first = (digest(trained.content_hash, own, self._request.overrides) for own in (shaping, given))
        origins = Origins(trained.content_hash, now, first)
        self.group.on_rank_zero(
            lambda: Outputs(settings.output, "predict").require_free([SHEET_FILE] * settings.contact_sheet)
        )
        self.procedure = trained.task.inference(Assignment(self.cohort, settings, self.group, origins))
        self.procedure.show(SHEET_CASES if settings.contact_sheet else 0)

    def _conclude(self, evaluator: SupervisedEvaluator) -> dict[str, Any]:
        return self.group.on_rank_zero(lambda: {**evaluator.state.metrics, "flagged": self._screen(evaluator.latest)})

    def _screen(self, sweep: Sweep | None) -> dict[str, list[str]]:
        assert sweep is not None and self._trained is not None
        notes, outputs = self.procedure.notes, Outputs(self.settings.output, "predict")
        failed = {name: without_folders(problem, self.settings.roots) for name, problem in sweep.failed.items()}
        write_flags(outputs, notes.flags)
        write_list(outputs, LEFT_OUT_FILE, in_rows({**self.cohort.left_out, **failed}))
        if self.settings.contact_sheet:
            with sparing_results("The contact sheet"):
                write_contact_sheet(outputs, notes, len(self.cohort.cases), self._trained.public_name)
        elif sweep.results:
            outputs.remove([SHEET_FILE])  # it shows earlier predictions
        require_no_failure(self.procedure, sweep.failed)
        return dict(sorted(notes.flags.items()))


class EvaluationJob(ApplyingJob):
    last_stage = "scoring"

    def __init__(self, request: Request, group: Group, trained: TrainedModel | None) -> None:
        super().__init__(request, group, trained, labelled=True)

    def _begin(self) -> None:
        settings, trained, group = self.settings, self._trained, self.group
        cohort = _subset(self.cohort, settings.subset, trained) if settings.subset else self.cohort
        for column in settings.group_by or ():
            require_column(cohort.cases, column)
        if settings.predictions and (idle := settings.given().keys() & {"mirror", "overlap"}):
            raise UserError(f"{' and '.join(sorted(idle))} can have no effect on predictions that exist. Leave it out.")
        require_writable(settings.output)
        if (settings.output / CROSSVAL_RECORD).exists():
            raise UserError(f"{settings.output} holds a cross-validation's scores. Choose another output_dir.")
        self._page = "scores.html" if RunFolder(settings.output).record.exists() else "report.html"  # a run has its own
        self._scored = cohort
        group.on_rank_zero(lambda: score_outputs(settings.output, "evaluate").require_free([*RESULT_FILES, self._page]))
        self._seen = group.on_rank_zero(
            lambda: seen_by([member.folder for member in trained.members] if trained else [])
        )
        assignment = Assignment(cohort, settings, group)
        if trained is None or settings.predictions:
            plan = trained.plan if trained else None
            self.procedure = task_named(cohort.task).evaluation_of_files(assignment, plan)
        else:
            self.procedure = trained.task.evaluation(assignment)
            if group.is_rank_zero:
                logger.info("Model: %s", trained.name)

    def _conclude(self, evaluator: SupervisedEvaluator) -> dict[str, Any]:
        traits = self.group.on_rank_zero(lambda: self.procedure.notes.traits)
        leaked = leaks(self._seen, self._scored, traits, self.group)
        made = provenance("evaluate", self._request, self.group)
        return self.group.on_rank_zero(lambda: self._report(evaluator.latest, leaked, made))

    def _report(self, sweep: Sweep | None, leaked: dict[str, str], made: dict[str, Any]) -> dict[str, Any]:
        assert sweep is not None
        sheet: ScoreSheet = self.procedure.score_sheet(sweep.results, self.settings.group_by)
        rows = [{**row, IN_TRAINING: int(row["case"] in leaked)} for row in sheet.rows] if leaked else sheet.rows
        unseen_rows = unseen(rows)
        summary, flags = sheet.summarise(unseen_rows), sweep.notes.flags
        warnings = [leak_warning(leaked, len(self._scored.cases))] if leaked else []
        warnings += (
            [flag_warning(flags, f"{counted(len(flags), 'case')} are unlike the training data:")] if flags else []
        )
        for warning in warnings:
            logger.warning(warning)
        if warnings:
            summary |= {"warnings": warnings, IN_TRAINING: list(leaked)}
        if len(unseen_rows) < len(rows):
            summary["with_cases_in_training"] = {
                "cases": len(self._scored.cases),
                "metrics": sheet.summarise(rows)["metrics"],
            }
        outputs = Outputs(self.settings.output, "evaluate")
        summary = write_results(outputs, summary, rows, self.cohort.left_out)
        with sparing_results(str(outputs.folder / self._page)), outputs.writing() as folder:
            ending = [Section("Provenance", [facts(provenance_in_words(made))])]
            parts = sheet.listed(unseen_rows), sweep.notes.examples, sheet.sections(summary), ending
            write_score_page(folder / self._page, outputs.folder.name, self._subtitle(), summary, *parts)
            logger.info("The report is %s", outputs.folder / self._page)
        return summary

    def _subtitle(self) -> str:
        settings, model = self.settings, self._trained and self._trained.public_name
        scored = f"the predictions in {settings.predictions.name}" if settings.predictions else f"the model {model}"
        return f"Evaluation of {scored} on {', '.join(root.name for root in settings.roots)}"


def planned_inferer(job: ApplyingJob) -> Any:
    """For an ensemble, a list with each member's."""
    inferers = [member.inferer(job.settings) for member in job.task.members] if job.task else [None]
    return inferers if len(inferers) > 1 else inferers[0]


def _subset(cohort: Cohort, subset: str, trained: TrainedModel | None) -> Cohort:
    if trained is None or not trained.folder.split.is_file():
        raise UserError("subset needs a run's split.json: give the run's folder as model.")
    split = read_json(trained.folder.split)
    names = set(split.get(subset, []) if isinstance(split, dict) else [])
    if not names:
        raise UserError(f"subset: {trained.folder.split} lists no {subset} cases.")
    if missing := sorted(names - {case.name for case in cohort.cases}):
        raise UserError(listing(f"dataset_dir lacks these {subset} cases of the run:", missing))
    return replace(cohort, cases=tuple(case for case in cohort.cases if case.name in names))
