"""What training says of itself before its first step and after its last."""

import logging
from pathlib import Path
from typing import Any

from tachyvox.data.split import Split
from tachyvox.errors import listing
from tachyvox.tasks.protocol import Task

logger = logging.getLogger(__name__)


def announce_plan(task: Task, split: Split) -> None:
    plan, training = task.plan, task.plan.training
    test = f", {len(split.test)} held out" if split.test else ""
    logger.info("Split: %d case(s) to train on, %d to validate on%s.", len(split.train), len(split.validation), test)
    if (training.validation_cases or len(split.validation)) < len(split.validation):
        logger.info("To save time, each epoch scores %d of the validation cases.", training.validation_cases)
    limits = [f"{training.epochs} epoch(s)"] if training.epochs else []
    limits += [f"{training.max_minutes:g} minute(s)"] if training.max_minutes else []
    schedule = (
        f"{plan.network.name}; batches of {training.batch_size}; {training.steps_per_epoch} steps an epoch, "
        f"for {' or '.join(limits)}; learning rate {training.learning_rate:g}"
    )
    logger.info(listing(f"Plan for {plan.task}:", [*task.describe(), schedule]))


def announce_result(result: dict[str, Any], key_score: str, weights: Path) -> None:
    score, epoch = result["best_score"], result["best_epoch"]
    if score is None:
        logger.info("No validation score; the weights of epoch %d are in %s", epoch, weights)
    else:
        logger.info("Best validation %s %.4f at epoch %d; its weights are in %s", key_score, score, epoch, weights)
