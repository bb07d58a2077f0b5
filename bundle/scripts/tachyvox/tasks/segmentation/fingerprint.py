"""What the fingerprint holds of a scan to segment: its size, its intensities, and where its structures lie."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from tachyvox.case import Case
from tachyvox.draws import digest, file_digest
from tachyvox.errors import UserError
from tachyvox.formats.images import source_files
from tachyvox.planning.channels import ImageStats
from tachyvox.planning.fingerprint import basic_stats
from tachyvox.scans.labels import MOST_PICTURE_CLASSES
from tachyvox.scans.normalization import SAMPLED_SIDE, tissue_levels
from tachyvox.scans.reading import Scan
from tachyvox.scans.resampling import PREVIEW_SIDE
from tachyvox.tasks.segmentation.plan import LabelScheme
from tachyvox.tasks.segmentation.scribbles import is_scribbled
from tachyvox.voxels import bounding_box, distinct_values

SAMPLED_VOXELS = 2000
SAMPLED_INTENSITIES = 100
MOST_VALUES = 1000
THINNEST_IN_PREVIEW = 3 / PREVIEW_SIDE


@dataclass(frozen=True)
class Structure:
    """Where one label value lies in a scan, and how thick it is."""

    file: int  # which of the case's label files it is in
    value: int
    centre: tuple[float, ...]  # from 0 to 1 along each axis of the scan
    spread: tuple[float, ...]  # the deviation of its voxels' positions, in the same measure
    thickness_mm: tuple[float, ...]  # the mean length of a line through it, along each axis
    share: float = 0.0  # of the scan's voxels


@dataclass(frozen=True, kw_only=True)
class SegmentationStats(ImageStats):
    """The figures of one scan to segment, and of its labels."""

    shape: tuple[int, ...]  # without the border of zeros
    spacing_mm: tuple[float, ...]
    sized: bool
    values: tuple[tuple[int, ...], ...]  # the whole values other than 0, for each class's files
    fractions: tuple[float, ...]  # lowest and highest in the files that hold fractions; empty if none does
    overlap_share: float  # of the smallest class that lies in another class's file too
    raters: int
    structures: tuple[Structure, ...]
    body_shape: tuple[int, ...] = ()  # a volume's, without a border of its lowest value, such as air
    air_share: float = 0.0  # of a volume's voxels, in its first channel
    extent_mm: tuple[float, ...] = ()  # of the whole scan
    unknown_values: tuple[int, ...] = ()  # as in the label's `Source`
    is_partial: bool = False
    names_structures: bool = False  # so that it says itself which are unknown
    is_scribbled: bool = False
    marks_background: bool = True

    @property
    def cache_key(self) -> str:
        is_whole = not (self.unknown_values or self.is_partial)
        return self.content_hash if is_whole else digest(self.content_hash, self.unknown_values, self.is_partial)

    def parts_of(self, labels: LabelScheme, index: int) -> list[Structure]:
        """Returns the structures that make up a class."""
        file, values = index if labels.file_per_class else 0, labels.classes[index].values
        return [one for one in self.structures if one.file == file and (labels.are_masks or one.value in values)]

    def knows(self, labels: LabelScheme, index: int) -> bool:
        """Returns whether the label says where a class is, or that it is absent."""
        is_unnamed = set(labels.classes[index].values) <= set(self.unknown_values)
        return not (is_unnamed or (self.is_partial and not self.parts_of(labels, index)))

    @property
    def thinnest_share(self) -> float:
        """The thickness of a picture's thinnest structure, as a share of its long side; 1 if it has none."""
        long_side_mm = max(np.multiply(self.shape, self.spacing_mm)[:2])
        return min((min(one.thickness_mm[:2]) / long_side_mm for one in self.structures), default=1.0)


def is_too_fine(stats: SegmentationStats, ignore: int | None) -> bool:
    """Returns whether a picture's structures are too thin to be measured at a reduced scale, or have vanished."""
    classes = sum(1 if _are_grey_levels(own) else len({*own} - {ignore}) for own in stats.values)
    return stats.thinnest_share < THINNEST_IN_PREVIEW or len(stats.structures) < classes


