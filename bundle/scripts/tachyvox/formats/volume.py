"""Holds an image in memory, with the limits, units of length and memory orders that all formats share."""

import html
import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

MAX_VALUES = 2**31  # over all channels: 13 times a 512×512×600 CT
COMPLEX = "its voxels are complex numbers; save their magnitude instead"
BAND_ROWS = 32
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
MM_PER_UNIT = {
    **dict.fromkeys(("m", "meter"), 1e3),
    **dict.fromkeys(("dm", "decimeter"), 100.0),
    **dict.fromkeys(("in", "inch", "inche"), 25.4),
    **dict.fromkeys(("cm", "centimeter"), 10.0),
    **dict.fromkeys(("mm", "millimeter"), 1.0),
    **dict.fromkeys(("um", "mum", "micron", "micrometer"), 1e-3),
    **dict.fromkeys(("nm", "nanometer"), 1e-6),
    **dict.fromkeys(("a", "å", "angstrom", "ångström"), 1e-7),
    **dict.fromkeys(("pm", "picometer"), 1e-9),
}
NO_UNITS = ("", "?", "pixel", "px", "voxel", "unit", "none", "unknown", "referenceframe")
# The micro sign: itself, escaped, decoded in the wrong code page, or lost in decoding.
MICRO = re.compile(r"^(â?μ|î1⁄4|\\u00b5|\\u03bc|\\xb5|\\mu|\ufffd+|\?+)(?=m)")


@dataclass(frozen=True)
class Volume:
    """An image's voxels and geometry. A 2D picture is a volume of shape (rows, columns, 1)."""

    voxels: np.ndarray  # (channels, i, j, k) in the file's own axis order, in native byte order
    affine: np.ndarray  # 4×4, from voxel indices to RAS millimetres
    picture: bool = False
    full_shape: tuple[int, int, int] | None = None  # if decoded at a reduced scale; the affine is for this shape
    placed: bool = True  # False if the format says nothing of where the voxels lie, though it may give their size
    sized: bool = True  # False if it does not give their size either, so that they count as 1
    notes: tuple[str, ...] = ()  # what reading it changed
    columns_first: bool = False  # it is known that i runs along the rows of the picture that a viewer shows

    @property
    def shape(self) -> tuple[int, int, int]:
        """Returns the size along each axis, without the channels."""
        _, i, j, k = self.voxels.shape
        return i, j, k

    @property
    def spacing_mm(self) -> tuple[float, float, float]:
        """Returns a voxel's size along each axis."""
        i, j, k = np.linalg.norm(self.affine[:3, :3], axis=0).tolist()
        return i, j, k


def as_picture(pixels: np.ndarray, pixel_size_mm: tuple[float, float] | None) -> Volume:
    """Returns a `Volume` of (rows, columns, channels) pixels, each of the given (width, height)."""
    width_mm, height_mm = pixel_size_mm or (1.0, 1.0)
    affine = np.diag([height_mm, width_mm, 1.0, 1.0])
    return Volume(np.moveaxis(pixels, 2, 0)[..., None], affine, picture=True, sized=pixel_size_mm is not None)


def pillow_pixels(image: Any) -> np.ndarray:
    """Returns a Pillow image as (rows, columns, bands), in native byte order."""
    dtype = np.asarray(image.crop((0, 0, 1, 1))).dtype.newbyteorder("=")
    pixels = np.empty((image.height, image.width, len(image.getbands())), dtype)
    # In bands: for a whole picture Pillow builds two more copies, which takes three times as long.
    for top in range(0, image.height, BAND_ROWS):
        band = image.crop((0, top, image.width, min(top + BAND_ROWS, image.height)))
        pixels[top : top + BAND_ROWS] = np.atleast_3d(np.asarray(band))
    return pixels


def check_size(shape: Iterable[int]) -> None:
    """Refuses an empty or oversized shape, before anything is allocated for it."""
    sizes = [int(size) for size in shape]
    text = "×".join(map(str, sizes))
    if not sizes or min(sizes) < 1:
        raise ValueError(f"it holds no voxels (its shape is {text or 'empty'})")
    if math.prod(sizes) > MAX_VALUES:
        raise ValueError(f"its header claims {text} values, and the limit is {MAX_VALUES:,}")


def check_affine(affine: np.ndarray) -> None:
    """Refuses an affine that is not finite, or whose axes do not span a volume."""
    axes = affine[:3, :3]
    if not np.isfinite(affine).all() or abs(np.linalg.det(axes)) <= 1e-4 * np.linalg.norm(axes, axis=0).prod():
        raise ValueError("its affine is degenerate: a voxel size is zero or not a number, or two axes are parallel")


def spatial_shape(shape: Iterable[int]) -> tuple[int, ...]:
    """Returns the first three sizes of a file's shape, with 1 for those that it lacks."""
    return tuple(int(size) for size in (*shape, 1, 1)[:3])


def check_grid(voxels: np.ndarray, shape: Iterable[int]) -> None:
    """Raises `ValueError` unless the voxels have the first three sizes of `shape`."""
    if voxels.shape != spatial_shape(shape):
        raise ValueError(f"Voxels of shape {voxels.shape} do not lie on a grid of shape {spatial_shape(shape)}.")


def mm_per(unit: str) -> float | None:
    """Returns the millimetres in a unit; None for one that is no length, such as "pixel". Refuses an unknown one."""
    spelt = unicodedata.normalize("NFKC", html.unescape(unit)).lower().replace(" ", "").replace("metre", "meter")
    spelt = MICRO.sub("u", spelt).removesuffix("s")
    if spelt not in MM_PER_UNIT and spelt not in NO_UNITS:
        raise ValueError(f"its unit of length, '{unit[:20]}', is unknown; save it with mm, um or nm")
    return MM_PER_UNIT.get(spelt)


def ordered(voxels: np.ndarray, order: Literal["C", "F"], dtype: np.dtype | None = None) -> np.ndarray:
    """Returns a volume in C or Fortran order, copied only if needed. NumPy's own copy is 3 to 6 times slower."""
    if voxels.flags[order]:
        return voxels.astype(dtype or voxels.dtype, copy=False)
    reordered = np.empty(voxels.shape, dtype or voxels.dtype, order)
    copy_into(reordered, voxels)
    return reordered


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    """Copies a volume plane by plane, in planes that hold the fastest axis of both, to stay in the CPU's cache."""
    others = {0, 1, 2} - {_fastest_axis(target), _fastest_axis(source)}
    if len(others) > 1:
        target[...] = source
        return
    (across,) = others
    for place, plane in zip(np.moveaxis(target, across, 0), np.moveaxis(source, across, 0), strict=True):
        place[...] = plane.copy("K")


def _fastest_axis(voxels: np.ndarray) -> int:
    return min(range(3), key=lambda axis: (voxels.shape[axis] == 1, abs(voxels.strides[axis])))
