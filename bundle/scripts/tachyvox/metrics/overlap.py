"""Scores the overlap of two boolean masks by counting voxels."""

import math

import numpy as np

from tachyvox.voxels import bounding_box

LEAST_JACCARD = 0.65  # ISIC counts a mask below this as a failure


def overlap_scores(predicted: np.ndarray, reference: np.ndarray, voxel_mm3: float) -> dict[str, float]:
    """Returns Dice, Jaccard, precision, recall, both volumes, and their signed difference relative to the reference.

    Dice and Jaccard are 0 when one mask is empty and NaN when both are. An empty prediction gives NaN precision;
    an empty reference gives NaN recall and volume difference.
    """
    box = bounding_box(predicted, reference)
    predicted, reference = predicted[box], reference[box]
    claimed, true, shared = (int(np.count_nonzero(mask)) for mask in (predicted, reference, predicted & reference))
    jaccard = ratio(shared, claimed + true - shared)
    return {
        "dice": ratio(2 * shared, claimed + true),
        "jaccard": jaccard,
        "thresholded_jaccard": 0.0 if jaccard < LEAST_JACCARD else jaccard,
        "precision": ratio(shared, claimed),
        "recall": ratio(shared, true),
        "volume_difference": ratio(claimed - true, true),
        "predicted_mm3": claimed * float(voxel_mm3),
        "reference_mm3": true * float(voxel_mm3),
    }


def dice(predicted: np.ndarray, reference: np.ndarray) -> float:
    """Returns Dice alone: 0 when one mask is empty, NaN when both are."""
    return overlap_scores(predicted, reference, voxel_mm3=1)["dice"]


def ratio(part: int, whole: int) -> float:
    """Returns `part / whole`, or NaN when the whole is empty."""
    return part / whole if whole else math.nan
