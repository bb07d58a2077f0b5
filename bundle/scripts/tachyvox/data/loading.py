"""The loaders for training and for evaluation. A worker keeps no state, so their number changes no sample."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

import monai.data
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from tachyvox.case import Item, Preprocessed
from tachyvox.data.datasets import PersistentDataset
from tachyvox.data.prefetch import attempt, prefetched, reader_threads
from tachyvox.data.sampling import BatchLayout
from tachyvox.data.transforms import SampleTransforms
from tachyvox.distributed import Group
from tachyvox.draws import Purpose, generator
from tachyvox.errors import UserError, counted
from tachyvox.system.machine import SHARED_MEMORY, free_disk_bytes
from tachyvox.system.signals import STOP_SIGNALS

DrawSample = Callable[[Preprocessed, np.random.Generator], dict[str, Any]]
MOST_WORKERS = 12
BURST_SAMPLES = 16
# A few cached samples are mostly copying, for which threads need no GIL. A process's batch is copied twice more.
FEW_SAMPLES, COPYING_THREADS = 8, 4
SHARED_BYTES_PER_WORKER = 2**28


@dataclass(frozen=True)
class Curriculum:
    """Draws cheaper samples until a share of the run is done."""

    early: DrawSample
    until: float
    late: DrawSample

    def __call__(self, entry: Preprocessed, rng: np.random.Generator) -> dict[str, Any]:
        return self.late(entry, rng)


class Order(NamedTuple):
    """The cases that this process is to load for one step."""

    step: int
    passes: list[list[tuple[int, int]]]  # (slot, index in the dataset)
    is_early: bool = False


class MicroBatch(NamedTuple):
    """One trip through the network. Tensors at the top of `batch` go to the device; nested ones stay on the host."""

    batch: dict[str, Any]
    samples: int  # 0 when the batch is only there because every process must take part


@dataclass
class Steps(Dataset):
    """Turns the order for a step into its micro-batches."""

    dataset: monai.data.Dataset
    draw_sample: DrawSample
    transforms: SampleTransforms | None
    seed: int
    pin_for: torch.device | None

    def __getitem__(self, order: Order) -> list[MicroBatch] | UserError:
        return attempt(lambda: [self._load(order, picks) for picks in order.passes])

    def _load(self, order: Order, picks: list[tuple[int, int]]) -> MicroBatch:
        samples = [self._sample(order, slot, index) for slot, index in picks or [(0, 0)]]
        if self.pin_for is None:
            return MicroBatch(collate(samples), len(picks))
        with torch.cuda.device(self.pin_for):  # a new thread starts on GPU 0, and would get a context there
            return MicroBatch({name: _pinned([sample[name] for sample in samples]) for name in samples[0]}, len(picks))

    def _sample(self, order: Order, slot: int, index: int) -> dict[str, Any]:
        draw_sample, rng = self.draw_sample, generator(self.seed, Purpose.SAMPLE, order.step, slot)
        if order.is_early and isinstance(draw_sample, Curriculum):
            draw_sample = draw_sample.early
        sample = draw_sample(self.dataset[index], rng)
        return self.transforms(sample, rng) if self.transforms else sample


def collate(samples: list[Any]) -> Any:
    """Stacks samples into a batch. Arrays may be read-only views of the cache, and this is their one copy."""
    if isinstance(samples[0], dict):
        return {name: collate([sample[name] for sample in samples]) for name in samples[0]}
    return torch.from_numpy(np.stack(samples)) if isinstance(samples[0], np.ndarray) else default_collate(samples)


def _pinned(samples: list[Any]) -> Any:
    """Collates straight into page-locked memory, which a GPU reads while it computes."""
    if not isinstance(samples[0], np.ndarray):
        batch = collate(samples)
        return batch.pin_memory() if isinstance(batch, torch.Tensor) else batch
    dtype = torch.from_numpy(np.empty(0, np.result_type(*samples))).dtype
    batch = torch.empty(len(samples), *samples[0].shape, dtype=dtype, pin_memory=True)
    np.stack(samples, out=batch.numpy())
    return batch


class TrainLoader:
    """Yields each step's micro-batches, from the position last sought to the end of that epoch."""

    def __init__(
        self,
        dataset: monai.data.Dataset,
        sampler: Iterable[int],
        draw_sample: DrawSample,
        layout: BatchLayout,
        seed: int,
        num_workers: int | str,
        transforms: Sequence[Callable] | Callable = (),
    ) -> None:
        self.dataset, self.sampler, self.layout = dataset, sampler, layout
        own = SampleTransforms(transforms) if transforms else None
        self.processes, self.threads = _divide_labour(dataset, layout, num_workers, only_copies=own is None)
        if own and not own.is_thread_safe:
            self.threads = 0
        self._pin = layout.group.device.type == "cuda"
        pin_for = layout.group.device if self._pin and not self.processes else None
        self._steps = Steps(dataset, draw_sample, own, seed, pin_for)
        self._orders: list[Order] = []
        self._workers: DataLoader | None = None
        self._epoch = self._skipped = 0
        self._cold_steps = len(dataset) // layout.batch_size  # in which no case comes twice
        self._preparers: ThreadPoolExecutor | None = None
        self.was_preparing = False  # in this epoch
        self.share_done = 1.0  # of the run; the trainer sets it before it takes a step

    def __len__(self) -> int:
        return self.layout.steps_per_epoch

    def __str__(self) -> str:
        if self.processes:
            return counted(self.processes, "worker process", "worker processes")
        return counted(self.threads, "thread") if self.threads else "no workers"

    def seek(self, epoch: int, steps_done: int) -> None:
        """Makes the next iteration begin in this epoch, after so many of its steps."""
        self._epoch, self._skipped = epoch, steps_done

    def __iter__(self) -> Iterator[list[MicroBatch]]:
        orders, self.was_preparing = islice(self._make_orders(), self._skipped, None), False
        for step in chain(self._loaded_while_cold(orders), self._loaded_by_stage(orders)):
            if isinstance(step, UserError):
                raise step
            yield step

    def close(self) -> None:
        """Ends the loader's threads and worker processes."""
        if self._preparers is not None:
            self._preparers.shutdown(cancel_futures=True)
        # Workers ignore SIGTERM, so they must be told to end before Python's exit tries that on them.
        if self._workers is not None and self._workers._iterator is not None:
            self._workers._iterator._shutdown_workers()  # type: ignore[attr-defined]
        self._workers = None
        if isinstance(self.dataset, monai.data.SmartCacheDataset):
            self.dataset.shutdown()

    def _make_orders(self) -> Iterator[Order]:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(self._epoch)
        indices = cycle(self.sampler)  # a sampler of the user's may be shorter than an epoch
        for step in self.layout.steps(self._epoch):
            yield Order(step, [[(slot, int(next(indices))) for slot in slots] for slots in self.layout.own_slots])

    def _loaded_while_cold(self, orders: Iterator[Order]) -> Iterator[list[MicroBatch] | UserError]:
        """Takes the first steps through a cold cache, while threads preprocess their cases in order."""
        dataset = self.dataset
        if not (isinstance(dataset, PersistentDataset) and dataset.is_cold):
            return
        early, self.was_preparing = list(islice(orders, self._cold_steps)), True
        self._cold_steps -= len(early)
        self._preparers = pool = ThreadPoolExecutor(reader_threads(self.layout.group))
        cases = [[dataset.data[index] for _, index in chain(*order.passes)] for order in early]
        preparing = [[pool.submit(attempt, dataset.prepare, item) for item in items] for items in cases]
        for order, futures in zip(early, preparing, strict=True):
            wait(futures)  # a case that failed fails again, in its step
            yield self._steps[order._replace(is_early=self._is_early)]
        pool.shutdown()
        if not self._cold_steps:
            dataset.fill(self.layout.group)

    @property
    def _is_early(self) -> bool:
        return isinstance(self._steps.draw_sample, Curriculum) and self.share_done < self._steps.draw_sample.until

    def _loaded_by_stage(self, orders: Iterator[Order]) -> Iterator[list[MicroBatch] | UserError]:
        """Discards the steps that were loaded ahead when a curriculum's early stage ends."""
        left = deque(orders)
        if self._is_early:
            with closing(self._loaded(order._replace(is_early=True) for order in left)) as steps:
                while left and self._is_early:
                    step = next(steps)
                    left.popleft()
                    yield step
        if left:
            yield from self._loaded(left)

    def _loaded(self, orders: Iterable[Order]) -> Generator[list[MicroBatch] | UserError, None, None]:
        self._orders[:] = orders
        if self.processes:
            yield from self._started_workers()
            return
        # Several steps at once, where they are cheap: each return to the loader's code finds the CPU's caches cold.
        samples = sum(max(1, len(slots)) for slots in self.layout.own_slots)
        size = max(1, BURST_SAMPLES // samples) if is_cached(self.dataset) and not self._pin else 1
        bursts = (self._orders[start : start + size] for start in range(0, len(self._orders), size))
        for steps in prefetched(lambda burst: list(map(self._steps.__getitem__, burst)), bursts, self.threads):
            yield from steps

    def _started_workers(self) -> DataLoader:
        if self._workers is None:
            self._workers = DataLoader(
                self._steps,
                batch_size=None,
                sampler=self._orders,
                num_workers=self.processes,
                pin_memory=self._pin,
                persistent_workers=True,
                worker_init_fn=_start_worker,
                generator=torch.Generator(),
            )
        return self._workers


def is_cached(dataset: monai.data.Dataset) -> bool:
    """Returns whether the dataset keeps its preprocessed cases, on disk or in RAM."""
    return isinstance(dataset, PersistentDataset | monai.data.CacheDataset)


def _divide_labour(
    dataset: monai.data.Dataset, layout: BatchLayout, num_workers: int | str, only_copies: bool
) -> tuple[int, int]:
    """Returns the number of worker processes, or else of threads. A process would need its own copy of a RAM cache."""
    in_ram, group = isinstance(dataset, monai.data.CacheDataset), layout.group
    if num_workers != "auto":
        return (0, int(num_workers)) if in_ram else (int(num_workers), 0)
    # A GPU's step needs one core. A CPU's needs them more than a cached patch does.
    spare = max(1, group.cores - 1) if group.device.type == "cuda" else group.cores // (16 if is_cached(dataset) else 4)
    workers = min(spare, MOST_WORKERS)
    if workers == 0:
        return 0, 1
    is_light = only_copies and is_cached(dataset) and sum(map(len, layout.own_slots)) <= FEW_SAMPLES
    if group.device.type == "cuda" and is_light:
        return 0, min(workers, COPYING_THREADS)
    needed = workers * group.local_size * SHARED_BYTES_PER_WORKER
    cramped = SHARED_MEMORY.is_dir() and free_disk_bytes(SHARED_MEMORY) < needed
    return (0, workers) if in_ram or cramped else (workers, 0)


def _start_worker(_worker_id: int) -> None:
    """Makes a worker end with its parent, and ignore signals: they reach it too, but are the trainer's to answer."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


class EvalLoader:
    """Yields this process's items, each with its content, its UserError, or None where it only pads the sampler.

    It reads ahead in threads: worker processes would have to copy each whole volume back.
    """

    def __init__(
        self, dataset: monai.data.Dataset, sampler: monai.data.DistributedSampler, group: Group, num_workers: int | str
    ) -> None:
        self.dataset, self.sampler = dataset, sampler
        # As many threads again score or write. A CPU needs most of its cores for the network.
        auto = max(1, reader_threads(group) // (2 if group.device.type == "cuda" else 8))
        self.threads = auto if num_workers == "auto" else int(num_workers)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[tuple[Item, Any]]:
        return prefetched(self._load, enumerate(self.sampler), self.threads)

    def _load(self, turn_and_index: tuple[int, int]) -> tuple[Item, Any]:
        turn, index = turn_and_index
        is_padding = turn * self.sampler.num_replicas + self.sampler.rank >= len(self.dataset)
        return self.dataset.data[index], None if is_padding else attempt(self.dataset.__getitem__, index)
