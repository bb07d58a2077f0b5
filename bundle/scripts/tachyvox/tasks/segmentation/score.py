"""Scores segmentations on each scan's own grid, whether a model makes them now or files hold them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tachyvox.case import Case
from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.engine.procedure import DeviceNetwork, Procedure, Results
from tachyvox.errors import UserError, counted
from tachyvox.metrics.lesions import lesion_scores
from tachyvox.metrics.overlap import overlap_scores
from tachyvox.metrics.surface import surface_scores
from tachyvox.report.scores import ScoreSheet, sheet_of_means
from tachyvox.scans.reading import VoxelGrid, as_fractions, distinct_values
from tachyvox.tasks.base import Assignment
from tachyvox.tasks.segmentation.label_choice import check_names
from tachyvox.tasks.segmentation.labels import Labels
from tachyvox.tasks.segmentation.native import Masks
from tachyvox.tasks.segmentation.pictures import Backdrop, CaseErrors
from tachyvox.tasks.segmentation.segmenter import Segmenter

SUMMARISED = (
    *("dice", "jaccard", "thresholded_jaccard", "precision", "recall", "volume_difference", "hd95", "surface_dice"),
    *("lesion_detection_rate", "lesion_false_discovery_rate"),
)
LISTED = ("dice", "jaccard", "precision", "recall", "hd95", "surface_dice")  # for each case, in the report


class Scoring(Procedure):
    """Where a class has several raters, the first is the reference."""

    title = "Evaluation"

    def __init__(self, labels: Labels, assignment: Assignment) -> None:
        self.labels, self.settings = labels, assignment.settings
        self.items = [Item(case) for case in assignment.cohort.cases]
        info = assignment.cohort.info
        assignment.group.on_rank_zero(lambda: check_names(labels, info))
        self._ignore = labels.ignore if info.ignore is None else info.ignore

    def checked(self, files: Sequence[np.ndarray], what: str) -> list[np.ndarray]:
        expected = len(self.labels.classes) if self.labels.file_per_class else 1
        if len(files) != expected:
            raise UserError(f"{what} comes in {counted(len(files), 'file')}, but the model's classes need {expected}.")
        files = list(map(as_fractions, files)) if self.labels.are_masks else files
        if files[0].dtype.kind == "f":
            if not self.labels.are_masks:
                raise UserError(f"{what} holds fractions, which cannot stand for several classes.")
        elif unknown := self.labels.unknown(set(distinct_values(files[0])) - {self._ignore}):
            known = ", ".join(str(value) for one in self.labels.classes for value in one.values)
            raise UserError(f"{what} holds the value(s) {unknown[:10]}, but the classes are {known}.")
        return list(files)

    def rows(
        self,
        errors: CaseErrors,
        predicted: Callable[[int], np.ndarray],
        files: list[np.ndarray],
        grid: VoxelGrid,
    ) -> list[dict[str, Any]]:
        counted = None if self._ignore is None else files[0] != self._ignore
        rows = []
        for index, reference in enumerate(self.labels.hard_planes(files)):
            found, true = (plane if counted is None else plane & counted for plane in (predicted(index), reference))
            one = self.labels.classes[index]
            rows.append({"label": one.name, "label_value": one.written, **self.scores(found, true, grid)})
            errors.add(one.name, rows[-1]["dice"], found, true)
        errors.offer(self.notes)
        return rows

    def scores(self, predicted: np.ndarray, reference: np.ndarray, grid: VoxelGrid) -> dict[str, Any]:
        empty = {(False, False): "both", (True, False): "reference", (False, True): "prediction", (True, True): ""}
        overlap = overlap_scores(predicted, reference, grid.voxel_volume)
        return {
            **{name if grid.unit == "mm" else name.replace("mm3", grid.unit): one for name, one in overlap.items()},
            **surface_scores(predicted, reference, grid.spacing, self.settings.tolerance_mm, grid.directions),
            **lesion_scores(predicted, reference, self.settings.lesion_overlap),
            "empty": empty[bool(predicted.any()), bool(reference.any())],
            "unit": grid.unit,
        }

    def score_sheet(self, results: Results, group_by: Sequence[str] | None) -> ScoreSheet:
        return sheet_of_means([(item.case, rows) for item, rows in results], SUMMARISED, group_by, LISTED)


class ModelScoring(Scoring):
    surveyed = False  # if so, what is odd about the files has been said

    def __init__(self, segmenter: Segmenter, assignment: Assignment) -> None:
        super().__init__(segmenter.labels, assignment)
        self._segmenter = segmenter

    def load(self, item: Item) -> Preprocessed:
        case: Case = item.case
        scan = self._segmenter.read(case, aloud=not self.surveyed)
        files = self.checked([raters[0] for raters in scan.labels], f"The label of {case.name}")
        entry = self._segmenter.prepare(scan, case)
        backdrop = Backdrop.prepared(entry, scan)
        return Preprocessed(entry.arrays, {**entry.meta, "reference": files, "backdrop": backdrop})

    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> tuple[Masks, dict[str, Any]]:
        return self._segmenter.predict(entry, model).masks, entry.meta

    def finish(self, item: Item, prediction: tuple[Masks, dict[str, Any]], is_padding: bool) -> list[dict[str, Any]]:
        geometry, files = prediction[1]["geometry"], prediction[1]["reference"]
        masks = self._segmenter.cleaned(prediction[0], geometry)
        errors = CaseErrors(item.case.name, prediction[1]["backdrop"])
        return self.rows(errors, masks.plane, [file.transpose(geometry.axes) for file in files], geometry.grid)
