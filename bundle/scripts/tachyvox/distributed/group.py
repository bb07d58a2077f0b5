"""Lets processes share work and results. They agree on things through gloo, which never waits for a GPU."""

import atexit
import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial
from typing import TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

from tachyvox.distributed.devices import Hardware
from tachyvox.distributed.lifeline import Lifeline
from tachyvox.distributed.shared_memory import SharedMemory
from tachyvox.errors import UserError, user_error_in
from tachyvox.system.machine import usable_cores

T = TypeVar("T")
# In a step the lifeline gives up first, with advice. This ends other waits, such as for the shards of a checkpoint.
NCCL_PATIENCE = timedelta(minutes=25)
MOST_SHARING = 16  # each reads the arrays of all, so more processes do better with a ring


@dataclass(frozen=True)
class Group:
    """This process's view of all that run a command together. Each must make the same exchanges, in one order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # processes on this machine
    lifeline: Lifeline | None = None
    common_hardware: Hardware | None = None

    @property
    def hardware(self) -> Hardware:
        """What every process's device can do."""
        return self.common_hardware or Hardware.of(self.device)

    @cached_property
    def channel(self) -> dist.ProcessGroup:
        """Carries tensors between the devices. On GPUs its first use starts NCCL, in all processes at once."""
        on_gpus = self.device.type == "cuda"
        return cast(
            dist.ProcessGroup, dist.new_group(backend="nccl", timeout=NCCL_PATIENCE) if on_gpus else dist.group.WORLD
        )

    @cached_property
    def shared_memory(self) -> SharedMemory | None:
        """The exchange through memory, if a few processes are all on one machine. All must first use it at once."""
        are_on_one_machine = 1 < self.size <= min(self.local_size, MOST_SHARING)
        return SharedMemory(self.rank, self.size, self.gather) if are_on_one_machine else None

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @property
    def is_alone(self) -> bool:
        return self.size == 1

    @property
    def cores(self) -> int:
        """This process's share of the machine's cores."""
        return max(1, usable_cores() // self.local_size)

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Returns this process's part of the items."""
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Returns every process's value, in every process."""
        values = [value] * self.size
        if not self.is_alone:
            dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        """Waits until every process has come here."""
        self.gather(None)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank zero alone. All processes get its result, or raise its UserError."""
        if self.is_alone:
            return work()
        outcome: list = [None, None]
        if self.is_rank_zero:
            try:
                outcome[0] = work()
            except Exception as error:
                outcome[1] = user_error_in(error)
                if outcome[1] is None:
                    raise
        dist.broadcast_object_list(outcome, src=0)
        if isinstance(outcome[1], UserError):
            raise outcome[1]
        return outcome[0]

    def largest(self, *values: float) -> list[float]:
        """Returns the largest of each value over the processes; cheap enough for every step."""
        array = np.array(values, np.float64)
        if self.shared_memory is not None:
            self.shared_memory.reduce(array, np.maximum)
        elif not self.is_alone:
            dist.all_reduce(torch.from_numpy(array), dist.ReduceOp.MAX)
        return array.tolist()

    def adder(self) -> Callable[[torch.Tensor], None]:
        """Returns a function that replaces a contiguous tensor on the device by its sum over the processes."""
        memory = self.shared_memory
        if memory is not None and self.device.type == "cpu":
            return lambda tensor: memory.reduce(tensor.view(-1).numpy(), np.add)
        return partial(dist.all_reduce, group=self.channel)

    def exchanging(self) -> AbstractContextManager:
        """Marks work that waits for the other devices. If it does not return in time, all processes end."""
        return nullcontext() if self.lifeline is None else self.lifeline.watching_exchange()

    def leave(self) -> None:
        """Waits for the other processes, and then closes the connections to them."""
        if self.lifeline is not None:
            self.barrier()
            self.lifeline.release()
            self.barrier()  # the store may go with the first machine that ends, so nobody may still use it
            atexit.register(_let_go, [dist.group.WORLD])
            dist.destroy_process_group()


def _let_go(held: list) -> None:
    """Drops the last reference to gloo's group from Python, which releases the GIL meanwhile.

    DDP would drop it with the GIL held, and then wait for ever on a thread of gloo's that needs the GIL.
    """
    gc.collect()
    held.clear()
