"""What training gathers before its first step: cases, survey, split, plan and cache, new or from an earlier sitting."""

import logging
from dataclasses import replace
from typing import Any

import torch
from monai.bundle import ConfigParser
from torch import nn

from tachyvox.atomic import write_json
from tachyvox.data.caching import choose_cache, discard_unused, open_store
from tachyvox.data.split import hold_out
from tachyvox.data.store import Store
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.engine.checkpointer import publish
from tachyvox.engine.progress import Limits
from tachyvox.engine.run_folder import Checkpoint, RunFolder, RunRecord, read_plan
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.errors import UserError, listing
from tachyvox.logs import write_log_to
from tachyvox.networks.pretrained import load_encoder, read_pretrained
from tachyvox.plan import Plan
from tachyvox.planning.brief import Brief, device_kind
from tachyvox.planning.survey import survey, twins
from tachyvox.planning.traits import trait_ranges
from tachyvox.records import to_plain
from tachyvox.tasks import task_named
from tachyvox.workflows import continuation
from tachyvox.workflows.announcements import announce_plan, announce_result
from tachyvox.workflows.cases import collect, layout_defaults
from tachyvox.workflows.config import Request, calling
from tachyvox.workflows.leakage import training_image
from tachyvox.workflows.provenance import provenance, without_secrets
from tachyvox.workflows.run_report import RunReport
from tachyvox.workflows.splitting import choose_split, spread
from tachyvox.workflows.trained import model_to_fine_tune

logger = logging.getLogger(__name__)


