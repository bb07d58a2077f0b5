"""Spacing, patch and the network's stages, from the scans' sizes. The rules grow from nnU-Net's; 2D and 3D alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

ANISOTROPY = 3.0
LARGEST_STRIDE = 64


@dataclass(frozen=True)
class Stage:
    """One level of a U-Net: its stride and its kernel's size along each axis."""

    stride: tuple[int, ...]
    kernel: tuple[int, ...]


def coarse_axes(spacing: Sequence[float]) -> tuple[int, ...]:
    """Returns the axes whose slices are too far apart to be interpolated or rotated into the others."""
    return tuple(axis for axis, step in enumerate(spacing) if step > ANISOTROPY * min(spacing))


def typical_spacing(spacings: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """Returns the median; along a coarse axis of few slices the 10th percentile, so that finer scans keep theirs."""
    spacing, shape = np.median(spacings, axis=0), np.median(shapes, axis=0)
    axis = int(spacing.argmax())
    others = np.arange(len(spacing)) != axis
    if spacing[axis] > ANISOTROPY * spacing[others].max() and shape[axis] * ANISOTROPY < shape[others].min():
        spacing[axis] = max(np.percentile(spacings[:, axis], 10), spacing[others].max())
    return spacing


def coarsened(spacing: np.ndarray, extent_mm: np.ndarray, most_voxels: float, coarsest_mm: np.ndarray) -> np.ndarray:
    """Coarsens the finest axes until a typical scan has `most_voxels`, but none beyond `coarsest_mm`.

    Where that holds one axis back, the others stop at twice its spacing.
    """
    ceiling = np.maximum(spacing, np.minimum(coarsest_mm, 2 * np.maximum(spacing, coarsest_mm).min()))
    result, floor = spacing, spacing.min()
    while np.prod(extent_mm / result) > most_voxels and floor < ceiling.max():
        floor *= 1.02
        result = np.clip(floor, spacing, ceiling)
    return np.where(result < 1.2 * spacing, spacing, result)  # a slight change would blur and gain little


def fitted_patch(shape: np.ndarray, spacing: np.ndarray, most_voxels: float) -> np.ndarray:
    """Returns a patch of at most `most_voxels`, as near a cube in millimetres as a scan of `shape` allows."""
    edge_mm = float((shape * spacing).max())
    while np.prod(patch := np.clip(edge_mm / spacing, np.minimum(shape, 8), shape)) > most_voxels:
        edge_mm *= 0.99
    return patch


def stages(patch: Sequence[float], spacing: Sequence[float], most: int, halve_first: bool, exact: bool) -> list[Stage]:
    """Returns the stages. Each halves the finest axes that are long enough; kernels are flat across coarse axes.

    With `halve_first` no stage works at full resolution, which is where a CPU would spend most of its time.
    An `exact` patch will not be rounded, so an axis is halved only while it is even.
    """
    size, step = np.array(patch, float), np.array(spacing, float)
    thick = np.zeros(len(size), bool)
    chosen: list[Stage] = []
    while len(chosen) < most:
        long_enough = (size >= (7 if chosen else 16)) & ((size % 2 == 0) | (not exact))
        halved = long_enough & (step < 2 * step[long_enough if chosen else size > 1].min(initial=math.inf))
        if chosen and not halved.any():
            break
        if not chosen and not halve_first:
            halved[:] = False
        thick |= (step < 2 * step.min()) & (size > 1) | halved
        chosen.append(Stage(tuple(1 + int(axis) for axis in halved), tuple(1 + 2 * int(axis) for axis in thick)))
        size, step = size / (1 + halved), step * (1 + halved)
    return chosen


def shrunk(patch: Sequence[int], share: float) -> tuple[int, ...]:
    """Returns a patch with about `share` of the voxels, which still divides by the strides that `patch` does."""
    sides = np.multiply(patch, share ** (1 / len(patch))).tolist()
    return rounded_to(sides, [math.gcd(size, LARGEST_STRIDE) for size in patch])


def rounded_to(patch: Sequence[float], multiples: Sequence[int]) -> tuple[int, ...]:
    """Returns the patch with each side at its nearest multiple, and at least one."""
    return tuple(int(step * max(1, round(size / step))) for size, step in zip(patch, multiples, strict=True))
