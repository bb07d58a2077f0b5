"""What k-space says by itself: its image, and which of its points were measured."""

import numpy as np
from scipy import fft

PLANE = (-2, -1)
# Full scans have exact zeros too, from rounding or an elliptical shutter (which keeps π/4); undersampling has more.
FULL_SHARE = 0.7


def to_kspace(images: np.ndarray) -> np.ndarray:
    """The centred, orthonormal FFT of the last two axes."""
    return fft.fftshift(fft.fft2(fft.ifftshift(images, PLANE), norm="ortho"), PLANE)


def combined_magnitude(kspace: np.ndarray) -> np.ndarray:
    """The root sum of squares over the coils of (coils, H, W) k-space, as float32 (H, W)."""
    images = fft.ifft2(fft.ifftshift(kspace, PLANE), norm="ortho")
    return fft.fftshift(np.sqrt(np.square(np.abs(images), dtype=np.float64).sum(axis=0))).astype(np.float32)


def sampling_pattern(kspace: np.ndarray) -> np.ndarray | None:
    """The measured columns (W,) of (coils, H, W) k-space, or its measured points (H, W) if they form no columns.

    None means fully sampled or wholly empty. Empty margins are padding, not undersampling.
    """
    points = (kspace != 0).any(axis=0)
    columns = points.any(axis=0)
    rows_used, columns_used = np.flatnonzero(points.any(axis=1)), np.flatnonzero(columns)
    if not columns_used.size:
        return None
    if points[rows_used[0] : rows_used[-1] + 1, columns].mean() < FULL_SHARE:
        return points
    return None if columns[columns_used[0] : columns_used[-1] + 1].all() else columns


def stored_pattern(mask: np.ndarray, shape: tuple[int, int]) -> np.ndarray | None:
    """A file's `mask` in the form that `sampling_pattern` gives."""
    mask = np.squeeze(mask) != 0
    if mask.shape not in (shape, shape[1:]):
        raise ValueError(f"its mask of shape {mask.shape} does not fit k-space of {shape[0]}×{shape[1]}")
    if not mask.any():
        raise ValueError("its mask is empty")
    if mask.all():
        return None
    return mask[0] if mask.ndim == 2 and (mask == mask[0]).all() else mask
