"""What training says of itself before its first step and after its last."""

import logging
from pathlib import Path
from typing import Any

from tachyvox.data.split import Split
from tachyvox.errors import counted, listing
from tachyvox.tasks.base import Task

logger = logging.getLogger(__name__)


def announce_plan(task: Task, split: Split) -> None:
    logger.info("Split: %s", split_in_words(task, split))
    logger.info(listing(f"Plan for {task.plan.task}:", plan_in_words(task)))


def split_in_words(task: Task, split: Split) -> str:
    test = f", {len(split.test)} held out" if split.test else ""
    scored = task.plan.training.validation_cases or len(split.validation)
    saving = (
        f" To save time, each epoch scores {scored} of the validation cases." if scored < len(split.validation) else ""
    )
    return f"{counted(len(split.train), 'case')} to train on, {len(split.validation)} to validate on{test}.{saving}"


def plan_in_words(task: Task) -> list[str]:
    plan, training = task.plan, task.plan.training
    limits = [f"{counted(training.epochs, 'epoch')}"] if training.epochs else []
    limits += [f"{counted(training.max_minutes, 'minute')}"] if training.max_minutes else []
    optimizer = {"adamw": "AdamW", "muon": "Muon"}[training.optimizer]
    schedule = (
        f"{plan.network.name}; batches of {training.batch_size}; {training.steps_per_epoch} steps an epoch, "
        f"for {' or '.join(limits)}; {optimizer} at a learning rate of {training.learning_rate:g}"
    )
    tuned = [f"chosen on the validation cases: {task.tuned_in_words()}"] if plan.tuned else []
    return [*task.describe(), schedule, *tuned]


def announce_result(result: dict[str, Any], key_metric: str, weights: Path) -> None:
    score, epoch = result["best_score"], result["best_epoch"]
    if score is None:
        logger.info("No validation score; the weights of epoch %d are in %s", epoch, weights)
    else:
        logger.info("Best validation %s %.4f at epoch %d; its weights are in %s", key_metric, score, epoch, weights)
