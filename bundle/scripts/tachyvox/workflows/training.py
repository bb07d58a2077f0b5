"""The training command: the stages of train.yaml, the trainer, the final validation, and the run's files."""

import logging
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import monai
import torch
from ignite.engine import Events
from torch import nn

from tachyvox.case import Case, Cohort, Item
from tachyvox.data.datasets import Cache
from tachyvox.data.loading import EvalLoader
from tachyvox.data.sampling import Weigh
from tachyvox.data.split import Split
from tachyvox.draws import digest
from tachyvox.engine.checkpointer import publish
from tachyvox.engine.evaluator import Loop, LoopOutput, Results, SupervisedEvaluator
from tachyvox.engine.handlers import ProgressBar
from tachyvox.engine.notes import sparing_results
from tachyvox.engine.optimizer import parameter_groups
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.errors import UserError, counted
from tachyvox.models.trust import signature
from tachyvox.networks.pretrained import load_encoder, read_pretrained
from tachyvox.outputs import Outputs
from tachyvox.plan import Plan
from tachyvox.planning.fingerprint import Fingerprint
from tachyvox.quality.calibration import Calibration, weights_digest, write_calibrations
from tachyvox.records import convert, to_plain
from tachyvox.runs import resuming
from tachyvox.runs.folder import Checkpoint, Limits, Progress, RunFolder, RunRecord, load_tensors
from tachyvox.system.atomic import write_json
from tachyvox.system.logs import write_log_to
from tachyvox.system.redaction import without_secrets
from tachyvox.tasks.base import Task
from tachyvox.workflows.calibrating import affordable_passes, calibration_of, study_loop
from tachyvox.workflows.config import Nodes
from tachyvox.workflows.leakage import inherited_from, training_image
from tachyvox.workflows.loops import Score, final_validation_loop, tuning_loop
from tachyvox.workflows.provenance import provenance
from tachyvox.workflows.run_report import announce_plan, announce_result, write_run_report
from tachyvox.workflows.runner import MEMORY_SIGNS, running
from tachyvox.workflows.stages import RunContext, Start

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validated:
    """The validation of the weights that a run keeps."""

    task: Task  # with what it has tuned, and in the end its calibration
    scores: dict[str, float | None]
    cases: int
    output: LoopOutput | None  # on rank zero


def train() -> dict[str, Any]:
    """Trains, or continues a run, and returns its result. Nothing is written before the trainer is built."""
    with running() as node, ExitStack() as stack:
        run: RunContext = node("setup::run")
        stack.callback(run.lock.release)
        task, split, limits = (node(f"setup::{stage}") for stage in ("task", "split", "limits"))
        group, folder = run.group, run.folder
        if run.earlier and run.earlier.result.get("limits") == limits.to_plain():
            return group.on_rank_zero(lambda: _finished_result(run, task))
        trainer = build_trainer(node)
        record = _record(run, task.plan, node("setup::fingerprint"), split, node("setup::cache"))
        group.on_rank_zero(lambda: _write_start(run, record, task.plan, split, node("setup::start").checkpoint))
        write_log_to(folder.log)

        validator = node("validate::evaluator")
        best = _keep_best_validation(trainer, validator)
        trainer.run()

        weights = group.on_rank_zero(lambda: load_tensors(folder.weights))
        trainer.network.load_plain_state(weights)
        validated = _validate_best(trainer, validator, best, task, node("setup::cohort"), split, run)
        validated = _calibrated(validated, weights, trainer, node)
        record = replace(record, result=_result(validated, trainer.progress, limits))
        logger.info("Process %d has finished.", group.rank)
        group.barrier()  # so that the best score is the last line
        group.on_rank_zero(lambda: _write_end(folder, record, split, validated, trainer))
        return dict(record.result)


def build_trainer(node: Nodes) -> SupervisedTrainer:
    """Runs the stages that are left, and builds the network, the datasets and the trainer."""
    run: RunContext = node("setup::run")
    task, split, _ = node("setup::task"), node("setup::split"), node("setup::start")
    run.group.on_rank_zero(lambda: announce_plan(task, split))
    for stage in ("memory", "items", "cache"):
        node(f"setup::{stage}")
    torch.manual_seed(run.settings.seed)  # for a network of the user's
    _refuse_other_preprocessing(node, run, task)
    node.build_overrides(run.request)
    if not run.earlier and getattr(node("loss"), "reduction", None) == "sum":
        raise UserError("The loss has reduction sum, which would depend on the number of processes. Use mean.")
    trainer = node("train::trainer")
    if run.request.overrides.keys() & {"loss", "loss::_target_"} and "from_python" not in str(run.request.overrides):
        trainer.loss_function = partial(_blaming_the_override, trainer.loss_function)
    return trainer


def planned_network(task: Task, seed: int, **_changes: Any) -> nn.Module:
    """Returns the plan's network with seeded weights. Further arguments are overrides, which the plan has already."""
    torch.manual_seed(seed)
    return task.network()


