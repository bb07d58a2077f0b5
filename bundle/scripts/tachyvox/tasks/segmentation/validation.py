"""Dice on whole validation volumes, on the prepared grid."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tachyvox.data.entries import Entry, Item
from tachyvox.engine.procedure import Model, Procedure, Results
from tachyvox.metrics.overlap import dice
from tachyvox.tasks.segmentation.masks import Masks
from tachyvox.tasks.segmentation.native import Prediction
from tachyvox.tasks.segmentation.predictor import View, probabilities
from tachyvox.tasks.segmentation.preparation import Preparation
from tachyvox.tasks.segmentation.recipe import Recipe


class Validation(Procedure):
    title = "Validation"

    def __init__(self, recipe: Recipe, items: Sequence[Item]) -> None:
        self.recipe, self.items = recipe, items

    def load(self, item: Item) -> Entry:
        return Preparation.of(self.recipe)(item)

    def predict(self, entry: Entry, model: Model) -> tuple[Masks, np.ndarray]:
        image = entry.arrays["image"]
        shape = image.shape[1:]
        slabs = probabilities(image, self.recipe, model, [View()])
        prediction = Prediction.empty(self.recipe.labels, shape).fill(slabs, shape[0], [slice(0, n) for n in shape])
        return prediction.masks, entry.arrays["label"][0]

    def finish(self, item: Item, prediction: tuple[Masks, np.ndarray], is_padding: bool) -> list[float]:
        masks, label = prediction
        labels = self.recipe.labels
        counted = label[0] != labels.out_channels if labels.exclusive else label[0] >= 0
        return [
            dice(masks.plane(index) & counted, label[0] == index + 1 if labels.exclusive else label[index] >= 0.5)
            for index in range(len(labels.classes))
        ]

    def conclude(self, results: Results) -> dict[str, Any]:
        if not results:
            return {}
        means = [_mean(column) for column in zip(*(scores for _, scores in results), strict=True)]
        by_class = {f"dice_{one.name}": mean for one, mean in zip(self.recipe.labels.classes, means, strict=True)}
        return {"dice": _mean(means), **(by_class if len(means) > 1 else {})}


def _mean(values: Sequence[float]) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return sum(defined) / len(defined) if defined else math.nan
