"""Brings a channel's intensities to a scale near 1, before they are narrowed to half precision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tachyvox.errors import UserError
from tachyvox.records import Positive

CHUNK_VOXELS = 2**22
TISSUE_SAMPLED_SIDE = 64
TISSUE_SHARE = 0.1  # of the mean brightness, weighted by itself; what is darker counts as air
GREY_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Channel:
    name: str
    normalization: Literal[
        "zscore", "zscore_nonzero", "magnitude", "ct", "ct_asinh", "fixed", "colour", "rescale", "none"
    ]
    clip: tuple[float, ...] = ()  # for CT
    mean: float = 0.0  # for CT and fixed, as is the deviation; for colour, both are shares of white
    deviation: Positive = 1.0

    def __post_init__(self) -> None:
        if self.is_ct and len(self.clip) != 2:
            raise UserError("The plan's ct channels need clip: [lowest, highest].")

    @property
    def is_ct(self) -> bool:
        return self.normalization in ("ct", "ct_asinh")


def normalized(voxels: np.ndarray, channel: Channel) -> np.ndarray:
    """A contiguous float32 copy. A constant image gives zeros."""
    values = np.array(voxels, np.float32, order="C")
    if channel.normalization == "none":
        return values
    zeros = values == 0 if channel.normalization == "zscore_nonzero" else None
    if channel.is_ct:
        np.clip(values, *channel.clip, out=values)
    if channel.is_ct or channel.normalization == "fixed":
        offset, scale = channel.mean, channel.deviation
    elif channel.normalization == "colour":
        white = 65535 if voxels.dtype == np.uint16 else 255
        offset, scale = channel.mean * white, channel.deviation * white
    elif channel.normalization == "magnitude":
        offset, scale, _ = tissue_levels(values)
    elif channel.normalization == "rescale":
        offset, scale = float(values.min()), float(np.ptp(values))
    else:
        offset, scale = _mean_and_deviation(values if zeros is None or zeros.all() else values[~zeros])
    values -= np.float32(offset)
    values /= np.float32(scale or 1)
    if zeros is not None:
        values[zeros] = 0
    return np.arcsinh(values, out=values) if channel.normalization == "ct_asinh" else values


def tissue_levels(volume: np.ndarray) -> tuple[float, float, float]:
    """Returns the value of air, how far the mean of tissue lies above it, and air's share of the voxels.

    More air around the body changes neither of the first two, as it does a z-score. A few extreme voxels do not either.
    """
    sample = volume[tuple(slice(None, None, max(1, size // TISSUE_SAMPLED_SIDE)) for size in volume.shape)].astype(
        float
    )
    air, brightest = np.percentile(sample, [0.1, 99.9])
    if brightest == air:  # a speck in a void
        air, brightest = sample.min(), sample.max()
    above = sample.clip(air, brightest) - air
    tissue = above[above * above.sum() > TISSUE_SHARE * np.square(above).sum()]
    return float(air), float(tissue.mean()) if len(tissue) else 0.0, 1 - len(tissue) / sample.size


def least_white(brightest: float) -> int:
    """Returns the white of the smallest usual bit depth that holds a picture's values."""
    return next(white for white in (255, 1023, 4095, 16383, 65535) if white >= min(brightest, 65535))


def in_own_colours(picture: np.ndarray, channels: Sequence[Channel]) -> np.ndarray:
    """A normalized colour picture as bytes again, to be shown. Any other stays as it is."""
    if {channel.normalization for channel in channels} != {"colour"}:
        return picture
    shares = [plane * one.deviation + one.mean for plane, one in zip(picture, channels, strict=True)]
    return np.rint(255 * np.clip(shares, 0, 1)).astype(np.uint8)


def with_channels(picture: np.ndarray, channels: int) -> np.ndarray:
    """A grey picture as a colour one, or the reverse. Any other stays as it is."""
    if (len(picture), channels) == (3, 1):
        return np.tensordot(GREY_WEIGHTS, picture, 1)[None]
    return np.broadcast_to(picture, (3, *picture.shape[1:])) if (len(picture), channels) == (1, 3) else picture


def _mean_and_deviation(values: np.ndarray) -> tuple[float, float]:
    flat = values.reshape(-1)
    mean = float(flat.mean(dtype=np.float64))
    chunks = (flat[start : start + CHUNK_VOXELS].astype(np.float64) for start in range(0, len(flat), CHUNK_VOXELS))
    return mean, float(np.sqrt(sum(np.square(chunk - mean).sum() for chunk in chunks) / len(flat)))
