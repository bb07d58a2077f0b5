"""Chooses each class's clean-up: one that helps on the validation cases, and would spare the labels themselves."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tachyvox.case import Case, DatasetInfo
from tachyvox.data.prefetch import divide
from tachyvox.distributed import Group
from tachyvox.draws import spread
from tachyvox.engine.evaluator import Results
from tachyvox.metrics.lesions import components
from tachyvox.scans.reading import VoxelGrid, read_scan
from tachyvox.tasks.segmentation.cleanup import Cleanup, Tuned
from tachyvox.tasks.segmentation.plan import SegmentationPlan, working_axes
from tachyvox.tasks.segmentation.score import HasMasks, ReferenceLabels, reference_files
from tachyvox.voxels import bounding_box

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
    predicted: np.ndarray | None = None  # None for a training case, and where the class is unknown
    correct: np.ndarray | None = None  # of each predicted object

    def dice(self, cleanup: Cleanup) -> float:
        """Returns the prediction's Dice after the clean-up; 1 if both it and the label are empty."""
        assert self.predicted is not None and self.correct is not None
        stays = cleanup.stays(self.predicted, self.voxel_mm3)
        total = self.predicted[stays].sum() + self.labelled.sum()
        return 2 * self.correct[stays].sum() / total if total else 1.0

    def lost_share(self, cleanup: Cleanup) -> float:
        """Returns how much of the label itself the clean-up would remove."""
        return self.labelled[~cleanup.stays(self.labelled, self.voxel_mm3)].sum() / self.labelled.sum()


def tune_cleanup(
    recipe: SegmentationPlan, predict: Callable[..., Results], train: Sequence[Case], val: Sequence[Case], group: Group
) -> Tuned:
    """Returns each class's clean-up. Of the training cases only the labels are looked at."""
    labels, axes = recipe.labels, working_axes(recipe.slice_axis)

    def compared(prediction: HasMasks, reference: ReferenceLabels) -> list[Objects]:
        voxel_mm3 = reference.grid.voxel_volume
        return [
            Objects(voxel_mm3, np.empty(0, int)) if unknown else _objects(*reference.pair(prediction, index), voxel_mm3)
            for index, unknown in enumerate(reference.unknown)
        ]

    def labelled(case: Case) -> list[Objects]:
        scan = read_scan(case, recipe.long_side)
        files, voxel_mm3 = reference_files(scan, labels, DatasetInfo(), axes), VoxelGrid.of(scan, axes).voxel_volume
        return [Objects(voxel_mm3, components(labels.mask(files, index))[1]) for index in range(len(labels.classes))]

    by_case = [own for _, own in predict(spread(val, MOST_CASES), compared)]
    by_case += divide(labelled, spread(train, MOST_CASES), group, "Choosing the clean-up")
    sized = recipe.typical_spacing_mm is not None  # without a pixel size, sizes cannot be compared between cases
    by_class = zip(labels.classes, zip(*by_case, strict=True), strict=True)
    return Tuned({one.name: chosen for one, cases in by_class if (chosen := choose_cleanup(cases, sized))})


def choose_cleanup(cases: Sequence[Objects], sized: bool) -> Cleanup:
    """Returns the clean-up that gains the most Dice among those that spare the labels; an empty one if none gains."""
    scored, best, most = [case for case in cases if case.predicted is not None], Cleanup(), LEAST_DICE_GAINED
    for candidate in _sparing([case for case in cases if len(case.labelled)], sized) if scored else ():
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


def _objects(found: np.ndarray, true: np.ndarray, voxel_mm3: float) -> Objects:
    box = bounding_box(found)
    ids, sizes = components(found[box])
    return Objects(voxel_mm3, components(true)[1], sizes, np.bincount(ids, true[box][found[box]], len(sizes)))
