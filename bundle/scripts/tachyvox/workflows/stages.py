"""The stages before training, in the order that train.yaml lists them under `setup`.

Each is a function of earlier stages' records, and all processes call it. Rank zero decides; the others are told.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from tachyvox.case import Cohort, Item
from tachyvox.data import datasets
from tachyvox.data.datasets import Cache, open_disk_cache
from tachyvox.data.split import Split, choose_split, hold_out
from tachyvox.distributed import Group
from tachyvox.draws import spread
from tachyvox.errors import UserError, listing, require_all
from tachyvox.left_out import gathering_left_out
from tachyvox.models.trained_model import TrainedModel
from tachyvox.models.trust import is_own, require_modest
from tachyvox.outputs import FolderLock
from tachyvox.plan import Plan
from tachyvox.planning.channels import ImageStats, refuse_other_units
from tachyvox.planning.fingerprint import Fingerprint, refuse_wrong_spacings, trait_ranges
from tachyvox.planning.planner_input import PlannerInput, device_kind
from tachyvox.report.scores import HIGHER
from tachyvox.runs import resuming
from tachyvox.runs.folder import Checkpoint, Limits, RunFolder, RunRecord, read_plan
from tachyvox.settings import Settings, refuse_idle
from tachyvox.tasks import from_plan, task_class
from tachyvox.tasks.base import Preprocess, Task
from tachyvox.tasks.fitting import MemoryUse, fitted_plan, plan_memory
from tachyvox.workflows.cohort import collect, query_for
from tachyvox.workflows.leakage import known_to
from tachyvox.workflows.request import Request
from tachyvox.workflows.trained import model_to_fine_tune

logger = logging.getLogger(__name__)

LEAST_CHOOSING_CASES = 5


@dataclass(frozen=True)
class RunContext:
    """What a training command starts from."""

    request: Request
    group: Group
    settings: Settings  # the request's, with the defaults of a given plan
    given_plan: Plan | None
    base: TrainedModel | None  # the model to fine-tune
    folder: RunFolder
    lock: FolderLock
    told: frozenset[str]  # the settings that must have an effect; what was accepted before is not refused now
    earlier: RunRecord | None = None  # of the run that is being continued
    earlier_plan: Plan | None = None

    @property
    def base_hash(self) -> str | None:
        return self.base.content_hash if self.base else None


@dataclass(frozen=True)
class Items:
    """The units of work to train on, and those to score after each epoch."""

    train: list[Item]
    validation: list[Item]
    keeps_last: bool  # the scores cannot tell which epoch is best


@dataclass(frozen=True)
class Start:
    """Where training begins."""

    checkpoint: Checkpoint | None = None
    epochs_done: int = 0


def rehearsed_run(request: Request, group: Group) -> RunContext:
    """Returns a new run that is never begun, as `check` needs it. Its output folder is not looked at."""
    given = request.settings
    plan, folder = read_plan(given.plan) if given.plan else None, RunFolder(given.output_dir or Path())
    settings, base = given.inheriting(plan.defaults) if plan else given, model_to_fine_tune(given)
    return RunContext(request, group, settings, plan, base, folder, FolderLock(folder.path), frozenset(given.given()))


def open_run(request: Request, group: Group) -> RunContext:
    """Locks the output folder, and finds the run that it holds. Refuses to continue that differently."""
    folder = RunFolder(request.settings.output)
    run = rehearsed_run(request, group)

    def earlier() -> RunRecord | None:
        if not (folder.record.exists() and folder.read_record().result):  # a finished run is only looked at
            run.lock.take()
        return resuming.earlier_run(folder, request.settings.plan)

    try:
        if (record := group.on_rank_zero(earlier)) is None:
            return replace(run, told=frozenset()) if folder.is_fold else run  # the cross-validation has checked them
        resuming.require_same_command(folder, record, request.settings, request.overrides, run.base_hash)
        plan = group.on_rank_zero(lambda: read_plan(folder.plan))
        return replace(run, told=frozenset(), earlier=record, earlier_plan=plan)
    except BaseException:
        run.lock.release()
        raise


def find_cases(run: RunContext) -> Cohort:
    """Lists the labelled cases, and their subjects. No voxel is read."""
    settings, models = run.settings, [plan for plan in (run.given_plan, run.base and run.base.plan) if plan]
    query = query_for(settings, labelled=True, told=run.told)
    if run.given_plan and query.task in ("", run.given_plan.task):  # a given plan says how its data is to be read
        query = query_for(settings, True, from_plan(run.given_plan), run.told)
    elif run.earlier_plan and not (as_begun := query_for(settings, True, from_plan(run.earlier_plan))).stack_sidecars:
        query = as_begun  # a run of 0.1.0, whose data must be read as it was then
    elif run.earlier_plan:
        query = replace(query, as_suv=as_begun.as_suv, base_labels=as_begun.model_labels.labels)
    elif run.base:
        query = replace(query, task=query.task or run.base.plan.task)
        query = replace(query, base_labels=run.base.task.query(query).model_labels.labels)
    cohort = collect(run.request.settings, replace(query, is_continued=run.earlier is not None), run.group)
    for other in {plan.task for plan in models} - {cohort.task}:
        raise UserError(f"The given plan or model is for {other}, but the data is for {cohort.task}.")
    if settings.hold_out and not run.earlier:
        hold_out(cohort.cases, settings.hold_out)  # refused now, not after the fingerprint
    return cohort


def fingerprint(cohort: Cohort, run: RunContext) -> Fingerprint:
    """Reads every case once, for its size, spacing, intensities and labels."""
    taken = task_class(cohort.task).fingerprint_cohort(cohort, open_disk_cache(run.settings), run.group)
    if run.group.is_rank_zero and (notes := [note for stats in taken.stats.values() for note in stats.notes]):
        logger.warning(listing("Reading the cases showed:", notes))
    return taken


def require_usable(fingerprint: Fingerprint, run: RunContext) -> None:
    """Refuses all at once the cases that cannot be trained on. A given plan or model has its own say, later."""
    cohort, settings, kind = fingerprint.cohort, run.settings, task_class(fingerprint.cohort.task)
    test = hold_out(cohort.cases, settings.hold_out)[1] if settings.hold_out and not run.earlier else []
    held = {case.name for case in test}
    stats = {name: one for name, one in fingerprint.stats.items() if name not in held and not run.earlier}
    images = {name: one for name, one in stats.items() if isinstance(one, ImageStats)}
    require_all(
        fingerprint.require_all_usable,
        lambda: stats and not (run.given_plan or run.base) and kind.check_data(cohort.info, stats, settings),
        lambda: refuse_wrong_spacings(stats),
        lambda: refuse_other_units(cohort.info, images) if images else None,
    )


def split(fingerprint: Fingerprint, run: RunContext) -> Split:
    """Refuses unusable cases, and divides the others by subject. A run that is continued keeps its split."""
    cohort = fingerprint.cohort

    def chosen() -> Split:
        if run.earlier:
            return resuming.stored_split(run.folder, run.earlier, cohort, run.request.settings)
        seen = known_to(run.base.folder, fingerprint) if run.base else set()
        with gathering_left_out() as left_out:
            new = choose_split(cohort, fingerprint.duplicate_images(), run.settings, seen, run.told)
        if not new.validation:
            refuse_idle(run.settings.given(), ["patience"], "no case is validated on")
        return replace(new, left_out=left_out)

    require_usable(fingerprint, run)
    return run.group.on_rank_zero(chosen)


def planner_input(fingerprint: Fingerprint, split: Split, run: RunContext) -> PlannerInput:
    """Gathers all that a plan may depend on."""
    train, validation = ({name: fingerprint.stats[name] for name in names} for names in (split.train, split.validation))
    device, base = device_kind(run.group.hardware), run.base.plan if run.base else None
    given = run.settings, fingerprint.cohort.info, train, validation, device, run.group.size, base, run.request.network
    return PlannerInput(*given, is_continued=run.earlier is not None)


def make_plan(given: PlannerInput, cohort: Cohort, run: RunContext) -> Plan:
    """Returns the user's plan, else the continued run's, else a new one; once it is known to fit."""

    def made() -> Plan:
        plan = _given_plan(run) or run.earlier_plan or fitted_plan(task_class(cohort.task), given, run.group.hardware)
        kept = run.request.settings.inheriting(plan.defaults).given(kept=True)
        traits = trait_ranges(stats.traits for stats in given.all_stats.values())
        defaults = {**kept, **_layout_defaults(cohort, run.settings)}
        plan = replace(plan, network=given.overridden(plan.network), defaults=defaults, traits=traits, tuned={})
        plan = resuming.with_schedule(
            replace(plan, key_metric=task_class(plan.task).key_metric_for(given)), run.settings
        )
        if run.earlier:
            hashes = {name: stats.content_hash for name, stats in given.all_stats.items()}
            resuming.require_same_work(run.folder, run.earlier, hashes, plan)
            if not (_names_the_network(run, plan) or run.settings.trust or is_own(run.folder, plan)):
                require_modest(plan, str(run.folder.path))  # the folder may be a stranger's
        task = from_plan(plan)
        task.require_planned(run.settings)
        task.check(given)
        task.require_fitting(cohort.info)
        return plan

    return run.group.on_rank_zero(made)


def limits(task: Task, run: RunContext) -> Limits:
    """Returns what ends the run."""
    training, settings = task.plan.training, run.settings
    length = training.epochs, training.max_minutes, settings.patience, settings.min_improvement
    return Limits(training.steps_per_epoch, task.key_metric, *length, task.metrics.get(task.key_metric) or HIGHER)


def start(run: RunContext) -> Start:
    """Reads the checkpoint of a run that is continued. Refuses to lose a report or a history."""

    def read() -> Start:
        run.lock.take()
        checkpoint = resuming.checkpoint_to_continue(run.folder, run.earlier)
        return Start(checkpoint, checkpoint.progress.epochs) if checkpoint else Start()

    return run.group.on_rank_zero(read)


def memory(task: Task, given: PlannerInput, run: RunContext) -> MemoryUse:
    """Counts what a step needs of a GPU, and whether it must recompute its activations."""
    return run.group.on_rank_zero(lambda: plan_memory(task, given, run.group.hardware))


def items(task: Task, fingerprint: Fingerprint, split: Split, run: RunContext) -> Items:
    """Lists the cases, or their slices, to train on and to validate on."""
    cohort, validated = fingerprint.cohort, spread(split.validation, task.plan.training.validation_cases)
    if not (train := task.items(cohort.named(split.train), fingerprint.stats, training=True)):
        raise UserError("No training case is left to draw samples from.")
    validation = task.items(cohort.named(validated), fingerprint.stats, training=False)
    are_few = len(validation) < min(LEAST_CHOOSING_CASES, len(split.validation))
    return Items(train, validation, keeps_last=(are_few or task.keeps_last_weights) and run.settings.patience is None)


def choose_cache(task: Task, items: Items, fingerprint: Fingerprint, run: RunContext) -> Cache:
    """Decides where preprocessed cases are kept, from their size and the room that there is."""
    every, earlier = items.train + items.validation, run.earlier.cache if run.earlier else None
    preprocess, disk = Preprocess(task), fingerprint.disk
    cache = datasets.choose_cache(run.settings, every, preprocess, disk, run.group, task.worth_caching, earlier)
    # The fingerprint's decoded copies go, but for those that preprocessing is about to take.
    wanted = {item.stats.content_hash for item in every if cache.mode == "persistent"}
    datasets.discard_decoded(disk, (one for one in fingerprint.stats.values() if one.content_hash not in wanted))
    return cache


def _given_plan(run: RunContext) -> Plan | None:
    """Returns the user's plan with the augmentation asked for. A run that began with it unchanged keeps it."""
    plan, factor = run.given_plan, run.settings.augmentation
    if plan is None or factor is None or (run.earlier_plan and run.earlier_plan.recipe == plan.recipe):
        return plan
    return from_plan(plan).with_augmentation(factor)


def _layout_defaults(cohort: Cohort, settings: Settings) -> dict[str, object]:
    """Returns what the layout worked out for itself, so that inference and evaluation take the same."""
    if not cohort.info.suffixes:
        return {}
    contrasts = sorted({case.columns["contrast"] for case in cohort.cases})
    return {
        "label_suffix": [list(raters) for raters in cohort.info.suffixes],
        "contrasts": list(cohort.info.channels) if settings.multichannel else contrasts,
    }


def _names_the_network(run: RunContext, plan: Plan) -> bool:
    """Returns whether the command itself asks for the plan's network."""
    given, own = run.given_plan or (run.base and run.base.plan), run.request.network
    if not (asked := own if own and own.name else given and given.network):
        return False
    texts = {name: value for name, value in plan.network.arguments.items() if isinstance(value, str | dict | list)}
    return asked.name == plan.network.name and all(asked.arguments.get(name) == texts[name] for name in texts)
