"""Brings a label, or a further channel, to the grid of its image."""

import itertools
import math
from dataclasses import replace

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats.volume import LPS_TO_RAS, Volume, copy_into
from tachyvox.voxels import Box

SAME_GRID_VOXELS = 0.05
SAME_AFFINE = 1.5e-3
MOST_LOST_SHARE = 0.05  # of any one class
MOST_UNSHARED = 0.75  # of each of two channels
SAMPLED_VOXELS = 2000


def aligned(volume: Volume, grid: Volume, source: Source, is_label: bool, notes: list[str]) -> np.ndarray:
    """Returns the volume's voxels on `grid`. Resampling them adds to `notes`; a volume that does not fit is refused."""
    if is_label and volume.voxels.size == 1 and not volume.voxels.any():  # how Slicer saves an empty segmentation
        return np.zeros((1, *grid.shape), np.uint8)
    if volume.picture != grid.picture and _lies_across(volume, grid, source, notes):
        volume = replace(volume, voxels=volume.voxels.swapaxes(1, 2))
    in_space = all(one.placed and not one.picture for one in (volume, grid))
    if is_label and not in_space:
        _require_same_voxels(volume, grid, source)
    to_own = _volume_map(_in_unit_of(grid, volume), grid) if in_space else _picture_map(volume, grid, source)
    if to_own is None:
        return volume.voxels
    lost = _share_outside(volume, grid, to_own, is_label)
    if lost == 1 or (is_label and lost > MOST_LOST_SHARE):
        raise UserError(
            f"{source.path} does not overlap its image in space ({lost:.0%} of {'a class' if is_label else 'it'} lies "
            "outside). If it was saved without the image's header, copy the header over; if the image was cropped, "
            "crop the label too."
        )
    directions = (volume, grid, to_own), (grid, volume, np.linalg.inv(to_own))
    if not is_label and min(_share_of_box(*one) for one in directions) > MOST_UNSHARED:
        raise UserError(f"{source.path} barely overlaps the case's first channel in space. Register the two.")
    if is_label and in_space and _has_default_affine(volume, grid):
        raise UserError(
            f"{source.path} has its image's shape, but the affine that tools write by default, by which it would be "
            "shifted or mirrored. Copy the image's header over, or resample it to the image's grid."
        )
    if is_label and not lost and (placed := _placed_exactly(volume.voxels, to_own, grid.shape)) is not None:
        return placed
    outside = f"; {lost:.0%} of a class lies outside the image" if is_label and lost > 0.005 else ""
    notes.append(f"{source.path} is on another grid than its image, and was brought to the image's{outside}.")
    stepwise = is_label and volume.voxels.dtype.kind != "f"
    dtype, order = (volume.voxels.dtype, 0) if stepwise else (np.float32, 1)
    channels = np.zeros((len(volume.voxels), *grid.shape), dtype)
    box = _covered(volume, grid, to_own) if stepwise else tuple(slice(0, size) for size in grid.shape)
    from_box = to_own @ from_matvec(np.eye(3), [axis.start for axis in box])
    for one, channel in zip(volume.voxels, channels, strict=True):
        ndimage.affine_transform(one, from_box, output=channel[box], order=order, mode="grid-constant")
    return channels


