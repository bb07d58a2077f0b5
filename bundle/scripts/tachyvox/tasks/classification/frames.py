"""The one frame that all images are fitted into."""

from collections.abc import Sequence

import numpy as np

from tachyvox.tasks.classification.findings import ClassFindings, spread_axes

MULTIPLE = 4
LEAST_SIDE = 16
ROOMY_PERCENTILE = 90  # of the volumes' extents; the few that are larger shrink to fit


def choose_frame(scans: Sequence[ClassFindings], most_voxels: float) -> tuple[int, ...]:
    """Of the images' usual proportions, and along no axis finer than they are."""
    extents = _extents(scans)
    shape = np.median([np.take(scan.shape, spread_axes(scan.shape)) for scan in scans], axis=0)
    if len(shape) == 2:
        extent = np.median(extents / extents.max(axis=1, keepdims=True), axis=0)
        finest = extent / extent.max() * shape.max()
    else:
        extent = np.percentile(extents, ROOMY_PERCENTILE, axis=0)
        finest = extent / np.median([scan.spacing_mm for scan in scans], axis=0)
    step = (extent / finest).min()
    while np.prod(frame := np.minimum(extent / step, finest)) > most_voxels:
        step *= 1.01
    frame *= max(1, LEAST_SIDE / frame.max())
    return tuple(MULTIPLE * max(1, round(size / MULTIPLE)) for size in frame)


def volume_spacing(scans: Sequence[ClassFindings], frame: Sequence[int]) -> tuple[float, ...]:
    """At which nearly every volume lies within the frame."""
    extent = np.percentile(_extents(scans), ROOMY_PERCENTILE, axis=0)
    return tuple(float(f"{step:.5g}") for step in extent / frame)


def _extents(scans: Sequence[ClassFindings]) -> np.ndarray:
    return np.array([np.multiply(scan.shape, scan.spacing_mm)[spread_axes(scan.shape)] for scan in scans])
