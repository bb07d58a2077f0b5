"""Brings a channel's intensities to a scale near 1, before they are narrowed to half precision.

It also finds the few voxels that lie far beyond all others, which would flatten the contrast unless clipped.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tachyvox.errors import UserError
from tachyvox.records import Positive

CHUNK_VOXELS = 2**22
SAMPLED_SIDE = 64
TISSUE_SHARE = 0.1  # of the mean brightness, weighted by itself; what is darker counts as air
GREY_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)

EXTREMES_SAMPLED_SIDE = 32
MOST_PERCENT = 1
LEAST_FILL = 9999  # in size; tools mark missing voxels, however many, with -9999, -32768, 65535 and the like
# The gap that sets them apart, in ranges of the other voxels. A lesion or a hot spot fades into its surroundings.
SCATTERED_GAP, CLUSTERED_GAP = 2, 10


@dataclass(frozen=True)
class Channel:
    """A channel's name, and how the plan normalizes it."""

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
    """Returns a normalized, contiguous float32 copy of the voxels. A constant image gives zeros."""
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
    sample = volume[tuple(slice(None, None, max(1, size // SAMPLED_SIDE)) for size in volume.shape)].astype(float)
    air, brightest = percentiles(sample, 0.1, 99.9)
    if brightest == air:  # a speck in a void
        air, brightest = sample.min(), sample.max()
    above = sample.clip(air, brightest) - air
    tissue = above[above * above.sum() > TISSUE_SHARE * np.square(above).sum()]
    return float(air), float(tissue.mean()) if len(tissue) else 0.0, 1 - len(tissue) / sample.size


def percentiles(values: np.ndarray, *percents: float) -> list[float]:
    """Returns what np.percentile does, sooner: NumPy sorts with vector instructions, but selects without."""
    ordered = np.sort(values.astype(float), axis=None)
    places = (len(ordered) - 1) * (np.array(percents) / 100)
    return [float(np.quantile(ordered[int(place) : int(place) + 2], place % 1)) for place in places]


def least_white(brightest: float) -> int:
    """Returns the white of the smallest usual bit depth that holds a picture's values."""
    return next(white for white in (255, 1023, 4095, 16383, 65535) if white >= min(brightest, 65535))


def in_own_colours(picture: np.ndarray, channels: Sequence[Channel]) -> np.ndarray:
    """Returns a normalized colour picture as bytes again, to be shown. Any other stays as it is."""
    if {channel.normalization for channel in channels} != {"colour"}:
        return picture
    shares = [plane * one.deviation + one.mean for plane, one in zip(picture, channels, strict=True)]
    return np.rint(255 * np.clip(shares, 0, 1)).astype(np.uint8)


def with_channels(picture: np.ndarray, channels: int) -> np.ndarray:
    """Returns a grey picture as a colour one, or the reverse. Any other stays as it is."""
    if (len(picture), channels) == (3, 1):
        return np.tensordot(GREY_WEIGHTS, picture, 1)[None]
    return np.broadcast_to(picture, (3, *picture.shape[1:])) if (len(picture), channels) == (1, 3) else picture


def _mean_and_deviation(values: np.ndarray) -> tuple[float, float]:
    flat = values.reshape(-1)
    mean = float(flat.mean(dtype=np.float64))
    chunks = (flat[start : start + CHUNK_VOXELS].astype(np.float64) for start in range(0, len(flat), CHUNK_VOXELS))
    return mean, float(np.sqrt(sum(np.square(chunk - mean).sum() for chunk in chunks) / len(flat)))


def usual_range(channel: np.ndarray) -> list[float]:
    """Returns the lowest and the highest value to clip a channel to; nothing if no voxel is extreme."""
    sample = channel[tuple(slice(None, None, max(1, size // EXTREMES_SAMPLED_SIDE)) for size in channel.shape)]
    ends = [float(channel.min()), float(channel.max())]
    if without_fill := _without_fill(channel, sample, ends):
        return without_fill
    low, high = percentiles(sample, MOST_PERCENT, 100 - MOST_PERCENT)
    if low == high or max(low - ends[0], ends[1] - high) <= SCATTERED_GAP * (high - low):
        return []
    clipped = [-_highest_usual(channel, -1, -low, -high), _highest_usual(channel, 1, high, low)]
    return clipped if clipped != ends else []


def _without_fill(channel: np.ndarray, sample: np.ndarray, ends: list[float]) -> list[float]:
    """Returns the range of the other voxels, if the lowest or the highest value only marks missing ones."""
    fills = [end for end in ends if abs(end) >= LEAST_FILL and np.count_nonzero(sample == end) > 1]
    if not fills:
        return []
    is_other = (channel != fills[0]) & (channel != fills[-1])
    low, high = float(channel.min(where=is_other, initial=ends[1])), float(channel.max(where=is_other, initial=ends[0]))
    return [low, high] if low < high and max(low - ends[0], ends[1] - high) > SCATTERED_GAP * (high - low) else []


def _highest_usual(channel: np.ndarray, sign: int, edge: float, far_edge: float) -> float:
    """Returns the value to clip to beyond `edge`, among the values multiplied by `sign`."""
    points = np.flatnonzero(channel > edge if sign > 0 else channel < -edge)
    values = sign * channel.ravel()[points].astype(float)
    tail = np.append(edge, np.unique(values))
    gaps = np.diff(tail) / (tail[:-1] - far_edge)
    for index in np.flatnonzero(gaps > SCATTERED_GAP):
        if _are_scattered(points[values > tail[index]], channel.shape):
            return float(tail[index])
        if gaps[index] > CLUSTERED_GAP:
            return float(2 * tail[index] - far_edge)  # they may be something, so they still stand out
    return float(tail[-1])


def _are_scattered(flat: np.ndarray, shape: tuple[int, ...]) -> bool:
    strides = {1, shape[2], shape[1] * shape[2]}
    touching = np.any([np.isin(flat + sign * stride, flat) for stride in strides for sign in (1, -1)], axis=0)
    return bool(touching.mean() < 0.5)
