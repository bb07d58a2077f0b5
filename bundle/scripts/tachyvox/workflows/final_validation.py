"""After training: lets the task tune its post-processing, and scores the best weights as `evaluate` would."""

import logging
import math
from dataclasses import dataclass, replace

import monai.data
from ignite.engine import Events

from tachyvox.case import Cohort
from tachyvox.data.loading import EvalLoader
from tachyvox.data.split import Split
from tachyvox.engine.evaluator import SupervisedEvaluator, Sweep
from tachyvox.engine.handlers import ProgressBar
from tachyvox.engine.procedure import Procedure, Review
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.errors import UserError
from tachyvox.runs.folder import RunFolder, load_tensors
from tachyvox.settings import Settings
from tachyvox.tasks.base import Assignment, Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validated:
    """The validation of the weights that a run keeps."""

    procedure: Procedure
    sweep: Sweep | None  # in the lead process
    scores: dict[str, float | None]

    def review(self) -> Review | None:
        sweep = self.sweep
        return self.procedure.review(sweep.results, sweep.conclusion) if sweep and sweep.results else None


class FinalValidation:
    """Build it before training, so that it can hold on to the best epoch's validation."""

    def __init__(self, trainer: SupervisedTrainer, validator: SupervisedEvaluator, folder: RunFolder) -> None:
        self._trainer, self._validator, self._folder = trainer, validator, folder
        self._best: tuple[int | None, Sweep | None] = None, None
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._keep_if_best)

    def run(self, task: Task, cohort: Cohort, split: Split, settings: Settings) -> tuple[Task, Validated]:
        """Returns the task with its tuned plan, and its scores. All processes call it."""
        progress, group = self._trainer.progress, self._trainer.group
        row = progress.history[(progress.best_epoch or 1) - 1]
        scores = {name.removeprefix("val_"): value for name, value in row.items() if name.startswith("val_")}
        kept = self._best[1] if self._best[0] == progress.best_epoch else None
        of_epoch = Validated(self._validator.procedure, kept, scores)
        if not split.validation:
            return task, of_epoch
        by_name = {case.name: case for case in cohort.cases}
        cases = tuple(by_name[name] for name in split.validation)
        assignment = Assignment(replace(cohort, cases=cases), settings.inheriting(task.plan.defaults), group)
        try:
            self._trainer.network.load_plain_state(group.on_rank_zero(lambda: load_tensors(self._folder.weights)))
            if tuning := task.tuning(assignment, [by_name[name] for name in split.train]):
                task = type(task)(replace(task.plan, tuned=self._evaluate(tuning, task, settings).state.metrics))
            if final := task.final_validation(assignment):
                evaluator = self._evaluate(final, task, settings)
                scores = {name: None if math.isnan(one) else one for name, one in evaluator.state.metrics.items()}
                return task, Validated(final, evaluator.latest, scores)
            if self._best[0] != progress.best_epoch:  # the run was stopped and continued since then
                self._validator.run(progress.best_epoch or 1)
                return task, replace(of_epoch, sweep=self._validator.latest)
        except UserError as error:  # which all processes raise together
            logger.warning("The best weights could not be validated again, so the score is their epoch's: %s", error)
        return task, of_epoch

    def _evaluate(self, procedure: Procedure, task: Task, settings: Settings) -> SupervisedEvaluator:
        group, network = self._trainer.group, self._trainer.network
        dataset = monai.data.Dataset(procedure.items, procedure.load)
        sampler = monai.data.DistributedSampler(dataset, num_replicas=group.size, rank=group.rank, shuffle=False)
        loader = EvalLoader(dataset, sampler, group, settings.num_workers)
        inferer, handlers = task.inferer(settings), [ProgressBar()]
        evaluator = SupervisedEvaluator(
            group.device, loader, network, procedure, group, inferer, handlers, settings.amp
        )
        evaluator.run()
        return evaluator

    def _keep_if_best(self) -> None:
        progress = self._trainer.progress
        if progress.best_epoch == progress.epochs == self._validator.state.epoch:
            self._best = progress.best_epoch, self._validator.latest
