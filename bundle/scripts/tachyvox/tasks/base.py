"""What a task gives the workflows. The engine never asks which task it runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from torch import nn

from tachyvox.case import Case, Cohort, DatasetInfo, Query
from tachyvox.data.disk_cache import DiskCache
from tachyvox.data.loading import DrawSample
from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.data.sampling import Weigh, balancing_weights
from tachyvox.distributed import Group
from tachyvox.engine.inference import Origins
from tachyvox.engine.procedure import Procedure
from tachyvox.errors import UserError
from tachyvox.layouts.columns import column_value, require_column
from tachyvox.networks.build import build_network
from tachyvox.plan import Plan
from tachyvox.planning.fingerprint import Surveyor
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.planning.traits import refuse_wrong_spacings
from tachyvox.report.pictures import Panel
from tachyvox.settings import Settings
from tachyvox.tasks.interface import Interface


@dataclass(frozen=True)
class Assignment:
    """The cases that inference is to predict, or an evaluation to score."""

    cohort: Cohort
    settings: Settings
    group: Group
    origins: Origins = field(default_factory=Origins)


class Task(ABC):
    """A task and one plan for it. Building it checks the plan's recipe."""

    key_metric: ClassVar[str]  # the validation score that picks the best weights; higher is better
    architectures: ClassVar[Mapping[str, type[nn.Module]]]
    untrained_models: ClassVar[Mapping[str, Plan]] = {}  # baselines without weights, which `model` can name
    samples_stack: ClassVar[bool] = True  # whether all samples have one shape
    worth_caching: ClassVar[bool] = True
    max_gradient_norm: ClassVar[float] = 12.0

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.members: list[Any] = [self]  # of an ensemble, in the order of `Model.members`

    # Planning

    @classmethod
    @abstractmethod
    def surveyor(cls, info: DatasetInfo, disk: DiskCache | None) -> Surveyor: ...

    @classmethod  # noqa: B027
    def check_data(cls, info: DatasetInfo, stats: Mapping[str, Any], settings: Settings) -> None:
        """Refuses, all at once, cases that no plan could fit."""

    @classmethod
    def refuse_strangers(cls, info: DatasetInfo, stats: Mapping[str, Any]) -> None:
        """Refuses the cases that cannot belong with the others, whatever the plan."""
        refuse_wrong_spacings(stats)

    @classmethod
    @abstractmethod
    def make_plan(cls, given: PlannerInput) -> Plan: ...

    @abstractmethod
    def check(self, given: PlannerInput) -> None:
        """Refuses data or settings that the plan does not fit."""

    @abstractmethod
    def describe(self) -> list[str]:
        """What the plan chose, in words."""

    def with_augmentation(self, factor: float) -> Plan:
        """Returns the plan with the probability of every augmentation multiplied."""
        return self.plan

    def classes(self) -> Any:
        """What the network's outputs mean. Where two plans differ in it, fine-tuning replaces the last layer."""
        return None

    def class_frequencies(self, cases: Sequence[Case], stats: Mapping[str, Any]) -> list[dict[str, Any]]:
        """A table's rows, for `check`."""
        return []

    @abstractmethod
    def panels(self, item: Item, entry: Preprocessed) -> list[Panel]:
        """Pictures of a prepared training case with its labels, for `check`."""

    def network(self) -> nn.Module:
        return build_network(self.plan.network, self.architectures)

    def shortcomings(self, scores: Mapping[str, float | None]) -> list[str]:
        """Says in words what the best validation's scores show to be wrong with the model, and what may help."""
        return []

    # Training

    @abstractmethod
    def items(self, cases: Sequence[Case], stats: Mapping[str, Any], training: bool) -> list[Item]: ...

    @abstractmethod
    def preprocess(self, disk: DiskCache | None) -> Callable[[Item], Preprocessed]:
        """A MONAI Transform, or MONAI's datasets would not cache its result.

        It must pickle, and its repr must list all that its result depends on: that is part of the cache's key.
        """

    @abstractmethod
    def cut(self, items: Sequence[Item], balance_by: str | None) -> DrawSample:
        """Draws one training sample from an entry. Must pickle."""

    def weigh(self, items: Sequence[Item], balance_by: str) -> Weigh:
        require_column([item.case for item in items], balance_by)
        return lambda among: balancing_weights([column_value(item.case, balance_by) for item in among])

    @abstractmethod
    def prepare_batch(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        """On the device: (the network's input, the loss's target, the network's further arguments...)."""

    @abstractmethod
    def blank_batch(self, samples: int, stats: Sequence[Any]) -> tuple[Any, ...]:
        """Returns what `prepare_batch` would for the largest of these cases, but with zeros."""

    @abstractmethod
    def sample_view(self, image: np.ndarray, target: np.ndarray) -> tuple[list[Panel], str]:
        """Pictures of one sample that `prepare_batch` gave, and their caption."""

    @abstractmethod
    def loss(self) -> nn.Module:
        """A mean over samples, so that it does not matter which process has which."""

    @abstractmethod
    def validation(self, items: Sequence[Item]) -> Procedure: ...

    def tuning(self, validation: Assignment, trained_on: Sequence[Case]) -> Procedure | None:
        """Returns a procedure to run with the best weights, whose conclusion becomes the plan's `tuned`."""
        return None

    def tuned_in_words(self) -> str:
        """Says what the plan's `tuned` holds."""
        return ""

    def final_validation(self, validation: Assignment) -> Procedure | None:
        """Returns the procedure that scores the best weights as an evaluation does; None if `validation` does so."""
        return None

    # Applying

    def join(self, other: "Task") -> None:
        """Adds a model to the ensemble, if their predictions can be averaged."""
        if other.classes() != self.classes():
            raise UserError(f"their classes differ: {self.classes()} and {other.classes()}.")
        self.members.append(other)

    def query(self, query: Query) -> Query:
        """Adds what a layout must know of the model."""
        return replace(query, task=self.plan.task)

    def require_fitting(self, info: DatasetInfo) -> None:  # noqa: B027
        """Refuses a dataset that says it has other channels than the model takes."""

    @abstractmethod
    def inferer(self, settings: Settings | None = None) -> Callable:
        """Without settings, the quick one for validation."""

    @abstractmethod
    def inference(self, assignment: Assignment) -> Procedure: ...

    @abstractmethod
    def evaluation(self, assignment: Assignment) -> Procedure: ...

    @classmethod
    @abstractmethod
    def evaluation_of_files(cls, assignment: Assignment, plan: Plan | None) -> Procedure:
        """Scores `settings.predictions`."""

    # Sharing

    @abstractmethod
    def interface(self) -> Interface:
        """What the network takes and gives, for those who use it outside tachyvox."""

    def with_one_input(self, network: nn.Module) -> nn.Module:
        """MONAI's tools call a network with one tensor."""
        return network
