"""Which case fills which slot of which step's batch, and which process takes that slot."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import monai.data
import numpy as np

from tachyvox.case import Item
from tachyvox.data.datasets import SmartCacheDataset
from tachyvox.distributed import Group
from tachyvox.draws import Purpose, generator
from tachyvox.errors import UserError

Weigh = Callable[[Sequence[Item]], Sequence[float]]


@dataclass(frozen=True)
class BatchLayout:
    """How each global batch is divided: first into passes through the network, then among the processes."""

    batch_size: int
    steps_per_epoch: int
    own_slots: tuple[tuple[int, ...], ...]  # for each pass; empty where this process only keeps the others company
    group: Group

    @staticmethod
    def of(batch_size: int, steps_per_epoch: int, accumulation: int, stackable: bool, group: Group) -> "BatchLayout":
        """Divides a batch. Samples that are not `stackable` differ in shape, so each gets a pass of its own."""
        if accumulation > 1 and not stackable:
            raise UserError("accumulation would save nothing: these samples already go through one at a time.")
        if accumulation > batch_size:
            raise UserError(f"accumulation ({accumulation}) cannot exceed batch_size ({batch_size}).")
        passes = accumulation if stackable else math.ceil(batch_size / group.size)
        own = tuple(tuple(group.share(slots.tolist())) for slots in np.array_split(np.arange(batch_size), passes))
        return BatchLayout(batch_size, steps_per_epoch, own, group)

    def steps(self, epoch: int) -> range:
        """Returns the numbers of an epoch's steps, counted over the whole run."""
        return range(epoch * self.steps_per_epoch, (epoch + 1) * self.steps_per_epoch)


class DistributedSampler(monai.data.DistributedSampler):
    """Yields the case of each slot that this process takes in an epoch.

    MONAI's divides the cases among the processes, so a batch depends on how many there are. This one divides the
    batch: the case is a pure function of (seed, step, slot). Unweighted, every case comes once before any comes twice.
    """

    def __init__(
        self,
        dataset: monai.data.Dataset,
        layout: BatchLayout,
        shuffle: bool = True,
        seed: int = 0,
        weigh: Weigh | None = None,
    ) -> None:
        super().__init__(dataset, num_replicas=layout.group.size, rank=layout.group.rank, shuffle=shuffle, seed=seed)
        self.source, self.layout, self.weigh = dataset, layout, weigh
        self._slots = [slot for slots in layout.own_slots for slot in slots]
        self._order = lru_cache(maxsize=1)(self._draw_order)

    def __len__(self) -> int:
        return self.layout.steps_per_epoch * len(self._slots)

    def __iter__(self) -> Iterator[int]:
        first = self.epoch * self.layout.steps_per_epoch
        if isinstance(self.source, SmartCacheDataset):  # the window is this process's own, and new each epoch
            items, positions = self.source.window, iter(range(len(self)))
            stream: tuple[int, ...] = (self.rank, first)
        else:
            items, stream = list(self.source.data), ()
            steps = self.layout.steps(self.epoch)
            positions = (step * self.layout.batch_size + slot for step in steps for slot in self._slots)
        if self.weigh is None:
            return (int(self._order(*stream, at // len(items))[at % len(items)]) for at in positions)
        bounds = np.cumsum(self.weigh(items))
        drawn = (generator(self.seed, Purpose.BALANCE, *stream, at).random() * bounds[-1] for at in positions)
        return (int(np.searchsorted(bounds, point, side="right")) for point in drawn)

    def _draw_order(self, *counter: int) -> np.ndarray:
        count = len(self.source)
        return generator(self.seed, Purpose.ORDER, *counter).permutation(count) if self.shuffle else np.arange(count)


def balancing_weights(kinds: Sequence[Hashable]) -> list[float]:
    """Returns weights under which each kind is drawn equally often."""
    counts = Counter(kinds)
    return [1 / counts[kind] for kind in kinds]
