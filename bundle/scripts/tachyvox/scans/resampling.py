"""Brings images and labels to another shape. The outer faces of the volume stay where they are.

Pictures are shrunk as they are read, so that nothing after the decoder pays for their megapixels.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch.nn import functional

PREVIEW_SIDE = 512  # an eighth of a JPEG, its quickest scale, is this long from 4,096 pixels on


def resize(values: np.ndarray, shape: Sequence[int], stepwise_axes: Collection[int]) -> np.ndarray:
    """Resizes float32 values: linearly, averaging where it shrinks; by the nearest voxel along `stepwise_axes`."""
    tensor = torch.from_numpy(nearest(values, shape, stepwise_axes))
    for axis in sorted(range(3), key=lambda axis: shape[axis] / tensor.shape[axis]):  # shrinking first is least work
        size, before = shape[axis], tensor.shape
        if size == before[axis]:
            continue
        if before[axis + 1 :].numel() == 1:  # as rows: torch's averaging is wrong on a single column
            flat, target = tensor.reshape(1, 1, -1, before[axis]), (before[:axis].numel(), size)
        else:
            flat = tensor.reshape(1, before[:axis].numel(), before[axis], -1)
            target = (size, flat.shape[3])
        resized = functional.interpolate(flat, target, mode="bilinear", antialias=True)
        tensor = resized.reshape(*before[:axis], size, *before[axis + 1 :])
    return tensor.numpy()


def resize_indices(indices: np.ndarray, shape: Sequence[int], stepwise_axes: Collection[int]) -> np.ndarray:
    """Resizes a label map: each voxel takes the class that covers most of it. A class costs only its own box."""
    indices = nearest(indices, shape, stepwise_axes)
    if indices.shape == tuple(shape):
        return indices
    scale = np.divide(indices.shape, shape)
    result, best, taken = np.zeros(shape, indices.dtype), np.zeros(shape, np.float16), np.zeros(shape, np.float16)
    for index, box in enumerate(ndimage.find_objects(indices), 1):
        if box is None:
            continue
        low = np.maximum([axis.start - 1 for axis in box], 0)
        high = np.minimum([axis.stop + 1 for axis in box], indices.shape)
        start, stop = np.floor(low / scale).astype(int), np.minimum(np.ceil(high / scale).astype(int), shape)
        cover = ndimage.affine_transform(
            (indices[tuple(map(slice, low, high))] == index).view(np.uint8),
            np.diag(scale),
            (start + 0.5) * scale - 0.5 - low,
            tuple(stop - start),
            np.float32,
            order=1,
            mode="nearest",
        )
        region = tuple(map(slice, start, stop))
        result[region][cover > best[region]] = index
        best[region] = np.maximum(best[region], cover)
        taken[region] += cover
    for row in range(len(result)):
        result[row][best[row].astype(np.float32) + taken[row] < 1] = 0  # the background covers more
    return result


def nearest(values: np.ndarray, shape: Sequence[int], axes: Collection[int]) -> np.ndarray:
    """Resizes along only these axes, by taking the nearest voxel."""
    for axis in axes:
        if values.shape[axis] != shape[axis]:
            centres = (np.arange(shape[axis]) + 0.5) * values.shape[axis] / shape[axis]
            values = values.take(centres.astype(int), axis)
    return values


def fitted(shape: Sequence[float], frame: Sequence[int]) -> tuple[int, ...]:
    """Returns the largest shape of the same proportions that lies within the frame."""
    scale = min(room / size for room, size in zip(frame, shape, strict=True))
    return tuple(max(1, round(size * scale)) for size in shape)


def shrunk_shape(shape: Sequence[int], long_side: int | None) -> tuple[int, ...]:
    """Returns a (rows, columns, 1) shape scaled down to fit `long_side`. It is never enlarged."""
    return (*fitted(shape[:2], (long_side, long_side)), 1) if long_side and max(shape) > long_side else tuple(shape)


def shrunk(channel: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Shrinks a picture's channel to the shape by averaging, and keeps its type."""
    if channel.shape == tuple(shape):
        return channel
    pixels = channel[..., 0] if channel.dtype == np.uint8 else channel[..., 0].astype(np.float32)
    image = Image.fromarray(pixels).resize((shape[1], shape[0]), Image.Resampling.BILINEAR, reducing_gap=2)
    return np.asarray(image).astype(channel.dtype)[..., None]
