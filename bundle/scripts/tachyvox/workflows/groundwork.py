"""From a request to a plan: the cases, their survey and their split. Training and `check` both go this way."""

import logging
from dataclasses import replace
from typing import Any

from tachyvox.case import Cohort, Query
from tachyvox.data.caching import open_disk_cache
from tachyvox.data.preprocessed import Item
from tachyvox.data.split import Split, hold_out
from tachyvox.distributed import Group
from tachyvox.draws import spread
from tachyvox.errors import UserError, listing, require_all
from tachyvox.left_out import gathering_left_out
from tachyvox.plan import Plan
from tachyvox.planning.fingerprint import duplicate_images, require_none, survey_what_is_usable
from tachyvox.planning.planner_input import PlannerInput, device_kind
from tachyvox.planning.traits import trait_ranges
from tachyvox.runs.folder import read_plan
from tachyvox.settings import Settings
from tachyvox.tasks import task_named
from tachyvox.tasks.base import Task
from tachyvox.tasks.fitting import fitted_plan
from tachyvox.workflows.cohort import collect, layout_defaults
from tachyvox.workflows.config import Request
from tachyvox.workflows.continuation import with_schedule
from tachyvox.workflows.leakage import known_to
from tachyvox.workflows.splitting import choose_split
from tachyvox.workflows.trained import model_to_fine_tune

logger = logging.getLogger(__name__)


class Groundwork:
    """Building it reads no voxels. Then come `survey`, `require_usable`, `choose_split` and `make_plan`."""

    def __init__(self, request: Request, group: Group, earlier: Plan | None = None, is_vetted: bool = False) -> None:
        """`earlier` is the plan of the run being continued. What was accepted then is not refused now.

        Nor are idle settings that a cross-validation has vetted, since all its folds must get the same.
        """
        self._is_vetted = is_vetted
        given, self._request, self._group, self._earlier = request.settings, request, group, earlier
        self.given_plan = read_plan(given.plan) if given.plan else None
        self.base = model_to_fine_tune(given)
        self.settings = settings = given.inheriting(self.given_plan.defaults) if self.given_plan else given
        self._models = [plan for plan in (self.given_plan, self.base and self.base.plan) if plan]
        self.cohort = collect(given, settings, True, group, self._refined, earlier is not None, is_vetted)
        for other in {plan.task for plan in self._models} - {self.cohort.task}:
            raise UserError(f"The given plan or model is for {other}, but the data is for {self.cohort.task}.")
        self.kind = task_named(self.cohort.task)
        self._test = hold_out(self.cohort.cases, settings.hold_out)[1] if settings.hold_out and not earlier else []
        self.left_out = dict(self.cohort.left_out)

    def survey(self) -> None:
        self.disk = open_disk_cache(self.settings)
        surveyor = self.kind.surveyor(self.cohort.info, self.disk)
        self.stats, self.refused = survey_what_is_usable(self.cohort.cases, surveyor, self.disk, self._group)
        if self._group.is_rank_zero and (notes := [note for found in self.stats.values() for note in found.notes]):
            logger.warning(listing("The survey noticed:", notes))

    def require_usable(self) -> None:
        """Names every problem at once. A given plan or model has its own say on labels and channels, later."""
        held = {case.name for case in self._test}
        stats = {name: found for name, found in self.stats.items() if name not in held and not self._earlier}
        info = self.cohort.info
        require_all(
            lambda: require_none(self.refused),
            lambda: stats and not self._models and self.kind.check_data(info, stats, self.settings),
            lambda: stats and self.kind.refuse_strangers(info, stats),
        )

    def choose_split(self) -> None:
        def chosen() -> tuple[Split, dict[str, str]]:
            with gathering_left_out() as left_out:
                return self.split_of(self.cohort, self.settings), left_out

        self.split, left_out = self._group.on_rank_zero(chosen)
        self.left_out |= left_out

    def split_of(self, cohort: Cohort, settings: Settings) -> Split:
        seen = known_to(self.base.folder, cohort.cases, self.stats) if self.base else set()
        return choose_split(cohort, duplicate_images(self.stats), settings, seen, self._is_vetted)

    def make_plan(self) -> Plan:
        """The plan is not checked yet."""
        planner_input = self.planner_input()
        plan = self._given_as_asked() or self._earlier or fitted_plan(self.kind, planner_input, self._group.hardware)
        kept = self._request.settings.inheriting(plan.defaults).given(kept=True)
        defaults = {**kept, **layout_defaults(self.cohort, self.settings)}
        traits = trait_ranges(
            found.traits for found in (*planner_input.train.values(), *planner_input.validation.values())
        )
        plan = replace(plan, network=planner_input.overridden(plan.network), defaults=defaults, traits=traits, tuned={})
        return with_schedule(plan, self.settings)

    def planner_input(self) -> PlannerInput:
        train, validation = (self._findings_of(names) for names in (self.split.train, self.split.validation))
        device, base = device_kind(self._group.hardware), self.base.plan if self.base else None
        info, network = self.cohort.info, self._request.network
        return PlannerInput(
            self.settings,
            info,
            train,
            validation,
            device,
            self._group.size,
            base,
            network,
            is_continued=self._earlier is not None,
        )

    def items(self, task: Task) -> tuple[list[Item], list[Item]]:
        """To train on, and to score after each epoch."""
        by_name = {case.name: case for case in self.cohort.cases}
        validated = spread(self.split.validation, task.plan.training.validation_cases)
        train = task.items([by_name[name] for name in self.split.train], self.stats, training=True)
        if not train:
            raise UserError("No training case is left to draw samples from.")
        return train, task.items([by_name[name] for name in validated], self.stats, training=False)

    def hashes(self) -> dict[str, str]:
        return {name: self.stats[name].content_hash for name in (*self.split.train, *self.split.validation)}

    def _given_as_asked(self) -> Plan | None:
        """Returns the given plan with the augmentation asked for. A run that began with it unchanged keeps it."""
        plan, factor = self.given_plan, self.settings.augmentation
        if plan is None or factor is None or (self._earlier and self._earlier.recipe == plan.recipe):
            return plan
        return self.kind(plan).with_augmentation(factor)

    def _refined(self, query: Query) -> Query:
        """A given plan says how its data is to be read; a model to fine-tune, only for which task."""
        if self.given_plan and query.task in ("", self.given_plan.task):
            return task_named(self.given_plan.task)(self.given_plan).query(query)
        as_begun = task_named(self._earlier.task)(self._earlier).query(query) if self._earlier else query
        if not as_begun.stack_sidecars:  # a run of 0.1.0, whose data must be read as it was then
            return as_begun
        return replace(query, task=query.task or (self.base.plan.task if self.base else ""))

    def _findings_of(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: self.stats[name] for name in names}
