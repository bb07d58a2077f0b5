"""What inference and evaluation gather before their evaluator runs."""

import logging
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

from tachyvox.atomic import require_writable
from tachyvox.case import Collection
from tachyvox.data.split import require_column
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.engine.evaluator import SupervisedEvaluator, Sweep
from tachyvox.engine.notes import sparing_results
from tachyvox.engine.procedure import Procedure, Review
from tachyvox.engine.run_folder import CROSSVAL_RECORD, RunFolder
from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.planning.traits import oddities, trait_ranges
from tachyvox.report.blocks import facts
from tachyvox.report.page import Section
from tachyvox.report.score_page import write_score_page
from tachyvox.report.scores import write_summary
from tachyvox.tasks import task_named
from tachyvox.tasks.protocol import Assignment
from tachyvox.workflows.cases import collect
from tachyvox.workflows.config import Request
from tachyvox.workflows.leakage import leak_warning, leaks, seen_by
from tachyvox.workflows.provenance import provenance, provenance_in_words, without_secrets
from tachyvox.workflows.screening import SHEET_CASES, flag_warning, write_contact_sheet, write_flags
from tachyvox.workflows.trained import TrainedModel

logger = logging.getLogger(__name__)


class ApplyingJob(ABC):
    procedure: Procedure
    last_stage: str  # what the procedure's `finish` does

    def __init__(self, request: Request, group: Group, trained: TrainedModel | None, labelled: bool) -> None:
        given, self.group = request.settings, group
        self._request, self._trained, self._start = request, trained, time.perf_counter()
        self.result: dict[str, Any] | None = None
        self.settings = given.inheriting(trained.plan.defaults) if trained else given
        self.task = trained and trained.task
        _ = self.settings.output  # refused before any work if it is not set
        self.collection = collect(given, self.settings, labelled, group, *([trained.task.query] if trained else []))
        if trained and trained.plan.task != self.collection.task:
            baselines = "".join(f" or {name}" for name in task_named(self.collection.task).untrained_models)
            raise UserError(
                f"The model {trained.name} is for {trained.plan.task}, but the data is for "
                f"{self.collection.task}. Give a run{baselines} as --model."
            )

    def run(self, evaluator: SupervisedEvaluator) -> None:
        if self._trained and not self.settings.predictions:
            ranges = trait_ranges(member.plan.traits for member in self._trained.members)
            self.procedure.notes.judge = partial(oddities, ranges)
            if self.group.is_lead:
                logger.info("Precision: %s.", evaluator.precision)
        dataset = evaluator.loader.dataset
        dataset.transform = evaluator.stopwatch.timing("reading", dataset.transform)  # type: ignore[assignment]
        evaluator.run()
        self.result = {**self._conclude(evaluator), "seconds": self._seconds(evaluator.stopwatch.seconds)}

    def close(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _conclude(self, evaluator: SupervisedEvaluator) -> dict[str, Any]:
        """Writes what all tasks have in common, and gives the result in every process."""

    def _seconds(self, stages: dict[str, float]) -> dict[str, float]:
        """Each stage's in the process that spent most on it."""
        own = stages["reading"], stages["network"], stages["finishing"], time.perf_counter() - self._start
        reading, network, finishing, wall = self.group.largest(*own)
        if self.group.is_lead:
            parts = f"reading {reading:.1f} s, network {network:.1f} s, {self.last_stage} {finishing:.1f} s"
            logger.info("Took %.1f s: %s, which overlap.", wall, parts)
        return {"reading": reading, "network": network, self.last_stage: finishing, "wall": wall}


class InferenceJob(ApplyingJob):
    last_stage = "writing"

    def __init__(self, request: Request, group: Group, trained: TrainedModel) -> None:
        super().__init__(request, group, trained, labelled=False)
        origin = digest(trained.fingerprint, self.settings.given(free=False), request.overrides)
        if group.is_lead:
            logger.info("Model: %s", trained.name)
        self.procedure = trained.task.inference(Assignment(self.collection, self.settings, group, origin))
        self.procedure.show(SHEET_CASES if self.settings.contact_sheet else 0)
        self._model_name = without_secrets(trained.name)

    def _conclude(self, evaluator: SupervisedEvaluator) -> dict[str, Any]:
        return self.group.by_lead(lambda: {**evaluator.state.metrics, "flagged": self._screen()})

    def _screen(self) -> dict[str, list[str]]:
        notes, folder = self.procedure.notes, self.settings.output
        write_flags(folder, notes.flags)
        if self.settings.contact_sheet:
            with sparing_results("The contact sheet"):
                write_contact_sheet(folder, notes, len(self.collection.cases), self._model_name)
        return dict(sorted(notes.flags.items()))


class EvaluationJob(ApplyingJob):
    last_stage = "scoring"

    def __init__(self, request: Request, group: Group, trained: TrainedModel | None) -> None:
        super().__init__(request, group, trained, labelled=True)
        settings = self.settings
        collection = _subset(self.collection, settings.subset, trained) if settings.subset else self.collection
        for column in settings.group_by or ():
            require_column(collection.cases, column)
        require_writable(settings.output)
        if (settings.output / CROSSVAL_RECORD).exists():
            raise UserError(f"{settings.output} holds a cross-validation's scores. Choose another output_dir.")
        self._scored = collection
        self._seen = group.by_lead(lambda: seen_by([member.folder for member in trained.members] if trained else []))
        assignment = Assignment(collection, settings, group)
        if trained is None or settings.predictions:
            self.procedure = task_named(collection.task).evaluation_of_files(
                assignment, trained.plan if trained else None
            )
        else:
            self.procedure = trained.task.evaluation(assignment)
            if group.is_lead:
                logger.info("Model: %s", trained.name)

    def _conclude(self, evaluator: SupervisedEvaluator) -> dict[str, Any]:
        traits = self.group.by_lead(lambda: self.procedure.notes.traits)
        leaked = leaks(self._seen, self._scored, traits, self.group)
        made = provenance("evaluate", self._request, self.group)
        return self.group.by_lead(lambda: self._report(evaluator.latest, leaked, made))

    def _report(self, sweep: Sweep | None, leaked: dict[str, str], made: dict[str, Any]) -> dict[str, Any]:
        assert sweep is not None
        summary, flags, folder = sweep.conclusion, sweep.notes.flags, self.settings.output
        warnings = [leak_warning(leaked, len(self._scored.cases))] if leaked else []
        warnings += [flag_warning(flags, f"{len(flags)} case(s) are unlike the training data:")] if flags else []
        for warning in warnings:
            logger.warning(warning)
        if warnings:
            warnings = [*summary.get("warnings", ()), *warnings]
            summary = write_summary(folder, {**summary, "warnings": warnings, "in_training": list(leaked)})
        path = folder / ("scores.html" if RunFolder(folder).record.exists() else "report.html")  # a run has its own
        with sparing_results(str(path)):
            path.unlink(missing_ok=True)  # a page of earlier scores must not outlive them
            review = self.procedure.review(sweep.results, summary) or Review(summary)
            ending = [Section("Provenance", [facts(provenance_in_words(made))])]
            parts = review.cases, sweep.notes.examples, review.sections, ending
            write_score_page(path, folder.absolute().name, self._subtitle(), summary, *parts)
            logger.info("The report is %s", path)
        return summary

    def _subtitle(self) -> str:
        settings, model = self.settings, self._trained and without_secrets(self._trained.name)
        scored = f"the predictions in {settings.predictions}" if settings.predictions else f"the model {model}"
        return f"Evaluation of {scored} on {', '.join(map(str, settings.roots))}"


def planned_inferer(job: ApplyingJob) -> Any:
    """For an ensemble, a list with each member's."""
    inferers = [member.inferer(job.settings) for member in job.task.members] if job.task else [None]
    return inferers if len(inferers) > 1 else inferers[0]


def _subset(collection: Collection, subset: str, trained: TrainedModel | None) -> Collection:
    if trained is None or not trained.folder.split.is_file():
        raise UserError("subset needs a run's split.json: give the run's folder as model.")
    split = read_json(trained.folder.split)
    names = set(split.get(subset, []) if isinstance(split, dict) else [])
    if not names:
        raise UserError(f"subset: {trained.folder.split} lists no {subset} cases.")
    if missing := sorted(names - {case.name for case in collection.cases}):
        raise UserError(listing(f"dataset_dir lacks these {subset} cases of the run:", missing))
    return replace(collection, cases=tuple(case for case in collection.cases if case.name in names))
