"""Saves a run so that it can continue exactly, on any number of processes."""

import copy
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

import torch
from ignite.engine import Events

from tachyvox.engine import optimizer
from tachyvox.engine.parallel import for_rank_zero
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.errors import Interrupted, UserError
from tachyvox.formats.tables import write_rows
from tachyvox.runs.folder import Checkpoint, Progress, RunFolder, save_tensors

SAVING_SHARE = 0.01  # of the run's time; beyond it, epochs end without a checkpoint
FREE_SECONDS = 0.25  # so that a run's first epochs are saved too


class Checkpointer:
    """Saves with each epoch that can afford it, every `minutes`, and at any stop. Attach it after the history.

    Training waits only for a copy of its state, which a thread then writes. The checkpoint is written first, and
    model.pt and history.csv follow from it, so a kill between them loses nothing.
    """

    def __init__(self, folder: RunFolder, resume_from: Checkpoint | None = None, minutes: float = 9) -> None:
        self.folder, self._resume_from, self.minutes = folder, resume_from, float(minutes)
        self.seconds_spent = 0.0  # that saving has taken from training
        self._saved_at = self._began_at = 0.0  # on the run's clock
        self._unsaved_best: dict[str, torch.Tensor] = {}
        self._writing: Future[float] | None = None
        self._history_lock, self._rows_written = threading.Lock(), 0

    def attach(self, trainer: SupervisedTrainer) -> None:
        trainer.add_event_handler(Events.STARTED, self._restore)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._save_if_due)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save_if_affordable)
        trainer.add_event_handler(Events.COMPLETED | Events.TERMINATE, self._save_last)  # ignite may skip the first
        trainer.add_event_handler(Events.EXCEPTION_RAISED, self._save_what_is_sound)

    def _restore(self, trainer: SupervisedTrainer) -> None:
        checkpoint, self._resume_from = self._resume_from, None
        if checkpoint is None:
            return
        trainer.progress = checkpoint.progress
        self._saved_at = self._began_at = checkpoint.progress.seconds
        trainer.network.load_plain_state(checkpoint.network)
        optimizer.load_plain_state(trainer.optimizer, checkpoint.optimizer)
        if checkpoint.loss_scaler:
            trainer.loss_scaler.load_state_dict(checkpoint.loss_scaler)
        for tensors in (checkpoint.network, checkpoint.optimizer, checkpoint.best_network):
            tensors.clear()  # the config still refers to them

    def _save_if_due(self, trainer: SupervisedTrainer) -> None:
        minutes = min(1, self.minutes) if trainer.epoch_is_over() else self.minutes  # validation may be long, or fail
        if trainer.progress.seconds - self._saved_at >= 60 * minutes:
            self._save(trainer)

    def _save_if_affordable(self, trainer: SupervisedTrainer) -> None:
        started, progress = time.perf_counter(), trainer.progress
        allowed = FREE_SECONDS + SAVING_SHARE * (progress.seconds - self._began_at)
        patience = max(0, allowed - self.seconds_spent)
        affordable = trainer.group.on_rank_zero(lambda: self._has_written(patience) and self.seconds_spent <= allowed)
        if progress.best_epoch == progress.epochs:
            self._unsaved_best.clear()  # first, so that two copies never take memory
            self._unsaved_best = {} if affordable else trainer.network.copy_of_state()
        self.seconds_spent += time.perf_counter() - started
        if affordable:
            self._save(trainer)
        else:
            trainer.group.on_rank_zero(lambda: self._write_history(progress.history))

    def _save_last(self, trainer: SupervisedTrainer) -> None:
        if trainer.progress.seconds > self._saved_at:
            self._save(trainer)
        trainer.group.on_rank_zero(self._has_written)

    def _save_what_is_sound(self, trainer: SupervisedTrainer, error: BaseException) -> None:
        if isinstance(error, Interrupted):
            self._save_last(trainer)
        if self._writing is not None:
            wait([self._writing])
        if self._unsaved_best and trainer.group.is_rank_zero:  # the present weights may be spoilt, but these are not
            with suppress(RuntimeError, UserError):  # the device or the disk may be what failed
                _write_weights({name: tensor.cpu() for name, tensor in self._unsaved_best.items()}, self.folder)
        raise error

    def _save(self, trainer: SupervisedTrainer) -> None:
        trainer.settle()
        started, group = time.perf_counter(), trainer.group
        group.on_rank_zero(self._has_written)
        best = {} if _ends_best_epoch(trainer.progress) else self._unsaved_best
        checkpoint = Checkpoint(
            copy.deepcopy(trainer.progress),
            trainer.network.plain_state(),
            optimizer.plain_state(trainer.optimizer, group),
            trainer.loss_scaler.state_dict(),
            {name: for_rank_zero(tensor, group) for name, tensor in best.items()},
        )
        if group.is_rank_zero:
            writer = ThreadPoolExecutor(1, "checkpoint")
            self._writing = writer.submit(self._write, checkpoint, group.device.type == "cpu")
            writer.shutdown(wait=False)  # an idle thread would keep its OpenMP team, which slows a CPU's steps
        self._saved_at, self._unsaved_best = trainer.progress.seconds, {}
        self.seconds_spent += time.perf_counter() - started

    def _write(self, checkpoint: Checkpoint, shares_cores: bool) -> float:
        """Returns the seconds that it took from training, which on a CPU needs the same cores."""
        started = time.thread_time()
        self.folder.write_checkpoint(checkpoint)
        publish_weights(checkpoint, self.folder)
        self._write_history(checkpoint.progress.history)
        return (time.thread_time() - started) * shares_cores

    def _write_history(self, rows: list[dict]) -> None:
        """Writes history.csv unless it has these rows: an unsaved epoch may have overtaken the writing thread."""
        with self._history_lock:
            if len(rows) > self._rows_written:
                write_rows(self.folder.history, rows)
                self._rows_written = len(rows)

    def _has_written(self, within_seconds: float | None = None) -> bool:
        """Waits for the writer, and raises what it raised."""
        if (writing := self._writing) is not None:
            if wait([writing], within_seconds).not_done:
                return False
            self._writing = None
            self.seconds_spent += writing.result()
        return True


def publish(checkpoint: Checkpoint, folder: RunFolder) -> None:
    """Makes model.pt and history.csv those of the checkpoint that a run continues from."""
    publish_weights(checkpoint, folder)
    if checkpoint.progress.epochs:
        write_rows(folder.history, checkpoint.progress.history)


def publish_weights(checkpoint: Checkpoint, folder: RunFolder) -> None:
    """Writes model.pt, if the checkpoint holds the best epoch's weights."""
    if best := checkpoint.network if _ends_best_epoch(checkpoint.progress) else checkpoint.best_network:
        _write_weights(best, folder)


def _write_weights(weights: dict[str, torch.Tensor], folder: RunFolder) -> None:
    save_tensors(folder.weights, {name: tensor.contiguous() for name, tensor in weights.items()})


def _ends_best_epoch(progress: Progress) -> bool:
    return progress.best_epoch == progress.epochs and progress.open_epoch.steps == 0
