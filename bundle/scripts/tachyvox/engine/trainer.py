"""MONAI's supervised trainer with a step that is the same on any device and any number of processes."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import monai.engines
import torch
from ignite.engine import Events
from monai.engines import IterationEvents
from monai.handlers import LrScheduleHandler
from monai.inferers import Inferer
from monai.utils import CommonKeys

from tachyvox.data.loading import MicroBatch, TrainLoader
from tachyvox.draws import Purpose, generator
from tachyvox.engine.kernels import fuse
from tachyvox.engine.parallel import ParallelNetwork
from tachyvox.engine.precision import Precision, channels_last
from tachyvox.errors import Interrupted, UserError
from tachyvox.runs.folder import Limits, Progress
from tachyvox.system.machine import keep_freed_memory
from tachyvox.system.signals import stop_requested

logger = logging.getLogger(__name__)

STEPS_BETWEEN_LOSS_CHECKS = 50  # reading the loss makes the host wait for a GPU
UNBOUNDED_EPOCHS = 10**9


class SupervisedTrainer(monai.engines.SupervisedTrainer):
    """MONAI's step autocasts only on CUDA, exchanges gradients in every pass, and lets a NaN loss through.

    After each step all processes agree on `progress.seconds` and on `stopping`, so handlers may act on them.
    """

    network: ParallelNetwork

    def __init__(
        self,
        device: torch.device,
        max_epochs: int | None,
        train_data_loader: TrainLoader,
        network: ParallelNetwork,
        optimizer: torch.optim.Optimizer,
        loss_function: Callable,
        prepare_batch: Callable,
        apply_loss: Callable,
        limits: Limits,
        seed: int,
        inferer: Inferer | None = None,
        own_handlers: Sequence[Any] = (),
        train_handlers: Sequence[Any] = (),
        amp: bool = True,
        max_gradient_norm: float = 12.0,
        compile: bool = False,
    ) -> None:
        super().__init__(
            device,
            max_epochs or UNBOUNDED_EPOCHS,
            train_data_loader,
            network,
            optimizer,
            loss_function.to(device) if isinstance(loss_function, torch.nn.Module) else loss_function,
            prepare_batch=prepare_batch,
            inferer=inferer,
            amp=amp,
            decollate=False,
        )
        self.loader, self.group = train_data_loader, train_data_loader.layout.group
        self.limits, self.progress, self.stopping = replace(limits, epochs=max_epochs), Progress(), False
        self.precision = Precision.of(self.group, amp)
        self.loss_scaler = self.precision.scaler()
        if compile:
            fuse(*(part for part in (network, loss_function) if isinstance(part, torch.nn.Module)))
        self._seed, self._max_gradient_norm = seed, float(max_gradient_norm)
        self._apply_loss = apply_loss
        self._transfer = Transfer(self.state.device)
        self._unread_loss = torch.zeros((), device=self.state.device)
        self._last_tick = self._fetch_started = 0.0
        self.add_event_handler(Events.EPOCH_STARTED, self._open_epoch)
        self.add_event_handler(Events.GET_BATCH_STARTED, self._start_fetch)
        self.add_event_handler(Events.GET_BATCH_COMPLETED, self._end_fetch)
        self.add_event_handler(Events.EPOCH_COMPLETED, self.settle)
        self.add_event_handler(Events.TERMINATE, self._close_open_epoch)
        own_handlers, added = _with_replacements(own_handlers, train_handlers)
        self._is_watched = bool(added)
        self._register_handlers([*own_handlers, *added])
        # After the handlers: they restore the progress, and save it.
        self.add_event_handler(Events.STARTED, self._take_up)
        self.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)

    def run(self) -> None:  # type: ignore[override]
        self.tune_device()
        if self.group.is_rank_zero:
            logger.info("Precision: %s. Loading with %s.", self.precision, self.loader)
        try:
            monai.engines.Workflow.run(self)  # MONAI's trainer would make a new scaler, and for CUDA only
        finally:
            self.loader.close()

    def tune_device(self) -> None:
        """Sets the device up for a step that comes again and again, with the same few shapes."""
        torch.backends.cudnn.benchmark = True
        if self.state.device.type == "cpu":
            keep_freed_memory(not self.network.saves_memory)

    def tick(self) -> float:
        """Agrees with the other processes on the clock and on stopping. Returns the seconds since the last tick."""
        now = time.perf_counter()
        passed, stopping = self.group.largest(now - self._last_tick, stop_requested.is_set())
        self._last_tick, self.stopping = now, bool(stopping)
        self.progress.seconds += passed
        return passed

    def settle(self) -> None:
        """Reads the loss that has gathered on the device. Every process must call this; all fail together."""
        with self.group.exchanging():
            own = self._unread_loss.item()
        loss = sum(self.group.gather(own))
        self._unread_loss.zero_()
        if not math.isfinite(loss):
            raise UserError(
                f"The loss is not finite ({loss}) by step {self.progress.steps}, so training stopped; what was saved "
                "before is whole. Try a lower learning_rate, or --amp false, in a new output_dir."
            )
        self.progress.open_epoch.loss_sum += loss

    def _iteration(self, engine: Any, batchdata: Any) -> Any:
        self._seed_dropout()
        with self.group.exchanging():
            loss = self.step(batchdata)
        self._count_step(loss)
        return self._by_sample(self.state.output) if self._is_watched else self.state.output

    @staticmethod
    def _by_sample(output: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns the last pass as MONAI's handlers expect it: a dict for each sample, each with the loss."""
        samples = {key: one for key, one in output.items() if torch.is_tensor(one) and one.ndim}
        loss, count = output[CommonKeys.LOSS], len(output[CommonKeys.IMAGE])
        return [{**{key: one[index] for key, one in samples.items()}, CommonKeys.LOSS: loss} for index in range(count)]

    def step(self, passes: list[MicroBatch]) -> torch.Tensor:
        """Changes the weights once, and returns this process's part of the loss."""
        loss = torch.stack([self._backward(one, one is passes[-1]) for one in passes]).sum()
        self.loss_scaler.unscale_(self.optimizer)
        self._clip_gradients()
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()
        self.optimizer.zero_grad()
        self.state.output[CommonKeys.LOSS] = loss * self.group.size
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return loss

    def _backward(self, one: MicroBatch, is_last: bool) -> torch.Tensor:
        """Runs one micro-batch forward and backward, and returns its part of the global batch's mean loss."""
        inputs, target, *extras = self.prepare_batch(self._transfer(one.batch))
        inputs = channels_last(inputs)
        with self.network.one_pass(is_last, counted=one.samples > 0):
            with self.precision.autocast():
                prediction = self.inferer(inputs, self.network, *extras)
                self.state.output = {CommonKeys.IMAGE: inputs, CommonKeys.LABEL: target, CommonKeys.PRED: prediction}
                self.fire_event(IterationEvents.FORWARD_COMPLETED)
                loss = self._apply_loss(self.loss_function, prediction, target, one.batch)
                share = loss.mean() * (one.samples / self.loader.layout.batch_size)
            self.fire_event(IterationEvents.LOSS_COMPLETED)
            self.loss_scaler.scale(share * self.group.size).backward()  # gradients are averaged over the processes
        self.state.output[CommonKeys.PRED] = prediction.detach() if torch.is_tensor(prediction) else prediction
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        return share.detach().float()

    def _clip_gradients(self) -> None:
        weights = [weight for weight in self.network.parameters() if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])  # type: ignore[misc]
        if not (type(norm) is torch.Tensor and norm.is_cpu and norm < self._max_gradient_norm):  # a CPU may look
            torch.nn.utils.clip_grads_with_norm_(weights, self._max_gradient_norm, norm)

    def _seed_dropout(self) -> None:
        seed = int(generator(self._seed, Purpose.NETWORK, self.progress.steps, self.group.rank).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.state.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _count_step(self, loss: torch.Tensor) -> None:
        self._unread_loss += loss
        self.progress.steps += 1
        self.progress.open_epoch.steps += 1
        steps = self.progress.open_epoch.steps
        if steps % STEPS_BETWEEN_LOSS_CHECKS == 0 or steps == self.state.epoch_length:
            self.settle()
        self.progress.open_epoch.training_seconds += self.tick()

    def _take_up(self) -> None:
        """Puts ignite where the progress stands, and closes an epoch that was stopped in its validation."""
        self.group.barrier()
        self._last_tick = time.perf_counter()
        if self.epoch_is_over():
            self.state.epoch = self.progress.epochs + 1
            self.fire_event(Events.EPOCH_COMPLETED)
        self.state.epoch = self.progress.epochs
        self.state.iteration = self.progress.epochs * self.state.epoch_length + self.progress.open_epoch.steps
        if self.limits.reached(self.progress):
            self.terminate()

    def epoch_is_over(self) -> bool:
        """Returns whether the open epoch has taken its last step, by its length or by the run's limits."""
        steps = self.progress.open_epoch.steps
        return steps == self.state.epoch_length or (steps > 0 and self.limits.share_done(self.progress) >= 1)

    def _open_epoch(self) -> None:
        self.network.train()
        self.loader.seek(self.progress.epochs, self.progress.open_epoch.steps)

    def _start_fetch(self) -> None:
        self.loader.share_done = self.limits.share_done(self.progress)
        self._fetch_started = time.perf_counter()

    def _end_fetch(self) -> None:
        self.progress.open_epoch.waiting_seconds += time.perf_counter() - self._fetch_started

    def _after_step(self) -> None:
        if self.stopping:
            raise Interrupted
        if self.epoch_is_over() and self.progress.open_epoch.steps < self.state.epoch_length:
            self.terminate_epoch()

    def _after_epoch(self) -> None:
        if self.limits.reached(self.progress):
            self.terminate()
        elif self.stopping:
            raise Interrupted

    def _close_open_epoch(self) -> None:
        """Closes an epoch that a user's handler has cut short, so that its weights are not lost."""
        if self.progress.open_epoch.steps:
            self.fire_event(Events.EPOCH_COMPLETED)


def _with_replacements(own: Sequence[Any], given: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the trainer's handlers, each replaced by the user's of the same kind; and the user's others."""

    def kind(handler: Any) -> tuple:
        if isinstance(handler, LrScheduleHandler) or type(handler).__name__ == "LearningRateSchedule":
            return ("schedule",)
        return type(handler), getattr(handler, "validator", None)

    replacements = {kind(handler): handler for handler in reversed(given)}
    kept = [replacements.get(kind(handler), handler) for handler in own]
    return kept, [handler for handler in given if not any(handler is one for one in kept)]


class Transfer:
    """Moves a batch's tensors to the device; to a GPU on a stream of its own, while it computes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._stream is None:
            return {**batch, **self._moved(batch)}
        with torch.cuda.stream(self._stream):
            moved = self._moved(batch)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._stream)
        for tensor in moved.values():
            tensor.record_stream(computing)  # or the next copy could reuse its memory while the step reads it
        return {**batch, **moved}

    def _moved(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {name: one.to(self._device, non_blocking=True) for name, one in batch.items() if torch.is_tensor(one)}
