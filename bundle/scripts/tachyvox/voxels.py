"""Looks through large masks and label maps quickly: for the box that holds their voxels, and for their values."""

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


def distinct_values(labels: np.ndarray) -> list[int]:
    """Returns the values other than 0, sorted. Labels come in long runs, so only each run's first voxel is read."""
    flat = labels.ravel("K")
    return [value for value in np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[:1])).tolist() if value]
