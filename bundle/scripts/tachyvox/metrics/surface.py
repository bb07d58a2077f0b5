"""Measures distances between the surfaces of two boolean masks, by MONAI's definitions.

MONAI runs a distance transform over the box around both masks, which takes gigabytes when a stray voxel lies far
away. A k-d tree over the surface voxels gives the same distances at a cost that depends on the surfaces alone.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from tachyvox.voxels import bounding_box, memory_order

# Headers store spacing in single precision, and a distance of exactly the tolerance must count as within it.
ROUNDING = 1e-6


def surface_scores(
    predicted: np.ndarray,
    reference: np.ndarray,
    spacing_mm: Sequence[float],
    tolerance_mm: float,
    directions: Sequence[Sequence[float]] = (),
) -> dict[str, float]:
    """Returns `hd95`, the larger directed 95th percentile in mm, and `surface_dice`, both surfaces' share in tolerance.

    Two empty masks give NaN. One empty mask gives a surface Dice of 0 and the image's diagonal as its distance,
    so that a miss never improves a mean. An axis of length 1 has no surface, and adds nothing to the diagonal.
    `directions` has the axes as unit columns, where they are not at right angles.
    """
    box = bounding_box(predicted, reference)
    axes = spanned_axes(reference.shape)
    surfaces = [_surface_voxels(mask[box], axes) * np.asarray(spacing_mm, float) for mask in (predicted, reference)]
    if len(directions):
        surfaces = [points @ np.transpose(directions) for points in surfaces]
    if not any(map(len, surfaces)):
        return {"hd95": math.nan, "surface_dice": math.nan}
    if not all(map(len, surfaces)):
        return {"hd95": math.hypot(*(reference.shape[axis] * spacing_mm[axis] for axis in axes)), "surface_dice": 0.0}
    distances_mm = [_nearest(*surfaces), _nearest(*reversed(surfaces))]
    return {
        "hd95": max(float(np.percentile(directed, 95)) for directed in distances_mm),
        "surface_dice": float(np.mean(np.concatenate(distances_mm) <= tolerance_mm * (1 + ROUNDING))),
    }


def spanned_axes(shape: Sequence[int]) -> list[int]:
    """Returns the axes along which an image has two sides: those longer than 1, or all of them for a lone voxel."""
    return [axis for axis, size in enumerate(shape) if size > 1] or list(range(len(shape)))


def _surface_voxels(mask: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Returns the indices of the voxels that have background, or the array's border, beside them along an axis."""
    if not mask.size:
        return np.empty((0, mask.ndim))
    inner = mask.copy(order="K")
    for axis in axes:  # Erosion by slices is several times quicker than SciPy's.
        eroded, whole = np.moveaxis(inner, axis, 0), np.moveaxis(mask, axis, 0)
        eroded[1:] &= whole[:-1]
        eroded[:-1] &= whole[1:]
        eroded[[0, -1]] = False
    inner ^= mask
    order = memory_order(inner)
    return np.argwhere(inner.transpose(order))[:, np.argsort(order)]


def _nearest(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    # The default tree is many times slower for points that lie far from a surface.
    return KDTree(targets, leafsize=32, balanced_tree=False, compact_nodes=False).query(points)[0]