def nonzero_box(image: np.ndarray) -> tuple[slice, ...]:
    """Returns the box around all that is not 0 in any channel; the whole of an image of zeros."""
    if image.shape[3] == 1:
        return (*bounding_box(np.asarray(image.any(axis=(0, 3)) | ~image.any())), slice(0, 1))
    plane, rows = np.zeros(image.shape[2:], bool), []
    for row in range(image.shape[1]):  # row by row, to hold no mask of the whole scan
        filled = (image[:, row] != 0).any(axis=0)
        plane |= filled
        rows.append(filled.any())
    profiles = (np.flatnonzero(profile) for profile in (rows, plane.any(axis=1), plane.any(axis=0)))
    return tuple(
        slice(int(hits[0]), int(hits[-1]) + 1) if len(hits) else slice(0, size)
        for hits, size in zip(profiles, image.shape[1:], strict=True)
    )


def sampled(flat: np.ndarray, most: int) -> np.ndarray:
    """Returns at most so many of the values, in their order, and the same ones each time."""
    return flat if len(flat) <= most else flat[np.sort(np.random.default_rng(0).choice(len(flat), most, replace=False))]


def samples_and_counts(labels: np.ndarray, ignore: int | None) -> dict[int, tuple[np.ndarray, int]]:
    """Returns a sample of flat indices, and the number of voxels, for each value other than 0 and `ignore`."""
    flat = np.flatnonzero(labels != 0 if ignore is None else (labels != 0) & (labels != ignore))
    values = labels.reshape(-1)[flat]
    each = ((int(value), flat[values == value]) for value in distinct_values(values))
    return {value: (sampled(own, SAMPLED_VOXELS), len(own)) for value, own in each}


def measure_scan(scan: Scan, ignore: int | None) -> SegmentationStats:
    """Returns a labelled scan's figures. `ignore` is the label value that marks no structure."""
    values = tuple(_values(raters, scan.case) for raters in scan.labels)
    sources = [source for raters in scan.case.labels for source in raters if scan.is_shrunk]
    labels_on_disk = [file_digest(path) for source in sources for path in source_files(source)]
    scan, step = scan.with_labels_shrunk(), np.divide(scan.shape, scan.image.shape[1:])
    files = [array for raters in scan.labels for array in raters]
    fractional = [array for array in files if array.dtype.kind == "f"]
    maps = [
        _structure_map(raters[0], scan.picture and _are_grey_levels(own))
        for raters, own in zip(scan.labels, values, strict=True)
    ]
    locations = [samples_and_counts(labels, ignore) for labels in maps]
    labelled = np.concatenate([np.empty(0, int), *(flat for by_value in locations for flat, _ in by_value.values())])
    box = nonzero_box(scan.image)
    shape = tuple(round((axis.stop - axis.start) * size) for axis, size in zip(box, step.tolist(), strict=True))
    spacing_mm = (step * scan.spacing_mm).tolist()
    source, scribbled = scan.case.labels[0][0], is_scribbled(files[0], ignore)
    is_layered = source.segments is not None and len(scan.case.labels) == 1
    structures = [
        _structure(0 if is_layered else file, value, flat, count, maps[file], spacing_mm)
        for file, by_value in enumerate(locations)
        for value, (flat, count) in by_value.items()
    ]
    return SegmentationStats(
        **vars(basic_stats(scan, scan.sized, list(map(len, scan.labels)), *files, *labels_on_disk)),
        shape=shape,
        filled_share=float(np.prod(shape) / np.prod(scan.shape)),
        spacing_mm=tuple(scan.spacing_mm),
        picture=scan.picture,
        sized=scan.sized,
        body_shape=() if scan.picture else tuple(map(min, shape, _body_shape(scan.image[0]))),
        air_share=0.0 if scan.picture else tissue_levels(scan.image[0])[2],
        ranges=tuple((float(channel.min()), float(channel.max())) for channel in scan.image),
        intensities=tuple(_intensities(channel, labelled) for channel in scan.image),
        values=(tuple(sorted(chain(*values))),) if is_layered else values,
        fractions=(float(min(map(np.min, fractional))), float(max(map(np.max, fractional)))) if fractional else (),
        overlap_share=_overlap_share_of_layers(maps, locations) if is_layered else _overlap_share(maps),
        raters=max(map(len, scan.labels)),
        structures=tuple(_as_wide_as_it_reaches(one, scan) if scribbled else one for one in structures),
        extent_mm=tuple(np.multiply(scan.shape, scan.spacing_mm).tolist()),
        unknown_values=source.unknown_values,
        is_partial=source.is_partial,
        names_structures=is_layered,
        is_scribbled=scribbled,
        marks_background=ignore is None or not files[0].all(),
    )


