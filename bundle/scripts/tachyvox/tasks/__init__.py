"""The tasks. Each is one package with a subclass of `base.Task`, and one line in the table here."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from tachyvox.errors import UserError, suggestion
from tachyvox.plan import Plan

if TYPE_CHECKING:
    from tachyvox.tasks.base import Task

# By import path, so that settings are checked before torch is imported.
TASKS = {
    "segmentation": "tachyvox.tasks.segmentation.task:Segmentation",
    "reconstruction": "tachyvox.tasks.reconstruction.task:Reconstruction",
    "classification": "tachyvox.tasks.classification.task:Classification",
}


def task_class(name: str) -> type["Task"]:
    """Returns the class of the task with this name."""
    if name not in TASKS:
        raise UserError(f"There is no task '{name}'. {suggestion(name, TASKS)}")
    return resolve_name(TASKS[name])


def from_plan(plan: Plan) -> "Task":
    """Returns the task that a plan is for, with the settings that the plan keeps."""
    return task_class(plan.task)(plan)
