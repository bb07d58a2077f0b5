"""Takes the shades of smoothed edges out of a mask, so that they do not become classes."""

import itertools
from collections.abc import Collection

import numpy as np

from tachyvox.formats.pictures import COLOUR
from tachyvox.voxels import bounding_box

LEAST_CONTRAST = 32  # of 255; closer values are numbered classes, between which nothing is blended
BLEND_TOLERANCE = 24
MOST_SPECK_SHARE = 1e-4  # of the labelled voxels
REACH = 2  # voxels


def without_edge_shades(mask: np.ndarray, values: list[int], classes: Collection[int]) -> np.ndarray | None:
    """Returns the mask with each shade given to the class that it is most like; None if it has no such shades.

    `values` are the mask's, other than 0. Shades are values that fill no area, lie between other values in the image,
    and are blends of those that do fill one. So are a few stray pixels of another grey.
    """
    if len(values) < 2 or values[0] < 0 or any(255 < value < COLOUR for value in values) or values[-1] >= 2 * COLOUR:
        return None
    box = tuple(slice(max(axis.start - REACH, 0), axis.stop + REACH) for axis in bounding_box(mask != 0))
    brightest = max(values, key=lambda value: int(_rgb(np.array(value)).sum()))
    solid = np.array(sorted({0, brightest, *_filling_values(mask[box]), *{*classes}.intersection(values)}))
    shades = np.setdiff1d(values, solid)
    if not (len(shades) and _are_far_apart(_rgb(solid))) or _are_blends(_rgb(shades), _rgb(solid)).mean() < 0.8:
        return None
    points = np.argwhere(np.isin(mask[box], shades))
    beside = np.sort(_around(mask[box], points, 1), axis=1)
    lie_between = ((np.diff(beside, axis=1) != 0).sum(axis=1) >= 2).mean() >= 0.8  # a thin class has one neighbour
    are_alone = ((beside == mask[box][tuple(points.T)][:, None]).sum(axis=1) <= 2).all()  # or in pairs
    lie_on_classes = len(points) <= len(shades) and np.isin(beside, solid[1:]).any(axis=1).all()
    are_specks = are_alone and (lie_on_classes or len(points) <= MOST_SPECK_SHARE * np.count_nonzero(mask))
    if not (are_specks or (lie_between and len(shades) > 1)):
        return None
    window = _around(mask[box], points, REACH)
    near = np.stack([(window == value).any(axis=1) for value in solid], axis=1)
    distances = np.linalg.norm(_rgb(mask[box][tuple(points.T)])[:, None] - _rgb(solid), axis=2)
    distances[~near & (near.sum(axis=1, keepdims=True) > 1)] = np.inf
    result = mask.copy()
    result[box][tuple(points.T)] = solid[distances.argmin(axis=1)]
    return result


def _rgb(values: np.ndarray) -> np.ndarray:
    codes = np.where(values.astype(np.int64) < COLOUR, values.astype(np.int64) * 0x010101, values)
    return np.stack([codes >> shift & 0xFF for shift in (16, 8, 0)], axis=-1).astype(np.float32)


def _filling_values(mask: np.ndarray) -> list[int]:
    """Returns the values that somewhere fill 3×3 pixels, or 3×3×3 voxels."""
    same = np.ones(mask.shape, bool)
    for axis in (axis for axis, size in enumerate(mask.shape) if size >= 3):
        values, flags = np.moveaxis(mask, axis, 0), np.moveaxis(same, axis, 0)
        flags = flags[:-2] & flags[1:-1] & flags[2:] & (values[:-2] == values[1:-1]) & (values[2:] == values[1:-1])
        mask, same = np.moveaxis(values[1:-1], 0, axis), np.moveaxis(flags, 0, axis)
    return np.unique(mask[same & (mask != 0)]).tolist()


def _are_far_apart(colours: np.ndarray) -> bool:
    return all(np.abs(one - other).max() >= LEAST_CONTRAST for one, other in itertools.combinations(colours, 2))


def _are_blends(shades: np.ndarray, solids: np.ndarray) -> np.ndarray:
    blends = np.zeros(len(shades), bool)
    for start, end in itertools.combinations(solids, 2):
        shares = ((shades - start) @ (end - start) / np.square(end - start).sum()).clip(0, 1)
        blends |= np.abs(shades - start - np.outer(shares, end - start)).max(axis=1) <= BLEND_TOLERANCE
    return blends


def _around(mask: np.ndarray, points: np.ndarray, reach: int) -> np.ndarray:
    """Returns the values within `reach` of each point, as (points, neighbours)."""
    offsets = itertools.product(*(range(-reach, reach + 1) if size > 1 else [0] for size in mask.shape))
    return np.stack([mask[tuple((points + one).clip(0, np.subtract(mask.shape, 1)).T)] for one in offsets], axis=1)