def _placed_exactly(voxels: np.ndarray, to_own: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """Returns the voxels on the grid if they only need to be turned and shifted, as a cropped label does; else None."""
    whole = to_own.round()
    drift = np.abs(to_own - whole)[:3] @ [*shape, 1]
    if drift.max() > SAME_GRID_VOXELS or not np.array_equal(whole[:3, :3] @ whole[:3, :3].T, np.eye(3)):
        return None
    axes = np.abs(whole[:3, :3]).argmax(axis=0)
    part, box = voxels.transpose(0, *(axes + 1)), []
    for axis, own in enumerate(axes):
        indices = (whole[own, axis] * np.arange(shape[axis]) + whole[own, 3]).astype(int)
        (inside,) = np.nonzero((indices >= 0) & (indices < voxels.shape[own + 1]))
        if not len(inside):
            return None
        box.append(slice(inside[0], inside[-1] + 1))
        taken = np.moveaxis(part, axis + 1, 0)[indices[inside].min() : indices[inside].max() + 1]
        part = np.moveaxis(taken[:: int(whole[own, axis])], 0, axis + 1)
    placed = np.zeros((*shape, 1), voxels.dtype, "F").transpose(3, 0, 1, 2)
    copy_into(placed[0][tuple(box)], part[0])
    return placed


def _covered(volume: Volume, grid: Volume, to_own: np.ndarray) -> Box:
    """Returns the part of the grid that a volume reaches into."""
    corners = apply_affine(np.linalg.inv(to_own), list(itertools.product(*((-1, size) for size in volume.shape))))
    low = np.floor(corners.min(axis=0)).clip(0, np.subtract(grid.shape, 1))
    high = np.ceil(corners.max(axis=0) + 1).clip(low + 1, grid.shape)
    return tuple(map(slice, low.astype(int).tolist(), high.astype(int).tolist()))


def _require_same_voxels(label: Volume, grid: Volume, source: Source) -> None:
    """Refuses a label without a position, which is paired voxel by voxel, if its spacing shows other axes."""
    if label.picture or grid.picture or label.shape != grid.shape:
        return
    own, other = (np.divide(one.spacing_mm, max(one.spacing_mm)) for one in (label, grid))
    if np.allclose(sorted(own), sorted(other), rtol=0.01) and not np.allclose(own, other, rtol=0.01):
        raise UserError(
            f"{source.path} or its image states no position, and their axes seem to be in another order: the voxels "
            f"are {np.round(label.spacing_mm, 3)} and {np.round(grid.spacing_mm, 3)}. Save both with one header."
        )


def _has_default_affine(label: Volume, grid: Volume) -> bool:
    """Returns whether a label was probably saved without its image's header, although it states a position."""
    is_default = any(np.array_equal(label.affine, usual) for usual in (np.eye(4), LPS_TO_RAS))
    ends = [np.sort(apply_affine(one.affine, [(0, 0, 0), np.subtract(one.shape, 1)]), axis=0) for one in (label, grid)]
    return is_default and label.shape == grid.shape and not np.allclose(ends[0], ends[1], atol=SAME_GRID_VOXELS)


def _lies_across(volume: Volume, grid: Volume, source: Source, notes: list[str]) -> bool:
    """Returns whether a picture and a one-slice volume are transposed. Viewers store columns first, NumPy rows."""
    own, other = (np.sign(one.shape[0] - one.shape[1]) for one in (volume, grid))
    if own or other:
        return bool(own == -other)
    stored = grid if volume.picture else volume
    across = stored.columns_first or bool((np.diag(stored.affine)[:2] < 0).all())  # as ITK writes NIfTI
    first_axis = "columns" if across else "rows"
    notes.append(f"{source.path} pairs a square picture with a volume, whose first axis is taken for its {first_axis}.")
    return across


def _in_unit_of(grid: Volume, volume: Volume) -> Volume:
    """Returns the volume in the grid's unit of length, if a tool saved the image's numbers without their unit."""
    factor = 10.0 ** round(math.log10(grid.spacing_mm[0] / volume.spacing_mm[0]))
    rescaled = replace(volume, affine=np.diag([factor, factor, factor, 1]) @ volume.affine)
    return rescaled if factor != 1 and _volume_map(rescaled, grid) is None else volume


def _volume_map(volume: Volume, grid: Volume) -> np.ndarray | None:
    """Returns the affine from the grid's voxel indices to the volume's; None if they are the same up to rounding."""
    to_own = np.linalg.solve(volume.affine, grid.affine)
    corners = np.array(list(itertools.product(*((0, size - 1) for size in grid.shape))))
    coincide = np.abs(apply_affine(to_own, corners) - corners).max() < SAME_GRID_VOXELS
    rounded = np.abs(volume.affine - grid.affine).max() < SAME_AFFINE * min(1, 10 * min(grid.spacing_mm))
    return None if volume.shape == grid.shape and (coincide or rounded) else to_own


def _picture_map(volume: Volume, grid: Volume, source: Source) -> np.ndarray | None:
    if volume.shape == grid.shape:
        return None
    scale = np.divide(volume.shape, grid.shape)
    if scale[2] != 1 or abs(scale[0] / scale[1] - 1) > 0.01:
        axes = 2 if volume.shape[2] == grid.shape[2] == 1 else 3
        raise UserError(f"{source.path} has the shape {volume.shape[:axes]}, but its image has {grid.shape[:axes]}.")
    to_own = np.diag([*scale, 1])
    to_own[:3, 3] = (scale - 1) / 2
    return to_own


def _share_outside(volume: Volume, grid: Volume, to_own: np.ndarray, is_label: bool) -> float:
    """Returns the largest share of a class that lies outside the grid. Without a class: 1 if all does, else 0."""
    labels = volume.voxels[0] >= 0.5 if is_label and volume.voxels.dtype.kind == "f" else volume.voxels[0]
    corners = list(itertools.product(*((0, size - 1) for size in volume.shape)))
    if not _share_of_voxels(np.ravel_multi_index(np.transpose(corners), volume.shape), volume, grid, to_own):
        return 0.0
    flat = np.flatnonzero(labels) if is_label else np.empty(0, int)
    if not len(flat):
        return float(_share_of_box(volume, grid, to_own) == 1)
    rng, values = np.random.default_rng(0), labels[np.unravel_index(flat, labels.shape)]
    samples = (rng.choice(flat[values == value], SAMPLED_VOXELS) for value in np.unique(values))
    return max(_share_of_voxels(sample, volume, grid, to_own) for sample in samples)


def _share_of_box(volume: Volume, grid: Volume, to_own: np.ndarray) -> float:
    """Returns how much of the volume lies outside the grid."""
    flat = np.random.default_rng(0).integers(math.prod(volume.shape), size=10 * SAMPLED_VOXELS)
    return _share_of_voxels(flat, volume, grid, to_own)


def _share_of_voxels(flat: np.ndarray, volume: Volume, grid: Volume, to_own: np.ndarray) -> float:
    to_grid = np.linalg.inv(to_own)
    on_grid = apply_affine(to_grid, np.transpose(np.unravel_index(flat, volume.shape)))
    reach = 0.5 * np.maximum(1, np.abs(to_grid[:3, :3]).sum(axis=1))  # a voxel's own half-width
    return float(((on_grid < -reach) | (on_grid > np.array(grid.shape) - 1 + reach)).any(axis=1).mean())
