"""What k-space says by itself: its image, its measured points, and whether it is laid out as it must be."""

import numpy as np
from scipy import fft

PLANE = (-2, -1)
# Full scans have exact zeros too, from rounding or an elliptical shutter (which keeps π/4); undersampling has more.
FULL_SHARE = 0.7

# The share of the energy in the fullest quarter of an axis. Anatomy has over 0.9, and noise 0.25.
PEAKED, FLAT = 0.7, 0.45
LEAST_LINES = 16
MOST_OFF_CENTRE = 0.08  # of the columns
LAYOUT = "'kspace' must be (slices, coils, rows, columns) or (slices, rows, columns)"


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


def check_layout(kspace: np.ndarray) -> None:
    """Refuses (coils, rows, columns) whose energy does not lie in the middle of the last two axes."""
    energy = np.square(np.abs(kspace), dtype=np.float64)
    coils, rows, columns = (energy.sum(axis=others) for others in ((1, 2), (0, 2), (0, 1)))
    if not energy.any():
        return
    peaked = [len(profile) >= LEAST_LINES and _fullest_quarter(profile) > PEAKED for profile in (rows, columns)]
    is_flat = [_fullest_quarter(profile) < FLAT or len(profile) < LEAST_LINES for profile in (rows, columns)]
    coils_peak = len(coils) >= LEAST_LINES and _fullest_quarter(coils) > PEAKED and _is_central(coils)
    if (peaked[0] and (is_flat[1] or (coils_peak and len(columns) < len(coils)))) or (peaked[1] and is_flat[0]):
        raise ValueError(
            f"its energy has a centre along only one of the last two axes. {LAYOUT}, transformed along both; "
            "it is probably stored as (slices, rows, columns, coils)"
        )
    if not all(peaked):
        if _is_one_spot(combined_magnitude(kspace)):
            raise ValueError("its image is one spot, so 'kspace' probably holds images; save their Fourier transform")
        return
    if any(abs(_peak(profile) / len(profile) - 0.5) > 0.4 for profile in (rows, columns)):
        raise ValueError(
            "the energy of its k-space lies in the corners; centre it with fftshift along the last two axes"
        )
    if not _is_central(columns):
        raise ValueError(
            f"the centre of its k-space is column {_peak(columns)} of {len(columns)}, so masks would miss it. "
            "For partial Fourier, pad it with zeros until the centre is in the middle"
        )
    if _lies_in_corners(combined_magnitude(kspace)):
        raise ValueError("its image lies in the corners; apply ifftshift to the images before their Fourier transform")


def check_target(image: np.ndarray, target: np.ndarray, is_undersampled: bool) -> None:
    """Refuses a stored target that is not the image of its k-space."""
    if not (image.std() and target.std()):
        return
    least_correlation, most_factor = (0.4, 2.5) if is_undersampled else (0.9, 1.25)
    image, target = image.astype(float).ravel(), target.astype(float).ravel()
    if (correlation := np.corrcoef(image, target)[0, 1]) < least_correlation:
        raise ValueError(
            f"its target is not the image of its k-space (they correlate by {correlation:.2f}). Is one of them "
            "flipped, transposed, shifted or reordered? Without a stored target, the image of k-space is taken"
        )
    if not 1 / most_factor < (factor := np.linalg.norm(image) / np.linalg.norm(target)) < most_factor:
        raise ValueError(
            f"the image of its k-space is {factor:.3g} times as bright as its target. Scale one of them, so that "
            "they agree under the orthonormal Fourier transform"
        )


def _fullest_quarter(profile: np.ndarray) -> float:
    """The window wraps around, as k-space does."""
    width = max(1, len(profile) // 4)
    return float(np.convolve(np.tile(profile, 2), np.ones(width)).max() / profile.sum())


def _peak(profile: np.ndarray) -> int:
    return int(profile.argmax())


def _is_central(profile: np.ndarray) -> bool:
    return abs(_peak(profile) - len(profile) // 2) <= max(3, MOST_OFF_CENTRE * len(profile))


def _lies_in_corners(image: np.ndarray) -> bool:
    middle, energy = tuple(slice(size // 4, size - size // 4) for size in image.shape), np.square(image, dtype=float)
    return bool(np.fft.fftshift(energy)[middle].sum() > 4 * energy[middle].sum())


def _is_one_spot(image: np.ndarray) -> bool:
    energy = np.sort(np.square(image.ravel(), dtype=np.float64))
    return bool(energy[-9:].sum() > 0.5 * energy.sum() and len(energy) >= 32**2)
