"""What happens around the steps: the schedule, the history, progress bars and a warning of slow data."""

import logging
import math
from typing import Any

from ignite.engine import Engine, Events
from tqdm import tqdm

from tachyvox.data.datasets import SmartCacheDataset
from tachyvox.data.loading import TrainLoader, is_cached
from tachyvox.engine.evaluator import SupervisedEvaluator
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.errors import Interrupted
from tachyvox.runs.folder import OpenEpoch
from tachyvox.system.logs import progress_bar

logger = logging.getLogger(__name__)

HIGH_WAIT = 0.15
LEAST_SECONDS = 10  # before that, starting the workers is most of the wait


class LearningRateSchedule:
    """Warm-up, hold, then a straight line to zero, over the share of the run that is done."""

    def __init__(self, warm_up: float = 0.03, decay: float = 0.6) -> None:
        self.warm_up, self.decay = float(warm_up), float(decay)

    def attach(self, trainer: SupervisedTrainer) -> None:
        self._peaks = [group["lr"] for group in trainer.optimizer.param_groups]
        trainer.add_event_handler(Events.ITERATION_STARTED, self._set_rate)

    def factor(self, done: float) -> float:
        """Returns the rate as a share of its peak, when this share of the run is done."""
        return min(done / self.warm_up if self.warm_up else 1, 1, (1 - done) / self.decay if self.decay else 1)

    def _set_rate(self, trainer: SupervisedTrainer) -> None:
        factor = self.factor(trainer.limits.share_done(trainer.progress, steps_ahead=0.5))
        for group, peak in zip(trainer.optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * factor


class History:
    """Closes each epoch with a row of figures, and notes the best, or the last. Attach it after validation."""

    def __init__(self, validator: SupervisedEvaluator, keeps_last: bool = False) -> None:
        self.validator, self._keeps_last = validator, keeps_last

    def attach(self, trainer: SupervisedTrainer) -> None:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._close_epoch)

    def _close_epoch(self, trainer: SupervisedTrainer) -> None:
        progress, key = trainer.progress, trainer.limits.key_metric
        ends = trainer.limits.share_done(progress) >= 1
        if ends and self.validator.state.epoch != trainer.state.epoch:  # the last epoch fell between intervals
            self.validator.run(trainer.state.epoch)
        scores = self.validator.state.metrics if self.validator.state.epoch == trainer.state.epoch else {}
        row = self._row(trainer, {name: None if math.isnan(value) else value for name, value in scores.items()})
        progress.history.append(row)
        progress.open_epoch = OpenEpoch()
        score = row.get(f"val_{key}")
        best = progress.best_score
        if self._keeps_last or best is None or (score is not None and trainer.limits.is_better(score, best)):
            progress.best_epoch, progress.best_score = progress.epochs, score
        validation = "" if score is None else f", validation {key} {score:.4f}"
        logger.info(
            f"Epoch {progress.epochs}: loss {row['train_loss']:.4f}{validation}, "
            f"{row['samples_per_second']:.1f} samples/s, data wait {row['data_wait']:.1%}, "
            f"{tqdm.format_interval(seconds_left(trainer))} left."
        )

    @staticmethod
    def _row(trainer: SupervisedTrainer, scores: dict[str, float | None]) -> dict[str, Any]:
        progress, epoch = trainer.progress, trainer.progress.open_epoch
        trainer.tick()
        (waited,) = trainer.group.largest(epoch.waiting_seconds)
        return {
            "epoch": progress.epochs + 1,
            "step": progress.steps,
            "train_loss": epoch.loss_sum / epoch.steps,
            **{f"val_{name}": score for name, score in scores.items()},
            "seconds": progress.seconds - sum(row["seconds"] for row in progress.history),
            "samples_per_second": epoch.steps * trainer.loader.layout.batch_size / epoch.training_seconds,
            "data_wait": waited / epoch.training_seconds,
        }


class SmartCacheHandler:
    """Moves a smart window on before each epoch; other datasets have none.

    MONAI's moves it after each, the last included, and the wait for it would not count as data wait.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def attach(self, trainer: SupervisedTrainer) -> None:
        if isinstance(self.dataset, SmartCacheDataset):
            trainer.add_event_handler(Events.STARTED, self.dataset.start)
            trainer.add_event_handler(Events.EPOCH_STARTED, self._move)

    def _move(self, trainer: SupervisedTrainer) -> None:
        while self.dataset.epoch < trainer.progress.epochs:
            self.dataset.update_cache()
        waited = trainer.tick()
        trainer.progress.open_epoch.waiting_seconds += waited
        trainer.progress.open_epoch.training_seconds += waited
        if trainer.stopping:  # the window may be only half loaded
            raise Interrupted


class ProgressBar:
    """One bar on screen, however many processes there are."""

    def attach(self, engine: Engine) -> None:
        if not engine.group.is_rank_zero:  # type: ignore[attr-defined]
            return
        if isinstance(engine, SupervisedTrainer):
            engine.add_event_handler(Events.STARTED, self._open_training)
            engine.add_event_handler(Events.ITERATION_COMPLETED, self._advance_training)
        else:
            engine.add_event_handler(Events.STARTED, self._open_loop)
            engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: self._bar.update())
        engine.add_event_handler(Events.COMPLETED, lambda: self._bar.close())

    def _open_training(self) -> None:
        layout = "Training {percentage:3.0f}%|{bar}| {desc}"
        self._bar = progress_bar(total=1, leave=False, disable=None, delay=0, bar_format=layout)

    def _advance_training(self, trainer: SupervisedTrainer) -> None:
        left = tqdm.format_interval(seconds_left(trainer))
        self._bar.set_description_str(f"step {trainer.progress.steps}, {left} left", refresh=False)
        self._bar.update(trainer.limits.share_done(trainer.progress) - self._bar.n)

    def _open_loop(self, evaluator: SupervisedEvaluator) -> None:
        self._bar = progress_bar(total=len(evaluator.loader), desc=evaluator.loop.title, leave=False, disable=None)


def seconds_left(trainer: SupervisedTrainer) -> float:
    """Estimates how much longer training will take, from its pace so far."""
    done = trainer.limits.share_done(trainer.progress)
    return trainer.progress.seconds * (1 - done) / done if done else 0.0


def remedy(loader: TrainLoader) -> str:
    """Says what may shorten the wait for this loader's data."""
    workers, cores = loader.processes or loader.threads, loader.layout.group.cores
    if not is_cached(loader.dataset):
        return "Each sample is read from its source: try --cache persistent, with a cache_dir that has room."
    if workers < cores - 1 or not workers:
        return f"Try --num_workers {min(max(2, 2 * workers), max(1, cores - 1))}."
    return "The workers have every core: give the job more, or put cache_dir on a faster, local disk."


class WaitWarning:
    """Says once that the data wait is high."""

    def attach(self, trainer: SupervisedTrainer) -> None:
        self._has_said = not trainer.group.is_rank_zero
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._look)

    def _look(self, trainer: SupervisedTrainer) -> None:
        progress = trainer.progress
        if self._has_said or not progress.history or trainer.loader.was_preparing or progress.seconds < LEAST_SECONDS:
            return
        if (share := progress.history[-1]["data_wait"]) >= HIGH_WAIT:
            logger.warning("Training waits for data %.0f%% of the time. %s", 100 * share, remedy(trainer.loader))
            self._has_said = True
