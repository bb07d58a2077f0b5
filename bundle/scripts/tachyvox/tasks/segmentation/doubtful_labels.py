"""Finds the labels that a model confidently contradicts, and says what may have happened to each."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.special import expit

from tachyvox.metrics.overlap import dice
from tachyvox.report.scores import Rows
from tachyvox.tasks.base import Glance
from tachyvox.tasks.segmentation.expected_dice import unfitted_logits
from tachyvox.tasks.segmentation.pictures import error_panels
from tachyvox.tasks.segmentation.predict import Segmented
from tachyvox.tasks.segmentation.score import HasMasks, ReferenceLabels

LEAST_DOUBT, LEAST_GAP = 0.15, 0.2  # of a case to be listed, and of a class to be named
MENDED_SHARE = 0.6  # of the gap that an explanation must close
MOST_COMPARED = 8


def doubt(prediction: HasMasks, reference: ReferenceLabels, rows: Rows) -> Glance | None:
    """Ranks a label by how far its Dice falls short of what the network's confidence promises."""
    if not (isinstance(prediction, Segmented) and prediction.sketch) or reference.is_scribbled:
        return None
    findings, scores = prediction.findings[1], np.array([row["dice"] for row in rows], float)
    if not (judged := np.isfinite(scores) & findings.is_found).any():
        return None
    gaps = np.where(judged, expit(unfitted_logits(findings.confidence)) - scores, 0).clip(0)
    if (amount := float(gaps.max() + gaps[judged].mean()) / 2) < LEAST_DOUBT:
        return None
    order = np.argsort(-gaps, kind="stable").tolist()
    classes = [index for index in order if gaps[index] >= min(LEAST_GAP, gaps.max())][:MOST_COMPARED]
    reason = _explanation(prediction, reference, classes, gaps[classes], scores[judged])
    caption = f"{reason}; worst class: {rows[order[0]]['label']}" if len(rows) > 1 else reason
    return Glance(-amount, caption, lambda: error_panels(*reference.pair(prediction, order[0]), reference.backdrop))


def _explanation(
    prediction: Segmented, reference: ReferenceLabels, classes: Sequence[int], gaps: np.ndarray, scores: np.ndarray
) -> str:
    """Tries on the contradicted classes what would undo each usual mistake."""
    sketch, names = prediction.sketch, [reference.labels.classes[index].name for index in classes]
    assert sketch is not None
    pairs = [reference.pair(prediction, index) for index in classes]
    found, true = ([sketch.sampled(pair[side]) for pair in pairs] for side in (0, 1))
    now = _overlaps(found, true)
    mended = now + MENDED_SHARE * gaps
    crossed = np.array([_overlaps([one] * len(true), true) for one in found])
    if swapped := np.argwhere(np.triu((crossed > mended[:, None]) & (mended < crossed.T), 1)).tolist():
        return f"{names[swapped[0][0]]} and {names[swapped[0][1]]} seem to be swapped"
    if forgotten := [name for name, (_, own) in zip(names, pairs, strict=True) if not own.any()]:
        return f"it lacks {', '.join(forgotten)}, which the model finds"
    all_found, all_true = np.any(found, axis=0), np.any(true, axis=0)
    for axis in range(3):
        if _overlaps(found, [np.flip(own, axis) for own in true]).mean() > mended.mean():
            return "it seems to be mirrored"
    if all_found.any() and all_true.any():
        shift = np.rint(np.subtract(ndimage.center_of_mass(all_found), ndimage.center_of_mass(all_true))).astype(int)
        if _overlaps(found, [np.roll(own, shift, (0, 1, 2)) for own in true]).mean() > mended.mean():
            distance = float(f"{np.linalg.norm(shift * sketch.spacing):.2g}")
            in_mm = reference.grid.unit == "mm" and not reference.backdrop.picture
            return f"it seems to be shifted{f', by about {distance:g} mm' if in_mm else ''}"
    if np.median(scores) < 0.5:
        return "it hardly fits the image, and may belong to another scan"
    return f"the model draws {', '.join(names[:3])} differently"


def _overlaps(found: Sequence[np.ndarray], true: Sequence[np.ndarray]) -> np.ndarray:
    return np.nan_to_num([dice(*pair) for pair in zip(found, true, strict=True)])
