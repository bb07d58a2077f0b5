"""Dice on whole validation volumes: after each epoch on the prepared grid, and at the end on their own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.engine.procedure import DeviceNetwork, Procedure, Results, Review
from tachyvox.metrics.bootstrap import defined_mean
from tachyvox.metrics.overlap import dice
from tachyvox.report.scores import reviewed
from tachyvox.scans.reading import VoxelGrid
from tachyvox.tasks.segmentation.native import Masks, Prediction
from tachyvox.tasks.segmentation.pictures import Backdrop, CaseErrors
from tachyvox.tasks.segmentation.plan import SegmentationPlan
from tachyvox.tasks.segmentation.predict import View, probabilities
from tachyvox.tasks.segmentation.preprocess import Preprocess
from tachyvox.tasks.segmentation.score import ModelScoring


class MeanDice(Procedure):
    """Sums up a validation whose results are a row for each class, with its `label` and `dice`."""

    def conclude(self, results: Results) -> dict[str, Any]:
        """Returns each class's mean over the cases, and the mean of those."""
        columns = zip(*(rows for _, rows in results), strict=True)
        means = {f"dice_{rows[0]['label']}": defined_mean([row["dice"] for row in rows]) for rows in columns}
        return {"dice": defined_mean(list(means.values())), **(means if len(means) > 1 else {})} if means else {}

    def review(self, results: Results, conclusion: Mapping[str, Any]) -> Review:
        return Review(*reviewed([(item.case, rows) for item, rows in results], ["dice"]))


class Validation(MeanDice):
    title = "Validation"

    def __init__(self, recipe: SegmentationPlan, threshold: float | None, items: Sequence[Item]) -> None:
        self.recipe, self._threshold, self.items = recipe, threshold, items

    def load(self, item: Item) -> Preprocessed:
        return Preprocess.of(self.recipe)(item)

    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> tuple[Masks, Preprocessed]:
        image = entry.arrays["image"]
        shape = image.shape[1:]
        slabs = probabilities(image, self.recipe, model, [View()])
        box = [slice(0, size) for size in shape]
        prediction = Prediction.empty(self.recipe.labels, shape).fill(slabs, shape[0], box, self._threshold)
        return prediction.masks, entry

    def finish(self, item: Item, prediction: tuple[Masks, Preprocessed], is_padding: bool) -> list[dict[str, Any]]:
        masks, entry = prediction
        labels, label = self.recipe.labels, entry.arrays["label"][0]
        counted = label[0] != labels.out_channels if labels.exclusive else label[0] >= 0
        errors = CaseErrors(item.case.name, Backdrop.of_training(entry.arrays["image"], self.recipe, item.stats))
        for index, one in enumerate(labels.classes):
            found, true = (
                masks.plane(index) & counted,
                label[0] == index + 1 if labels.exclusive else label[index] >= 0.5,
            )
            errors.add(one.name, dice(found, true), found, true)
        errors.offer(self.notes)
        return [{"label": one.name, "dice": score} for one, score in zip(labels.classes, errors.scores, strict=True)]


class NativeValidation(MeanDice, ModelScoring):
    """An evaluation that gives only Dice, and writes nothing."""

    title, surveyed = "Final validation", True

    def scores(self, predicted: np.ndarray, reference: np.ndarray, grid: VoxelGrid) -> dict[str, Any]:
        return {"dice": dice(predicted, reference)}