def _body_shape(channel: np.ndarray) -> list[int]:
    steps = [max(1, size // SAMPLED_SIDE) for size in channel.shape]
    sample = channel[:: steps[0], :: steps[1], :: steps[2]]
    box = nonzero_box((sample > sample.min())[None])
    return [(axis.stop - axis.start) * step for axis, step in zip(box, steps, strict=True)]


def _are_grey_levels(values: Sequence[int]) -> bool:
    return len(values) > MOST_PICTURE_CLASSES and values[-1] == 255


def _structure_map(labels: np.ndarray, has_grey_levels: bool) -> np.ndarray:
    """Returns a map of the structures. A soft mask is one structure, not one for each of its levels."""
    return labels >= 0.5 if labels.dtype.kind == "f" else labels >= 128 if has_grey_levels else labels


def _values(raters: list[np.ndarray], case: Case) -> tuple[int, ...]:
    whole = [array for array in raters if array.dtype.kind != "f"]
    each = {tuple(distinct_values(array)) for array in whole} - {()}
    values = [255] if each == {(1,), (255,)} else sorted(set().union(*each))  # raters' tools save masks differently
    if len(values) > MOST_VALUES:
        raise UserError(f"The label of {case.name} has {len(values)} different values; is it an image?")
    return tuple(values)


def _intensities(channel: np.ndarray, labelled: np.ndarray) -> tuple[float, ...]:
    """Returns evenly spaced quantiles of the labelled voxels' intensities."""
    if not len(labelled):
        return ()
    sample = channel.reshape(-1)[labelled].astype(float)
    return tuple(np.quantile(sample, np.linspace(0.002, 0.998, SAMPLED_INTENSITIES)).tolist())


def _structure(
    file: int, value: int, flat: np.ndarray, count: int, labels: np.ndarray, spacing_mm: list[float]
) -> Structure:
    points = np.array(np.unravel_index(flat, labels.shape))
    thickness = []
    for axis, step in enumerate(np.eye(3, dtype=int)):
        at_edge = points[axis] == labels.shape[axis] - 1
        neighbours = labels[tuple(points + step[:, None] * ~at_edge)]
        leaving = max(1, int((at_edge | (neighbours != value)).sum()))
        thickness.append(spacing_mm[axis] * len(flat) / leaving)
    positions = (points.T + 0.5) / labels.shape
    centre, spread = (tuple(moment.tolist()) for moment in (positions.mean(axis=0), positions.std(axis=0)))
    return Structure(file, value, centre, spread, tuple(thickness), count / labels.size)


def _as_wide_as_it_reaches(strokes: Structure, scan: Scan) -> Structure:
    """Returns a scribbled structure with a guess at its thickness, which is not that of the pen."""
    reach_mm = np.multiply(strokes.spread, scan.shape) * scan.spacing_mm
    return replace(strokes, thickness_mm=tuple(np.maximum(strokes.thickness_mm, reach_mm / 2).tolist()))


def _overlap_share_of_layers(layers: list[np.ndarray], locations: list[dict[int, tuple[np.ndarray, int]]]) -> float:
    samples = (flat for by_value in locations for flat, _ in by_value.values())
    shares = ((np.count_nonzero([layer.reshape(-1)[flat] for layer in layers], axis=0) > 1).mean() for flat in samples)
    return float(max(shares, default=0))


def _overlap_share(maps: list[np.ndarray]) -> float:
    if len(maps) < 2:
        return 0.0
    shared = sum((labels != 0).astype(np.uint8) for labels in maps) > 1
    return max(int(np.count_nonzero(labels[shared])) / max(1, int(np.count_nonzero(labels))) for labels in maps)


def class_frequencies(labels: LabelScheme, scans: Sequence[SegmentationStats]) -> list[dict[str, Any]]:
    """Returns a row for each class: how many cases have it, and its mean share of the voxels of those that know it."""
    rows = []
    for index, one in enumerate(labels.classes):
        shares = [
            sum(part.share for part in scan.parts_of(labels, index)) for scan in scans if scan.knows(labels, index)
        ]
        cases, percent = int(np.count_nonzero(shares)), 100 * float(np.mean(shares or [0]))
        rows.append({"class": one.name, "cases": cases, "% of voxels": percent, "unknown in": len(scans) - len(shares)})
    is_partial = any(row["unknown in"] for row in rows)
    return [{name: cell for name, cell in row.items() if is_partial or name != "unknown in"} for row in rows]
