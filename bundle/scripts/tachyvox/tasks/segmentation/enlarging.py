"""Decides a picture's mask at many times the size that the network saw, at the cost of its edges alone."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from tachyvox.augment.intensity import blur

LEAST_GROWTH = 3
SMOOTHING_PIXELS = 0.7
ROUNDING_GROWTH = 3

Decide = Callable[[torch.Tensor], np.ndarray]  # from (classes, ...) probabilities to (bytes, ...) codes


def smoothed(probabilities: torch.Tensor) -> torch.Tensor:
    """(classes, rows, columns), a few times finer. Stretched straight, a confident mask would show its pixels."""
    blurred = blur(probabilities, torch.full((len(probabilities), 2), SMOOTHING_PIXELS))
    return functional.interpolate(blurred[None], scale_factor=ROUNDING_GROWTH, mode="bicubic")[0].clamp_(0, 1)


def fill_enlarged(codes: np.ndarray, probabilities: torch.Tensor, decide: Decide) -> None:
    """Fills (bytes, rows, columns) codes as deciding on the bilinear enlargement would.

    Between four pixels that agree no other decision can arise, so only the other cells are interpolated.
    """
    padded = functional.pad(probabilities.cpu()[None], (0, 1, 0, 1), mode="replicate")[0]
    coarse = decide(padded)
    corner = coarse[:, :-1, :-1]
    mixed = ((corner != coarse[:, 1:, :-1]) | (corner != coarse[:, :-1, 1:]) | (corner != coarse[:, 1:, 1:])).any(
        axis=0
    )
    (tops, downs), (lefts, rights) = map(_cells, probabilities.shape[1:], codes.shape[1:])
    for top in np.unique(tops).tolist():
        band = slice(*np.searchsorted(tops, (top, top + 1)))
        codes[:, band] = corner[:, top].take(lefts, axis=1)[:, None]
        columns = np.flatnonzero(mixed[top, lefts])
        if len(columns):
            pair = padded[:, top : top + 2]
            across = torch.lerp(pair[..., lefts[columns]], pair[..., lefts[columns] + 1], rights[columns])
            codes[:, band, columns] = decide(torch.lerp(across[:, :1], across[:, 1:], downs[band, None]))


def _cells(size: int, target: int) -> tuple[np.ndarray, torch.Tensor]:
    """For each target pixel, the pixel before it and the weight of the next."""
    position = ((np.arange(target) + 0.5) * size / target - 0.5).clip(0, size - 1)
    return position.astype(int), torch.from_numpy(position % 1).float()
