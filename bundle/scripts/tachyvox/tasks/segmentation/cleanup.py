"""Tidying a predicted segmentation: small objects, all but the largest object, and holes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from tachyvox.metrics.lesions import components
from tachyvox.metrics.surface import ROUNDING, spanned_axes


@dataclass(frozen=True)
class Cleanup:
    """Objects are 18-connected. Those under `remove_small_mm3`, or not the largest, go first; then holes are filled."""

    keep_largest: bool = False
    fill_holes: bool = False
    remove_small_mm3: float = 0

    def __bool__(self) -> bool:
        return bool(self.keep_largest or self.fill_holes or self.remove_small_mm3)

    def mask(self, mask: np.ndarray, voxel_mm3: float) -> np.ndarray:
        """A boolean mask, tidied. The input is not changed, and an empty mask stays empty."""
        return self.classes(mask.view(np.uint8), voxel_mm3).view(bool)

    def classes(self, indices: np.ndarray, voxel_mm3: float) -> np.ndarray:
        """A map of class indices, tidied class by class. The input is not changed, and an empty map stays empty.

        Filling a hole takes only background (0), never another class.
        """
        if not self:
            return indices
        indices = indices.copy()
        regions = {index: indices[box] for index, box in enumerate(ndimage.find_objects(indices), 1) if box}
        if self.keep_largest or self.remove_small_mm3:
            for index, region in regions.items():
                mask = region == index
                region[mask] = self._survivors(mask, voxel_mm3) * indices.dtype.type(index)
        if self.fill_holes:
            # Smallest first, so that a hole within nested classes goes to the innermost.
            for index, region in sorted(regions.items(), key=lambda item: item[1].size):
                region[_holes(region == index, spanned_axes(indices.shape)) & (region == 0)] = index
        return indices

    def _survivors(self, mask: np.ndarray, voxel_mm3: float) -> np.ndarray:
        """Whether each voxel of `mask[mask]` belongs to an object that stays."""
        ids, sizes = components(mask)
        stays = sizes >= math.ceil(self.remove_small_mm3 / voxel_mm3 * (1 - ROUNDING))
        if self.keep_largest:
            stays &= np.arange(len(sizes)) == sizes.argmax()
        return stays[ids]


def _holes(mask: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """What lies outside the mask and cannot reach the array's border along `axes`.

    One labelling does it; SciPy's `binary_fill_holes` dilates repeatedly, and finds no hole in a single slice.
    """
    gaps, count = ndimage.label(~mask)
    enclosed = np.arange(count + 1) > 0
    for axis in axes:
        enclosed[np.moveaxis(gaps, axis, 0)[[0, -1]]] = False
    return enclosed[gaps]
