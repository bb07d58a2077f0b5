"""Ends a run by studying its best weights on some of its own scans, and on degraded copies of them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tachyvox.case import Case, Item, Preprocessed
from tachyvox.draws import spread
from tachyvox.engine.evaluator import Loop, Results
from tachyvox.engine.notes import Notes, sparing_results
from tachyvox.engine.precision import DeviceNetwork
from tachyvox.errors import UserError
from tachyvox.models.predictor import Predictor
from tachyvox.quality.appearance import Appearance
from tachyvox.quality.calibration import Calibration
from tachyvox.quality.copies import degraded
from tachyvox.quality.header import are_ct, axis_codes, common_modality
from tachyvox.tasks.base import Task

MOST_CASES, MOST_PASSES, MOST_COPIES = 32, 90, 6
LEAST_PASSES = 4
SHARE_OF_TRAINING = 0.2  # of its voxels, which is a third as much of its time, since nothing is learned
FREE_VOXELS, FREE_PASSES, FREE_FROM_STEPS = 2**24, 32, 50  # a few seconds, which all but a trial run may spend
COPY = "A changed copy of a scan, for the calibration,"
LEAST_COPIES = 12  # fewer would not show what does not matter, so no appearance is kept


@dataclass(frozen=True)
class Studied:
    """What one training case has shown."""

    observed: Any  # from the task
    are_ct: list[bool | None]
    axis_codes: str
    seen: np.ndarray  # a row for the scan, and one for each copy


def affordable_passes(task: Task, items: Sequence[Item], steps: int) -> int:
    """Returns how many scans and copies are studied. It follows from the run's length, and never from a clock."""
    trained = steps * task.plan.training.batch_size * math.prod(task.input_size)
    voxels = np.mean([item.nbytes for item in items]) / 3  # about two bytes of image and one of label
    free = min(FREE_VOXELS / voxels, FREE_PASSES) if steps >= FREE_FROM_STEPS else 0
    return int(np.clip(max(SHARE_OF_TRAINING * trained / voxels, free), LEAST_PASSES, MOST_PASSES))


def study_loop(task: Task, cases: Sequence[Case], passes: int) -> Loop:
    """Gives a `Studied` for each of some of the training cases."""
    cases = spread(cases, min(MOST_CASES, max(passes // 3, min(passes, 8))))
    count = min(passes - len(cases), MOST_COPIES * len(cases))
    parts = np.array_split(np.arange(count if count >= LEAST_COPIES else 0), len(cases))
    numbers = {case.name: part.tolist() for case, part in zip(cases, parts, strict=True)}
    predictor = Predictor([task], is_studying=True)

    def load(item: Item) -> tuple[Any, ...]:
        case, copies = task.preprocess_input(scan := task.read_item(item)), []
        for number in numbers[item.case.name]:
            # A copy may be too small for the plan. Bare arrays, as from the cache, are not brought back to their grid.
            with sparing_results(COPY), suppress(UserError):
                copies.append(Preprocessed(task.preprocess_input(degraded(scan, number)).arrays))
        return case, copies, task.reference(item, case, scan), are_ct(scan), axis_codes(scan)

    def predict(item: Item, loaded: tuple[Any, ...], network: DeviceNetwork, notes: Notes) -> Any:
        case, copies, *others = loaded
        first = predictor.predict([case], network)
        seen = list(first.seen)
        for copy in copies:
            with sparing_results(COPY):
                seen += predictor.predict([copy], network).seen
        return first.prediction, np.array(seen), *others

    def finish(item: Item, predicted: tuple[Any, ...], notes: Notes) -> Studied:
        prediction, seen, reference, modality, codes = predicted
        pair = task.postprocess(prediction), reference
        return Studied(task.observe(*pair, task.validation_score(*pair)), modality, codes, seen)

    return Loop("Calibration", [Item(case) for case in cases], load, predict, finish)


def calibration_of(task: Task, weights: str, studied: Results, validated: Mapping[str, Any]) -> Calibration:
    """Returns the calibration from the study's results, and from what the final validation observed of each case."""
    cases: list[Studied] = [own for _, own in studied]
    has_copies = any(len(case.seen) > 1 for case in cases)
    appearance = Appearance.fitted([case.seen for case in cases]) if has_copies else None
    own = task.calibrate([case.observed for case in cases], [validated[name] for name in sorted(validated)])
    modality, codes = common_modality([case.are_ct for case in cases], task.channels), {c.axis_codes for c in cases}
    return Calibration(weights, modality, appearance, codes.pop() if len(codes) == 1 else "", own)
