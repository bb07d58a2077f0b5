"""What to do when training waits for its data."""

import logging

from ignite.engine import Events

from tachyvox.data.loading import StepLoader, is_cached
from tachyvox.engine.trainer import SupervisedTrainer

logger = logging.getLogger(__name__)

HIGH_WAIT = 0.15
LEAST_SECONDS = 10  # before that, starting the workers is most of the wait


def remedy(loader: StepLoader) -> str:
    workers, cores = loader.processes or loader.threads, loader.deal.group.cores
    if not is_cached(loader.dataset):
        return "Each sample is read from its source: try --cache persistent, with a cache_dir that has room."
    if workers < cores - 1 or not workers:
        return f"Try --num_workers {min(max(2, 2 * workers), max(1, cores - 1))}."
    return "The workers have every core: give the job more, or put cache_dir on a faster, local disk."


class WaitWarning:
    """Says once that the data wait is high."""

    def attach(self, trainer: SupervisedTrainer) -> None:
        self._has_said = not trainer.group.is_lead
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._look)

    def _look(self, trainer: SupervisedTrainer) -> None:
        history = trainer.progress.history
        if (
            not self._has_said
            and history
            and not trainer.loader.was_preparing
            and trainer.progress.seconds >= LEAST_SECONDS
            and history[-1]["data_wait"] >= HIGH_WAIT
        ):
            logger.warning(
                "Training waits for data %.0f%% of the time. %s", 100 * history[-1]["data_wait"], remedy(trainer.loader)
            )
            self._has_said = True
