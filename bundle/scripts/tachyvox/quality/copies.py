"""Degraded copies of a scan that are still of its kind: noisier, cut, padded, or as from another scanner."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import ndimage

from tachyvox.scans.reading import Scan

MOST_VOXELS = 2**22  # a larger scan is thinned first, as the copies would take longer than the network
LEAST_CUT_SIDE = 8


def degraded(scan: Scan, number: int) -> Scan:
    """Returns a copy without labels. Its number alone decides what is done to it, and the kinds take turns."""
    scan, rng = _thinned(scan), np.random.default_rng(number)
    image = KINDS[number % len(KINDS)](scan.image.astype(np.float32), rng)
    if scan.picture and scan.image.dtype.kind == "u":  # its type says what white is
        image = image.clip(0, np.iinfo(scan.image.dtype).max).astype(scan.image.dtype)
    shape = np.multiply(scan.shape, image.shape[1:]) / scan.image.shape[1:]  # a picture may have been shrunk
    return replace(scan, image=np.ascontiguousarray(image), labels=[], shape=shape.round().astype(int).tolist())


def _thinned(scan: Scan) -> Scan:
    steps = np.ones(3, int)
    while not scan.picture and np.prod(scan.shape / steps) > MOST_VOXELS:
        steps[np.argmin(steps * scan.spacing_mm + 1e9 * (scan.shape < 2 * LEAST_CUT_SIDE * steps))] += 1
    if (steps == 1).all():
        return scan
    image = scan.image[:, :: steps[0], :: steps[1], :: steps[2]]
    return replace(scan, image=image, shape=list(image.shape[1:]), spacing_mm=(steps * scan.spacing_mm).tolist())


def _noisier(image: np.ndarray, rng: np.random.Generator, most: float = 0.5) -> np.ndarray:
    deviation = image.std(axis=(1, 2, 3), keepdims=True) * np.float32(most * rng.uniform(0.2, 1) ** 2)
    return image + deviation * rng.standard_normal(image.shape, np.float32)


def _cut(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    sides = np.array(image.shape[1:])
    kept = np.maximum((sides * rng.uniform(0.5, 1.2, 3)).astype(int), LEAST_CUT_SIDE // 2).clip(max=sides)
    x, y, z = (slice(start, start + side) for start, side in zip(rng.integers(sides - kept + 1), kept, strict=True))
    return image[:, x, y, z]


def _padded(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    margins = (np.array(image.shape[1:])[:, None] * rng.uniform(0, 0.3, (3, 2))).astype(int)
    padded = np.stack([np.pad(channel, margins, constant_values=channel.min()) for channel in image])
    return _noisier(padded, rng, 0.2) if rng.random() < 0.7 else padded


def _from_another_scanner(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    sides = np.array(image.shape[1:])
    image = ndimage.gaussian_filter(image, [0, *(rng.uniform(0, 1.3) * (sides > sides.max() / 4))])
    for channel in (channel for channel in image if channel.min() >= 0 < channel.max()):  # CT has a fixed scale
        ramps = (rng.normal(0, 0.2) * np.linspace(-1, 1, side, dtype=np.float32) for side in sides)
        bias, gamma = np.exp(sum(np.ix_(*ramps))), np.float32(np.exp(rng.uniform(-0.35, 0.35)))
        channel[:] = channel.max() * (channel / channel.max()) ** gamma * bias
    return image


KINDS: tuple[Callable[[np.ndarray, np.random.Generator], np.ndarray], ...] = (
    _noisier,
    _cut,
    _padded,
    _from_another_scanner,
)
