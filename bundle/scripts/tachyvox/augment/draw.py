"""Draws one sample's augmentation on the host, and finds the size of the crop that it needs."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tachyvox.augment.recipe import Augmentation, Range

SOURCE_VOXELS_PER_PATCH_VOXEL = 2.5
CHANNEL_PROBABILITY = 0.5
GREY = np.full((3, 3), 1 / 3)  # maps of a colour: its grey part, the rest, and the rest turned by a right angle
COLOURFUL, ABOUT_GREY = np.eye(3) - GREY, np.cross(np.eye(3), np.full(3, 3**-0.5))


def draw(
    recipe: Augmentation, rng: np.random.Generator, patch: Sequence[int], spacing_mm: Sequence[float], channels: int
) -> dict[str, np.ndarray]:
    """Draws the parameters of one sample's augmentation, which depend on `rng` alone.

    - `matrix` (axes, axes) takes a voxel's offset from the patch's centre to its offset from the source's centre.
    - `intensity` (channels, 5) holds noise, brightness, contrast, inverted gamma and gamma; 0, 1, 1, 1, 1 when off.
    - `resolution` (channels, 2, axes) holds the blur in voxels and the downsampling factor; 0 and 1 when off.
    - `noise_seed` is a scalar.
    - `colour` (3, 4), only if the recipe changes colours, is an affine map of red, green and blue.
    """
    recipe.check_dimensions(len(patch))

    def per_channel(probability: float, limits: Range, off: float, share: float = 1.0) -> np.ndarray:
        if rng.random() >= probability:
            return np.full(channels, off)
        return np.where(rng.random(channels) < share, rng.uniform(*limits, channels), off)

    matrix = _draw_matrix(recipe, rng, spacing_mm)
    intensity = [
        per_channel(recipe.noise_probability, recipe.noise_range, 0.0),
        per_channel(recipe.brightness_probability, recipe.brightness_range, 1.0),
        per_channel(recipe.contrast_probability, recipe.contrast_range, 1.0),
        per_channel(recipe.inverted_gamma_probability, recipe.gamma_range, 1.0),
        per_channel(recipe.gamma_probability, recipe.gamma_range, 1.0),
    ]
    blur = per_channel(recipe.blur_probability, recipe.blur_range, 0.0, CHANNEL_PROBABILITY)
    zoom = per_channel(recipe.low_resolution_probability, recipe.low_resolution_range, 1.0, CHANNEL_PROBABILITY)
    fine = _fine_axes(recipe, len(patch))
    resolution = [np.where(fine, blur[:, None], 0), np.where(fine, zoom[:, None], 1)]
    return {
        "matrix": matrix.astype(np.float32),
        "intensity": np.array(intensity, np.float32).T,
        "resolution": np.array(resolution, np.float32).swapaxes(0, 1),
        "noise_seed": np.array(rng.integers(2**63)),
        **({"colour": _draw_colour(recipe, rng)} if recipe.colour_probability and channels == 3 else {}),
    }


def source_shape(recipe: Augmentation, patch: Sequence[int], spacing_mm: Sequence[float]) -> tuple[int, ...]:
    """Returns the shape to crop around a patch, so that a rotated or zoomed-out patch seldom reaches beyond it.

    The margins are equal on both sides, and absent along axes that are neither rotated nor scaled.
    """
    recipe.check_dimensions(len(patch))
    limits = np.multiply(recipe.rotation_degrees, recipe.rotation_probability > 0)
    scale = max(recipe.scale_range[1], 1) if recipe.scale_probability else 1
    poses = itertools.product(*(np.linspace(-limit, limit, 9) if limit else [0.0] for limit in limits))
    reach = np.max([np.abs(_matrix(recipe, degrees, scale, spacing_mm)) @ patch for degrees in poses], axis=0)
    growth = reach / patch
    if growth.prod() > SOURCE_VOXELS_PER_PATCH_VOXEL:
        growth **= math.log(SOURCE_VOXELS_PER_PATCH_VOXEL, growth.prod())
    return tuple(int(size) + 2 * int(size * (factor - 1) / 2) for size, factor in zip(patch, growth, strict=True))


def _draw_colour(recipe: Augmentation, rng: np.random.Generator) -> np.ndarray:
    """Draws another camera and lamp: hue, saturation and contrast, then a gain and an offset for each colour."""
    strength = rng.uniform(*recipe.colour_range) * (rng.random() < recipe.colour_probability)
    hue, saturation, contrast, brightness = strength * rng.uniform(-1, 1, 4)
    gains, offsets = strength * rng.uniform(-0.5, 0.5, (2, 3))
    mixing = GREY + math.exp(saturation) * (math.cos(hue) * COLOURFUL + math.sin(hue) * ABOUT_GREY)
    return np.concatenate(
        [np.exp(contrast + gains)[:, None] * mixing, brightness + offsets[:, None]], 1, dtype=np.float32
    )


def _draw_matrix(recipe: Augmentation, rng: np.random.Generator, spacing_mm: Sequence[float]) -> np.ndarray:
    limits = np.multiply(recipe.rotation_degrees, rng.random() < recipe.rotation_probability)
    degrees = limits * rng.uniform(-1, 1, len(limits))
    scale = rng.uniform(*recipe.scale_range) if rng.random() < recipe.scale_probability else 1.0
    mirrored = [axis for axis in recipe.mirror_axes if rng.random() < recipe.mirror_probability]
    matrix = _matrix(recipe, degrees.tolist(), scale, spacing_mm)
    matrix[:, mirrored] *= -1
    return matrix


def _matrix(recipe: Augmentation, degrees: Sequence[float], scale: float, spacing_mm: Sequence[float]) -> np.ndarray:
    """Returns a map between voxel offsets that scales, and then rotates rigidly in millimetres."""
    spacing = np.asarray(spacing_mm, dtype=float)
    matrix = np.diag(np.where(_fine_axes(recipe, len(spacing)), scale, 1.0))
    planes = [(1, 2), (2, 0), (0, 1)] if len(spacing) == 3 else [(0, 1)]
    for plane, angle in zip(planes, np.radians(degrees), strict=True):
        if angle:
            cos, sin = math.cos(angle), math.sin(angle)
            matrix[list(plane)] = np.array([[cos, -sin], [sin, cos]]) @ matrix[list(plane)]
    return matrix * spacing / spacing[:, None]


def _fine_axes(recipe: Augmentation, dimensions: int) -> list[bool]:
    return [axis not in recipe.flat_axes for axis in range(dimensions)]
