"""What reports show of a segmentation: outlines over the picture, or over three planes through what matters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage

from tachyvox.case import Item, Preprocessed
from tachyvox.report import pictures
from tachyvox.report.page import BLUE, COLOURS, GREEN, ORANGE, PURPLE, SKY, VERMILION, YELLOW
from tachyvox.report.pictures import SIDE, THUMBNAIL_SIDE, Outline, Panel, Pen, cut, plane_panels, thinned
from tachyvox.scans.normalization import Channel, in_own_colours
from tachyvox.scans.reading import Scan
from tachyvox.tasks.segmentation.fingerprint import SegmentationStats
from tachyvox.tasks.segmentation.native import Masks, set_bits
from tachyvox.tasks.segmentation.plan import LabelScheme, SegmentationPlan, working_axes
from tachyvox.tasks.segmentation.preprocess import Geometry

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
    def of_scan(scan: Scan, preprocessed: np.ndarray, geometry: Geometry) -> "Backdrop":
        """Returns a picture in its own colours, but a volume as it was preprocessed, so that the scan can be let go."""
        box = tuple(slice(0, size) for size in geometry.shape) if scan.picture else geometry.box
        image = scan.image.transpose(0, *np.add(geometry.axes, 1)) if scan.picture else preprocessed
        extent = [(part.stop - part.start) * step for part, step in zip(box, geometry.spacing_mm, strict=True)]
        return Backdrop(image, extent, scan.picture, geometry.axes, box=box)

    @staticmethod
    def of_training(image: np.ndarray, recipe: SegmentationPlan, stats: SegmentationStats) -> "Backdrop":
        """Returns the backdrop of an image as the cache holds it."""
        axes = working_axes(recipe.slice_axis)
        spacing_mm = (1, 1, 1) if recipe.framing == "whole" else [stats.spacing_mm[axes[0]], *recipe.spacing_mm][-3:]
        return Backdrop(image, np.multiply(image.shape[1:], spacing_mm).tolist(), stats.picture, axes, recipe.channels)

    def panels(
        self, point: Callable[[], Sequence[float]], outlines: Callable[[Slicer], list[Outline]], side: int = SIDE
    ) -> list[Panel]:
        """Draws the image. `point` gives where to cut through, and `outlines` the masks as its argument cuts them."""
        back, (x, y, z) = np.argsort(self.axes), self.box
        image, extent = self._in_ras_order(self.image), [self.extent_mm[axis] for axis in back]
        through = (0.5,) * 3 if self.picture else np.take(point(), back).tolist()

        def across(axis: int) -> list[Outline]:
            return outlines(lambda mask: cut(self._in_ras_order(mask[..., x, y, z]), axis, through))

        if self.picture:
            pixels = in_own_colours(thinned(image[..., 0], 2 * side), self.channels)
            return [pictures.picture_panel(pixels, extent[1] / extent[0], across(2), side)]
        return plane_panels(image[0], extent, through, across, side)

    def _in_ras_order(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, (-3, -2, -1), [axis - 3 for axis in self.axes])


def error_panels(predicted: np.ndarray, reference: np.ndarray, backdrop: Backdrop) -> list[Panel]:
    """Draws one class's two outlines, through the place where they differ most."""
    found, true = predicted[backdrop.box], reference[backdrop.box]
    return backdrop.panels(
        lambda: _thickest(len(true), lambda row: true[row] != found[row], true.__getitem__),
        lambda cut: [Outline(REFERENCE, cut(reference)), Outline(PREDICTION, cut(predicted))],
    )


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
    """Returns a point deep in the fullest plane of the first non-empty region, from 0 to 1; else the centre."""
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


def label_panels(recipe: SegmentationPlan, item: Item, entry: Preprocessed) -> list[Panel]:
    """Returns the first rater's labels over the image, both as training sees them, with the outline of a patch."""
    label = entry.arrays["label"][0]
    masks = Masks(label, recipe.labels) if recipe.labels.exclusive else Masks.empty(recipe.labels, label.shape[1:])
    if not recipe.labels.exclusive:
        set_bits(masks.codes, label >= 0.5)
    patch = recipe.window if np.less(recipe.patch, label.shape[-recipe.spatial_dims :]).any() else ()
    return prediction_panels(masks, Backdrop.of_training(entry.arrays["image"], recipe, item.stats), patch)


def sample_view(
    recipe: SegmentationPlan, image: np.ndarray, target: np.ndarray, picture: bool
) -> tuple[list[Panel], str]:
    """Returns a patch under its labels, and their names."""
    extent = [size * step for size, step in zip(image.shape[1:], recipe.spacing_mm, strict=True)]
    outlines = list(_outlines(target, recipe.labels))
    caption = ", ".join(outline.pen.name for outline in outlines) or "no label"
    if recipe.slice_axis is not None and not picture:
        return [pictures.slice_panel(image[0], recipe.slice_axis, extent, outlines, THUMBNAIL_SIDE)], caption
    if len(extent) == 2:
        pixels = in_own_colours(image, recipe.channels)
        return [pictures.picture_panel(pixels, extent[1] / extent[0], outlines, THUMBNAIL_SIDE)], caption
    through = (np.median(np.argwhere(outlines[-1].mask), 0) + 0.5) / image.shape[1:] if outlines else (0.5,) * 3

    def across(axis: int) -> list[Outline]:
        return [Outline(pen, cut(mask, axis, through)) for pen, mask in outlines]

    return plane_panels(image[0], extent, through, across, THUMBNAIL_SIDE), caption


def _outlines(target: np.ndarray, labels: LabelScheme) -> Iterator[Outline]:
    for index, one in enumerate(labels.classes):
        mask = target[0] == index + 1 if labels.exclusive else target[index] >= 0.5
        if mask.any():
            yield Outline(Pen(one.name, COLOURS[index % len(COLOURS)]), mask)
