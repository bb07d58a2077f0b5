"""MONAI's supervised evaluator, running a loop over items that are spread across the processes."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, ParamSpec, TypeVar

import monai.engines
import torch
from torch import nn

from tachyvox.case import Item
from tachyvox.data.loading import EvalLoader
from tachyvox.data.prefetch import attempt
from tachyvox.distributed import Group
from tachyvox.engine.notes import Notes
from tachyvox.engine.parallel import ParallelNetwork
from tachyvox.engine.precision import DeviceNetwork, Precision
from tachyvox.errors import Interrupted, UserError, counted, listing
from tachyvox.system.signals import raise_if_stop_requested

logger = logging.getLogger(__name__)


P = ParamSpec("P")
R = TypeVar("R")

Identity = tuple[str, int | None]
Results = list[tuple[Item, Any]]


class Stopwatch:
    """Adds up the seconds of a loop's stages, which run in several threads at once."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._lock = Lock()

    def timing(self, stage: str, work: Callable[P, R]) -> Callable[P, R]:
        """Returns `work` wrapped so that its seconds count towards this stage."""

        def timed(*arguments: P.args, **keywords: P.kwargs) -> R:
            start = time.perf_counter()
            try:
                return work(*arguments, **keywords)
            finally:
                with self._lock:
                    self.seconds[stage] += time.perf_counter() - start

        return timed


@dataclass(frozen=True)
class Loop:
    """What an evaluator does with each item. The three stages run in different threads, on different items at once."""

    title: str
    items: Sequence[Item]
    load: Callable[[Item], Any]
    predict: Callable[[Item, Any, DeviceNetwork, Notes], Any]  # the stage that needs the device
    finish: Callable[[Item, Any, Notes], Any]  # scores or writes; its result goes to rank zero, so it is small
    conclude: Callable[[Results, Notes], dict[str, Any]] = lambda results, notes: {}  # on rank zero, in items' order
    notes: Notes = field(default_factory=Notes)  # each run starts from an empty copy
    goes_on: bool = False  # whether the other items are concluded even if some fail

    def require_no_failure(self, failed: Mapping[str, str]) -> None:
        """Refuses once for all the cases that failed."""
        if problems := sorted(set(failed.values())):
            raise UserError(listing(f"{self.title} met {counted(len(problems), 'problem')}:", problems))


@dataclass(frozen=True)
class LoopOutput:
    """All that one run of a loop gave."""

    results: Results
    notes: Notes
    failed: dict[str, str]  # the problem of each case that the loop went on without


class SupervisedEvaluator(monai.engines.SupervisedEvaluator):
    """Runs a loop so that reading, the network and finishing overlap. Processes meet once, at the end."""

    def __init__(
        self,
        device: torch.device,
        val_data_loader: EvalLoader,
        network: nn.Module,
        loop: Loop,
        group: Group,
        inferer: Callable | None = None,
        val_handlers: Sequence[Any] = (),
        amp: bool = True,
    ) -> None:
        self.loop, self.group, self.loader = loop, group, val_data_loader
        self.precision, self.stopwatch = Precision.of(group, amp), Stopwatch()
        self.latest: LoopOutput | None = None  # on rank zero
        self._finishing: deque[tuple[Identity, Future]] = deque()
        self._results: dict[Identity, Any] = {}
        self._finishers = val_data_loader.threads or 1  # a GPU predicts faster than one core can compress or score
        super().__init__(
            device,
            val_data_loader,
            network,
            inferer=inferer,  # type: ignore[arg-type]
            val_handlers=val_handlers,
            amp=amp,
            decollate=False,
        )

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Leaves the loop's conclusion in `state.metrics` of every process, also of one that had no work."""
        self._results, self.state.metrics, self._notes, stopped = {}, {}, self.loop.notes.emptied(), False
        self._finishing.clear()
        parallel = isinstance(self.network, ParallelNetwork)
        unwrapped = self.network.unwrapped() if parallel else nullcontext(self.network)  # type: ignore[operator]
        with unwrapped as network, self.mode(network), ThreadPoolExecutor(self._finishers) as self._pool:
            self._on_device = DeviceNetwork(network, self.inferer, self.precision)
            try:
                if len(self.loader):
                    super().run(global_epoch)
            except Interrupted:
                stopped = True
            self._collect(leaving=0)
        self.state.epoch = global_epoch
        shares, all_notes, stops = zip(*self.group.gather((self._results, self._notes, stopped)), strict=True)
        if any(stops):
            raise Interrupted
        for other in all_notes[1:] if self.group.is_rank_zero else ():
            self._notes.merge(other)
        self.state.metrics = self.group.on_rank_zero(self.stopwatch.timing("finishing", lambda: self._conclude(shares)))

    def _iteration(self, engine: Any, batchdata: Any) -> dict[str, Any]:
        item, loaded = batchdata
        raise_if_stop_requested()
        if isinstance(loaded, UserError):
            self._results[item.identity] = loaded
        elif loaded is not None:
            predict = self.stopwatch.timing("network", self.loop.predict)
            self._finish(item, attempt(predict, item, loaded, self._on_device, self._notes))
        return {}

    def _finish(self, item: Item, predicted: Any) -> None:
        if isinstance(predicted, UserError):
            self._results[item.identity] = UserError(f"{item.case.name}: {predicted}")
            return
        self._collect(leaving=self._finishers - 1)
        finish = self.stopwatch.timing("finishing", self.loop.finish)
        self._finishing.append((item.identity, self._pool.submit(attempt, finish, item, predicted, self._notes)))

    def _collect(self, leaving: int) -> None:
        while len(self._finishing) > leaving:
            identity, future = self._finishing.popleft()
            self._results[identity] = future.result()

    def _conclude(self, shares: Sequence[dict[Identity, Any]]) -> dict[str, Any]:
        failed = {name: str(one) for share in shares for (name, _), one in share.items() if isinstance(one, UserError)}
        if not self.loop.goes_on:
            self.loop.require_no_failure(failed)
        results = [pair for pair in once_each(self.loader.dataset.data, shares) if pair[0].case.name not in failed]
        self.latest = LoopOutput(results, self._notes, failed)
        return self.loop.conclude(results, self._notes)


def once_each(items: Sequence[Item], shares: Sequence[dict[Identity, Any]]) -> Results:
    """Returns one result for each (case, slice), however often a sampler repeated it."""
    merged = {identity: result for share in reversed(shares) for identity, result in share.items()}
    missed = [item.case.name for item in items if item.identity not in merged]
    if missed:
        raise UserError(listing("The sampler left out cases, so there is no result:", missed))
    return [(item, merged[item.identity]) for item in items]
