"""Handlers that are added to a real `tachyvox train`, to time its parts."""

import copy
import time

import torch
from ignite.engine import Engine, Events

from peers.contenders.channel import command_seconds, report
from peers.contenders.rates import patches_per_second, rate
from tachyvox.engine.optimizer import parameter_groups


class FirstStep:
    """Afterwards it fills the cache, in case that had not been waited for, and ends the run."""

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._stop)

    def _stop(self, trainer: Engine) -> None:
        report({"seconds": command_seconds()})
        for index in range(len(trainer.data_loader.dataset)):
            trainer.data_loader.dataset[index]
        raise SystemExit(0)


class Patches:
    """Takes batches as far as the network's input, and ends the run before its first step."""

    def __init__(self, seconds: float, augmented: bool) -> None:
        self.seconds, self.augmented = seconds, augmented

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.STARTED, self._measure)

    def _measure(self, trainer: Engine) -> None:
        # The loader cuts several batches at once.
        value = patches_per_second(trainer.data_loader, lambda step: _prepared(trainer, step), self.seconds, burst=8)
        report({"rates": [rate(self.augmented, 1, "auto", value)]})
        raise SystemExit(0)


class BareStep:
    """Forward, loss, backward and optimizer on one fixed batch, and nothing else.

    A copy of the network takes such steps in turns with the real ones, so that both meet the same noise.
    """

    def __init__(self, every: int = 40, steps: int = 12) -> None:
        self.every, self.steps, self._seconds, self._taken = every, steps, 0.0, 0

    def attach(self, trainer: Engine) -> None:
        self._network = copy.deepcopy(trainer.network.module)
        orthogonal = any(group.get("orthogonal") for group in trainer.optimizer.param_groups)
        self._optimizer = type(trainer.optimizer)(parameter_groups(self._network, orthogonal), 1e-4)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(lambda _, step: step % self.every == 2), self._take_turn)
        trainer.add_event_handler(Events.COMPLETED, self._report)

    def _take_turn(self, trainer: Engine) -> None:
        began = time.perf_counter()
        images, labels = _prepared(trainer, trainer.state.batch)
        images = images.to(memory_format=torch.channels_last_3d)
        for step in range(1 + self.steps):
            if step == 1:  # the first warms the caches
                started = time.perf_counter()
            with trainer.precision.autocast():
                loss = trainer.loss_function(self._network(images), labels).mean()
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        self._seconds, self._taken = self._seconds + time.perf_counter() - started, self._taken + self.steps
        trainer._last_tick += time.perf_counter() - began  # the run's clock stands still meanwhile

    def _report(self, trainer: Engine) -> None:
        figures = {"batch": trainer.loader.layout.batch_size, "precision": str(trainer.precision)}
        report({"bare_steps_per_second": self._taken / self._seconds, **figures})


def _prepared(trainer: Engine, step: list) -> tuple[torch.Tensor, torch.Tensor]:
    (only_pass,) = step
    return trainer.prepare_batch(only_pass.batch)[:2]
