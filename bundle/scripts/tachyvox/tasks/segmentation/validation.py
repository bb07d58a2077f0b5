"""Dice on whole validation volumes, on the prepared grid."""

from collections.abc import Mapping, Sequence
from typing import Any

from tachyvox.data.entries import Entry, Item
from tachyvox.engine.procedure import Model, Procedure, Results, Review
from tachyvox.metrics.bootstrap import defined_mean
from tachyvox.metrics.overlap import dice
from tachyvox.report.scores import reviewed
from tachyvox.tasks.segmentation.masks import Masks
from tachyvox.tasks.segmentation.native import Prediction
from tachyvox.tasks.segmentation.pictures import Backdrop, CaseErrors
from tachyvox.tasks.segmentation.predictor import View, probabilities
from tachyvox.tasks.segmentation.preparation import Preparation
from tachyvox.tasks.segmentation.recipe import Recipe


class Validation(Procedure):
    title = "Validation"

    def __init__(self, recipe: Recipe, threshold: float | None, items: Sequence[Item]) -> None:
        self.recipe, self._threshold, self.items = recipe, threshold, items

    def load(self, item: Item) -> Entry:
        return Preparation.of(self.recipe)(item)

    def predict(self, entry: Entry, model: Model) -> tuple[Masks, Entry]:
        image = entry.arrays["image"]
        shape = image.shape[1:]
        slabs = probabilities(image, self.recipe, model, [View()])
        box = [slice(0, size) for size in shape]
        prediction = Prediction.empty(self.recipe.labels, shape).fill(slabs, shape[0], box, self._threshold)
        return prediction.masks, entry

    def finish(self, item: Item, prediction: tuple[Masks, Entry], is_padding: bool) -> list[float]:
        masks, entry = prediction
        labels, label = self.recipe.labels, entry.arrays["label"][0]
        counted = label[0] != labels.out_channels if labels.exclusive else label[0] >= 0
        errors = CaseErrors(item.case.name, Backdrop.of_training(entry.arrays["image"], self.recipe, item.findings))
        for index, one in enumerate(labels.classes):
            found, true = (
                masks.plane(index) & counted,
                label[0] == index + 1 if labels.exclusive else label[index] >= 0.5,
            )
            errors.add(one.name, dice(found, true), found, true)
        errors.offer(self.notes)
        return errors.scores

    def conclude(self, results: Results) -> dict[str, Any]:
        if not results:
            return {}
        means = [defined_mean(column) for column in zip(*(scores for _, scores in results), strict=True)]
        by_class = {f"dice_{one.name}": mean for one, mean in zip(self.recipe.labels.classes, means, strict=True)}
        return {"dice": defined_mean(means), **(by_class if len(means) > 1 else {})}

    def review(self, results: Results, conclusion: Mapping[str, Any]) -> Review:
        names = [one.name for one in self.recipe.labels.classes]
        scored = [
            (item.case, [{"label": name, "dice": score} for name, score in zip(names, scores, strict=True)])
            for item, scores in results
        ]
        return Review(*reviewed(scored, ["dice"]))
