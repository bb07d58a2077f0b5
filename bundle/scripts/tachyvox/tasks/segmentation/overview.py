"""What `check` shows of a segmentation dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tachyvox.data.entries import Entry, Item
from tachyvox.report.pictures import Panel
from tachyvox.tasks.segmentation.findings import ScanFindings
from tachyvox.tasks.segmentation.labels import Labels
from tachyvox.tasks.segmentation.masks import Masks, set_bits
from tachyvox.tasks.segmentation.pictures import Backdrop, prediction_panels
from tachyvox.tasks.segmentation.recipe import Recipe


def class_frequencies(labels: Labels, scans: Sequence[ScanFindings]) -> list[dict[str, Any]]:
    rows = []
    for index, one in enumerate(labels.classes):
        file = index if labels.file_per_class else 0
        shares = [
            sum(
                part.share
                for part in scan.structures
                if part.file == file and (labels.are_masks or part.value in one.values)
            )
            for scan in scans
        ]
        rows.append(
            {"class": one.name, "cases": int(np.count_nonzero(shares)), "% of voxels": 100 * float(np.mean(shares))}
        )
    return rows


def label_panels(recipe: Recipe, item: Item, entry: Entry) -> list[Panel]:
    """The first rater's labels over the image, both as training sees them."""
    label = entry.arrays["label"][0]
    masks = Masks(label, recipe.labels) if recipe.labels.exclusive else Masks.empty(recipe.labels, label.shape[1:])
    if not recipe.labels.exclusive:
        set_bits(masks.codes, label >= 0.5)
    return prediction_panels(masks, Backdrop.of_training(entry.arrays["image"], recipe, item.findings))
