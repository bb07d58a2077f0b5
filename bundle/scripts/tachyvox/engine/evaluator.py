"""MONAI's supervised evaluator, running a procedure over items that are spread across the processes."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import monai.engines
import torch
from torch import nn

from tachyvox.data.loading import EvalLoader, Work
from tachyvox.data.prefetch import attempt
from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.distributed import Group
from tachyvox.engine.notes import Notes
from tachyvox.engine.parallel import ParallelNetwork
from tachyvox.engine.precision import Precision
from tachyvox.engine.procedure import DeviceNetwork, Procedure, Results
from tachyvox.errors import Interrupted, UserError, counted, listing
from tachyvox.system.signals import raise_if_stop_requested

Identity = tuple[str, int | None]


@dataclass(frozen=True)
class Sweep:
    """All that one run over the items gave, for a report."""

    results: Results
    conclusion: dict[str, Any]
    notes: Notes
    failed: dict[str, str]  # the problem of each case that a procedure went on without


class SupervisedEvaluator(monai.engines.SupervisedEvaluator):
    """Reading, the network and finishing overlap. Processes meet once, at the end, even if they had no work."""

    def __init__(
        self,
        device: torch.device,
        val_data_loader: EvalLoader,
        network: nn.Module,
        procedure: Procedure,
        group: Group,
        inferer: Callable | None = None,
        val_handlers: Sequence[Any] = (),
        amp: bool = True,
    ) -> None:
        self.procedure, self.group, self.loader = procedure, group, val_data_loader
        self.precision = Precision.of(group, amp)
        self._finishing: deque[tuple[Identity, Future]] = deque()
        self._results: dict[Identity, Any] = {}
        self.latest: Sweep | None = None  # in the lead process
        self.stopwatch = procedure.stopwatch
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
        self._results, self.state.metrics = {}, {}
        self._finishing.clear()
        self.procedure.notes = notes = self.procedure.notes.emptied()
        stopped = False
        parallel = isinstance(self.network, ParallelNetwork)
        unwrapped = self.network.unwrapped() if parallel else nullcontext(self.network)  # type: ignore[operator]
        with unwrapped as network, self.mode(network), ThreadPoolExecutor(self._finishers) as self._pool:
            self._model = DeviceNetwork(network, self.inferer, self.precision)
            try:
                if len(self.loader):
                    super().run(global_epoch)
            except Interrupted:
                stopped = True
            self._collect(leaving=0)
        self.state.epoch = global_epoch
        shares, all_notes, stops = zip(
            *self.group.gather((self._results, replace(notes, judge=None), stopped)), strict=True
        )
        if any(stops):
            raise Interrupted
        for other in all_notes[1:] if self.group.is_rank_zero else ():
            notes.merge(other)
        self.state.metrics = self.group.on_rank_zero(self.stopwatch.timing("finishing", lambda: self._conclude(shares)))

    @property
    def _finishers(self) -> int:
        """A GPU predicts faster than one core can compress or score."""
        return self.loader.threads or 1

    def _iteration(self, engine: Any, batchdata: Any) -> dict[str, Any]:
        item, entry, is_padding = Work(*batchdata)
        raise_if_stop_requested()
        prediction = entry if isinstance(entry, UserError) else self._predict(item, entry)
        if isinstance(prediction, UserError):
            self._results[item.identity] = (
                prediction if prediction is entry else UserError(f"{item.case.name}: {prediction}")
            )
        else:
            self._collect(leaving=self._finishers - 1)
            finish = self.stopwatch.timing("finishing", self.procedure.finish)
            future = self._pool.submit(attempt, finish, item, prediction, is_padding)
            self._finishing.append((item.identity, future))
        return {}

    def _predict(self, item: Item, entry: Preprocessed) -> Any:
        if "traits" in entry.meta:
            self.procedure.notes.note_traits(item.case.name, entry.meta["traits"])
        return attempt(self.stopwatch.timing("network", self.procedure.predict), entry, self._model)

    def _collect(self, leaving: int) -> None:
        while len(self._finishing) > leaving:
            identity, future = self._finishing.popleft()
            self._results[identity] = future.result()

    def _conclude(self, shares: Sequence[dict[Identity, Any]]) -> dict[str, Any]:
        failed = {name: str(one) for share in shares for (name, _), one in share.items() if isinstance(one, UserError)}
        if not self.procedure.goes_on:
            require_no_failure(self.procedure, failed)
        results = [pair for pair in once_each(self.loader.dataset.data, shares) if pair[0].case.name not in failed]
        self.latest = Sweep(results, self.procedure.conclude(results), self.procedure.notes, failed)
        return self.latest.conclusion


def require_no_failure(procedure: Procedure, failed: Mapping[str, str]) -> None:
    if problems := sorted(set(failed.values())):
        raise UserError(listing(f"{procedure.title} met {counted(len(problems), 'problem')}:", problems))


def once_each(items: Sequence[Item], shares: Sequence[dict[Identity, Any]]) -> Results:
    """One result for each (case, slice), however often padding repeated it."""
    merged = {identity: result for share in reversed(shares) for identity, result in share.items()}
    missed = [item.case.name for item in items if item.identity not in merged]
    if missed:
        raise UserError(listing("The sampler left out cases, so there is no result:", missed))
    return [(item, merged[item.identity]) for item in items]