def with_first_weights(network: nn.Module, task: Task, run: RunContext, start: Start) -> nn.Module:
    """Loads the weights of the model to fine-tune, or of a pretrained encoder unless a checkpoint brings its own."""
    if (name := task.plan.training.pretrained) and not (run.base or start.checkpoint):
        return load_encoder(network, run.group.on_rank_zero(lambda: read_pretrained(name)))
    if run.base is None:
        return network
    same_classes = run.base.task.classes == task.classes
    if run.group.is_rank_zero:
        head = "" if same_classes else ", with a new last layer for the other classes"
        logger.info("Fine-tuning %s%s.", run.base.name, head)
    return run.base.load_into(network, frozenset() if same_classes else run.base.last_layer())


def planned_loss(task: Task) -> nn.Module:
    """Returns the task's loss."""
    return task.loss()


def planned_groups(network: nn.Module, plan: Plan) -> list[dict[str, Any]]:
    """Returns the network's weights in groups, of which one is Muon's if the plan says so."""
    return parameter_groups(network, plan.training.optimizer == "muon")


def case_weights(task: Task, items: Sequence[Item], balance_by: str | None) -> Weigh | None:
    """Returns what weighs the items for the sampler; None if all are drawn equally often."""
    return task.weigh(items, balance_by) if balance_by else None


