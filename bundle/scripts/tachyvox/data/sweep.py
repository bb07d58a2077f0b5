"""Loads every item once over all processes, for validation, inference and evaluation."""

from collections.abc import Iterator
from typing import NamedTuple

import monai.data

from tachyvox.data.entries import Entry, Item
from tachyvox.data.prefetch import attempt, prefetched, reader_threads
from tachyvox.distributed import Group
from tachyvox.errors import UserError


class Work(NamedTuple):
    item: Item
    entry: Entry | UserError
    is_padding: bool  # a repeat, so that all processes take equal steps


class SweepLoader:
    """Reads ahead in threads: worker processes would have to copy each whole volume back."""

    def __init__(
        self, dataset: monai.data.Dataset, sampler: monai.data.DistributedSampler, group: Group, num_workers: int | str
    ) -> None:
        self.dataset, self.sampler = dataset, sampler
        # As many threads again score or write. A CPU needs most of its cores for the network.
        auto = max(1, reader_threads(group) // (2 if group.device.type == "cuda" else 8))
        self.threads = auto if num_workers == "auto" else int(num_workers)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Work]:
        return prefetched(self._load, enumerate(self.sampler), self.threads)

    def _load(self, turn_and_index: tuple[int, int]) -> Work:
        turn, index = turn_and_index
        position = turn * self.sampler.num_replicas + self.sampler.rank
        return Work(self.dataset.data[index], attempt(self.dataset.__getitem__, index), position >= len(self.dataset))
