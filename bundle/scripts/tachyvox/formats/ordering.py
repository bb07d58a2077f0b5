"""Brings volumes into another memory order. NumPy alone misses the cache at each voxel, and is 3 to 6 times slower."""

from typing import Literal

import numpy as np


def ordered(voxels: np.ndarray, order: Literal["C", "F"], dtype: np.dtype | None = None) -> np.ndarray:
    """A copy only if one is needed."""
    if voxels.flags[order]:
        return voxels.astype(dtype or voxels.dtype, copy=False)
    reordered = np.empty(voxels.shape, dtype or voxels.dtype, order)
    copy_into(reordered, voxels)
    return reordered


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    """Plane by plane, in planes that hold the fastest axis of both."""
    others = {0, 1, 2} - {_fastest_axis(target), _fastest_axis(source)}
    if len(others) > 1:
        target[...] = source
        return
    (across,) = others
    for place, plane in zip(np.moveaxis(target, across, 0), np.moveaxis(source, across, 0), strict=True):
        place[...] = plane.copy("K")


def _fastest_axis(voxels: np.ndarray) -> int:
    return min(range(3), key=lambda axis: (voxels.shape[axis] == 1, abs(voxels.strides[axis])))
