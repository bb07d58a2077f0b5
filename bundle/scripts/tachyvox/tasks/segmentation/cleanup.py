"""Tidying a predicted segmentation: small objects, all but the largest object, and holes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import ndimage

from tachyvox.metrics.lesions import components
from tachyvox.metrics.surface import ROUNDING, spanned_axes
from tachyvox.records import NonNegative
from tachyvox.settings import Settings


@dataclass(frozen=True)
class Cleanup:
    """Removes 18-connected objects that are under `remove_small_mm3` or not the largest, and then fills holes."""

    keep_largest: bool = False
    fill_holes: bool = False
    remove_small_mm3: NonNegative = 0

    def __bool__(self) -> bool:
        return bool(self.keep_largest or self.fill_holes or self.remove_small_mm3)

    def mask(self, mask: np.ndarray, voxel_mm3: float) -> np.ndarray:
        """Returns a boolean mask, tidied. The input is not changed, and an empty mask stays empty."""
        return cleaned_classes(mask.view(np.uint8), [self], voxel_mm3).view(bool)

    def stays(self, sizes: np.ndarray, voxel_mm3: float) -> np.ndarray:
        """Returns whether each of a class's objects stays, given their voxels."""
        stays = sizes >= math.ceil(self.remove_small_mm3 / voxel_mm3 * (1 - ROUNDING))
        if self.keep_largest and len(sizes):
            stays &= np.arange(len(sizes)) == sizes.argmax()
        return stays


@dataclass(frozen=True)
class Tuned:
    """What a segmentation run chose on its validation cases."""

    cleanup: dict[str, Cleanup] = field(default_factory=dict)  # by class

    def shared_with(self, other: "Tuned") -> "Tuned":
        """Returns the clean-up that both chose, for their ensemble."""
        pairs = {name: (vars(own), vars(other.cleanup.get(name, Cleanup()))) for name, own in self.cleanup.items()}
        return Tuned({name: Cleanup(**{key: min(a[key], b[key]) for key in a}) for name, (a, b) in pairs.items()})


def asked_of(settings: Settings) -> dict[str, Any]:
    """Returns the settings of the clean-up that are not unset."""
    return {name: value for name in vars(Cleanup()) if (value := getattr(settings, name)) is not None}


def cleanups(settings: Settings, classes: Sequence[str], tuned: Tuned) -> list[Cleanup]:
    """Returns each class's clean-up: what the settings ask for, and beyond that what the run chose."""
    return [replace(tuned.cleanup.get(name, Cleanup()), **asked_of(settings)) for name in classes]


def in_words(by_class: Mapping[str, Cleanup]) -> str:
    """Returns each distinct clean-up with its classes, such as "keep_largest for liver, spleen"."""
    classes: dict[str, list[str]] = {}
    for name, one in by_class.items():
        steps = [key if value is True else f"{key} {value:g}" for key, value in vars(one).items() if value]
        classes.setdefault(" and ".join(steps), []).append(name)
    return "; ".join(f"{steps} for {', '.join(names)}" for steps, names in classes.items() if steps)


def cleaned_classes(indices: np.ndarray, each: Sequence[Cleanup], voxel_mm3: float) -> np.ndarray:
    """Returns a map of class indices, tidied class by class. The input is not changed.

    Filling a hole takes only background (0), never another class.
    """
    if not any(each):
        return indices
    indices = indices.copy()
    boxes = ndimage.find_objects(indices)
    regions = [(index, each[index - 1], indices[box]) for index, box in enumerate(boxes, 1) if box]
    for index, cleanup, region in regions:
        if cleanup.keep_largest or cleanup.remove_small_mm3:
            ids, sizes = components(mask := region == index)
            if not (stays := cleanup.stays(sizes, voxel_mm3)).all():
                region[mask] = stays[ids] * indices.dtype.type(index)
    # Smallest first, so that a hole within nested classes goes to the innermost.
    for index, cleanup, region in sorted(regions, key=lambda one: one[2].size):
        if cleanup.fill_holes:
            region[_holes(region == index, spanned_axes(indices.shape)) & (region == 0)] = index
    return indices


def _holes(mask: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Returns what lies outside the mask and cannot reach the array's border along `axes`.

    One labelling does it; SciPy's `binary_fill_holes` dilates repeatedly, and finds no hole in a single slice.
    """
    gaps, count = ndimage.label(~mask)
    enclosed = np.arange(count + 1) > 0
    for axis in axes:
        enclosed[np.moveaxis(gaps, axis, 0)[[0, -1]]] = False
    return enclosed[gaps]
