"""Finds the axes along which a mirrored scan is as plausible as the scan, so that no label changes sides."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from tachyvox.tasks.segmentation.fingerprint import SegmentationStats
from tachyvox.tasks.segmentation.labels import Labels

SIDED_NAME = re.compile(r"left|right|(?<![a-z])(l|r|lh|rh|lt|rt|lv|rv)(?![a-z])", re.IGNORECASE)
USUAL_SHARE = 0.8
LEAST_OFFSET = 0.04  # from the scan's middle, as a share of its extent


def mirrorable_axes(scans: Sequence[SegmentationStats], labels: Labels) -> list[int]:
    """In RAS order. An axis has sides if a structure usually lies to one side of another, or of the scan's middle."""
    if any(SIDED_NAME.search(one.name) for one in labels.classes):
        return []  # any single mirror makes a left organ the shape of a right one
    keys = sorted({(one.file, one.value) for scan in scans for one in scan.structures})
    places = np.full((3, len(keys) + 1, 2, len(scans)), np.nan)  # axis, structure, (centre, spread), scan
    places[:, -1] = [[0.5], [2 * LEAST_OFFSET]]
    column = {key: index for index, key in enumerate(keys)}
    for row, scan in enumerate(scans):
        for one in scan.structures:
            places[:, column[one.file, one.value], :, row] = np.transpose([one.centre, one.spread])
    return [axis for axis in range(3) if not any(_are_sided(*pair) for pair in itertools.combinations(places[axis], 2))]


def _are_sided(first: np.ndarray, second: np.ndarray) -> bool:
    """Apart by their own measure: the cord's two horns are, and tissue strewn over the whole scan is not."""
    both = ~np.isnan(first[0] - second[0])
    if not both.any():
        return False
    offsets, spread = (first[0] - second[0])[both], np.median(np.maximum(first[1], second[1])[both])
    usual = max((offsets > 0).mean(), (offsets < 0).mean()) >= USUAL_SHARE
    return bool(usual and abs(np.median(offsets)) > spread / 2)
