"""What reports show of a segmentation: outlines over the picture, or over three planes through what matters."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy import ndimage

from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.engine.notes import Notes
from tachyvox.metrics.bootstrap import defined_mean
from tachyvox.report.page import BLUE, COLOURS, GREEN, ORANGE, PURPLE, SKY, VERMILION, YELLOW, shown
from tachyvox.report.pictures import (
    SIDE,
    THUMBNAIL_SIDE,
    Example,
    Outline,
    Panel,
    Pen,
    cut,
    picture_panel,
    plane_panels,
    thinned,
)
from tachyvox.scans.normalization import Channel, in_own_colours
from tachyvox.scans.reading import Scan
from tachyvox.tasks.segmentation.fingerprint import SegmentationStats
from tachyvox.tasks.segmentation.labels import Labels
from tachyvox.tasks.segmentation.native import Masks, set_bits
from tachyvox.tasks.segmentation.plan import SegmentationPlan, working_axes

REFERENCE, PREDICTION = Pen("reference", SKY), Pen("prediction", ORANGE, dashed=True, order=1)
PATCH = Pen("one patch", "#ffffff", dashed=True, order=10**6)
CLASS_COLOURS = (ORANGE, SKY, YELLOW, GREEN, PURPLE, VERMILION, BLUE)
Slicer = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Backdrop:
    """The image under a case's masks. Its grid may be another than theirs. Everything is in the working order."""

    image: np.ndarray  # (channels, x, y, z)
    extent_mm: Sequence[float]
    picture: bool
    axes: Sequence[int] = (0, 1, 2)
    channels: Sequence[Channel] = ()  # by which the image was normalized
    box: tuple[slice, ...] = (slice(None),) * 3  # the part of the masks that the image covers

    @staticmethod
    def prepared(entry: Preprocessed, scan: Scan) -> "Backdrop":
        """A picture keeps its own colours. A volume is shown as a Segmenter prepared it, so the scan can be let go."""
        geometry = entry.meta["geometry"]
        box = tuple(slice(0, size) for size in geometry.shape) if scan.picture else geometry.box
        image = scan.image.transpose(0, *np.add(geometry.axes, 1)) if scan.picture else entry.arrays["image"]
        extent = [(part.stop - part.start) * step for part, step in zip(box, geometry.spacing_mm, strict=True)]
        return Backdrop(image, extent, scan.picture, geometry.axes, box=box)

    @staticmethod
    def of_training(image: np.ndarray, recipe: SegmentationPlan, found: SegmentationStats) -> "Backdrop":
        axes = working_axes(recipe.slice_axis)
        spacing_mm = (1, 1, 1) if recipe.framing == "whole" else [found.spacing_mm[axes[0]], *recipe.spacing_mm][-3:]
        return Backdrop(image, np.multiply(image.shape[1:], spacing_mm).tolist(), found.picture, axes, recipe.channels)

    def panels(
        self, point: Callable[[], Sequence[float]], outlines: Callable[[Slicer], list[Outline]], side: int = SIDE
    ) -> list[Panel]:
        """`point` gives the one to cut through, and `outlines` the masks as its argument cuts them."""
        back, (x, y, z) = np.argsort(self.axes), self.box
        image, extent = self._in_ras_order(self.image), [self.extent_mm[axis] for axis in back]
        through = (0.5,) * 3 if self.picture else np.take(point(), back).tolist()

        def across(axis: int) -> list[Outline]:
            return outlines(lambda mask: cut(self._in_ras_order(mask[..., x, y, z]), axis, through))

        if self.picture:
            pixels = in_own_colours(thinned(image[..., 0], 2 * side), self.channels)
            return [picture_panel(pixels, extent[1] / extent[0], across(2), side)]
        return plane_panels(image[0], extent, through, across, side)

    def _in_ras_order(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, (-3, -2, -1), [axis - 3 for axis in self.axes])


