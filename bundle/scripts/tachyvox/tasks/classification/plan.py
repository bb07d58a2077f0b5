"""Classification's part of a plan."""

from dataclasses import dataclass
from typing import Annotated

from tachyvox.augment.recipe import Augmentation
from tachyvox.errors import UserError
from tachyvox.records import Count, Positive, Range
from tachyvox.scans.normalization import Channel
from tachyvox.scans.resampling import PREVIEW_SIDE


@dataclass(frozen=True)
class ClassificationPlan:
    """A classifier's recipe. A volume's axes are in RAS order; a picture's are its rows and columns."""

    classes: tuple[str, ...]
    multi_label: bool
    frame: tuple[Count, ...]  # every image is fitted into it whole, in its own proportions
    spacing_mm: tuple[Positive, ...] | None  # of a volume, unless it must shrink to fit; pictures fill the frame
    channels: tuple[Channel, ...]
    augmentation: Augmentation
    shift: Annotated[float, Range(0, 0.5)]  # how far training moves an image at most, as a share of the frame
    white: Annotated[int, Range(0, 65535)] | None = None  # in a 16-bit picture; 0 takes each one's own depth

    def __post_init__(self) -> None:
        if (len(self.frame), len(self.spacing_mm or ())) not in ((2, 0), (3, 3)):
            raise UserError("The plan needs a frame of 2 values without spacing_mm, or 3 values in each.")
        if len({name.lower() for name in self.classes}) < len(self.classes):
            raise UserError(f"The classes must differ in more than letter case: {', '.join(self.classes)}.")
        if len(self.classes) < (1 if self.multi_label else 2):
            raise UserError(f"Classification needs two classes or more, but there is only: {', '.join(self.classes)}.")
        self.augmentation.check_dimensions(len(self.frame))

    @property
    def long_side(self) -> int:
        """What pictures are shrunk to as they are read."""
        return max(PREVIEW_SIDE, *self.frame)
