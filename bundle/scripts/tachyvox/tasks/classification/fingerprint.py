"""What the fingerprint holds of a scan to classify: its size, its brightness, and which way it lies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tachyvox.planning.channels import ImageStats
from tachyvox.planning.fingerprint import basic_stats
from tachyvox.scans.reading import Scan

SAMPLED_SIDE = 32
SAMPLED_INTENSITIES = 100
TISSUE_HU = (-950, 500)  # lung is kept; air and dense bone would leave soft tissue no contrast


@dataclass(frozen=True, kw_only=True)
class ClassificationStats(ImageStats):
    """The figures of one scan to classify."""

    classes: tuple[str, ...]
    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...]
    levels: tuple[float, ...]  # each channel's mean; in a picture, as a share of white
    deviations: tuple[float, ...]  # likewise
    has_16_bits: bool
    pose: tuple[float, ...]  # of a picture: figures that change when it is turned or mirrored


def spread_axes(shape: Sequence[int]) -> list[int]:
    """Returns the axes that an image spans: all three of a volume, and two of a picture or a single slice."""
    flat = next((axis for axis in (2, 1, 0) if shape[axis] == 1), None)
    return [axis for axis in range(3) if axis != flat]


def measure_image(scan: Scan) -> ClassificationStats:
    """Returns the figures of a scan that has classes."""
    x, y, z = (max(1, size // SAMPLED_SIDE) for size in scan.image.shape[1:])
    sample = scan.image[:, ::x, ::y, ::z].reshape(len(scan.image), -1).astype(float)
    white = (65535 if scan.image.dtype == np.uint16 else 255) if scan.picture else 1
    return ClassificationStats(
        **vars(basic_stats(scan, sorted(scan.case.classes))),
        picture=scan.picture,
        filled_share=1.0,  # a border of zeros stays part of the image
        ranges=tuple((float(channel.min()), float(channel.max())) for channel in scan.image),
        intensities=tuple(() if scan.picture else _tissue(channel) for channel in sample),
        classes=scan.case.classes,
        shape=tuple(scan.shape),
        spacing_mm=tuple(scan.spacing_mm),
        levels=tuple((sample.mean(axis=1) / white).tolist()),
        deviations=tuple((sample.std(axis=1) / white).tolist()),
        has_16_bits=scan.image.dtype == np.uint16,
        pose=_pose(scan.image[..., 0].mean(axis=0, dtype=np.float32)) if scan.picture else (),
    )


def _tissue(sample: np.ndarray) -> tuple[float, ...]:
    """Returns what sets the window if the scan is a CT."""
    tissue = sample[sample > TISSUE_HU[0]].clip(*TISSUE_HU)
    return tuple(np.quantile(tissue, np.linspace(0, 1, SAMPLED_INTENSITIES)).round(1).tolist()) if len(tissue) else ()


def _pose(grey: np.ndarray) -> tuple[float, ...]:
    """Returns which way the edges run, and where the light and the contrast lie."""
    if min(grey.shape) < 2:
        return (0.0,) * 6
    down, across = np.gradient(grey)
    runs = np.array([(down**2 - across**2).mean(), 2 * (down * across).mean()]) / ((down**2 + across**2).mean() or 1)
    light = (grey - grey.mean()) / (grey.std() or 1)
    centres = [
        plane.mean(axis=axis) @ np.linspace(-1, 1, plane.shape[1 - axis]) / plane.shape[1 - axis]
        for plane in (light, light**2)
        for axis in (0, 1)
    ]
    return tuple(float(value) for value in (*runs, *centres))
