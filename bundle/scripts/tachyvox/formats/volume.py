"""An image in memory, and the limits that every format keeps to."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

MAX_VALUES = 2**31  # over all channels: 13 times a 512×512×600 CT
COMPLEX = "its voxels are complex numbers; save their magnitude instead"
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True)
class Volume:
    """A 2D picture is a volume of shape (rows, columns, 1)."""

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
        _, i, j, k = self.voxels.shape
        return i, j, k

    @property
    def spacing_mm(self) -> tuple[float, float, float]:
        i, j, k = np.linalg.norm(self.affine[:3, :3], axis=0).tolist()
        return i, j, k


def as_picture(pixels: np.ndarray, pixel_size_mm: tuple[float, float] | None) -> Volume:
    """From (rows, columns, channels), and a pixel's (width, height)."""
    width_mm, height_mm = pixel_size_mm or (1.0, 1.0)
    affine = np.diag([height_mm, width_mm, 1.0, 1.0])
    return Volume(np.moveaxis(pixels, 2, 0)[..., None], affine, picture=True, sized=pixel_size_mm is not None)


def check_size(shape: Iterable[int]) -> None:
    """Refuses the shape that a header claims, before anything is allocated for it."""
    sizes = [int(size) for size in shape]
    text = "×".join(map(str, sizes))
    if not sizes or min(sizes) < 1:
        raise ValueError(f"it holds no voxels (its shape is {text or 'empty'})")
    if math.prod(sizes) > MAX_VALUES:
        raise ValueError(f"its header claims {text} values, and the limit is {MAX_VALUES:,}")


def check_affine(affine: np.ndarray) -> None:
    axes = affine[:3, :3]
    if not np.isfinite(affine).all() or abs(np.linalg.det(axes)) <= 1e-4 * np.linalg.norm(axes, axis=0).prod():
        raise ValueError("its affine is degenerate: a voxel size is zero or not a number, or two axes are parallel")


def spatial_shape(shape: Iterable[int]) -> tuple[int, ...]:
    """The first three sizes of a file's shape, with 1 for those that it lacks."""
    return tuple(int(size) for size in (*shape, 1, 1)[:3])


def check_grid(voxels: np.ndarray, shape: Iterable[int]) -> None:
    if voxels.shape != spatial_shape(shape):
        raise ValueError(f"Voxels of shape {voxels.shape} do not lie on a grid of shape {spatial_shape(shape)}.")
