"""Counts found and false lesions, the 18-connected components of a boolean mask, by ivadomed's rules."""

import numpy as np
from scipy import ndimage

from tachyvox.metrics.overlap import ratio
from tachyvox.voxels import bounding_box, memory_order

FACES_AND_EDGES = ndimage.generate_binary_structure(3, 2)


def lesion_scores(predicted: np.ndarray, reference: np.ndarray, min_overlap_voxels: int) -> dict[str, float]:
    """Returns the detection rate TP/(TP+FN), the false discovery rate FP/(TP+FP), and the counts behind them.

    A reference lesion is found (TP) when `min_overlap_voxels` of it are predicted, or all of it. A predicted lesion
    is false (FP) when it holds fewer reference voxels than that, and no whole reference lesion.
    An empty reference gives a NaN detection rate; an empty prediction gives a NaN false discovery rate.
    """
    box, order = bounding_box(predicted, reference), memory_order(reference)
    predicted, reference = predicted[box].transpose(order), reference[box].transpose(order)
    shared = predicted & reference
    true_ids, true_sizes = _lesions_at(shared, reference)
    claimed_ids, claimed_sizes = _lesions_at(shared, predicted)
    needed = max(min_overlap_voxels, 1)

    found = np.bincount(true_ids, minlength=len(true_sizes)) >= np.minimum(needed, true_sizes)
    confirmed = np.bincount(claimed_ids, minlength=len(claimed_sizes)) >= needed
    confirmed[claimed_ids[(found & (true_sizes < needed))[true_ids]]] = True
    found_count, false_count = int(found.sum()), int((~confirmed).sum())
    return {
        "lesion_detection_rate": ratio(found_count, len(true_sizes)),
        "lesion_false_discovery_rate": ratio(false_count, found_count + false_count),
        "reference_lesions": len(true_sizes),
        "predicted_lesions": len(claimed_sizes),
        "found_lesions": found_count,
        "false_lesions": false_count,
    }


def components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the component, from 0, of each voxel of `mask[mask]`, and each one's size. Empty for an empty mask."""
    box = bounding_box(mask)
    ids = ndimage.label(mask[box], FACES_AND_EDGES)[0][mask[box]] - 1
    return ids, np.bincount(ids)


def _lesions_at(voxels: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ids, sizes = components(mask)
    return ids[voxels[mask]], sizes
