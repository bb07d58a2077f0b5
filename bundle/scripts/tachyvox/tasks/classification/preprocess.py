"""From a scan to what the network sees: normalized, and fitted whole into the frame."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tachyvox.case import Preprocessed
from tachyvox.errors import UserError, counted
from tachyvox.metrics.classification import membership
from tachyvox.planning.fingerprint import HIGH, LOW
from tachyvox.report.pictures import THUMBNAIL_SIDE, Panel, picture_panel, plane_panels, scan_panels
from tachyvox.scans.normalization import Channel, in_own_colours, least_white, normalized, with_channels
from tachyvox.scans.reading import Scan
from tachyvox.scans.resampling import fitted, resize
from tachyvox.tasks.classification.fingerprint import spread_axes
from tachyvox.tasks.classification.planner import ClassificationPlan


@dataclass(frozen=True)
class FramePreprocessor:
    """The part of a plan that preprocessing depends on, and the steps themselves."""

    classes: tuple[str, ...]
    frame: tuple[int, ...]
    spacing_mm: tuple[float, ...] | None
    channels: tuple[Channel, ...]
    long_side: int
    white: int

    @staticmethod
    def of(recipe: ClassificationPlan) -> "FramePreprocessor":
        """Returns the preprocessor that a recipe asks for."""
        reading = recipe.long_side, recipe.white or 0
        return FramePreprocessor(recipe.classes, recipe.frame, recipe.spacing_mm, recipe.channels, *reading)

    def __call__(self, scan: Scan) -> Preprocessed:
        """Returns the `image`, and a `target` that marks its classes."""
        target = membership([scan.case.classes], self.classes)[0].astype(np.float32)
        return Preprocessed({"image": self.image(scan), "target": target})

    def image(self, scan: Scan) -> np.ndarray:
        """Returns the scan as (channels, *frame), in half precision."""
        name = scan.case.name
        self.require_fit(name, scan.shape, len(scan.image), scan.picture)
        voxels = with_channels(scan.usual_image, len(self.channels)).astype(scan.image.dtype, copy=False)
        if (white := self._white(scan)) != 65535:
            voxels = np.rint(voxels * np.float32(65535 / white)).clip(max=65535).astype(np.uint16)
        axes = spread_axes(scan.shape)
        extent = np.multiply(scan.shape, scan.spacing_mm)[axes]
        shape = self._shape(extent)
        # A flat axis goes first: torch's averaging resize is wrong where the last axis has a length of 1.
        voxels = voxels.reshape(len(voxels), *(1, *np.take(voxels.shape[1:], axes))[-3:])
        image = np.empty((len(voxels), *self.frame), np.float16)
        for index, channel in enumerate(self.channels):
            values = resize(normalized(voxels[index], channel), (1, *shape)[-3:], ()).reshape(shape)
            if np.abs(values).max() > np.finfo(image.dtype).max:
                raise UserError(f"The intensities of {name} are far beyond those that the plan normalizes.")
            image[index] = _framed(values, self.frame)
        return image

    def traits(self, scan: Scan) -> dict[str, float]:
        """Returns the scan's, with a 16-bit picture's intensities as 8 bits where the model was trained on such."""
        is_converted = self.white == 0 and self._has_white(scan)
        factor = 255 / self._white(scan) if is_converted else 1
        return {name: value * (factor if name in (LOW, HIGH) else 1) for name, value in scan.traits().items()}

    def require_fit(self, name: str, shape: Sequence[int], channels: int, picture: bool) -> None:
        """Refuses a scan with other dimensions or channels than the model takes."""
        if len(spread_axes(shape)) != len(self.frame):
            kinds = ("a volume", "2D images") if len(self.frame) == 2 else ("a 2D image", "volumes")
            raise UserError(f"{name} is {kinds[0]}, but the model is for {kinds[1]}.")
        expected = len(self.channels)
        if channels != expected and not (picture and {channels, expected} == {1, 3}):
            raise UserError(f"{name} has {counted(channels, 'channel')}, but the model takes {expected}.")

    def _has_white(self, scan: Scan) -> bool:
        return scan.picture and scan.image.dtype == np.uint16 and self.channels[0].normalization == "colour"

    def _white(self, scan: Scan) -> int:
        """Returns the value of white. Cameras fill only 8, 10, 12 or 14 bits of a 16-bit file."""
        return max(self.white, least_white(scan.usual_image.max())) if self._has_white(scan) else 65535

    def _shape(self, extent: np.ndarray) -> tuple[int, ...]:
        """Returns the size in the frame. Volumes share a spacing if they can: an organ's size may tell the class."""
        if self.spacing_mm is None:
            return fitted(extent.tolist(), self.frame)
        voxels = extent / self.spacing_mm
        return fitted(voxels.tolist(), np.minimum(voxels, self.frame).tolist())


def _framed(values: np.ndarray, frame: Sequence[int]) -> np.ndarray:
    """Centres the values in the frame, padded with the usual value of their border, so that no false edge appears."""
    border = np.concatenate([values.take([0, -1], axis).ravel() for axis in range(values.ndim)])
    spare = np.subtract(frame, values.shape)
    return np.pad(values, np.transpose([spare // 2, spare - spare // 2]), constant_values=np.median(border))


def panels_of_scan(scan: Scan) -> list[Panel]:
    """Returns thumbnails of a scan as it was read."""
    spacing_mm = np.multiply(scan.spacing_mm, scan.shape) / scan.image.shape[1:]
    return scan_panels(scan.image, spacing_mm.tolist(), scan.picture, THUMBNAIL_SIDE)


def panels_of_preprocessed(image: np.ndarray, recipe: ClassificationPlan) -> list[Panel]:
    """Returns what the network saw, in the picture's own colours."""
    if recipe.spacing_mm:
        return plane_panels(image[0], np.multiply(recipe.frame, recipe.spacing_mm).tolist(), side=THUMBNAIL_SIDE)
    return [picture_panel(in_own_colours(image, recipe.channels), side=THUMBNAIL_SIDE)]
