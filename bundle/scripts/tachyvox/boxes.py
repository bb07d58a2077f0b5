"""Finds the box that holds a mask's voxels."""

import numpy as np

Box = tuple[slice, ...]


def bounding_box(*masks: np.ndarray) -> Box:
    """Returns the smallest box that holds every voxel of masks of one shape. Empty masks give a box without voxels."""
    if len({mask.shape for mask in masks}) > 1:
        raise ValueError(f"Masks differ in shape: {[mask.shape for mask in masks]}")
    box = [slice(None)] * masks[0].ndim
    for axis in memory_order(masks[0]):  # The first is the quickest to scan, and narrows the other scans.
        others = tuple(other for other in range(len(box)) if other != axis)
        occupied = np.flatnonzero(np.any([mask[tuple(box)].any(axis=others) for mask in masks], axis=0))
        if not occupied.size:
            return (slice(0, 0),) * len(box)
        box[axis] = slice(int(occupied[0]), int(occupied[-1]) + 1)
    return tuple(box)


def memory_order(mask: np.ndarray) -> np.ndarray:
    """Returns the axes from outermost to innermost in memory. So transposed, a NIfTI's array is far quicker to scan."""
    return np.argsort(np.abs(mask.strides))[::-1]