class CaseErrors:
    """Is told a case's classes one by one, and offers a picture of the one with the lowest Dice."""

    def __init__(self, case: str, backdrop: Backdrop) -> None:
        self._case, self._backdrop = case, backdrop
        self.scores: list[float] = []
        self._lowest = math.inf

    def add(self, label: str, dice: float, predicted: np.ndarray, reference: np.ndarray) -> None:
        self.scores.append(dice)
        if dice < self._lowest:
            self._lowest, self._label, self._masks = dice, label, (reference, predicted)

    def offer(self, notes: Notes) -> None:
        notes.offer(self._case, defined_mean(self.scores), self._example)

    def _example(self) -> Example:
        reference, predicted = (mask[self._backdrop.box] for mask in self._masks)
        panels = self._backdrop.panels(
            lambda: _thickest(len(reference), lambda row: reference[row] != predicted[row], reference.__getitem__),
            lambda cut: [Outline(REFERENCE, cut(self._masks[0])), Outline(PREDICTION, cut(self._masks[1]))],
        )
        worst = f"; shown: {self._label}, {shown(self._lowest)}" if len(self.scores) > 1 else ""
        return Example(self._case, f"Dice {shown(defined_mean(self.scores))}{worst}", panels)


def prediction_panels(masks: Masks, backdrop: Backdrop, patch: Sequence[int] = ()) -> list[Panel]:
    """Draws every class, and the outline of a `patch` if given. Once the colours are used up, they come in dashes."""
    codes = masks.codes[(slice(None), *backdrop.box)]
    point = cache(lambda: _thickest(codes.shape[1], lambda row: codes[:, row].max(axis=0) > 0))

    def outlines(cut: Slicer) -> list[Outline]:
        section = Masks(thinned(cut(masks.codes), SIDE), masks.labels)
        planes = ((index, one.name, section.plane(index)) for index, one in enumerate(masks.labels.classes))
        boxes = [Outline(PATCH, cut(_box_around(point(), patch, masks.codes.shape[1:])))] if patch else []
        return [*(Outline(_class_pen(index, name), plane) for index, name, plane in planes if plane.any()), *boxes]

    return backdrop.panels(point, outlines, THUMBNAIL_SIDE)


def _box_around(point: Sequence[float], sides: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """Returns the mask of a box, as near to centred on `point` as it can be within the volume."""
    starts = (np.multiply(point, shape) - np.divide(sides, 2)).clip(0, np.maximum(np.subtract(shape, sides), 0))
    mask = np.zeros(shape, bool)
    mask[tuple(slice(int(start), int(start) + side) for start, side in zip(starts, sides, strict=True))] = True
    return mask


def _class_pen(index: int, name: str) -> Pen:
    turn, place = divmod(index, len(CLASS_COLOURS))
    return Pen(name, CLASS_COLOURS[place], turn % 2 == 1, index)


def _thickest(rows: int, *regions: Callable[[int], np.ndarray]) -> list[float]:
    """Deep in the fullest plane of the first region that is not empty, from 0 to 1 along each axis. Else the centre."""
    for region in regions:
        areas = [np.count_nonzero(region(row)) for row in range(rows)]  # row by row, to hold no further volume
        if any(areas):
            row = int(np.argmax(areas))
            plane = region(row)
            (window,) = ndimage.find_objects(plane.view(np.uint8))
            depth = ndimage.distance_transform_cdt(np.pad(plane[window], 1))[1:-1, 1:-1]
            deepest = np.unravel_index(depth.argmax(), depth.shape)
            point = [row, *(part.start + at for part, at in zip(window, deepest, strict=True))]
            return ((np.array(point) + 0.5) / (rows, *plane.shape)).tolist()
    return [0.5] * 3


def class_frequencies(labels: Labels, scans: Sequence[SegmentationStats]) -> list[dict[str, Any]]:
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


def label_panels(recipe: SegmentationPlan, item: Item, entry: Preprocessed) -> list[Panel]:
    """The first rater's labels over the image, both as training sees them, with the outline of a patch."""
    label = entry.arrays["label"][0]
    masks = Masks(label, recipe.labels) if recipe.labels.exclusive else Masks.empty(recipe.labels, label.shape[1:])
    if not recipe.labels.exclusive:
        set_bits(masks.codes, label >= 0.5)
    patch = recipe.window if np.less(recipe.patch, label.shape[-recipe.spatial_dims :]).any() else ()
    return prediction_panels(masks, Backdrop.of_training(entry.arrays["image"], recipe, item.stats), patch)


def sample_view(recipe: SegmentationPlan, image: np.ndarray, target: np.ndarray) -> tuple[list[Panel], str]:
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
