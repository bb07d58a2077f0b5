"""Times the parts of a few training steps. The device is waited for after each part, which real steps never do."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import torch
from monai.engines import IterationEvents
from torch.nn.modules.batchnorm import _BatchNorm

from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.system.signals import stop_requested

WARM_UP_STEPS, EXCHANGES = 5, 5
MOST_STEPS, MOST_SECONDS = 200, 4.0  # for the whole step, and again for its parts
PARTS = ("read", "augment", "forward", "backward", "optimizer")


@dataclass(frozen=True)
class StepProfile:
    """Seconds per step."""

    whole: float  # as training runs it
    parts: dict[str, float]
    exchange: float  # measured by itself; training overlaps some of it with the backward pass
    gradient_bytes: int
    batch_bytes: int  # that this process reads for a step


def profile_steps(trainer: SupervisedTrainer) -> StepProfile:
    """Times a few steps and their parts. Every process must call this. It changes the weights, and saves nothing."""
    steps = chain.from_iterable(repeat(trainer.loader))  # epoch after epoch
    trainer.tune_device()
    trainer.network.train()
    try:
        with _PartTimer(trainer) as timer:
            for _ in range(WARM_UP_STEPS):
                trainer.step(passes := next(steps))
            timer.restart()
            count = _take_steps(trainer, steps)
        parts = dict(zip(PARTS, trainer.group.largest(*(timer.seconds[part] / count for part in PARTS)), strict=True))
        started = _now(trainer)
        count = _take_steps(trainer, steps)
        whole = (_now(trainer) - started) / count
    finally:
        trainer.loader.close()
    gradients = sum(parameter.numel() * parameter.element_size() for parameter in trainer.network.parameters())
    read = sum(value.nbytes for one in passes for value in one.batch.values() if isinstance(value, torch.Tensor))
    return StepProfile(whole, parts, _exchange_seconds(trainer, gradients), gradients, read)


class _PartTimer:
    def __init__(self, trainer: SupervisedTrainer) -> None:
        self._trainer, self._prepare = trainer, trainer.prepare_batch
        self.restart()

    def __enter__(self) -> "_PartTimer":
        ends = {
            IterationEvents.LOSS_COMPLETED: "forward",
            IterationEvents.BACKWARD_COMPLETED: "backward",
            IterationEvents.MODEL_COMPLETED: "optimizer",
        }
        self._handles = [self._trainer.add_event_handler(event, self._end, part) for event, part in ends.items()]
        self._trainer.prepare_batch = self._timed_prepare_batch
        return self

    def __exit__(self, *_: object) -> None:
        self._trainer.prepare_batch = self._prepare
        for handle in self._handles:
            handle.remove()

    def restart(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._last = _now(self._trainer)

    def _timed_prepare_batch(self, batch: dict[str, Any]) -> Any:
        self._end("read")
        prepared = self._prepare(batch)
        self._end("augment")
        return prepared

    def _end(self, part: str) -> None:
        now = _now(self._trainer)
        self.seconds[part] += now - self._last
        self._last = now


def _take_steps(trainer: SupervisedTrainer, steps: Iterator[Any]) -> int:
    started = time.perf_counter()
    for count in range(1, MOST_STEPS + 1):
        trainer.step(next(steps))
        seconds, stopping = trainer.group.largest(time.perf_counter() - started, stop_requested.is_set())
        if stopping or (count >= 3 and seconds > MOST_SECONDS):
            break
    return count


def _exchange_seconds(trainer: SupervisedTrainer, gradient_bytes: int) -> float:
    """Times the exchange of the gradients once, and of two small messages for each batch norm."""
    if trainer.group.is_alone:
        return 0.0
    norms = [module.num_features for module in trainer.network.modules() if isinstance(module, _BatchNorm)]
    messages = [torch.zeros(size, device=trainer.state.device) for size in (gradient_bytes // 4, *norms, *norms)]
    add_up = trainer.group.adder()
    trainer.group.barrier()
    started = _now(trainer)
    for message in messages * EXCHANGES:
        add_up(message)
    return (_now(trainer) - started) / EXCHANGES


def _now(trainer: SupervisedTrainer) -> float:
    if trainer.state.device.type == "cuda":
        torch.cuda.synchronize(trainer.state.device)
    return time.perf_counter()