class TrainingJob:
    """The lead process decides and writes; the others are told. Nothing is written before `run`."""

    def __init__(self, request: Request, group: Group) -> None:
        self.group, self._request = group, request
        self.folder = RunFolder(request.settings.output)
        self._claim = continuation.Claim(self.folder.path)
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

    def initialized(self, network: nn.Module) -> nn.Module:
        """With the weights of the model to fine-tune or of a pretrained encoder, unless a checkpoint brings its own."""
        if (name := self.plan.training.pretrained) and not (self._base or self.checkpoint):
            return load_encoder(network, self.group.by_lead(lambda: read_pretrained(name)))
        if self._base is None:
            return network
        same_classes = self._base.task.classes() == self.task.classes()
        if self.group.is_lead:
            head = "" if same_classes else ", with a new last layer for the other classes"
            logger.info("Fine-tuning %s%s.", self._base.folder.path, head)
        return self._base.load_into(network, frozenset() if same_classes else self._base.last_layer())

    def run(self, trainer: SupervisedTrainer) -> None:
        self._sitting = provenance("train", self._request, self.group)
        self.group.by_lead(self._write_start)
        write_log_to(self.folder.log)
        report = RunReport(trainer, _validator(), self.folder)
        trainer.run()
        report.catch_up()
        progress = trainer.progress
        scores = progress.history[(progress.best_epoch or 1) - 1]
        self.result = {
            "best_epoch": progress.best_epoch,
            "best_score": progress.best_score,
            "scores": {name.removeprefix("val_"): value for name, value in scores.items() if name.startswith("val_")},
            "epochs": progress.epochs,
            "steps": progress.steps,
            "limits": to_plain(self.limits),
        }
        logger.info("Process %d has finished.", self.group.rank)
        self.group.barrier()  # so that the best score is the last line
        self.group.by_lead(lambda: self._write_end(report, trainer.limits.out_of_patience(progress)))

    def close(self) -> None:
        self._claim.release()

    def _gather(self) -> None:
        given, group = self._request.settings, self.group
        self._given_plan = read_plan(given.plan) if given.plan else None
        self._base = model_to_fine_tune(given)
        self._base_fingerprint = self._base.fingerprint if self._base else None
        self.settings = settings = given.inheriting(self._given_plan.defaults) if self._given_plan else given
        self._collection = collection = collect(given, settings, True, group)
        kind = task_named(collection.task)
        cases, test = hold_out(collection.cases, settings.hold_out) if settings.hold_out else (collection.cases, [])
        self._earlier = group.by_lead(self._find_earlier_run)

        store = open_store(settings)
        self._findings = survey(collection.cases, kind.surveyor(collection.declared, store), store, group)
        self.split = group.by_lead(lambda: choose_split(collection, cases, test, twins(self._findings), settings))
        self.plan = group.by_lead(self._make_plan)
        self.task = task = kind(self.plan)
        training = self.plan.training
        self.limits = Limits(
            training.steps_per_epoch,
            task.key_score,
            training.epochs,
            training.max_minutes,
            settings.patience,
            settings.min_improvement,
        )
        self.result, self.checkpoint = group.by_lead(self._read_earlier_state)
        if self.result is None:
            self._gather_samples(store)
            torch.manual_seed(settings.seed)  # for a network of the user's, which the config builds next

    def _gather_samples(self, store: Store | None) -> None:
        task, settings = self.task, self.settings
        by_name = {case.name: case for case in self._collection.cases}
        validated = spread(self.split.validation, self.plan.training.validation_cases)
        self.train_items = task.items([by_name[name] for name in self.split.train], self._findings, training=True)
        self.validation_items = task.items([by_name[name] for name in validated], self._findings, training=False)
        if not self.train_items:
            raise UserError("No training case is left to draw samples from.")
        self.preparation = task.preparation(store)
        self.weigh = task.weigh(self.train_items, settings.balance_by) if settings.balance_by else None
        self.cut = task.cut(self.train_items, settings.balance_by)
        items, earlier = self.train_items + self.validation_items, self._earlier.cache if self._earlier else None
        self.cache = choose_cache(settings, items, self.preparation, store, self.group, task.worth_caching, earlier)
        discard_unused(self.cache, self._findings.values(), items)

    def _find_earlier_run(self) -> RunRecord | None:
        """A finished run is only looked at. What can be refused without a survey is refused here."""
        if not (self.folder.record.exists() and self.folder.read_record().result):
            self._claim.take()
        earlier = continuation.earlier_run(self.folder, self.settings.plan)
        if earlier is not None:
            continuation.require_same_command(self.folder, earlier, self._request, self._base_fingerprint)
        return earlier

    def _make_plan(self) -> Plan:
        if notes := [note for found in self._findings.values() for note in found.notes]:
            logger.warning(listing("The survey noticed:", notes))
        train, validation = (
            {name: self._findings[name] for name in names} for names in (self.split.train, self.split.validation)
        )
        base = self._base.plan if self._base else None
        for other in (base, self._given_plan):
            if other and other.task != self._collection.task:
                raise UserError(
                    f"The given plan or model is for {other.task}, but the data is for {self._collection.task}."
                )
        brief = Brief(
            self.settings,
            self._collection.declared,
            train,
            validation,
            device_kind(self.group.device),
            self.group.size,
            base,
            self._request.network,
        )
        kind = task_named(self._collection.task)
        plan = self._given_plan or (read_plan(self.folder.plan) if self._earlier else kind.make_plan(brief))
        traits = trait_ranges(found.traits for found in (*train.values(), *validation.values()))
        plan = replace(plan, network=brief.overridden(plan.network), defaults=self._defaults(plan), traits=traits)
        plan = continuation.with_schedule(plan, self.settings)
        if self._earlier:
            continuation.require_same_work(self.folder, self._earlier, self._fingerprints(), self.split, plan)
        kind(plan).check(brief)
        return plan

    def _defaults(self, plan: Plan) -> dict[str, Any]:
        kept = self._request.settings.inheriting(plan.defaults).given(kept=True)
        return {**kept, **layout_defaults(self._collection, self.settings)}

    def _read_earlier_state(self) -> tuple[dict[str, Any] | None, Checkpoint | None]:
        if self._earlier and self._earlier.result.get("limits") == to_plain(self.limits):
            logger.info("This run has already finished, so nothing was changed. Raise epochs to extend it.")
            announce_result(self._earlier.result, self.task.key_score, self.folder.weights)
            return self._earlier.result, None
        self._claim.take()
        checkpoint = self.folder.read_checkpoint() if self._earlier else None
        if checkpoint:
            logger.info("Continuing the run from step %d.", checkpoint.progress.steps)
        announce_plan(self.task, self.split)
        return None, checkpoint

    def _fingerprints(self) -> dict[str, str]:
        return {name: self._findings[name].fingerprint for name in (*self.split.train, *self.split.validation)}

    def _record(self) -> RunRecord:
        earlier, trained_on = self._earlier.sittings if self._earlier else [], set(self.split.train)
        return RunRecord(
            settings=self._request.settings.given(free=False),
            overrides=without_secrets(self._request.overrides),
            plan=continuation.plan_fingerprint(self.plan),
            cases=self._fingerprints(),
            cache=self.cache.choice,
            fine_tuned_from=self._base_fingerprint,
            result=self.result or {},
            data_fingerprint=digest(sorted(self._fingerprints().values())),
            sittings=[*earlier, self._sitting],
            images={
                case.name: training_image(case, self._findings[case.name])
                for case in self._collection.cases
                if case.name in trained_on
            },
        )

    def _write_start(self) -> None:
        self.folder.remove_partial_files()
        if self._earlier:
            self.folder.report.unlink(missing_ok=True)  # it tells of weights that may be replaced now
        self.folder.write_record(self._record())
        self.folder.write_plan(self.plan)
        write_json(self.folder.split, self.split.to_json())
        if self.checkpoint:
            publish(self.checkpoint, self.folder)

    def _write_end(self, report: RunReport, stopped_early: bool) -> None:
        record = self._record()
        report.write(self.task, self.split, record)  # first: a run whose record has a result is never touched again
        self.folder.write_record(record)
        if stopped_early:
            logger.info("Stopped early: %d epoch(s) brought no better score.", self.limits.patience)
        announce_result(self.result or {}, self.task.key_score, self.folder.weights)


def _validator() -> Any:
    parser = calling(ConfigParser)
    assert parser is not None, "only a MONAI config can run a job"
    return parser.get_parsed_content("validate::evaluator")


def seeded_network(job: TrainingJob, **_changes: Any) -> nn.Module:
    """Further arguments change the plan's; `job` has already taken them into its plan."""
    torch.manual_seed(job.settings.seed)
    return job.task.network()


def planned_loss(job: TrainingJob) -> nn.Module:
    return job.task.loss()
