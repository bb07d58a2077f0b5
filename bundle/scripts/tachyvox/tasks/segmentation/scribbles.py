"""Tells scribbles, and labels of a few slices, from full labels; and keeps their thin strokes when they are resized."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy import ndimage

from tachyvox.scans.resampling import nearest

CELLS = 2**17  # in which distances to the strokes are measured
UNMARKED_PER_MARKED = 3  # a band of ignored voxels around each structure leaves a label full


def is_scribbled(labels: np.ndarray, ignore: int | None) -> bool:
    """Returns whether a label leaves most of its structures' borders open, so that it does not show their size."""
    if ignore is None or not (unmarked := labels == ignore).any():
        return False
    marked = (labels != 0) & ~unmarked
    if not marked.any():
        return bool(unmarked.mean() > 0.5)
    faces = open_faces = 0
    for axis in range(labels.ndim):
        own, beyond, values = (np.moveaxis(array, axis, 0) for array in (marked, unmarked, labels))
        border = (values[1:] != values[:-1]) & (own[1:] | own[:-1])
        faces += int(np.count_nonzero(border))
        open_faces += int(np.count_nonzero(border & (beyond[1:] | beyond[:-1])))
    return bool(2 * open_faces > faces and np.count_nonzero(unmarked) > UNMARKED_PER_MARKED * marked.sum())


def resize_strokes(indices: np.ndarray, shape: Sequence[int], unmarked: int) -> np.ndarray:
    """Resizes class indices so that no stroke is lost: an unmarked voxel takes a mark from anywhere within it."""
    for axis, size in enumerate(shape):
        before, resized = indices.shape[axis], nearest(indices, shape, [axis])
        starts = np.arange(size + 1) * before // size
        for offset in range(-(-before // size) if before > size else 0):
            within = indices.take(np.minimum(starts[:-1] + offset, starts[1:] - 1), axis)
            np.copyto(resized, within, where=resized == unmarked)
        indices = resized
    return indices


def beyond_background(foreground: np.ndarray, unmarked: np.ndarray, spacing_mm: Sequence[float]) -> np.ndarray:
    """Returns the unmarked voxels that lie behind a stroke of background, as seen from the structures' strokes.

    People draw background only around the structures, so nothing else would tell a network what lies farther off.
    A label with a whole slice shows that already, and what lies between its slices is anyone's guess.
    """
    background, sides = ~(foreground | unmarked), [axis for axis in range(3) if unmarked.shape[axis] > 1]
    has_whole_slice = len(sides) == 3 and any((~unmarked.any(axis=pair)).any() for pair in combinations(sides, 2))
    if has_whole_slice or not (foreground.any() and background.any()):
        return np.zeros_like(unmarked)
    cell_mm = (math.prod(unmarked.shape[axis] * spacing_mm[axis] for axis in sides) / CELLS) ** (1 / len(sides))
    steps = np.maximum(np.rint(np.divide(cell_mm, spacing_mm)), 1).astype(int)

    def free_of(marks: np.ndarray) -> np.ndarray:
        cells = np.ones(-(-np.array(marks.shape) // steps), bool)
        cells[tuple((np.argwhere(marks) // steps).T)] = False
        return cells

    to_structure = ndimage.distance_transform_edt(free_of(foreground), steps * spacing_mm)
    to_stroke, stroke = ndimage.distance_transform_edt(free_of(background), steps * spacing_mm, return_indices=True)
    beyond = (to_stroke < to_structure) & (to_structure > to_structure[tuple(stroke)])
    return (
        beyond[np.ix_(*(np.arange(size) // step for size, step in zip(unmarked.shape, steps, strict=True)))] & unmarked
    )
