"""What the classes may depend on, so that neither normalization nor augmentation takes it away."""

import re
from collections.abc import Sequence

import numpy as np

from tachyvox.metrics.classification import membership
from tachyvox.tasks.classification.findings import ClassFindings

DIRECTED_NAME = re.compile(
    r"left|right|horizontal|vertical|diagonal|clockwise|rotat|mirror|flip|upside"
    r"|(?<![a-z])(l|r|lt|rt|od|os|up|down|upper|lower|top|bottom)(?![a-z])",
    re.IGNORECASE,
)
CLEAR_DEVIATIONS = 1.5  # between a class and the rest, in deviations within them
CLEAR_ERRORS = 4.0  # the same in standard errors, so that a few cases do not differ by chance
VISIBLE_LEVEL = 0.25  # of the deviation within an image


def depend_on_direction(scans: Sequence[ClassFindings], classes: Sequence[str]) -> bool:
    """By their names, or because their pictures lie differently."""
    named = any(DIRECTED_NAME.search(name) for name in classes)
    return named or _tell_apart(np.array([scan.pose for scan in scans]), scans, classes)


def depend_on_brightness(scans: Sequence[ClassFindings], classes: Sequence[str], channels: int) -> bool:
    levels = np.array([np.resize(scan.levels, channels) for scan in scans])
    least = VISIBLE_LEVEL * float(np.median([np.mean(scan.deviations) for scan in scans]))
    hues = levels - levels.mean(axis=1, keepdims=True)
    return _tell_apart(levels, scans, classes, least) or _tell_apart(hues, scans, classes, least)


def _tell_apart(figures: np.ndarray, scans: Sequence[ClassFindings], classes: Sequence[str], least: float = 0) -> bool:
    """Whether any column of (scans, figures) clearly sets a class apart from the others, and by more than `least`."""
    for has in membership([scan.classes for scan in scans], classes).T:
        sides = figures[has], figures[~has]
        if min(map(len, sides)) < 2:
            continue
        gap = np.abs(sides[0].mean(axis=0) - sides[1].mean(axis=0))
        deviation = np.sqrt(sum(len(side) * side.var(axis=0) for side in sides) / (len(figures) - 2))
        needed = max(CLEAR_DEVIATIONS, CLEAR_ERRORS * np.sqrt(sum(1 / len(side) for side in sides)))
        if (gap > np.maximum(needed * deviation, least)).any():
            return True
    return False
