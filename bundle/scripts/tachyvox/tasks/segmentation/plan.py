"""Segmentation's part of a plan: the patch and its spacing, the channels, and how label values become classes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Annotated, Literal

import numpy as np

from tachyvox.augment.recipe import Augmentation
from tachyvox.case import Case, DatasetInfo, Source
from tachyvox.errors import UserError
from tachyvox.records import Count, Fraction, Positive, Range, convert
from tachyvox.scans.normalization import Channel
from tachyvox.scans.resampling import PREVIEW_SIDE
from tachyvox.settings import Framing, SliceFilter
from tachyvox.voxels import distinct_values

MASK_VALUES = frozenset({1, 255})

MOST_WINDOW_VOXELS = 2**25


@dataclass(frozen=True)
class LabelClass:
    """One class, and the values that stand for it in label files."""

    name: str
    values: tuple[int, ...]  # the label values that it is made of
    written: int  # the value that predictions carry


@dataclass(frozen=True)
class LabelScheme:
    """How the values in a user's label files become the network's classes, and the other way round."""

    classes: tuple[LabelClass, ...]  # without the background
    activation: Literal["softmax", "sigmoid", "relu"] = "softmax"  # the last two let classes overlap
    file_per_class: bool = False
    soft: bool = False
    ignore: int | None = None

    def __post_init__(self) -> None:
        if not self.classes or not all(one.values for one in self.classes):
            raise UserError("The plan's labels need at least one class, and each class a value.")
        if self.soft and self.exclusive:
            raise UserError("The plan's labels are soft, so their activation must be relu or sigmoid.")

    @property
    def exclusive(self) -> bool:
        return self.activation == "softmax"

    @property
    def out_channels(self) -> int:
        return len(self.classes) + self.exclusive

    @property
    def index_type(self) -> type:
        """Holds each output channel's index, and two more for ignored voxels."""
        return np.uint8 if self.out_channels < 255 else np.int16

    @property
    def ignored_index(self) -> int:
        """What a preprocessed label holds where it is ignored."""
        return self.out_channels if self.exclusive else -1

    @property
    def presumed_index(self) -> int:
        """What preprocessed scribbles hold instead, where they are probably background."""
        return self.out_channels + 1 if self.exclusive else -2

    @property
    def are_masks(self) -> bool:
        """Whether a file says only how much of one class each voxel is."""
        return self.file_per_class or len(self.classes) == 1

    @property
    def has_own_masks(self) -> bool:
        """Whether the classes may overlap in any way, unlike nested regions, so that one label map cannot hold them."""
        return self.file_per_class or (
            self.activation == "sigmoid" and all(len(one.values) == 1 for one in self.classes)
        )

    @property
    def info(self) -> DatasetInfo:
        return DatasetInfo(labels={} if self.file_per_class else {one.name: one.values for one in self.classes})

    def unknown(self, values: Iterable[int]) -> list[int]:
        """Returns those of a file's values that are no class. A mask is a mask whether it has 1 or 255."""
        values = set(values) - {0, self.ignore}
        if self.file_per_class or (self.are_masks and (self.soft or (len(values) == 1 and values <= MASK_VALUES))):
            return []
        return sorted(values.difference(*(one.values for one in self.classes)))

    def plane(self, files: Sequence[np.ndarray], index: int) -> np.ndarray:
        """Returns where a class is: booleans, or fractions from a file that has them. `files` may be layers."""
        if len(files) > 1 and not self.file_per_class:
            return reduce(np.logical_or, (self.plane([layer], index) for layer in files))
        one, file = self.classes[index], files[index if self.file_per_class else 0]
        if not self.are_masks:
            return np.isin(file, one.values) if len(one.values) > 1 else file == one.values[0]
        if file.dtype.kind == "f":
            return file.clip(0, 1)
        if self.soft and self.ignore is None and file.max() > 1:
            return file.astype(np.float32) / max(*one.values, int(file.max()))
        return file != 0 if self.ignore is None else (file != 0) & (file != self.ignore)

    def mask(self, files: Sequence[np.ndarray], index: int) -> np.ndarray:
        """Returns where a class is, as booleans."""
        plane = self.plane(files, index)
        return plane if plane.dtype == bool else plane >= 0.5

    def unknown_classes(self, files: Sequence[np.ndarray], case: Case) -> list[bool]:
        """Returns for each class whether the case's label says nothing of it."""

        def is_unknown(index: int, source: Source) -> bool:
            is_unnamed = set(self.classes[index].values) <= set(source.unknown_values)
            return is_unnamed or (source.is_partial and not self.mask(files, index).any())

        return [is_unknown(k, case.labels[k if self.file_per_class else 0][0]) for k in range(len(self.classes))]

    def indices(self, files: Sequence[np.ndarray]) -> np.ndarray:
        """Returns each voxel's output channel; `out_channels` where it is ignored. For exclusive classes."""
        indices: np.ndarray = np.zeros(files[0].shape, self.index_type)
        for layer in [files] if self.file_per_class else [[file] for file in files]:
            present = set(distinct_values(layer[0])) if len(layer) < len(files) else None
            for index, one in enumerate(self.classes):
                if present is None or present.intersection(one.values):
                    np.copyto(indices, index + 1, where=self.mask(layer, index))
        if self.ignore is not None:
            np.copyto(indices, self.out_channels, where=files[0] == self.ignore)
        return indices


