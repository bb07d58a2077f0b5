"""Reads a case onto one grid: its first image's, turned to RAS order, so that storage order never matters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from nibabel.orientations import apply_orientation, axcodes2ornt, io_orientation, ornt_transform

from tachyvox.case import Case, Item, Preprocessed, Source
from tachyvox.data.disk_cache import DiskCache, require_unchanged
from tachyvox.errors import UserError
from tachyvox.formats.images import read_image, write_image
from tachyvox.formats.volume import Volume, copy_into
from tachyvox.scans.alignment import aligned
from tachyvox.scans.labels import bare_grid, labels_on_grid
from tachyvox.scans.normalization import percentiles, usual_range
from tachyvox.scans.resampling import nearest, shrunk, shrunk_shape

TRAIT_SAMPLES = 20_000


@dataclass(frozen=True)
class Scan:
    """A case's images and labels in memory, on one grid in RAS order."""

    image: np.ndarray  # (channels, x, y, z), finite; a picture may have been shrunk
    labels: list[list[np.ndarray]]  # [class or layer][rater]: integers, or float32 where a file holds fractions
    spacing_mm: list[float]
    orientation: list[list[float]]  # nibabel's, from the file's axes to RAS
    picture: bool
    sized: bool  # False for a picture whose pixel size nobody gave
    notes: list[str]
    shape: list[int]  # of the grid, which `spacing_mm` and the labels are for
    in_mm: bool = True  # False where the file gives no voxel size, so that lengths count voxels
    directions: list[list[float]] = field(default_factory=list)  # the axes as unit columns, if they are sheared
    clips: list[list[float]] = field(default_factory=list)  # for each channel; empty unless it has extreme voxels
    affine: list[list[float]] = field(default_factory=list)  # of the first image, in its file's own axis order
    case: Case = field(kw_only=True)

    @property
    def usual_image(self) -> np.ndarray:
        """The image with its extreme voxels clipped."""
        if not any(self.clips):
            return self.image
        pairs = zip(self.image, self.clips, strict=True)
        return np.stack([channel.clip(*ends).astype(channel.dtype) if ends else channel for channel, ends in pairs])

    @property
    def is_shrunk(self) -> bool:
        return list(self.image.shape[1:]) != self.shape

    def with_labels_shrunk(self) -> "Scan":
        """Returns the scan with its labels at the size of its image, which may have been shrunk."""
        labels = [[nearest(array, self.image.shape[1:], (0, 1)) for array in raters] for raters in self.labels]
        return replace(self, labels=labels)

    def traits(self) -> dict[str, float]:
        """Returns the figures by which a scan can be unlike those that a model was trained on."""
        axes = ("height", "width") if self.picture else ("left–right", "back–front", "foot–head")
        traits = {}
        for axis, size, step in zip(axes, self.shape, self.spacing_mm, strict=False):
            traits[f"size ({axis})"] = size * step
            if self.sized:
                traits[f"spacing ({axis})"] = step
        stride = max(1, round((self.image[0].size / TRAIT_SAMPLES) ** (1 / len(axes))))
        low, high = percentiles(self.image[:, ::stride, ::stride, ::stride], 1, 99)
        return {**traits, "low intensity": float(low), "high intensity": float(high)}

    def to_entry(self) -> Preprocessed:
        """Returns the scan as an entry for the cache."""
        labels = {f"{k} {rater}": array for k, raters in enumerate(self.labels) for rater, array in enumerate(raters)}
        meta = {**vars(self), "image": None, "case": None, "labels": [len(raters) for raters in self.labels]}
        return Preprocessed({"image": self.image, **labels}, meta)

    @staticmethod
    def from_entry(entry: Preprocessed, case: Case) -> "Scan":
        """Returns the scan that `to_entry` stored."""
        labels = [[entry.arrays[f"{k} {rater}"] for rater in range(n)] for k, n in enumerate(entry.meta["labels"])]
        return Scan(**{**entry.meta, "image": entry.arrays["image"], "labels": labels, "case": case})


@dataclass(frozen=True)
class VoxelGrid:
    """What lengths and volumes on a scan's own grid are measured by."""

    spacing: tuple[float, ...]
    unit: str = "mm"  # or voxels
    directions: tuple[tuple[float, ...], ...] = ()  # as in `Scan`

    @staticmethod
    def of(scan: Scan, axes: Sequence[int] = (0, 1, 2)) -> "VoxelGrid":
        """Returns a scan's grid, with its axes in this order."""
        directions = tuple(tuple(row[axis] for axis in axes) for row in scan.directions)
        return VoxelGrid(tuple(scan.spacing_mm[axis] for axis in axes), "mm" if scan.in_mm else "voxels", directions)

    @property
    def voxel_volume(self) -> float:
        return math.prod(self.spacing) * (abs(float(np.linalg.det(self.directions))) if self.directions else 1)


