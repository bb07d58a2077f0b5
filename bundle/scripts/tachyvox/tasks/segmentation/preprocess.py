"""From a scan to what the network sees: turned, cropped, normalized and resampled, with its labels indexed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from nibabel.orientations import apply_orientation, axcodes2ornt, ornt_transform

from tachyvox.case import Preprocessed
from tachyvox.errors import UserError, counted
from tachyvox.formats.volume import MAX_VALUES
from tachyvox.planning.geometry import coarse_axes
from tachyvox.scans.normalization import Channel, normalized, with_channels
from tachyvox.scans.reading import Scan, VoxelGrid
from tachyvox.scans.resampling import fitted, resize, resize_indices
from tachyvox.tasks.segmentation import fingerprint
from tachyvox.tasks.segmentation.fingerprint import SAMPLED_VOXELS, SegmentationStats, nonzero_box
from tachyvox.tasks.segmentation.plan import LabelScheme, SegmentationPlan, working_axes
from tachyvox.tasks.segmentation.scribbles import beyond_background, is_scribbled, resize_strokes

MOST_RESIZING = 500  # of the voxels, either way: eight times along each axis
LARGEST_HALF = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Geometry:
    """The way back from a preprocessed volume to its file's grid. Shapes are in the working order."""

    shape: tuple[int, ...]
    box: tuple[slice, ...]  # the part that was preprocessed
    resampled_shape: tuple[int, ...]
    stepwise_axes: tuple[int, ...]
    spacing_mm: tuple[float, ...]
    axes: tuple[int, ...]
    orientation: list[list[float]]
    grid: VoxelGrid

    def cropped(self, array: np.ndarray) -> np.ndarray:
        """Returns the box of an array in RAS order. A picture that was shrunk lies wholly within the box."""
        return array.transpose(self.axes)[self.box]

    def in_file_order(self, array: np.ndarray) -> np.ndarray:
        """Returns an array in the working order with its axes as the scan's file has them."""
        back = ornt_transform(axcodes2ornt("RAS"), np.array(self.orientation))
        return apply_orientation(array.transpose(np.argsort(self.axes)), back)


