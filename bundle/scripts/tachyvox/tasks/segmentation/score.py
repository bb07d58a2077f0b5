"""Scores a segmentation against its reference. Where a class has several raters, the first is the reference."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from tachyvox.case import Case, DatasetInfo, Item, Preprocessed
from tachyvox.engine.evaluator import Results
from tachyvox.errors import UserError, counted
from tachyvox.formats.images import is_picture
from tachyvox.meanings import LESION_NAME, says_nothing
from tachyvox.metrics.bootstrap import defined_mean
from tachyvox.metrics.lesions import lesion_scores
from tachyvox.metrics.overlap import dice, overlap_scores
from tachyvox.metrics.surface import surface_scores
from tachyvox.report.page import score_name, shown
from tachyvox.report.scores import HIGHER, LOWER, NEITHER, NOT_LABELLED, Row, Rows, Scoreboard
from tachyvox.scans.labels import as_fractions
from tachyvox.scans.reading import Scan, VoxelGrid, read_scan
from tachyvox.settings import Settings
from tachyvox.tasks.base import Glance
from tachyvox.tasks.segmentation.pictures import Backdrop, error_panels
from tachyvox.tasks.segmentation.plan import LabelScheme, SegmentationPlan
from tachyvox.tasks.segmentation.scribbles import is_scribbled
from tachyvox.voxels import distinct_values

AGREEMENT = "agreement"  # with scribbles: Dice's formula on the marked voxels alone, which flatters a model
METRICS = {
    **dict.fromkeys(("dice", "jaccard", "thresholded_jaccard", "precision", "recall"), HIGHER),
    "volume_difference": NEITHER,
    "hd95": LOWER,
    "surface_dice": HIGHER,
    "lesion_detection_rate": HIGHER,
    "lesion_false_discovery_rate": LOWER,
    AGREEMENT: HIGHER,
}
SCOREBOARD = Scoreboard(
    METRICS,
    listed=("dice", "jaccard", "precision", "recall", "hd95", "surface_dice", AGREEMENT),
    reference_columns=("reference_mm3", "reference_voxels"),
)
LEAST_SCATTERED_OBJECTS = 3
UNLEARNED_DICE = 0.05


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
    unknown: Sequence[bool]  # for each class, whether nobody labelled it in this case
    is_scribbled: bool
    grid: VoxelGrid
    backdrop: Backdrop
    settings: Settings

    @staticmethod
    def of_files(
        labels: LabelScheme, files: Sequence[np.ndarray], case: Case, info: DatasetInfo, *rest: Any
    ) -> "ReferenceLabels":
        """Returns the reference in a case's label files. `rest` is the grid, the backdrop and the settings."""
        ignore = ignored_value(labels, info)
        scored = None if ignore is None else files[0] != ignore
        gaps = labels.unknown_classes(files, case), is_scribbled(files[0], ignore)
        return ReferenceLabels(labels, partial(labels.mask, files), scored, *gaps, *rest)

    @staticmethod
    def of_cached(recipe: SegmentationPlan, item: Item, case: Preprocessed, settings: Settings) -> "ReferenceLabels":
        """Returns the reference on the plan's grid, as the cache holds it."""
        labels, label = recipe.labels, case.arrays["label"][0]
        return ReferenceLabels(
            labels,
            lambda index: label[0] == index + 1 if labels.exclusive else label[index] >= 0.5,
            None
            if labels.ignore is None
            else (label[0] >= 0) & (label[0] < labels.out_channels + (not labels.exclusive)),
            case.meta["unknown"],
            case.meta["is_scribbled"],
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
    files = list(map(as_fractions, files)) if labels.are_masks else files
    layers = (file for file in files if not labels.file_per_class and file.dtype.kind != "f")
    values = {value for layer in layers for value in distinct_values(layer)}
    if files[0].dtype.kind == "f":
        if not labels.are_masks:
            raise UserError(f"{what} holds fractions, which cannot stand for several classes.")
    elif unknown := labels.unknown(values - {ignored_value(labels, info)}):
        known = ", ".join(str(value) for one in labels.classes for value in one.values)
        odd = f"value {unknown}" if len(unknown) == 1 else f"values {unknown[:10]}"
        raise UserError(f"{what} holds the {odd}, but the classes are {known}.")
    return list(files)


def reference_files(scan: Scan, labels: LabelScheme, info: DatasetInfo, axes: Sequence[int]) -> list[np.ndarray]:
    """Returns the first rater's label files, with their axes in this order."""
    what, count = f"The label of {scan.case.name}", len(scan.case.labels)
    if count != (expected := len(labels.classes) if labels.file_per_class else 1):
        raise UserError(f"{what} comes in {counted(count, 'file')}, but the model's classes need {expected}.")
    files = checked_files([raters[0] for raters in scan.labels], labels, info, what)
    return [file.transpose(axes) for file in files]


def all_scores(prediction: HasMasks, reference: ReferenceLabels) -> list[Row]:
    """Returns a row of metrics.csv for each class."""
    rows = _rows(prediction, reference, partial(_scores, reference=reference))
    return [
        {"label": one.name, "label_value": one.written, **row}
        for one, row in zip(reference.labels.classes, rows, strict=True)
    ]


def dice_scores(prediction: HasMasks, reference: ReferenceLabels) -> list[Row]:
    """Returns a row with only Dice for each class."""
    return _rows(prediction, reference, lambda *masks: {"dice": dice(*masks)})


def _rows(
    prediction: HasMasks, reference: ReferenceLabels, scores: Callable[[np.ndarray, np.ndarray], Row]
) -> list[Row]:
    """Scores each class that the reference knows. Scribbles show no size and no border, so they give only agreement."""

    def row(index: int) -> Row:
        if reference.unknown[index]:
            return {_key(reference): math.nan, "empty": NOT_LABELLED}
        masks = reference.pair(prediction, index)
        return {AGREEMENT: dice(*masks)} if reference.is_scribbled else scores(*masks)

    return [{"label": one.name, **row(index)} for index, one in enumerate(reference.labels.classes)]


def _key(reference: ReferenceLabels) -> str:
    return AGREEMENT if reference.is_scribbled else "dice"


def mean_dice(results: Results) -> dict[str, float]:
    """Returns each class's mean Dice over the cases, and the mean of those; likewise the agreement with scribbles."""
    figures: dict[str, float] = {}
    for metric in ("dice", AGREEMENT):
        columns = zip(*(rows for _, rows in results if metric in rows[0]), strict=True)
        if means := {f"{metric}_{own[0]['label']}": defined_mean([row[metric] for row in own]) for own in columns}:
            figures |= {metric: defined_mean(list(means.values())), **(means if len(means) > 1 else {})}
    return figures


def shortcomings(scores: Mapping[str, float | None], names: Sequence[str]) -> list[str]:
    """Says what a run's validation scores cannot show, and which classes they show not to have been learned."""
    if "dice" not in scores:
        return [
            "The validation cases have only scribbles, so this run has no Dice. Its agreement counts the marked "
            "voxels alone, and flatters the model. To know how good it is, evaluate it on a few full labels."
        ]
    each, notes = {name: scores.get(f"dice_{name}" if len(names) > 1 else "dice") for name in names}, []
    if unscored := [name for name, dice in each.items() if dice is None]:
        notes.append(f"No validation case has a label for {', '.join(unscored)}, which the score therefore leaves out.")
    if missed := [name for name, dice in each.items() if dice is not None and dice < UNLEARNED_DICE]:
        notes.append(
            f"The model has not learned {len(missed)} of {counted(len(each), 'class', 'classes')}, with a validation "
            f"Dice under {UNLEARNED_DICE}: {', '.join(missed)}. A longer run usually helps, or a finer --spacing for "
            "thin ones. If not, look at their labels with: tachyvox check DATA --output_dir LOOK"
        )
    return notes


def worst_class(prediction: HasMasks, reference: ReferenceLabels, rows: Rows) -> Glance | None:
    """Ranks a case by its mean Dice, and shows its class with the lowest."""
    if all(reference.unknown):
        return None
    scores = [row[_key(reference)] for row in rows]
    index = int(np.argmin(np.where(reference.unknown, np.inf, np.nan_to_num(scores, nan=2))))
    worst = f"; shown: {rows[index]['label']}, {shown(scores[index])}" if len(rows) > 1 else ""
    caption = f"{score_name(_key(reference))} {shown(mean := defined_mean(scores))}{worst}"
    return Glance(mean, caption, lambda: error_panels(*reference.pair(prediction, index), reference.backdrop))


def headline_metrics(rows: Rows, first: Case) -> list[str]:
    """Returns the scores that a report begins with: also ISIC's for photographs, and the rates for lesions."""
    if not (rows := [row for row in rows if "hd95" in row]):
        return [AGREEMENT]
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
