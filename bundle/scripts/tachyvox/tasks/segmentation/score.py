"""Scores a segmentation against its reference. Where a class has several raters, the first is the reference."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from tachyvox.case import Case, DatasetInfo, Item, Preprocessed
from tachyvox.engine.evaluator import Results
from tachyvox.errors import UserError, counted
from tachyvox.formats.images import is_picture
from tachyvox.meanings import says_nothing
from tachyvox.metrics.bootstrap import defined_mean
from tachyvox.metrics.lesions import lesion_scores
from tachyvox.metrics.overlap import dice, overlap_scores
from tachyvox.metrics.surface import surface_scores
from tachyvox.report.page import shown
from tachyvox.report.scores import HIGHER, LOWER, NEITHER, Row, Rows, Scoreboard
from tachyvox.scans.reading import Scan, VoxelGrid, as_fractions, distinct_values, read_scan
from tachyvox.settings import Settings
from tachyvox.tasks.base import Glance
from tachyvox.tasks.segmentation.pictures import Backdrop, error_panels
from tachyvox.tasks.segmentation.plan import LabelScheme, SegmentationPlan

METRICS = {
    **dict.fromkeys(("dice", "jaccard", "thresholded_jaccard", "precision", "recall"), HIGHER),
    "volume_difference": NEITHER,
    "hd95": LOWER,
    "surface_dice": HIGHER,
    "lesion_detection_rate": HIGHER,
    "lesion_false_discovery_rate": LOWER,
}
SCOREBOARD = Scoreboard(
    METRICS,
    listed=("dice", "jaccard", "precision", "recall", "hd95", "surface_dice"),
    reference_columns=("reference_mm3", "reference_voxels"),
)
LESION_NAME = re.compile(
    r"lesion|tumou?r|cancer|carcinoma|sarcoma|metasta|nodule|plaque|infarct|stroke|bleed|ha?emorrhage|polyp"
    r"|(?<![a-z])(cysts?|wmh|gtv)(?![a-z])",
    re.IGNORECASE,
)
LEAST_SCATTERED_OBJECTS = 3


class HasMasks(Protocol):
    """A prediction, whether a model has just made it or files hold it."""

    def plane(self, index: int) -> np.ndarray:
        """Returns one class's mask."""


