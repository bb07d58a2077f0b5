"""What inference and evaluation gather before their evaluator runs."""

import logging
from dataclasses import replace
from typing import Any

from tachyvox.atomic import require_writable
from tachyvox.case import Collection
from tachyvox.data.split import require_column
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.engine.evaluator import SupervisedEvaluator
from tachyvox.engine.procedure import Procedure
from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.tasks import task_named
from tachyvox.tasks.protocol import Assignment
from tachyvox.workflows.cases import collect
from tachyvox.workflows.config import Request
from tachyvox.workflows.trained import TrainedModel

logger = logging.getLogger(__name__)


class ApplyingJob:
    procedure: Procedure

    def __init__(self, request: Request, group: Group, trained: TrainedModel | None, labelled: bool) -> None:
        given, self.group = request.settings, group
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
        if self.group.is_lead and self.task and not self.settings.predictions:
            logger.info("Precision: %s.", evaluator.precision)
        evaluator.run()
        self.result = evaluator.state.metrics

    def close(self) -> None:
        pass


class InferenceJob(ApplyingJob):
    def __init__(self, request: Request, group: Group, trained: TrainedModel) -> None:
        super().__init__(request, group, trained, labelled=False)
        origin = digest(trained.fingerprint, self.settings.given(free=False), request.overrides)
        if group.is_lead:
            logger.info("Model: %s", trained.name)
        self.procedure = trained.task.inference(Assignment(self.collection, self.settings, group, origin))


class EvaluationJob(ApplyingJob):
    def __init__(self, request: Request, group: Group, trained: TrainedModel | None) -> None:
        super().__init__(request, group, trained, labelled=True)
        settings = self.settings
        collection = _subset(self.collection, settings.subset, trained) if settings.subset else self.collection
        for column in settings.group_by or ():
            require_column(collection.cases, column)
        require_writable(settings.output)
        assignment = Assignment(collection, settings, group)
        if trained is None or settings.predictions:
            self.procedure = task_named(collection.task).evaluation_of_files(
                assignment, trained.plan if trained else None
            )
        else:
            self.procedure = trained.task.evaluation(assignment)
            if group.is_lead:
                logger.info("Model: %s", trained.name)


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
