"""What training gathers for its nodes, new or from an earlier sitting, and what it writes around its steps."""

import logging
import shutil
from typing import Any

import torch
from torch import nn

from tachyvox.data.caching import choose_cache, discard_unused
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.engine.checkpointer import publish
from tachyvox.engine.optimizer import parameter_groups
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.errors import UserError
from tachyvox.models.trust import is_own, require_modest, signature
from tachyvox.networks.pretrained import load_encoder, read_pretrained
from tachyvox.outputs import FolderLock, Outputs
from tachyvox.plan import Plan
from tachyvox.report.page import is_our_page
from tachyvox.runs.folder import Checkpoint, RunFolder, RunRecord, read_plan
from tachyvox.runs.progress import Limits, Progress
from tachyvox.system.atomic import write_json
from tachyvox.system.logs import write_log_to
from tachyvox.system.redaction import without_secrets
from tachyvox.tasks.base import Task
from tachyvox.tasks.fitting import plan_memory
from tachyvox.workflows import continuation
from tachyvox.workflows.announcements import announce_plan, announce_result
from tachyvox.workflows.config import Request, built_node
from tachyvox.workflows.final_validation import FinalValidation, Validated
from tachyvox.workflows.groundwork import Groundwork
from tachyvox.workflows.leakage import inherited_from, training_image
from tachyvox.workflows.provenance import provenance
from tachyvox.workflows.run_report import write_run_report

logger = logging.getLogger(__name__)

LEAST_CHOOSING_CASES = 5


