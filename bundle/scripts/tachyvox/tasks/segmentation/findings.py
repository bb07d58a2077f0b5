"""Measures each class of a segmentation on a thinned grid: its size, how sure the network was, its parts, its place."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from tachyvox.metrics.lesions import components
from tachyvox.tasks.segmentation.native import Masks, decided
from tachyvox.tasks.segmentation.plan import SegmentationPlan
from tachyvox.tasks.segmentation.preprocess import Geometry
from tachyvox.voxels import bounding_box

MOST_SAMPLES = 2**18
NO_CONFIDENCE = 0.5  # of a class that was not found


@dataclass(frozen=True)
class Findings:
    """The figures of each class. Lengths are in mm, or for pictures without a pixel size in the plan's pixels."""

    samples: np.ndarray  # how many the class has
    sizes: np.ndarray
    scatter: np.ndarray  # the share that lies outside its largest part
    confidence: np.ndarray  # its mean probability
    moments: np.ndarray  # (classes, 3, axes): that part's offset from the middle, deviation and skewness; or NaN

    @property
    def is_found(self) -> np.ndarray:
        return self.samples > 0


@dataclass
class Sketch:
    """A prediction at every few voxels of the plan's grid, before any threshold or clean-up, taken as slabs pass."""

    recipe: SegmentationPlan
    geometry: Geometry
    _codes: list[np.ndarray] = field(default_factory=list)
    _certainty: list[np.ndarray] = field(default_factory=list)

    def __post_init__(self) -> None:
        shape = np.array(self.geometry.resampled_shape)
        across = self.geometry.spacing_mm[0] if self.geometry.shape[0] > 1 else 1.0
        spacing, self._steps = np.array([across, *self.recipe.spacing_mm][-3:]), np.ones(3, int)
        while np.prod(shape / self._steps) > MOST_SAMPLES:
            self._steps[np.where(shape > 2 * self._steps, self._steps * spacing, np.inf).argmin()] += 1
        self.spacing = spacing * self._steps
        self._points = [np.arange(0, size, step) for size, step in zip(shape, self._steps, strict=True)]

    def taken_from(self, slabs: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Yields the slabs of probabilities as they are."""
        (x, y, z), labels, row = self._steps.tolist(), self.recipe.labels, 0
        for slab in slabs:
            if (part := slab[:, -row % x :: x, ::y, ::z].contiguous()).numel():
                self._codes.append(decided(labels, part, None))
                self._certainty.append(
                    (part[1:].amax(0)[None] if labels.exclusive else part).float().cpu().numpy().copy()
                )
            row += slab.shape[1]
            yield slab

    @property
    def masks(self) -> Masks:
        return Masks(np.concatenate(self._codes, axis=1), self.recipe.labels)

    def sampled(self, array: np.ndarray) -> np.ndarray:
        """Returns an array whose last three axes are the scan's own grid, at the sketch's points."""
        axes = zip(self._points, self.geometry.resampled_shape, self.geometry.box, strict=True)
        for axis, (points, size, box) in enumerate(axes, -3):
            array = array.take(box.start + ((points + 0.5) * (box.stop - box.start) / size).astype(int), axis)
        return array

    def findings(self) -> Findings:
        """Returns the network's own."""
        return self.measured(self.masks.plane, np.concatenate(self._certainty, axis=1))

    def left_in(self, finished: Masks, predicted: Findings) -> Findings:
        """Returns the findings of what a threshold and the clean-up have left of the network's own."""
        masks, kept = self.masks, Masks(self.sampled(finished.codes), finished.labels)
        # A class in one piece is kept or removed as a whole, so it need not be measured again.
        is_same = np.array([not own and kept.plane(index).any() for index, own in enumerate(predicted.scatter)])
        again = self.measured(
            lambda index: None if is_same[index] else masks.plane(index) & kept.plane(index),
            np.concatenate(self._certainty, axis=1),
        )
        for figures, before in zip(vars(again).values(), vars(predicted).values(), strict=True):
            figures[is_same] = before[is_same]
        return again

    def measured(self, plane: Callable[[int], np.ndarray | None], certainty: np.ndarray | None = None) -> Findings:
        """Returns the findings in any masks on the sketch's points. None stands for an empty mask."""
        count = len(self.recipe.labels.classes)
        samples, scatter, confidence = np.zeros(count), np.zeros(count), np.full(count, NO_CONFIDENCE)
        moments, middle = np.full((count, 3, 3), np.nan), np.array([len(points) / 2 for points in self._points])
        for index in range(count):
            if (mask := plane(index)) is None or not (mask := mask[box := bounding_box(mask)]).size:
                continue
            parts, sizes = components(mask)
            samples[index], scatter[index] = len(parts), 1 - sizes.max() / len(parts)
            if certainty is not None:
                confidence[index] = certainty[index % len(certainty)][box][mask].mean(dtype=float)
            largest = mask.copy()
            largest[mask] = parts == sizes.argmax()
            moments[index] = _moments(largest, [axis.start for axis in box] - middle, self.spacing)
        return Findings(samples, samples * math.prod(self.spacing), scatter, confidence, moments)


def _moments(mask: np.ndarray, corner: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    moments = np.empty((3, 3))
    for axis in range(3):
        profile = np.count_nonzero(mask, axis=tuple({0, 1, 2} - {axis}))
        shares, places = profile / profile.sum(), corner[axis] + np.arange(len(profile))
        offsets = places - (centre := shares @ places)
        deviation = math.sqrt(shares @ offsets**2 + 1 / 12)  # with that within one sample
        moments[:, axis] = centre * spacing[axis], deviation * spacing[axis], shares @ (offsets / deviation) ** 3
    return moments