@dataclass(frozen=True)
class ScanPreprocessor:
    """The part of a plan that preprocessing depends on, and the steps themselves."""

    slice_axis: int | None
    spacing_mm: tuple[float, ...]
    typical_spacing_mm: tuple[float, ...] | None
    channels: tuple[Channel, ...]
    labels: LabelScheme
    frame: tuple[int, ...] | None  # which a whole picture is fitted into
    long_side: int | None
    air_below_hu: float | None

    @staticmethod
    def of(recipe: SegmentationPlan) -> "ScanPreprocessor":
        """Returns the preprocessor that a recipe asks for."""
        spacings = recipe.spacing_mm, recipe.typical_spacing_mm
        frame = recipe.patch if recipe.framing == "whole" else None
        cropping = recipe.long_side, recipe.air_below_hu
        return ScanPreprocessor(recipe.slice_axis, *spacings, recipe.channels, recipe.labels, frame, *cropping)

    def __call__(self, scan: Scan) -> Preprocessed:
        """Returns `image`, `label` as (raters, 1 or classes, x, y, z), and `foreground` voxels, class after class."""
        image, geometry = self.image(scan)
        raters = max(map(len, scan.labels))
        ratings = [[files[rater % len(files)] for files in scan.labels] for rater in range(raters)]
        scribbled = is_scribbled(ratings[0][0], self.labels.ignore)
        label = np.stack([self._label(list(map(geometry.cropped, own)), geometry, scribbled) for own in ratings])
        locations = self._locations(label[0])
        flat = np.concatenate([np.empty(0, int), *locations.values()])
        foreground = np.array(np.unravel_index(flat, image.shape[1:]), np.int32).T
        arrays = {"image": image, "label": label, "foreground": foreground}
        if self.slice_axis is not None:
            arrays.update(self._slices(image, label[0]))
        for rating in label if scribbled else ():
            self._presume_background(rating, geometry)
        unknown = self.labels.unknown_classes(ratings[0], scan.case)
        counts = [len(own) for own in locations.values()]
        return Preprocessed(arrays, {"foreground_counts": counts, "unknown": unknown, "is_scribbled": scribbled})

    def image(self, scan: Scan) -> tuple[np.ndarray, Geometry]:
        """Returns the scan cropped, normalized and resampled, in half precision; and the way back."""
        name = scan.case.name
        voxels = with_channels(scan.usual_image, len(self.channels)) if scan.picture else scan.usual_image
        if len(voxels) != len(self.channels):
            has, names = counted(len(voxels), "channel"), ", ".join(channel.name for channel in self.channels)
            raise UserError(f"{name} has {has}, but the model takes {len(self.channels)}: {names}.")
        if scan.picture and self.slice_axis != 2:
            raise UserError(f"{name} is a 2D picture, but the model is for volumes.")
        if self.frame and scan.shape[2] > 1:
            raise UserError(f"{name} is a volume, but the model is for 2D pictures.")
        geometry = self._geometry(scan)
        cropped_shape = [axis.stop - axis.start for axis in geometry.box]
        self.require_sane(name, cropped_shape, geometry.resampled_shape, scan.spacing_mm)
        image = np.empty((len(voxels), *geometry.resampled_shape), np.float16)
        for index, channel in enumerate(self.channels):
            values = normalized(geometry.cropped(voxels[index]), channel)
            values = resize(values, geometry.resampled_shape, geometry.stepwise_axes)
            if channel.normalization == "none" and (largest := np.abs(values).max()) > LARGEST_HALF:
                raise UserError(f"{name} reaches {largest:g}, too much for a channel that is not normalized.")
            torch.from_numpy(image[index]).copy_(torch.from_numpy(values))  # NumPy narrows them one at a time
        return image, geometry

    def resampled_shape(self, shape: Sequence[int], scan: Scan | SegmentationStats) -> tuple[int, ...]:
        """Returns the shape at the plan's spacing, in the working order, for a shape in RAS order."""
        if self.frame:
            return (1, *fitted(np.multiply(shape, scan.spacing_mm)[:2].tolist(), self.frame))
        native, target = self._spacings(scan)
        sizes = [shape[axis] for axis in working_axes(self.slice_axis)]
        return tuple(max(1, round(size * old / new)) for size, old, new in zip(sizes, native, target, strict=True))

    def entry_bytes(self, stats: SegmentationStats) -> int:
        """Estimates the bytes that a case takes once preprocessed."""
        classes = len(self.labels.classes)
        label_bytes = 1 + (classes > 254) if self.labels.exclusive else classes * (1 + self.labels.soft)
        voxel_bytes = 2 * len(self.channels) + stats.raters * label_bytes
        listed = 12 * SAMPLED_VOXELS * len(stats.structures)
        return math.prod(self.resampled_shape(stats.shape, stats)) * voxel_bytes + listed

    def require_sane(
        self, name: str, shape: Sequence[int], resampled_shape: Sequence[int], spacing_mm: Sequence[float]
    ) -> None:
        """Refuses a spacing by which a scan would fill the memory, or shrink to next to nothing."""
        voxels, resampled = math.prod(shape), math.prod(resampled_shape)
        is_absurd = resampled > max(MOST_RESIZING * voxels, 2**24) or resampled * MOST_RESIZING < min(voxels, 2**16)
        if is_absurd or resampled * len(self.channels) > MAX_VALUES:
            raise UserError(
                f"{name} has a spacing of {list(spacing_mm)} mm, and would have the shape {tuple(resampled_shape)} "
                f"at the plan's {list(self.spacing_mm)} mm. Are its units right?"
            )

    def _spacings(self, scan: Scan | SegmentationStats) -> tuple[list[float], list[float]]:
        """Returns the scan's spacing and the target's, in the working order. Slices are never blended."""
        native = [scan.spacing_mm[axis] for axis in working_axes(self.slice_axis)]
        if scan.picture and not (scan.sized and self.typical_spacing_mm):
            native[1:] = (self.typical_spacing_mm or (1.0, 1.0))[-2:]
        return native, [native[0], *self.spacing_mm][-3:]

    def _geometry(self, scan: Scan) -> Geometry:
        axes = working_axes(self.slice_axis)
        box = tuple(slice(0, size) for size in scan.shape) if self.frame else self._body(scan.image)
        native, target = self._spacings(scan)
        stepwise = {*coarse_axes(native), *coarse_axes(target)} if self.slice_axis is None else set()
        return Geometry(
            shape=tuple(scan.shape[axis] for axis in axes),
            box=tuple(box[axis] for axis in axes),
            resampled_shape=self.resampled_shape([axis.stop - axis.start for axis in box], scan),
            stepwise_axes=tuple(stepwise) if len(stepwise) == 1 else (),
            spacing_mm=tuple(scan.spacing_mm[axis] for axis in axes),
            axes=axes,
            orientation=scan.orientation,
            grid=VoxelGrid.of(scan, axes),
        )

    def _body(self, image: np.ndarray) -> tuple[slice, ...]:
        """Returns the box around all that is not 0; with CT, around the part of that which is not air."""
        box, ct = nonzero_box(image), [index for index, channel in enumerate(self.channels) if channel.is_ct]
        if self.air_below_hu is None or not ct:
            return box
        inner = nonzero_box((image[ct[0]][box] > self.air_below_hu)[None])
        pairs = zip(box, inner, strict=True)
        return tuple(slice(outer.start + part.start, outer.start + part.stop) for outer, part in pairs)

    def _label(self, files: list[np.ndarray], geometry: Geometry, scribbled: bool) -> np.ndarray:
        """Returns class indices; or a plane for each class, with -1 where it is ignored."""
        target, ignore = (geometry.resampled_shape, geometry.stepwise_axes), self.labels.ignore
        if scribbled and ignore is not None:
            files = [resize_strokes(file, geometry.resampled_shape, ignore) for file in files]
        if self.labels.exclusive:
            return resize_indices(self.labels.indices(files), *target)[None]
        if self.labels.has_own_masks and not self.labels.file_per_class:  # far quicker than class by class
            files = [resize_indices(layer, *target) for layer in files]
        planes = np.empty((len(self.labels.classes), *target[0]), np.float16 if self.labels.soft else np.int8)
        for index in range(len(planes)):
            cover = resize(np.array(self.labels.plane(files, index), np.float32, order="C"), *target)
            planes[index] = cover.clip(0, 1) if self.labels.soft else cover >= 0.5
        if self.labels.ignore is not None:
            planes[:, resize(np.array(files[0] == self.labels.ignore, np.float32, order="C"), *target) >= 0.5] = -1
        return planes

    def _presume_background(self, label: np.ndarray, geometry: Geometry) -> None:
        """Gives the ignored voxels that are probably background their own index, or -2 in the planes."""
        labels = self.labels
        unmarked = label[0] == labels.ignored_index
        sizes = [(axis.stop - axis.start) * step for axis, step in zip(geometry.box, geometry.spacing_mm, strict=True)]
        spacing_mm = np.divide(sizes, unmarked.shape).tolist()
        label[:, beyond_background((label > 0).any(axis=0) & ~unmarked, unmarked, spacing_mm)] = labels.presumed_index

    def _locations(self, label: np.ndarray) -> dict[int, np.ndarray]:
        if self.labels.exclusive:
            by_value = fingerprint.samples_and_counts(label[0], self.labels.ignore and self.labels.out_channels)
            return {value: sample for value, (sample, _) in by_value.items()}
        found = (fingerprint.sampled(np.flatnonzero(plane >= 0.5), SAMPLED_VOXELS) for plane in label)
        return {index: flat for index, flat in enumerate(found) if len(flat)}

    def _slices(self, image: np.ndarray, label: np.ndarray) -> dict[str, np.ndarray]:
        """Returns, for each slice, whether it shows anything, how many classes it holds, and if any label."""
        varies = [all(channel.min() < channel.max() for channel in image[:, row]) for row in range(image.shape[1])]
        if self.labels.exclusive:
            counts = [np.bincount(row.ravel())[1 : self.labels.out_channels].astype(bool).sum() for row in label[0]]
        else:
            counts = list((label >= 0.5).any(axis=(2, 3)).sum(axis=0))
        is_marked = (label[0] != self.labels.ignored_index).any(axis=(1, 2))
        return {
            "slice_varies": np.array(varies),
            "slice_classes": np.array(counts, np.int16),
            "slice_marked": is_marked,
        }