class TrainingJob:
    """The lead process decides and writes; the others are told. Nothing is written before `run`."""

    task: Task
    limits: Limits

    def __init__(self, request: Request, group: Group) -> None:
        self.group, self._request = group, request
        self.folder = RunFolder(request.settings.output)
        self._lock = FolderLock(self.folder.path)
        self.result: dict[str, Any] | None = None
        self.checkpoint: Checkpoint | None = None
        try:
            self._gather()
        except BaseException:
            self.close()
            raise

    @property
    def epochs_done(self) -> int:
        return self.checkpoint.progress.epochs if self.checkpoint else 0

    @property
    def may_defer_preparation(self) -> bool:
        """Not when the clock sets the schedule: preparing would then use up the time for training."""
        return self.limits.max_minutes is None

    @property
    def keeps_last(self) -> bool:
        """Whether each epoch scores too small a part of the validation cases to tell which epoch is best."""
        scored = len(self.validation_items)
        return scored < min(LEAST_CHOOSING_CASES, len(self.split.validation)) and self.limits.patience is None

    def initialized(self, network: nn.Module) -> nn.Module:
        """With the weights of the model to fine-tune or of a pretrained encoder, unless a checkpoint brings its own."""
        if (name := self.plan.training.pretrained) and not (self._base or self.checkpoint):
            return load_encoder(network, self.group.on_rank_zero(lambda: read_pretrained(name)))
        if self._base is None:
            return network
        same_classes = self._base.task.classes() == self.task.classes()
        if self.group.is_rank_zero:
            head = "" if same_classes else ", with a new last layer for the other classes"
            logger.info("Fine-tuning %s%s.", self._base.name, head)
        return self._base.load_into(network, frozenset() if same_classes else self._base.last_layer())

    def check_nodes(self) -> None:
        """Refuses an override of the preprocessing, which inference would know nothing of."""
        for side in ("train", "validate") if not self._earlier else ():
            if not self._request.overrides.keys() & {
                "train::preprocessing",
                f"{side}::preprocessing",
                f"{side}::dataset",
            }:
                continue
            if repr(built_node(f"{side}::dataset::transform")) != repr(self.preprocess):
                raise UserError(
                    f"The override of {side}'s preprocessing would not reach inference, which follows the plan. "
                    "Edit a copy of a run's plan.yaml instead, and give it as --plan."
                )

    def run(self, trainer: SupervisedTrainer) -> None:
        self._session = provenance("train", self._request, self.group)
        self.group.on_rank_zero(self._write_start)
        write_log_to(self.folder.log)
        final = FinalValidation(trainer, built_node("validate::evaluator"), self.folder)
        trainer.run()
        self.task, validated = final.run(self.task, self._work.cohort, self.split, self.settings)
        progress = trainer.progress
        self.result = {
            "best_epoch": progress.best_epoch,
            "best_score": validated.scores.get(self.task.key_metric),
            "scores": validated.scores,
            "scored_cases": len(validated.procedure.items),
            "epochs": progress.epochs,
            "steps": progress.steps,
            "limits": self.limits.to_plain(),
        }
        logger.info("Process %d has finished.", self.group.rank)
        self.group.barrier()  # so that the best score is the last line
        self.group.on_rank_zero(lambda: self._write_end(progress, validated))

    def close(self) -> None:
        self._lock.release()

    def _gather(self) -> None:
        group = self.group
        self._earlier, earlier_plan = group.on_rank_zero(self._find_earlier_run)
        self._work = work = Groundwork(self._request, group, earlier_plan, is_vetted=self.folder.is_fold)
        self.settings, self._base = work.settings, work.base
        self._base_hash = self._base.content_hash if self._base else None
        if self._earlier is not None:
            continuation.require_same_command(self.folder, self._earlier, self._request, self._base_hash)
        self._inherited = group.on_rank_zero(lambda: inherited_from(self._base.folder) if self._base else {})
        work.survey()
        work.require_usable()
        if earlier := self._earlier:
            given = self._request.settings
            work.split = group.on_rank_zero(lambda: continuation.stored_split(self.folder, earlier, work.cohort, given))
            work.left_out |= earlier.left_out
        else:
            work.choose_split()
            if self.settings.patience and not work.split.validation:
                raise UserError("patience can have no effect, as no case is validated on. Leave it out.")
        self.split, self.plan = work.split, group.on_rank_zero(self._make_plan)
        self.task = task = work.kind(self.plan)
        training = self.plan.training
        self.limits = Limits(
            training.steps_per_epoch,
            task.key_metric,
            training.epochs,
            training.max_minutes,
            self.settings.patience,
            self.settings.min_improvement,
        )
        self.result, self.checkpoint = group.on_rank_zero(self._read_earlier_state)
        if self.result is None:
            self.memory = group.on_rank_zero(lambda: plan_memory(task, work.planner_input(), group.hardware))
            self._gather_samples()
            torch.manual_seed(self.settings.seed)  # for a network of the user's, which the config builds next

    def _gather_samples(self) -> None:
        task, settings, disk = self.task, self.settings, self._work.disk
        self.train_items, self.validation_items = self._work.items(task)
        self.preprocess = task.preprocess(disk)
        self.weigh = task.weigh(self.train_items, settings.balance_by) if settings.balance_by else None
        self.cut = task.cut(self.train_items, settings.balance_by)
        items, earlier = self.train_items + self.validation_items, self._earlier.cache if self._earlier else None
        self.cache = choose_cache(settings, items, self.preprocess, disk, self.group, task.worth_caching, earlier)
        discard_unused(self.cache, self._work.stats.values(), items)

    def _find_earlier_run(self) -> tuple[RunRecord | None, Plan | None]:
        """A finished run is only looked at."""
        if not (self.folder.record.exists() and self.folder.read_record().result):
            self._lock.take()
        earlier = continuation.earlier_run(self.folder, self._request.settings.plan)
        return earlier, read_plan(self.folder.plan) if earlier else None

    def _make_plan(self) -> Plan:
        work = self._work
        plan = work.make_plan()
        if self._earlier:
            continuation.require_same_work(self.folder, self._earlier, work.hashes(), plan)
            if not (self._names_the_network(plan) or self.settings.trust or is_own(self.folder, plan)):
                require_modest(plan, str(self.folder.path))  # the folder may be a stranger's
        work.kind(plan).check(work.planner_input())
        return plan

    def _names_the_network(self, plan: Plan) -> bool:
        """Whether the command itself asks for the plan's network."""
        given = self._work.given_plan or (self._base and self._base.plan)
        asked = (
            self._request.network if self._request.network and self._request.network.name else given and given.network
        )
        if not asked:
            return False
        return asked.name == plan.network.name and all(
            asked.arguments.get(name) == value
            for name, value in plan.network.arguments.items()
            if isinstance(value, str | dict | list)
        )

    def _read_earlier_state(self) -> tuple[dict[str, Any] | None, Checkpoint | None]:
        if self._earlier and self._earlier.result.get("limits") == self.limits.to_plain():
            logger.info("This run has already finished, so nothing was changed. Raise epochs to extend it.")
            announce_result(self._earlier.result, self.task.key_metric, self.folder.weights)
            return self._earlier.result, None
        self._lock.take()
        outputs = Outputs(self.folder.path, "train")
        if self._earlier and not outputs.has_ledger and is_our_page(self.folder.report):
            outputs.adopt([self.folder.report.name])
        outputs.require_free([self.folder.report.name])
        checkpoint = self.folder.read_checkpoint() if self._earlier else None
        if checkpoint and self._earlier and self._earlier.result:
            continuation.require_own_history(self.folder, checkpoint)
        if checkpoint:
            logger.info("Continuing the run from step %d.", checkpoint.progress.steps)
        announce_plan(self.task, self.split)
        return None, checkpoint

    def _record(self) -> RunRecord:
        earlier, trained_on = self._earlier.sittings if self._earlier else [], set(self.split.train)
        return RunRecord(
            settings=self._request.settings.given(free=False),
            overrides=without_secrets(self._request.overrides),
            plan=continuation.plan_hash(self.plan),
            cases=self._work.hashes(),
            cache=self.cache.choice,
            fine_tuned_from=self._base_hash,
            result=self.result or {},
            data_fingerprint=digest(sorted(self._work.hashes().values())),
            sittings=[*earlier, self._session],
            images={
                case.name: training_image(case, self._work.stats[case.name])
                for case in self._work.cohort.cases
                if case.name in trained_on
            },
            inherited={**(self._earlier.inherited if self._earlier else {}), **self._inherited},
            left_out=self._work.left_out,
            signature=signature(self.plan),
        )

    def _write_start(self) -> None:
        self.folder.remove_partial_files()
        Outputs(self.folder.path, "train").remove([self.folder.report.name])  # it tells of weights that may be replaced
        if self.settings.plan == self.folder.plan and not self.folder.record.exists():
            shutil.copyfile(self.folder.plan, self.folder.path / continuation.GIVEN_PLAN)
        self.folder.write_record(self._record())
        self.folder.write_plan(self.plan)
        write_json(self.folder.split, self.split.to_json())
        if self.checkpoint:
            publish(self.checkpoint, self.folder)

    def _write_end(self, progress: Progress, validated: Validated) -> None:
        record = self._record()
        if self.task.plan.tuned:
            self.folder.write_plan(self.task.plan)
            logger.info("Chosen on the validation cases: %s.", self.task.tuned_in_words())
        write_run_report(self.folder, self.task, self.split, record, progress, validated)
        self.folder.write_record(record)  # last: a run whose record has a result is never touched again
        for shortcoming in self.task.shortcomings(record.result["scores"]):
            logger.warning("%s", shortcoming)
        if self.limits.out_of_patience(progress):
            logger.info("Stopped early: %d epoch(s) brought no better score.", self.limits.patience)
        announce_result(self.result or {}, self.task.key_metric, self.folder.weights)


def seeded_network(job: TrainingJob, **_changes: Any) -> nn.Module:
    """Further arguments change the plan's; `job` has already taken them into its plan."""
    torch.manual_seed(job.settings.seed)
    return job.task.network()


def planned_groups(job: TrainingJob, network: nn.Module) -> list[dict[str, Any]]:
    return parameter_groups(network, job.plan.training.optimizer == "muon")


def planned_loss(job: TrainingJob) -> nn.Module:
    return job.task.loss()
