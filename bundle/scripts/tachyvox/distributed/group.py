"""What processes do together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from tachyvox.distributed.lifeline import Lifeline
from tachyvox.errors import UserError, user_error_in
from tachyvox.machine import usable_cores

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # processes on this machine
    host_channel: dist.ProcessGroup | None = None  # gloo, so that agreeing on something never waits for a GPU
    lifeline: Lifeline | None = None

    @property
    def is_lead(self) -> bool:
        return self.rank == 0

    @property
    def is_alone(self) -> bool:
        return self.size == 1

    @property
    def cores(self) -> int:
        """This process's share of the machine."""
        return max(1, usable_cores() // self.local_size)

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every process's value, in every process."""
        values = [value] * self.size
        if not self.is_alone:
            dist.all_gather_object(values, value, group=self.host_channel)
        return values

    def barrier(self) -> None:
        self.gather(None)

    def by_lead(self, work: Callable[[], T]) -> T:
        """Has the lead process do `work`. All get its result, or raise its UserError."""
        if self.is_alone:
            return work()
        outcome: list = [None, None]
        if self.is_lead:
            try:
                outcome[0] = work()
            except Exception as error:
                outcome[1] = user_error_in(error)
                if outcome[1] is None:
                    raise
        dist.broadcast_object_list(outcome, src=0, group=self.host_channel)
        if isinstance(outcome[1], UserError):
            raise outcome[1]
        return outcome[0]

    def largest(self, *values: float) -> list[float]:
        """The largest of each value over the processes; cheap enough for every step."""
        tensor = torch.tensor(values, dtype=torch.float64)
        if not self.is_alone:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.host_channel)
        return tensor.tolist()

    def leave(self) -> None:
        if self.lifeline is not None:
            self.barrier()
            self.lifeline.release()
            self.barrier()  # the store may go with the first machine that ends, so nobody may still use it
            dist.destroy_process_group()
