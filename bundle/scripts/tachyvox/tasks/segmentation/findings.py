"""What the survey learns from one scan."""

from dataclasses import dataclass, field

import numpy as np

from tachyvox.case import Case
from tachyvox.data.store import Store
from tachyvox.draws import digest
from tachyvox.errors import UserError
from tachyvox.planning.survey import Findings, Surveyor
from tachyvox.scans.reading import Scan, read_scan

SAMPLED_VOXELS = 2000
SAMPLED_INTENSITIES = 100
MOST_VALUES = 1000


@dataclass(frozen=True)
class Structure:
    file: int  # which of the case's label files it is in
    value: int
    centre: tuple[float, ...]  # from 0 to 1 along each axis of the scan
    spread: tuple[float, ...]  # the deviation of its voxels' positions, in the same measure
    thickness_mm: tuple[float, ...]  # the mean length of a line through it, along each axis


@dataclass(frozen=True, kw_only=True)
class ScanFindings(Findings):
    shape: tuple[int, ...]  # without the border of zeros
    filled_share: float  # of the whole scan that this is
    spacing_mm: tuple[float, ...]
    picture: bool
    sized: bool
    ranges: tuple[tuple[float, ...], ...]  # each channel's lowest and highest
    intensities: tuple[tuple[float, ...], ...]  # a sample under the labels, for each channel
    values: tuple[tuple[int, ...], ...]  # the whole values other than 0, for each class's files
    fractions: tuple[float, ...]  # lowest and highest in the files that hold fractions; empty if none does
    overlap_share: float  # of the smallest class that lies in another class's file too
    raters: int
    structures: tuple[Structure, ...]

    @property
    def channels(self) -> int:
        return len(self.ranges)


@dataclass(frozen=True)
class ScanSurveyor(Surveyor):
    findings = ScanFindings
    store: Store | None = field(repr=False)  # where to leave the decoded scan for the preparation
    ignore: int | None  # the label value that marks no structure
    revision: int = 1

    def __call__(self, case: Case) -> ScanFindings:
        scan = read_scan(case)
        found = _findings(case, scan, self.ignore)
        if self.store:
            self.store.leave_decoded(found.fingerprint, scan.to_entry())
        return found


def nonzero_box(image: np.ndarray) -> tuple[slice, ...]:
    """Around all that is not 0 in any channel; the whole of an image of zeros."""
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
    return flat if len(flat) <= most else flat[np.sort(np.random.default_rng(0).choice(len(flat), most, replace=False))]


def locations_by_value(labels: np.ndarray, ignore: int | None) -> dict[int, np.ndarray]:
    """A sample of flat indices for each value other than 0 and `ignore`."""
    flat = np.flatnonzero(labels if ignore is None else (labels != 0) & (labels != ignore))
    values = labels.reshape(-1)[flat]
    return {int(value): sampled(flat[values == value], SAMPLED_VOXELS) for value in np.unique(values)}


def _findings(case: Case, scan: Scan, ignore: int | None) -> ScanFindings:
    files = [array for raters in scan.labels for array in raters]
    fractional = [array for array in files if array.dtype.kind == "f"]
    values = tuple(_values(raters, case) for raters in scan.labels)
    maps = [raters[0] >= 0.5 if raters[0].dtype.kind == "f" else raters[0] for raters in scan.labels]
    locations = [locations_by_value(labels, ignore) for labels in maps]
    labelled = np.concatenate([np.empty(0, int), *(flat for by_value in locations for flat in by_value.values())])
    shape = tuple(axis.stop - axis.start for axis in nonzero_box(scan.image))
    image_fingerprint = digest(scan.image)
    return ScanFindings(
        fingerprint=digest(image_fingerprint, scan.spacing_mm, scan.sized, list(map(len, scan.labels)), *files),
        image_fingerprint=image_fingerprint,
        notes=tuple(scan.notes),
        shape=shape,
        filled_share=float(np.prod(shape) / scan.image[0].size),
        spacing_mm=tuple(scan.spacing_mm),
        picture=scan.picture,
        sized=scan.sized,
        ranges=tuple((float(channel.min()), float(channel.max())) for channel in scan.image),
        intensities=tuple(_intensities(channel, labelled) for channel in scan.image),
        values=values,
        fractions=(float(min(map(np.min, fractional))), float(max(map(np.max, fractional)))) if fractional else (),
        overlap_share=_overlap_share(maps),
        raters=max(map(len, scan.labels)),
        structures=tuple(
            _structure(file, value, flat, maps[file], scan.spacing_mm)
            for file, by_value in enumerate(locations)
            for value, flat in by_value.items()
        ),
    )


def _values(raters: list[np.ndarray], case: Case) -> tuple[int, ...]:
    whole = [array for array in raters if array.dtype.kind != "f"]
    each = {tuple(np.unique(array[array != 0]).tolist()) for array in whole} - {()}
    values = [255] if each == {(1,), (255,)} else sorted(set().union(*each))  # raters' tools save masks differently
    if len(values) > MOST_VALUES:
        raise UserError(f"The label of {case.name} has {len(values)} different values; is it an image?")
    return tuple(values)


def _intensities(channel: np.ndarray, labelled: np.ndarray) -> tuple[float, ...]:
    """Evenly spaced quantiles stand for the sample."""
    if not len(labelled):
        return ()
    sample = channel.reshape(-1)[labelled].astype(float)
    return tuple(np.quantile(sample, np.linspace(0.002, 0.998, SAMPLED_INTENSITIES)).tolist())


def _structure(file: int, value: int, flat: np.ndarray, labels: np.ndarray, spacing_mm: list[float]) -> Structure:
    points = np.array(np.unravel_index(flat, labels.shape))
    thickness = []
    for axis, step in enumerate(np.eye(3, dtype=int)):
        at_edge = points[axis] == labels.shape[axis] - 1
        neighbours = labels[tuple(points + step[:, None] * ~at_edge)]
        leaving = max(1, int((at_edge | (neighbours != value)).sum()))
        thickness.append(spacing_mm[axis] * len(flat) / leaving)
    positions = (points.T + 0.5) / labels.shape
    centre, spread = (tuple(moment.tolist()) for moment in (positions.mean(axis=0), positions.std(axis=0)))
    return Structure(file, value, centre, spread, tuple(thickness))


def _overlap_share(maps: list[np.ndarray]) -> float:
    if len(maps) < 2:
        return 0.0
    shared = sum((labels != 0).astype(np.uint8) for labels in maps) > 1
    return max(int(np.count_nonzero(labels[shared])) / max(1, int(np.count_nonzero(labels))) for labels in maps)
