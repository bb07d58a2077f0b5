"""Applies a model to one scan at a time, in memory: Scan -> Preprocessed -> Prediction -> Quality."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from monai.networks import eval_mode

from tachyvox.case import DatasetInfo, Preprocessed
from tachyvox.engine.precision import DeviceNetwork
from tachyvox.errors import UserError
from tachyvox.planning.fingerprint import Ranges, trait_ranges
from tachyvox.quality.appearance import Appearance, watching
from tachyvox.quality.calibration import Signs
from tachyvox.quality.header import Scale, are_mirrored, axis_codes, oddities
from tachyvox.quality.verdicts import Quality
from tachyvox.tasks.base import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Screened:
    """What a scan's header and intensities say."""

    traits: Mapping[str, float]
    refusals: Sequence[str]  # why it is of the wrong kind
    is_mirrored: bool = False  # in how it is stored, beside the training scans


@dataclass(frozen=True)
class Predicted:
    """A prediction, and what each member's network saw in the scan."""

    prediction: Any
    seen: Sequence[np.ndarray] = ()


@dataclass(frozen=True)
class Predictor:
    """The steps around a trained network, for one model or an ensemble. It reads and writes no file itself."""

    tasks: Sequence[Task]  # each member's; the first leads
    is_studying: bool = False  # for a calibration that is yet to be made

    @property
    def task(self) -> Task:
        return self.tasks[0]

    def for_dataset(self, info: DatasetInfo) -> "Predictor":
        """Returns the predictor for a dataset that says this of itself."""
        return Predictor([type(task)(task.plan, task.settings, info, task.calibration) for task in self.tasks])

    def screen(self, scan: Any) -> Screened:
        """Holds a scan against the training scans, before it is preprocessed."""
        trained = self.task.calibration.axis_codes if self.task.calibration else ""
        is_mirrored = bool(trained) and are_mirrored(axis_codes(scan), trained)
        traits = self.task.traits(scan)
        return Screened(traits, self.task.refusals(scan, traits, self._trait_ranges), is_mirrored)

    def preprocess(self, scan: Any, read: Callable[[Task], Any]) -> list[Preprocessed]:
        """Returns each member's input. `scan` is the first one's, and `read` gives another's if it must differ."""
        scans, inputs = {self.task.long_side: scan}, {}
        for task in self.tasks:
            if task.long_side not in scans:
                scans[task.long_side] = read(task)
            if task.preprocessing_key not in inputs:
                inputs[task.preprocessing_key] = task.preprocess_input(scans[task.long_side])
        return [inputs[task.preprocessing_key] for task in self.tasks]

    def predict(self, inputs: Sequence[Preprocessed], network: DeviceNetwork) -> Predicted:
        """Returns the prediction, before the task's `postprocess`."""
        is_watched = self.task.studies_scans and (self.is_studying or any(self._appearances))
        with ExitStack() as stack:
            watchers = [stack.enter_context(watching(one.network)) for one in network.members if is_watched]
            if len(self.tasks) == 1:
                prediction = self.task.predict(inputs[0], network)
            else:
                prediction = self.task.predict_together(list(zip(self.tasks, inputs, network.members, strict=True)))
        return Predicted(prediction, [watcher.vector() for watcher in watchers])

    def finish(self, predicted: Predicted) -> Predicted:
        """Takes the last steps, which need no device."""
        return replace(predicted, prediction=self.task.postprocess(predicted.prediction))

    def judge(self, predicted: Predicted, screened: Screened) -> Quality:
        """Returns how far a finished prediction can be trusted."""
        scale = Scale.of(self._trait_ranges, screened.traits)
        signs = Signs(scale, is_stored_mirrored=screened.is_mirrored, is_refused=bool(screened.refusals))
        pairs = ((own, seen) for own, seen in zip(self._appearances, predicted.seen, strict=False) if own)
        if known := [(novelty, own.farthest) for own, seen in pairs if (novelty := own.novelty(seen)) is not None]:
            novelty, farthest = np.mean(known, axis=0).tolist()
            signs = replace(signs, novelty=novelty, farthest=farthest)
        quality = self.task.judge(predicted.prediction, self.tasks, signs)
        if screened.refusals:
            return replace(quality, rank=-1.0, reasons=tuple(screened.refusals), is_unusual=True)
        return quality.also(self.oddities(screened))

    def oddities(self, screened: Screened) -> list[str]:
        """Says in which of its traits a scan is unlike those that the model was trained on."""
        return oddities(self._trait_ranges, screened.traits)

    def __call__(self, read: Callable[[Task], Any], network: DeviceNetwork) -> tuple[Any, Any, Quality]:
        """Returns the scan, its finished prediction and the quality of that. Refuses a scan of the wrong kind."""
        screened = self.screen(scan := read(self.task))
        if screened.refusals:
            self._refuse(screened.refusals)
        inputs = self.preprocess(scan, read)
        with eval_mode(network.network):
            predicted = self.finish(self.predict(inputs, network))
        if (quality := self.judge(predicted, screened)).is_unusual:
            self._refuse(quality.reasons)
        for note in scan.notes:
            logger.warning(note)
        if quality.reasons:
            logger.warning("Check this prediction by eye: %s.", quality.reason)
        return scan, predicted.prediction, quality

    def _refuse(self, reasons: Sequence[str]) -> None:
        if not self.task.settings.accept_unusual:
            raise UserError(
                f"The scan is not of the kind that the model was trained on: {'; '.join(reasons)}. "
                "To predict it anyway, load the model with accept_unusual=True."
            )

    @cached_property
    def _trait_ranges(self) -> Ranges:
        return trait_ranges(task.plan.traits for task in self.tasks)

    @cached_property
    def _appearances(self) -> list[Appearance | None]:
        return [task.calibration.appearance if task.calibration else None for task in self.tasks]
