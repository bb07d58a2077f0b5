"""Saves a run so that it can continue exactly, on any number of processes."""

import torch
from ignite.engine import Events

from tachyvox.engine import optimizer
from tachyvox.engine.run_folder import Checkpoint, RunFolder, save_tensors
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.errors import Interrupted
from tachyvox.formats.tables import write_rows


class Checkpointer:
    """Saves with each epoch, every `minutes`, and when asked to stop. Attach it after the history.

    The checkpoint is written first, and model.pt and history.csv follow from it, so a kill between them loses nothing.
    """

    def __init__(self, folder: RunFolder, resume_from: Checkpoint | None = None, minutes: float = 9) -> None:
        self.folder, self._resume_from, self.minutes = folder, resume_from, float(minutes)
        self._saved_at = 0.0

    def attach(self, trainer: SupervisedTrainer) -> None:
        trainer.add_event_handler(Events.STARTED, self._restore)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._save_if_due)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save)
        trainer.add_event_handler(Events.EXCEPTION_RAISED, self._save_if_interrupted)

    def _restore(self, trainer: SupervisedTrainer) -> None:
        checkpoint, self._resume_from = self._resume_from, None
        if checkpoint is None:
            return
        trainer.progress, self._saved_at = checkpoint.progress, checkpoint.progress.seconds
        trainer.network.load_plain_state(checkpoint.network)
        optimizer.load_plain_state(trainer.optimizer, checkpoint.optimizer)
        if checkpoint.loss_scaler:
            trainer.loss_scaler.load_state_dict(checkpoint.loss_scaler)
        checkpoint.network.clear()  # the config still refers to it
        checkpoint.optimizer.clear()

    def _save_if_due(self, trainer: SupervisedTrainer) -> None:
        minutes = min(1, self.minutes) if trainer.epoch_is_over() else self.minutes  # validation may be long, or fail
        if trainer.progress.seconds - self._saved_at >= 60 * minutes:
            self._save(trainer)

    def _save_if_interrupted(self, trainer: SupervisedTrainer, error: BaseException) -> None:
        if isinstance(error, Interrupted) and trainer.progress.seconds > self._saved_at:
            self._save(trainer)
        raise error

    def _save(self, trainer: SupervisedTrainer) -> None:
        trainer.settle()
        states = trainer.network.plain_state(), optimizer.plain_state(trainer.optimizer, trainer.group)
        checkpoint = Checkpoint(trainer.progress, *states, trainer.loss_scaler.state_dict())

        def write() -> None:
            self.folder.write_checkpoint(checkpoint)
            publish(checkpoint, self.folder)

        trainer.group.by_lead(write)
        self._saved_at = trainer.progress.seconds


def publish(checkpoint: Checkpoint, folder: RunFolder) -> None:
    """Brings model.pt and history.csv up to a checkpoint."""
    progress = checkpoint.progress
    if progress.epochs and progress.open_epoch.steps == 0:
        if progress.best_epoch == progress.epochs:
            weights = {
                name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in checkpoint.network.items()
            }
            save_tensors(folder.weights, weights)
        write_rows(folder.history, progress.history)