@dataclass(frozen=True)
class ReferenceLabels:
    """A case's true labels, on the grid that its prediction has."""

    labels: LabelScheme
    plane: Callable[[int], np.ndarray]  # gives one class's mask
    counted: np.ndarray | None  # the voxels that are not ignored; None for all
    grid: VoxelGrid
    backdrop: Backdrop
    settings: Settings

    @staticmethod
    def of_files(labels: LabelScheme, files: Sequence[np.ndarray], info: DatasetInfo, *rest: Any) -> "ReferenceLabels":
        """Returns the reference in a case's label files. `rest` is the grid, the backdrop and the settings."""
        ignore = ignored_value(labels, info)
        scored = None if ignore is None else files[0] != ignore
        return ReferenceLabels(labels, partial(labels.mask, files), scored, *rest)

    @staticmethod
    def of_cached(recipe: SegmentationPlan, item: Item, case: Preprocessed, settings: Settings) -> "ReferenceLabels":
        """Returns the reference on the plan's grid, as the cache holds it."""
        labels, label = recipe.labels, case.arrays["label"][0]
        ignored = labels.out_channels if labels.exclusive else -1
        return ReferenceLabels(
            labels,
            lambda index: label[0] == index + 1 if labels.exclusive else label[index] >= 0.5,
            None if labels.ignore is None else label[0] != ignored,
            VoxelGrid((1.0, 1.0, 1.0), "voxels"),
            Backdrop.of_training(case.arrays["image"], recipe, item.stats),
            settings,
        )

    def pair(self, prediction: HasMasks, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns one class's predicted and true mask, without the ignored voxels."""
        found, true = prediction.plane(index), self.plane(index)
        return (found, true) if self.counted is None else (found & self.counted, true & self.counted)


def ignored_value(labels: LabelScheme, info: DatasetInfo) -> int | None:
    """Returns the label value that no score counts: the dataset's, or else the model's."""
    return labels.ignore if info.ignore is None else info.ignore


def checked_files(files: Sequence[np.ndarray], labels: LabelScheme, info: DatasetInfo, what: str) -> list[np.ndarray]:
    """Returns label files with grey levels as fractions, or refuses those that do not fit the classes."""
    expected = len(labels.classes) if labels.file_per_class else 1
    if len(files) != expected:
        raise UserError(f"{what} comes in {counted(len(files), 'file')}, but the model's classes need {expected}.")
    files = list(map(as_fractions, files)) if labels.are_masks else files
    if files[0].dtype.kind == "f":
        if not labels.are_masks:
            raise UserError(f"{what} holds fractions, which cannot stand for several classes.")
    elif unknown := labels.unknown(set(distinct_values(files[0])) - {ignored_value(labels, info)}):
        known = ", ".join(str(value) for one in labels.classes for value in one.values)
        values = f"value {unknown}" if len(unknown) == 1 else f"values {unknown[:10]}"
        raise UserError(f"{what} holds the {values}, but the classes are {known}.")
    return list(files)


def reference_files(scan: Scan, labels: LabelScheme, info: DatasetInfo, axes: Sequence[int]) -> list[np.ndarray]:
    """Returns the first rater's label files, with their axes in this order."""
    files = checked_files([raters[0] for raters in scan.labels], labels, info, f"The label of {scan.case.name}")
    return [file.transpose(axes) for file in files]


def all_scores(prediction: HasMasks, reference: ReferenceLabels) -> list[Row]:
    """Returns a row of metrics.csv for each class."""
    return [
        {"label": one.name, "label_value": one.written, **_scores(*reference.pair(prediction, index), reference)}
        for index, one in enumerate(reference.labels.classes)
    ]


def dice_scores(prediction: HasMasks, reference: ReferenceLabels) -> list[Row]:
    """Returns a row with only Dice for each class."""
    classes = enumerate(reference.labels.classes)
    return [{"label": one.name, "dice": dice(*reference.pair(prediction, index))} for index, one in classes]


def mean_dice(results: Results) -> dict[str, float]:
    """Returns each class's mean Dice over the cases, and the mean of those."""
    columns = zip(*(rows for _, rows in results), strict=True)
    means = {f"dice_{rows[0]['label']}": defined_mean([row["dice"] for row in rows]) for rows in columns}
    return {"dice": defined_mean(list(means.values())), **(means if len(means) > 1 else {})}


def worst_class(prediction: HasMasks, reference: ReferenceLabels, rows: Rows) -> Glance:
    """Ranks a case by its mean Dice, and shows its class with the lowest."""
    scores = [row["dice"] for row in rows]
    index, mean = int(np.argmin(np.nan_to_num(scores, nan=np.inf))), defined_mean(scores)
    worst = f"; shown: {rows[index]['label']}, {shown(scores[index])}" if len(rows) > 1 else ""
    caption = f"Dice {shown(mean)}{worst}"
    return Glance(mean, caption, lambda: error_panels(*reference.pair(prediction, index), reference.backdrop))


def headline_metrics(rows: Rows, first: Case) -> list[str]:
    """Returns the scores that a report begins with: also ISIC's for photographs, and the rates for lesions."""
    names, usual = {row["label"] for row in rows}, ["dice", "hd95", "surface_dice"]
    if len(names) == 1 and is_picture(first.images[0]) and len(read_scan(replace(first, labels=()), 64).image) == 3:
        return [*usual, "thresholded_jaccard"]
    objects = (np.median([row["reference_lesions"] for row in rows if row["label"] == name]) for name in names)
    are_scattered = all(map(says_nothing, names)) and min(objects) >= LEAST_SCATTERED_OBJECTS
    are_lesions = are_scattered or any(map(LESION_NAME.search, names))
    return [*usual, "lesion_detection_rate", "lesion_false_discovery_rate"] if are_lesions else usual


def _scores(predicted: np.ndarray, true: np.ndarray, reference: ReferenceLabels) -> Row:
    empty = {(False, False): "both", (True, False): "reference", (False, True): "prediction", (True, True): ""}
    grid, settings = reference.grid, reference.settings
    overlap = overlap_scores(predicted, true, grid.voxel_volume)
    return {
        **{name if grid.unit == "mm" else name.replace("mm3", grid.unit): one for name, one in overlap.items()},
        **surface_scores(predicted, true, grid.spacing, settings.tolerance_mm, grid.directions),
        **lesion_scores(predicted, true, settings.lesion_overlap),
        "empty": empty[bool(predicted.any()), bool(true.any())],
        "unit": grid.unit,
    }