def _blaming_the_override(loss: Callable, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    try:
        return loss(output, target)
    except (AssertionError, ValueError, RuntimeError, TypeError) as error:
        if any(sign in str(error).lower() for sign in MEMORY_SIGNS):
            raise
        shapes = f"an output of the shape {tuple(output.shape)}, and a float target of {tuple(target.shape)}"
        raise UserError(f"The override of loss fails on {shapes}: {error}") from error


def _refuse_other_preprocessing(node: Nodes, run: RunContext, task: Task) -> None:
    for side in ("train", "validate") if not run.earlier else ():
        ids = ("train::preprocessing", f"{side}::preprocessing", f"{side}::dataset")
        is_touched = any(id.startswith(ids) for id in run.request.overrides)
        if is_touched and repr(node(f"{side}::dataset::transform")) != task.preprocessing_key:
            raise UserError(
                f"The override of {side}'s preprocessing would not reach inference, which follows the plan. Edit a "
                "copy of a run's plan.yaml instead, and give it as --plan. To augment, use train#transforms."
            )


def _keep_best_validation(trainer: SupervisedTrainer, validator: SupervisedEvaluator) -> dict[int, LoopOutput | None]:
    """Returns a dict that will hold the best epoch's validation under its number, if this session sees that epoch."""
    best: dict[int, LoopOutput | None] = {}

    def keep_if_best() -> None:
        if trainer.progress.best_epoch == trainer.progress.epochs == validator.state.epoch:
            best.clear()
            best[validator.state.epoch] = validator.latest

    trainer.add_event_handler(Events.EPOCH_COMPLETED, keep_if_best)
    return best


def _validate_best(
    trainer: SupervisedTrainer,
    validator: SupervisedEvaluator,
    best: Mapping[int, LoopOutput | None],
    task: Task,
    cohort: Cohort,
    split: Split,
    run: RunContext,
) -> Validated:
    """Lets the task tune its post-processing, and scores the best weights."""
    group, epoch = run.group, trainer.progress.best_epoch or 1
    row = trainer.progress.history[epoch - 1]
    scores = {name.removeprefix("val_"): value for name, value in row.items() if name.startswith("val_")}
    task = type(task)(task.plan, None, cohort.info)
    of_epoch = Validated(task, scores, len({item.case.name for item in validator.loop.items}), best.get(epoch))
    if not split.validation:
        return of_epoch

    def predict(cases: Sequence[Case], measure: Score) -> Results:
        evaluator = _evaluate(tuning_loop(task, cases, measure), task, trainer, run)
        return group.on_rank_zero(lambda: cast(LoopOutput, evaluator.latest).results)

    try:
        cases = cohort.named(split.validation)
        tuned = task.tune(predict, cohort.named(split.train), cases, group)
        task = type(task)(replace(task.plan, tuned=tuned), None, cohort.info)
        if task.validates_on_own_grid:
            final = _evaluate(final_validation_loop(task, cases), task, trainer, run)
            scores = {name: None if math.isnan(one) else one for name, one in final.state.metrics.items()}
            return Validated(task, scores, len(cases), final.latest)
        if epoch not in best:  # the run was stopped and continued since then
            validator.run(epoch)
            return replace(of_epoch, task=task, output=validator.latest)
    except UserError as error:  # which all processes raise together
        logger.warning("The best weights could not be validated again, so the score is their epoch's: %s", error)
    return replace(of_epoch, task=task)


def _calibrated(
    validated: Validated, weights: Mapping[str, torch.Tensor], trainer: SupervisedTrainer, node: Nodes
) -> Validated:
    """Returns the validation with a task that has its calibration, on rank zero."""
    task, run, cohort, split = validated.task, node("setup::run"), node("setup::cohort"), node("setup::split")
    studied = None
    try:
        if task.studies_scans:
            passes = affordable_passes(task, node("setup::items").train, trainer.progress.steps)
            studied = _evaluate(study_loop(task, cohort.named(split.train), passes), task, trainer, run).latest
    except UserError as error:
        logger.warning("The model could not be calibrated, so it will hold back no scan of the wrong kind: %s", error)
        return validated
    if not run.group.is_rank_zero:
        return validated
    observed = validated.output.notes.observed if validated.output else {}
    with sparing_results("The calibration, without which no scan is held back,"):
        calibration = calibration_of(task, weights_digest(weights), studied.results if studied else [], observed)
        calibration = convert(to_plain(calibration), Calibration, "The calibration")  # as its readers will check it
        return replace(validated, task=type(task)(task.plan, None, cohort.info, calibration))
    return validated


def _evaluate(loop: Loop, task: Task, trainer: SupervisedTrainer, run: RunContext) -> SupervisedEvaluator:
    group, dataset = run.group, monai.data.Dataset(loop.items, loop.load)
    sampler = monai.data.DistributedSampler(dataset, num_replicas=group.size, rank=group.rank, shuffle=False)
    loader = EvalLoader(dataset, sampler, group, run.settings.num_workers)
    evaluator = SupervisedEvaluator(
        group.device, loader, trainer.network, loop, group, task.inferer(), [ProgressBar()], run.settings.amp
    )
    evaluator.run()
    return evaluator


def _result(validated: Validated, progress: Progress, limits: Limits) -> dict[str, Any]:
    return {
        "best_epoch": progress.best_epoch,
        "best_score": validated.scores.get(limits.key_metric),
        "scores": validated.scores,
        "scored_cases": validated.cases,
        "epochs": progress.epochs,
        "steps": progress.steps,
        "limits": limits.to_plain(),
    }


def _finished_result(run: RunContext, task: Task) -> dict[str, Any]:
    result = cast(RunRecord, run.earlier).result
    logger.info("This run has already finished, so nothing was changed. Raise epochs to extend it.")
    announce_result(result, task.key_metric, run.folder.weights)
    return result


def _record(run: RunContext, plan: Plan, fingerprint: Fingerprint, split: Split, cache: Cache) -> RunRecord:
    cohort, stats, earlier, group = fingerprint.cohort, fingerprint.stats, run.earlier, run.group
    hashes = {name: stats[name].content_hash for name in (*split.train, *split.validation)}
    inherited = group.on_rank_zero(lambda: inherited_from(run.base.folder) if run.base else {})
    return RunRecord(
        settings=run.request.settings.given(free=False),
        overrides=without_secrets(run.request.overrides),
        plan=resuming.plan_hash(plan),
        cases=hashes,
        cache=cache.choice,
        fine_tuned_from=run.base_hash,
        result={},
        data_fingerprint=digest(sorted(hashes.values())),
        sittings=[*(earlier.sittings if earlier else ()), provenance("train", run.request, group)],
        images={case.name: training_image(case, stats[case.name]) for case in cohort.named(split.train)},
        inherited={**(earlier.inherited if earlier else {}), **inherited},
        left_out={**cohort.left_out, **split.left_out},
        signature=group.on_rank_zero(lambda: signature(plan)),
    )


def _write_start(run: RunContext, record: RunRecord, plan: Plan, split: Split, checkpoint: Checkpoint | None) -> None:
    folder = run.folder
    folder.remove_partial_files()
    Outputs(folder.path, "train").remove([folder.report.name])  # it tells of weights that may be replaced
    if run.settings.plan == folder.plan and not folder.record.exists():
        shutil.copyfile(folder.plan, folder.path / resuming.GIVEN_PLAN)
    folder.write_record(record)
    folder.write_plan(plan)
    write_json(folder.split, split.to_json())
    if checkpoint:
        publish(checkpoint, folder)


def _write_end(
    folder: RunFolder, record: RunRecord, split: Split, validated: Validated, trainer: SupervisedTrainer
) -> None:
    task, limits = validated.task, trainer.limits
    if task.plan.tuned:
        folder.write_plan(task.plan)
        logger.info("Chosen on the validation cases: %s.", task.describe_tuned())
    if task.calibration:
        write_calibrations(folder.calibration, [task.calibration])
        if words := task.describe_calibration():
            logger.info("Calibrated: %s.", words)
    write_run_report(folder, task, split, record, trainer.progress, validated.output)
    folder.write_record(record)  # last: a run whose record has a result is never touched again
    for shortcoming in task.shortcomings(validated.scores):
        logger.warning("%s", shortcoming)
    if limits.patience and limits.out_of_patience(trainer.progress):
        logger.info("Stopped early: %s brought no better score.", counted(limits.patience, "epoch"))
    announce_result(record.result, task.key_metric, folder.weights)
