"""Applies a model to one scan at a time, in memory: Scan -> Preprocessed -> Prediction."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from monai.networks import eval_mode

from tachyvox.case import DatasetInfo, Preprocessed
from tachyvox.engine.precision import DeviceNetwork
from tachyvox.planning.fingerprint import Ranges, oddities, trait_ranges
from tachyvox.tasks.base import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predictor:
    """The steps around a trained network, for one model or an ensemble. It reads and writes no file itself."""

    tasks: Sequence[Task]  # each member's; the first leads

    @property
    def task(self) -> Task:
        return self.tasks[0]

    def for_dataset(self, info: DatasetInfo) -> "Predictor":
        """Returns the predictor for a dataset that says this of itself."""
        return Predictor([type(task)(task.plan, task.settings, info) for task in self.tasks])

    def preprocess(self, read: Callable[[Task], Any]) -> tuple[Any, list[Preprocessed]]:
        """Returns the scan, and each member's input. `read` gives a task's scan. Members share what they can."""
        scans, inputs = {}, {}
        for task in self.tasks:
            if task.long_side not in scans:
                scans[task.long_side] = read(task)
            if task.preprocessing_key not in inputs:
                inputs[task.preprocessing_key] = task.preprocess_input(scans[task.long_side])
        return scans[self.task.long_side], [inputs[task.preprocessing_key] for task in self.tasks]

    def predict(self, inputs: Sequence[Preprocessed], network: DeviceNetwork) -> Any:
        """Returns the prediction, before the task's `postprocess`."""
        if len(self.tasks) == 1:
            return self.task.predict(inputs[0], network)
        return self.task.predict_together(list(zip(self.tasks, inputs, network.members, strict=True)))

    def oddities(self, traits: Mapping[str, float]) -> list[str]:
        """Says in which of its traits a scan is unlike those that the model was trained on."""
        return oddities(self._trait_ranges, traits)

    def __call__(self, read: Callable[[Task], Any], network: DeviceNetwork) -> tuple[Any, Any]:
        """Returns the scan and its finished prediction, and logs what is odd about them."""
        scan, inputs = self.preprocess(read)
        with eval_mode(network.network):
            prediction = self.task.postprocess(self.predict(inputs, network))
        glance = self.task.show_prediction(prediction)
        for note in scan.notes:
            logger.warning(note)
        if flags := [*self.oddities(self.task.traits(scan)), *(glance.flags if glance else ())]:
            logger.warning("Check this prediction by eye: %s.", "; ".join(flags))
        return scan, prediction

    @cached_property
    def _trait_ranges(self) -> Ranges:
        return trait_ranges(task.plan.traits for task in self.tasks)
