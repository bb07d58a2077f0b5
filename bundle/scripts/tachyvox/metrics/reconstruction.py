"""Computes a volume's NMSE, PSNR and SSIM as fastMRI's evaluation does, from sums over single slices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import uniform_filter

from tachyvox.crop import SSIM_WINDOW, centre_crop, square_crop
from tachyvox.errors import UserError


@dataclass(frozen=True)
class SliceSums:
    """All that the scores of a volume need to know of one slice."""

    squared_error: float
    squared_target: float
    pixels: int
    ssim: float


def slice_sums(prediction: np.ndarray, target: np.ndarray, data_range: float) -> SliceSums:
    """Compares two (h, w) slices within the target's centre square.

    `data_range` is the maximum of the whole target volume within that square, never the slice's own.
    """
    target = square_crop(target).astype(np.float64)
    side = len(target)
    if side < SSIM_WINDOW:
        raise UserError(f"SSIM needs images of {SSIM_WINDOW}×{SSIM_WINDOW} or more, not {side}×{side}.")
    if min(prediction.shape) < side:
        raise UserError(f"A reconstruction of {prediction.shape} does not cover its target's {side}×{side} centre.")
    prediction = centre_crop(prediction, (side, side)).astype(np.float64)
    return SliceSums(
        squared_error=float(np.square(prediction - target).sum()),
        squared_target=float(np.square(target).sum()),
        pixels=target.size,
        ssim=_ssim(prediction / data_range, target / data_range) if data_range > 0 else math.nan,
    )


def volume_scores(sums: Sequence[SliceSums], data_range: float) -> dict[str, float]:
    """Returns NMSE, PSNR and SSIM from the slices' sums. An empty target gives NaN, a perfect match infinite PSNR."""
    error = math.fsum(part.squared_error for part in sums)
    energy = math.fsum(part.squared_target for part in sums)
    if energy == 0 or data_range <= 0:
        return {"nmse": math.nan, "psnr": math.nan, "ssim": math.nan}
    mean_error = error / sum(part.pixels for part in sums)
    return {
        "nmse": error / energy,
        "psnr": 20 * math.log10(data_range) - 10 * math.log10(mean_error) if error else math.inf,
        "ssim": math.fsum(part.ssim for part in sums) / len(sums),
    }


def _ssim(x: np.ndarray, y: np.ndarray) -> float:
    """Returns SSIM for a data range of 1: uniform windows that lie wholly inside, with sample (co)variances."""
    inside = slice(SSIM_WINDOW // 2, -(SSIM_WINDOW // 2))
    means = uniform_filter(np.stack([x, y, x * y, x * x + y * y]), (1, SSIM_WINDOW, SSIM_WINDOW))
    mean_x, mean_y, mean_xy, mean_squares = means[:, inside, inside]
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    unbiased = SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * unbiased * (mean_xy - product) + 0.03**2) / (unbiased * (mean_squares - squares) + 0.03**2)
    return float(np.mean(luminance * structure))
