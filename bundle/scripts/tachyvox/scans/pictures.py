"""Shrinks pictures, so that nothing after the decoder pays for their megapixels."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

PREVIEW_SIDE = 512  # an eighth of a JPEG, its quickest scale, is this long from 4,096 pixels on


def fitted(shape: Sequence[float], frame: Sequence[int]) -> tuple[int, ...]:
    """The largest shape of the same proportions that lies within the frame."""
    scale = min(room / size for room, size in zip(frame, shape, strict=True))
    return tuple(max(1, round(size * scale)) for size in shape)


def shrunk_shape(shape: Sequence[int], long_side: int | None) -> tuple[int, ...]:
    """Of (rows, columns, 1), which is never enlarged."""
    return (*fitted(shape[:2], (long_side, long_side)), 1) if long_side and max(shape) > long_side else tuple(shape)


def shrunk(channel: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Averaging, in the channel's own type."""
    if channel.shape == tuple(shape):
        return channel
    pixels = channel[..., 0] if channel.dtype == np.uint8 else channel[..., 0].astype(np.float32)
    image = Image.fromarray(pixels).resize((shape[1], shape[0]), Image.Resampling.BILINEAR, reducing_gap=2)
    return np.asarray(image).astype(channel.dtype)[..., None]
