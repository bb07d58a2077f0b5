"""Handlers that are added to a real `tachyvox train`, to time its parts."""

import time

import torch
from ignite.engine import Engine, Events

from peers.contenders.channel import command_seconds, report
from peers.contenders.rates import patches_per_second, rate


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
    """When training has ended: forward, loss, backward and optimizer on one fixed batch, and nothing else."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._keep)
        trainer.add_event_handler(Events.COMPLETED, self._measure)

    def _keep(self, trainer: Engine) -> None:
        self.last_step = trainer.state.batch

    def _measure(self, trainer: Engine) -> None:
        images, labels = _prepared(trainer, self.last_step)
        images = images.to(memory_format=torch.channels_last_3d)
        trainer.network.train()
        started, steps = time.perf_counter(), 0
        while (passed := time.perf_counter() - started) < self.seconds:
            with trainer.precision.autocast():
                loss = trainer.loss_function(trainer.network(images), labels).mean()
            loss.backward()
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()
            steps += 1
        report({"bare_steps_per_second": steps / passed, "batch": len(images), "precision": str(trainer.precision)})


def _prepared(trainer: Engine, step: list) -> tuple[torch.Tensor, torch.Tensor]:
    (only_pass,) = step
    return trainer.prepare_batch(only_pass.batch)[:2]
