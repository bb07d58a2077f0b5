"""Each task's network as it is handed to others: its description, and a way to call it without a workflow."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tachyvox.engine.procedure import Ensemble
from tachyvox.errors import UserError
from tachyvox.networks.losses import activate
from tachyvox.tasks.base import Task
from tachyvox.tasks.interface import Interface


def interfaces(task: Task) -> list[Interface]:
    """Each member's."""
    return [member.interface() for member in task.members]


def take_one_input(members: Sequence[Interface]) -> bool:
    return len({(member.input, member.preprocessing) for member in members}) == 1


def interface_of(task: Task) -> Interface:
    """For an ensemble, that of `Averaging`; or the first member's, where each needs an input of its own."""
    first, *others = members = interfaces(task)
    if not (others and first.activation and take_one_input(members)):
        return first
    steps = (f"The output is the mean of {len(members)} networks' probabilities.", *first.postprocessing)
    return replace(first, output=replace(first.output, value_range=(0, 1)), activation=None, postprocessing=steps)


class Averaging(Ensemble):
    """The workflows call the members one by one, each on an input prepared by its own plan. Others call this."""

    task: Task

    def forward(self, *inputs: Any, member: int | None = None) -> torch.Tensor:
        if member is not None:
            return self[member](*inputs)
        members = interfaces(self.task)
        if not take_one_input(members):
            raise UserError("This ensemble's members each need another preprocessing: call one, with member=NUMBER.")
        outputs = [
            activate(network(*inputs), one.activation) if one.activation else network(*inputs)
            for network, one in zip(self, members, strict=True)
        ]
        return torch.stack(outputs).mean(0)
