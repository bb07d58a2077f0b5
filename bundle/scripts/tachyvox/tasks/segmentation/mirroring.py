"""Finds the axes along which a mirrored scan is as plausible as the scan, so that no label changes sides."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from tachyvox.tasks.segmentation.findings import ScanFindings
from tachyvox.tasks.segmentation.labels import Labels

SIDED_NAME = re.compile(r"left|right|(?<![a-z])(l|r|lh|rh|lt|rt|lv|rv)(?![a-z])", re.IGNORECASE)
USUAL_SHARE = 0.8
LEAST_OFFSET = 0.04  # of the scan's extent


def mirrorable_axes(scans: Sequence[ScanFindings], labels: Labels) -> list[int]:
    """In RAS order. An axis has sides if a structure usually lies to one side of another, or of the scan's middle."""
    if any(SIDED_NAME.search(one.name) for one in labels.classes):
        return []  # any single mirror makes a left organ the shape of a right one
    keys = sorted({(one.file, one.value) for scan in scans for one in scan.structures})
    centres = np.full((len(scans), len(keys) + 1, 3), np.nan)
    centres[:, -1] = 0.5
    column = {key: index for index, key in enumerate(keys)}
    for row, scan in enumerate(scans):
        for one in scan.structures:
            centres[row, column[one.file, one.value]] = one.centre
    pairs = list(itertools.combinations(range(len(keys) + 1), 2))
    return [
        axis for axis in range(3) if not any(_is_sided(centres[:, a, axis] - centres[:, b, axis]) for a, b in pairs)
    ]


def _is_sided(offsets: np.ndarray) -> bool:
    offsets = offsets[~np.isnan(offsets)]
    if not len(offsets):
        return False
    usual = max((offsets > 0).mean(), (offsets < 0).mean()) >= USUAL_SHARE
    return bool(usual and abs(np.median(offsets)) > LEAST_OFFSET)
