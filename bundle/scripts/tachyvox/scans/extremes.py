"""Finds the few voxels that lie far beyond all others, and that would flatten a scan's contrast when normalized."""

import numpy as np

EXTREMES_SAMPLED_SIDE = 32
MOST_PERCENT = 1
LEAST_FILL = 9999  # in size; tools mark missing voxels, however many, with -9999, -32768, 65535 and the like
# The gap that sets them apart, in ranges of the other voxels. A lesion or a hot spot fades into its surroundings.
SCATTERED_GAP, CLUSTERED_GAP = 2, 10


def usual_range(channel: np.ndarray) -> list[float]:
    """Returns the lowest and the highest value to clip a channel to; nothing if no voxel is extreme."""
    sample = channel[tuple(slice(None, None, max(1, size // EXTREMES_SAMPLED_SIDE)) for size in channel.shape)]
    ends = [float(channel.min()), float(channel.max())]
    if without_fill := _without_fill(channel, sample, ends):
        return without_fill
    low, high = np.percentile(sample.astype(float), [MOST_PERCENT, 100 - MOST_PERCENT]).tolist()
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
    """Looks at the values beyond `edge`, after multiplying them by `sign`."""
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