def read_scan(case: Case, long_side: int | None = None) -> Scan:
    """Reads a case's files. A picture that is longer than `long_side` is shrunk to it; its labels keep their size."""
    if not case.images:
        raise UserError(f"{case.name} lacks its first channel.")
    return scan_of(read_image(case.images[0], long_side), case, long_side)


def scan_of(first: Volume, case: Case, long_side: int | None = None) -> Scan:
    """Returns what `read_scan` does, for a case whose first image is in memory already."""
    notes: list[str] = []
    first = _finite(first, case.images[0], notes)
    notes += first.notes
    grid, orientation = bare_grid(first), io_orientation(first.affine)
    channels = [apply_orientation(channel, orientation) for channel in first.voxels]
    shape = list(grid.shape if first.picture else channels[0].shape)
    for source in case.images[1:]:
        volume = _finite(read_image(source), source, notes)
        notes += volume.notes
        channels += [apply_orientation(one, orientation) for one in aligned(volume, grid, source, False, notes)]
    if first.picture and len(case.images) == 1 and all(np.array_equal(channels[0], other) for other in channels[1:]):
        channels = channels[:1]  # grey, saved as colour
    if first.picture:
        channels = [shrunk(channel, shrunk_shape(shape, long_side)) for channel in channels]
    image = np.empty((len(channels), *channels[0].shape), np.result_type(*channels))
    for index, channel in enumerate(channels):
        copy_into(image[index], channel)
    labels = labels_on_grid(case, first, notes)
    spacing = [float(f"{first.spacing_mm[axis]:.6g}") for axis in np.argsort(orientation[:, 0])]
    sized = not first.picture or case.images[0].pixel_size_mm is not None
    if not (first.sized or first.picture):
        notes.append(f"{case.images[0].path} gives no voxel size, so it is measured in voxels.")
    clips = [[] if image.itemsize == 1 else usual_range(channel) for channel in image]
    for low, high in filter(None, clips):
        notes.append(f"{case.name} has extreme voxels; its intensities are clipped to {low:.4g} to {high:.4g}.")
    described = first.picture, sized, notes, shape, first.sized, _directions(first, orientation), clips
    return Scan(image, labels, spacing, orientation.tolist(), *described, first.affine.tolist(), case=case)


def write_on_grid(path: Path, voxels: np.ndarray, case: Case) -> None:
    """Writes (x, y, z) voxels that lie as the case's Scan does, in the axis order and geometry of its first file."""
    back = ornt_transform(axcodes2ornt("RAS"), io_orientation(read_image(case.images[0]).affine))
    write_image(path, apply_orientation(voxels, back), case.images[0])


def _directions(volume: Volume, orientation: np.ndarray) -> list[list[float]]:
    """Returns the axes in RAS order as unit columns; nothing if they are at right angles, as without gantry tilt."""
    units = (volume.affine[:3, :3] / volume.spacing_mm * orientation[:, 1])[:, np.argsort(orientation[:, 0])]
    return [] if np.allclose(units.T @ units, np.eye(3), atol=1e-3) else units.tolist()


def _finite(volume: Volume, source: Source, notes: list[str]) -> Volume:
    voxels = volume.voxels
    if voxels.dtype.kind == "f" and not np.isfinite([voxels.min(), voxels.max()]).all():
        finite = np.isfinite(voxels)
        notes.append(f"{source.path} has {(~finite).sum()} NaN or infinite voxels; they are taken as background.")
        lowest = voxels[finite].min(initial=0)
        voxels = np.where(finite, voxels, lowest)
    if voxels.min() == voxels.max():
        notes.append(f"{source.path} is constant: every voxel is {voxels.flat[0]}.")
    return replace(volume, voxels=voxels)


def read_fingerprinted(item: Item, disk: DiskCache | None, long_side: int | None) -> Scan:
    """Returns a training case with its labels at the image's size: as the fingerprint left it decoded, if it can."""
    if decoded := disk and disk.load("decoded", item.stats.content_hash):
        scan = Scan.from_entry(decoded, item.case)
        if scan.image.shape[1:] == shrunk_shape(scan.shape, long_side if scan.picture else None):
            return scan
    try:
        return read_scan(item.case, long_side).with_labels_shrunk()
    finally:
        require_unchanged(item.case, item.stats.file_signature)
