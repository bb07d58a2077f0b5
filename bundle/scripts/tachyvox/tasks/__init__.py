"""A task is one package behind `protocol.Task`, and one line here."""

from tachyvox.errors import UserError, suggestion
from tachyvox.settings import CLASSIFICATION, RECONSTRUCTION, SEGMENTATION
from tachyvox.tasks.base import Task
from tachyvox.tasks.classification.task import Classification
from tachyvox.tasks.reconstruction.task import Reconstruction
from tachyvox.tasks.segmentation.task import Segmentation

TASKS: dict[str, type[Task]] = {
    SEGMENTATION: Segmentation,
    RECONSTRUCTION: Reconstruction,
    CLASSIFICATION: Classification,
}


def task_named(name: str) -> type[Task]:
    if name not in TASKS:
        raise UserError(f"There is no task '{name}'. {suggestion(name, TASKS)}")
    return TASKS[name]
