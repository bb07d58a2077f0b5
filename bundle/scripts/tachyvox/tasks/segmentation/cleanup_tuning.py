"""Chooses each class's clean-up: one that helps on the validation cases, and would spare the labels themselves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tachyvox.case import Case
from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.draws import spread
from tachyvox.engine.procedure import DeviceNetwork, Results
from tachyvox.metrics.lesions import components
from tachyvox.metrics.overlap import bounding_box
from tachyvox.records import to_plain
from tachyvox.tasks.base import Assignment
from tachyvox.tasks.segmentation.cleanup import Cleanup, Tuned
from tachyvox.tasks.segmentation.score import ModelScoring
from tachyvox.tasks.segmentation.segmenter import Segmenter

MOST_CASES = 24  # of the validation cases, and again of the training cases, whose labels alone are looked at
LEAST_LABELS = 8  # fewer say too little of how many objects a class can have
SIZE_SHARES = (0.01, 0.03, 0.1)  # of a typical labelled object
SIZE_MARGIN = 3  # unseen cases may have smaller objects than these
MOST_CHANGED_LABELS, MOST_LOST_VOXELS = 0.1, 0.02  # shares that allow for the stray specks of a drawn label
MOST_DICE_LOST, LEAST_DICE_GAINED = 0.02, 1e-4  # in any case, and on the mean


@dataclass(frozen=True)
class Objects:
    """The voxels in each object of one class in one case."""

    voxel_mm3: float
    labelled: np.ndarray
    predicted: np.ndarray | None = None  # None for a training case
    correct: np.ndarray | None = None  # of each predicted object

    def dice(self, cleanup: Cleanup) -> float:
        assert self.predicted is not None and self.correct is not None
        stays = cleanup.stays(self.predicted, self.voxel_mm3)
        total = self.predicted[stays].sum() + self.labelled.sum()
        return 2 * self.correct[stays].sum() / total if total else 1.0

    def lost_share(self, cleanup: Cleanup) -> float:
        """Returns how much of the label itself the clean-up would remove."""
        return self.labelled[~cleanup.stays(self.labelled, self.voxel_mm3)].sum() / self.labelled.sum()


class CleanupTuning(ModelScoring):
    title, surveyed = "Choosing the clean-up", True

    def __init__(self, segmenter: Segmenter, assignment: Assignment, trained_on: Sequence[Case], sized: bool) -> None:
        """Without a pixel size, objects' sizes cannot be compared between cases."""
        super().__init__(segmenter, assignment)
        unpredicted = spread(trained_on, MOST_CASES)
        self._unpredicted, self._sized = {case.name for case in unpredicted}, sized
        self.items = [*spread(self.items, MOST_CASES), *map(Item, unpredicted)]

    def load(self, item: Item) -> Preprocessed:
        entry = super().load(item)
        return Preprocessed({}, entry.meta) if item.case.name in self._unpredicted else entry

    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> Any:
        return super().predict(entry, model) if entry.arrays else (None, entry.meta)

    def finish(self, item: Item, prediction: Any, is_padding: bool) -> Any:
        masks, meta = prediction
        geometry, found = meta["geometry"], []
        for index, true in enumerate(
            self.labels.hard_planes([one.transpose(geometry.axes) for one in meta["reference"]])
        ):
            objects = Objects(geometry.grid.voxel_volume, components(true)[1])
            found.append(objects if masks is None else _with_prediction(objects, masks.plane(index), true))
        return found

    def conclude(self, results: Results) -> dict[str, Any]:
        by_class = zip(self.labels.classes, zip(*(found for _, found in results), strict=True), strict=True)
        chosen = {one.name: choose_cleanup(cases, self._sized) for one, cases in by_class}
        return to_plain(Tuned(kept)) if (kept := {name: one for name, one in chosen.items() if one}) else {}


def choose_cleanup(cases: Sequence[Objects], sized: bool) -> Cleanup:
    """Returns the clean-up that gains the most Dice among those that spare the labels; an empty one if none gains."""
    scored, best, most = [case for case in cases if case.predicted is not None], Cleanup(), LEAST_DICE_GAINED
    for candidate in _sparing([case for case in cases if len(case.labelled)], sized):
        gains = [case.dice(candidate) - case.dice(Cleanup()) for case in scored]
        if min(gains) >= -MOST_DICE_LOST and np.mean(gains) > most:
            best, most = candidate, float(np.mean(gains))
    return best


def _sparing(cases: Sequence[Objects], sized: bool) -> Iterator[Cleanup]:
    """Yields the clean-ups that would leave these labels as they are, even with a margin."""
    if len(cases) < LEAST_LABELS:
        return
    typical_mm3 = np.median([case.labelled.max() * case.voxel_mm3 for case in cases])
    sizes = [float(f"{share * typical_mm3:.2g}") for share in SIZE_SHARES if sized]
    for candidate in (Cleanup(keep_largest=True), *(Cleanup(remove_small_mm3=size) for size in sizes)):
        stricter = replace(candidate, remove_small_mm3=candidate.remove_small_mm3 * SIZE_MARGIN)
        lost = np.array([case.lost_share(stricter) for case in cases])
        if (lost > 0).mean() <= MOST_CHANGED_LABELS and lost.max() <= MOST_LOST_VOXELS:
            yield candidate


def _with_prediction(objects: Objects, found: np.ndarray, true: np.ndarray) -> Objects:
    box = bounding_box(found)
    ids, sizes = components(found[box])
    return replace(objects, predicted=sizes, correct=np.bincount(ids, true[box][found[box]], len(sizes)))
