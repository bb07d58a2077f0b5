"""What an evaluator does with each item. Validation, inference and evaluation are each one of these, per task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.engine.notes import Notes
from tachyvox.engine.precision import Precision, channels_last
from tachyvox.engine.stopwatch import Stopwatch
from tachyvox.errors import UserError
from tachyvox.system.signals import raise_if_stop_requested

Results = list[tuple[Item, Any]]


class Ensemble(nn.ModuleList):
    """Several networks, whose predictions a task averages."""


@dataclass(frozen=True)
class DeviceNetwork:
    """A network on its device, and the inferer that feeds it."""

    network: nn.Module
    inferer: Any  # for an ensemble, perhaps a list with each member's
    precision: Precision

    @property
    def device(self) -> torch.device:
        return self.precision.device

    @property
    def members(self) -> list["DeviceNetwork"]:
        if not isinstance(self.network, Ensemble):
            return [self]
        inferers = self.inferer if isinstance(self.inferer, list) else [self.inferer] * len(self.network)
        return [DeviceNetwork(*member, self.precision) for member in zip(self.network, inferers, strict=True)]

    def __call__(self, inputs: torch.Tensor, *extras: Any) -> torch.Tensor:
        raise_if_stop_requested()  # a large scan takes longer than a scheduler waits
        with self.precision.autocast():
            return self.network(channels_last(inputs.to(self.device, non_blocking=True)), *extras)


def require_finite(output: torch.Tensor) -> torch.Tensor:
    if not output.sum().isfinite():
        raise UserError("the network's output is not finite. Try --amp false; if that fails too, its weights are bad.")
    return output


@dataclass(frozen=True)
class Review:
    """What a report says of a validation or an evaluation, beside the pictures in the procedure's notes."""

    summary: Mapping[str, Any]  # as in summary.json: "cases", "metrics", and perhaps "labels" and "groups"
    cases: Sequence[Mapping[str, Any]] = ()  # a table's rows, worst first
    sections: Sequence[Any] = ()  # further `report.page.Section`s, such as a confusion matrix


class Procedure(ABC):
    """`load`, `predict` and `finish` run in different threads, on different items at once.

    The workflows write report.html, flags.csv and the contact sheet from `notes` and `review`. For these, `load` puts
    the scan's "traits" in its entry's meta, and `finish` calls `self.notes.offer`; in inference with a score of 0, or
    with one that is lower where a look is more needed.
    """

    title: str
    items: Sequence[Item]
    goes_on = False  # whether the other items are concluded even if some fail

    @cached_property
    def notes(self) -> Notes:
        return Notes()

    @cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch()

    def show(self, cases: int) -> None:
        """Inference calls it before `items` is read: the contact sheet has room for so many."""
        self.notes.room, self.notes.flagged_first = cases, True

    @abstractmethod
    def load(self, item: Item) -> Preprocessed: ...

    @abstractmethod
    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> Any:
        """The part that needs the device."""

    @abstractmethod
    def finish(self, item: Item, prediction: Any, is_padding: bool) -> Any:
        """Scores or writes. The result goes to the lead process, so it is small. Padding must write nothing."""

    def conclude(self, results: Results) -> dict[str, Any]:
        """Runs in the lead process, with one result for each item, in the items' order."""
        return {}

    def score_sheet(self, results: Results, group_by: Sequence[str] | None) -> Any:
        """Returns an evaluation's `report.scores.ScoreSheet`."""
        raise NotImplementedError

    def review(self, results: Results, conclusion: Mapping[str, Any]) -> Review | None:
        """For the report, from what `conclude` took and gave. In training it is asked once, of the best epoch."""
        return None
