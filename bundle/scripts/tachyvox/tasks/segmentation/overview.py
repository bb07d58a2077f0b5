"""What `check` and `preview` show of a segmentation dataset."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tachyvox.data.entries import Entry, Item
from tachyvox.report.page import COLOURS
from tachyvox.report.pictures import THUMBNAIL_SIDE, Outline, Panel, Pen, cut, picture_panel, plane_panels
from tachyvox.scans.normalization import in_own_colours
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
    """The first rater's labels over the image, both as training sees them, with the outline of a patch."""
    label = entry.arrays["label"][0]
    masks = Masks(label, recipe.labels) if recipe.labels.exclusive else Masks.empty(recipe.labels, label.shape[1:])
    if not recipe.labels.exclusive:
        set_bits(masks.codes, label >= 0.5)
    patch = recipe.window if np.less(recipe.patch, label.shape[-recipe.spatial_dims :]).any() else ()
    return prediction_panels(masks, Backdrop.of_training(entry.arrays["image"], recipe, item.findings), patch)


def sample_view(recipe: Recipe, image: np.ndarray, target: np.ndarray) -> tuple[list[Panel], str]:
    """A patch under its labels, and their names."""
    extent = [size * step for size, step in zip(image.shape[1:], recipe.spacing_mm, strict=True)]
    outlines = list(_outlines(target, recipe.labels))
    caption = ", ".join(outline.pen.name for outline in outlines) or "no label"
    if len(extent) == 2:
        pixels = in_own_colours(image, recipe.channels)
        return [picture_panel(pixels, extent[1] / extent[0], outlines, THUMBNAIL_SIDE)], caption
    through = (np.median(np.argwhere(outlines[-1].mask), 0) + 0.5) / image.shape[1:] if outlines else (0.5,) * 3

    def across(axis: int) -> list[Outline]:
        return [Outline(pen, cut(mask, axis, through)) for pen, mask in outlines]

    return plane_panels(image[0], extent, through, across, THUMBNAIL_SIDE), caption


def _outlines(target: np.ndarray, labels: Labels) -> Iterator[Outline]:
    for index, one in enumerate(labels.classes):
        mask = target[0] == index + 1 if labels.exclusive else target[index] >= 0.5
        if mask.any():
            yield Outline(Pen(one.name, COLOURS[index % len(COLOURS)]), mask)