@dataclass(frozen=True)
class SegmentationPlan:
    """A segmentation's recipe. Axes are in RAS order, in 2D without `slice_axis`; a picture's are rows and columns."""

    slice_axis: Annotated[int, Range(0, 2)] | None
    spacing_mm: tuple[Positive, ...]
    patch: tuple[Count, ...]
    typical_spacing_mm: tuple[Positive, ...] | None  # of the training scans; None for pictures without a pixel size
    channels: tuple[Channel, ...]
    labels: LabelScheme
    loss: str
    foreground_share: Fraction  # of the patches, which are placed on a label
    slice_filter: SliceFilter
    augmentation: Augmentation
    framing: Framing = "patches"  # a whole picture is fitted into one patch, whatever its size
    class_shares: tuple[Fraction, ...] = ()  # of the voxels, without the background; the U-Net's head starts from them
    early_patch: tuple[Count, ...] = ()  # a smaller one, for the first two thirds of the run
    air_below_hu: float | None = None  # a scan is cropped to where its first CT channel is above it
    window_voxels: Annotated[int, Range(0, MOST_WINDOW_VOXELS)] = 0  # in prediction, windows may grow to so many
    tunes_cleanup: bool = False  # on the validation cases, after training
    stack_sidecars: bool = False  # TIFF stacks take their spacing from nnU-Net's JSON files
    colours: dict[str, int] = field(default_factory=dict)  # in the training masks' palette, by label value
    class_colours: dict[str, str] = field(default_factory=dict)  # in the training labels, by name, as #rrggbb
    as_suv: bool = False  # PET in Bq/ml is converted

    def __post_init__(self) -> None:
        if not len(self.spacing_mm) == len(self.patch) == self.spatial_dims:
            raise UserError(f"The plan's spacing_mm and patch each need {self.spatial_dims} values.")
        if len(self.early_patch) not in (0, self.spatial_dims):
            raise UserError(f"The plan's early_patch needs {self.spatial_dims} values, or none.")
        if self.framing == "whole" and self.slice_axis != 2:
            raise UserError("framing: whole is for 2D pictures, not for volumes.")
        if odd := [name for name, colour in self.class_colours.items() if not re.fullmatch("#[0-9a-fA-F]{6}", colour)]:
            raise UserError(f"The plan's class_colours needs a colour such as '#ff8000' for {odd[0]}.")
        self.augmentation.check_dimensions(self.spatial_dims)

    @property
    def spatial_dims(self) -> int:
        return 3 if self.slice_axis is None else 2

    @property
    def info(self) -> DatasetInfo:
        """The classes, as a dataset would declare them."""
        colours = convert(list(self.colours), tuple[int, ...], "The plan's colours")
        return replace(self.labels.info, colours=dict(zip(colours, self.colours.values(), strict=True)))

    @property
    def long_side(self) -> int | None:
        """What pictures are shrunk to as they are read."""
        return max(PREVIEW_SIDE, *self.patch) if self.framing == "whole" else None

    @property
    def window(self) -> tuple[int, ...]:
        """The patch with three axes, in the working order."""
        return (1, *self.patch)[-3:]


def working_axes(slice_axis: int | None) -> tuple[int, ...]:
    """Returns the working order: rAS, with the slice axis first: a slice is then one piece of the cache's file."""
    return (0, 1, 2) if slice_axis is None else (slice_axis, *(axis for axis in range(3) if axis != slice_axis))
