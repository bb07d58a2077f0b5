"""Finds the classes that label maps lack because nobody drew them, which the maps themselves cannot say."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tachyvox.case import Case, Cohort
from tachyvox.data.prefetch import attempt, divide
from tachyvox.distributed import Group
from tachyvox.draws import spread
from tachyvox.errors import UserError, counted, listing
from tachyvox.meanings import LESION_NAME
from tachyvox.scans.labels import label_values
from tachyvox.scans.reading import read_scan
from tachyvox.scans.resampling import PREVIEW_SIDE
from tachyvox.settings import Settings
from tachyvox.tasks.segmentation.fingerprint import SegmentationStats, measure_scan
from tachyvox.tasks.segmentation.plan import LabelScheme
from tachyvox.tasks.segmentation.score import ignored_value

LEAST_EXAMPLES = 3  # by which to judge a class's size and place
LEAST_MISSING, LEAST_MISSING_SHARE = 2, 0.1  # surgery or a slip explains fewer
MOST_SIZE_FACTOR = 1.5  # around the median, for half of the volumes: an organ's vary less, and a tumour's more
MOST_SCATTER = 1.0  # the median distance from its usual place, over its own radius
SAMPLED_CASES = 100
LEAST_EXTENT = 0.8  # of the scans that have it


@dataclass(frozen=True)
class Places:
    """Where one class lies in each scan, in millimetres from its corner; NaN where it is missing."""

    centres: np.ndarray  # (scans, 3)
    radii: np.ndarray  # the root mean square of its voxels' distances from the centre
    volumes: np.ndarray

    @staticmethod
    def of(labels: LabelScheme, index: int, scans: Sequence[SegmentationStats]) -> "Places":
        """Returns the places of a class, by its largest part."""
        figures = np.full((len(scans), 5), np.nan)
        for row, scan in zip(figures, scans, strict=True):
            if parts := scan.parts_of(labels, index):
                one, extent = max(parts, key=lambda part: part.share), np.array(scan.extent_mm)
                row[:] = *(one.centre * extent), np.linalg.norm(one.spread * extent), one.share * extent.prod()
        return Places(figures[:, :3], figures[:, 3], figures[:, 4])

    @property
    def present(self) -> np.ndarray:
        return ~np.isnan(self.volumes)

    @property
    def has_steady_size(self) -> bool:
        logs = np.log(self.volumes[self.present])
        return len(logs) >= LEAST_EXAMPLES and bool(np.median(abs(logs - np.median(logs))) < np.log(MOST_SIZE_FACTOR))

    def expected_from(self, landmarks: np.ndarray) -> np.ndarray | None:
        """Returns where the class would be in each scan, by its usual way from a landmark; None if it has none."""
        offsets = (self.centres - landmarks)[self.present & ~np.isnan(landmarks[:, 0])]
        if len(offsets) < LEAST_EXAMPLES:
            return None
        usual = np.median(offsets, axis=0)
        is_steady = np.median(np.linalg.norm(offsets - usual, axis=1)) < MOST_SCATTER * np.nanmedian(self.radii)
        return landmarks + usual if is_steady else None


def ask_about_missing_classes(labels: LabelScheme, stats: Collection[SegmentationStats]) -> None:
    """Refuses label maps from which a class of steady size and place is often missing, though its place is shown."""
    scans = [scan for scan in stats if not (scan.names_structures or scan.is_scribbled)]
    if lines := list(_missing(labels, scans)):
        raise UserError(
            listing("These classes have a steady size and place, but many scans that show that place lack them:", lines)
            + "\nIf nobody labelled them there, add --partial_labels true: they are then unknown in those scans. "
            "If they are truly absent, add --partial_labels false."
        )


def ask_before_scoring(labels: LabelScheme, cohort: Cohort, settings: Settings, group: Group) -> None:
    """Asks the same of an evaluation's references. Images are read only if some class is often missing at all."""
    cases = spread([case for case in cohort.cases if case.labels[0][0].segments is None], SAMPLED_CASES)
    if settings.partial_labels is not None or settings.subset or len(cases) < LEAST_EXAMPLES + LEAST_MISSING:
        return

    def lacking(case: Case) -> list[bool]:
        files = [label_values(raters[0]) for raters in case.labels]
        if labels.are_masks:
            return [not own for own in files]
        return [{*files[0], *case.labels[0][0].unknown_values}.isdisjoint(one.values) for one in labels.classes]

    def measured(case: Case) -> SegmentationStats:
        return measure_scan(read_scan(case, PREVIEW_SIDE), ignored_value(labels, cohort.info))

    def of_each(measure: Callable[[Case], Any]) -> list[Any]:  # the evaluation itself names the cases that fail
        results = divide(partial(attempt, measure), cases, group, "Reading the labels")
        return [one for one in results if not isinstance(one, UserError)]

    if np.max(np.sum(of_each(lacking), axis=0)) >= LEAST_MISSING:
        ask_about_missing_classes(labels, of_each(measured))


def _missing(labels: LabelScheme, scans: Sequence[SegmentationStats]) -> Iterator[str]:
    places = [Places.of(labels, index, scans) for index in range(len(labels.classes))]
    extents = np.array([scan.extent_mm for scan in scans])
    for index, (one, own) in enumerate(zip(labels.classes, places, strict=True)):
        lacking = ~own.present & np.array([scan.knows(labels, index) for scan in scans], bool)
        if lacking.sum() >= LEAST_MISSING and own.has_steady_size and not LESION_NAME.search(one.name):
            missing = int(
                (lacking & _show_its_place(own, [other for other in places if other is not own], extents)).sum()
            )
            shown = missing + int(own.present.sum())
            if missing >= max(LEAST_MISSING, LEAST_MISSING_SHARE * shown):
                yield f"{one.name}: missing from {missing} of {counted(shown, 'scan')}"


def _show_its_place(own: Places, others: Sequence[Places], extents: np.ndarray) -> np.ndarray:
    """Returns which scans cover a class's place: by the other classes that they have, else by their own size."""
    votes = np.zeros((2, len(extents)))  # for and against
    for expected in (own.expected_from(other.centres) for other in others):
        if expected is not None:
            margin = np.minimum(np.nanmedian(own.radii) / 2, extents / 4)
            is_inside = ((expected > margin) & (expected < extents - margin)).all(axis=1)
            votes += is_inside, ~is_inside & ~np.isnan(expected[:, 0])
    is_as_large = (extents >= LEAST_EXTENT * np.median(extents[own.present], axis=0)).all(axis=1)
    by_size = is_as_large & (own.expected_from(extents / 2) is not None)
    return np.where(votes.any(axis=0), votes[0] >= votes[1], by_size)
