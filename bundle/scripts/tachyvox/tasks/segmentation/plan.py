"""Segmentation's part of a plan."""

from dataclasses import dataclass, field, replace
from typing import Annotated

from tachyvox.augment.recipe import Augmentation
from tachyvox.case import DatasetInfo
from tachyvox.errors import UserError
from tachyvox.records import Count, Fraction, Positive, Range, convert
from tachyvox.scans.normalization import Channel
from tachyvox.scans.resampling import PREVIEW_SIDE
from tachyvox.settings import Framing, SliceFilter
from tachyvox.tasks.segmentation.labels import Labels

MOST_WINDOW_VOXELS = 2**25


@dataclass(frozen=True)
class SegmentationPlan:
    """Axes are in RAS order; in 2D, the two other than `slice_axis`. A picture's are its rows and columns."""

    slice_axis: Annotated[int, Range(0, 2)] | None
    spacing_mm: tuple[Positive, ...]
    patch: tuple[Count, ...]
    typical_spacing_mm: tuple[Positive, ...] | None  # of the training scans; None for pictures without a pixel size
    channels: tuple[Channel, ...]
    labels: Labels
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

    def __post_init__(self) -> None:
        if not len(self.spacing_mm) == len(self.patch) == self.spatial_dims:
            raise UserError(f"The plan's spacing_mm and patch each need {self.spatial_dims} values.")
        if len(self.early_patch) not in (0, self.spatial_dims):
            raise UserError(f"The plan's early_patch needs {self.spatial_dims} values, or none.")
        if self.framing == "whole" and self.slice_axis != 2:
            raise UserError("framing: whole is for 2D pictures, not for volumes.")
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
    """RAS, with the slice axis first: a slice is then one piece of the cache's file."""
    return (0, 1, 2) if slice_axis is None else (slice_axis, *(axis for axis in range(3) if axis != slice_axis))
