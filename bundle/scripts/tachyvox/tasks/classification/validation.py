"""Scores the validation cases as they were prepared."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tachyvox.data.entries import Entry, Item
from tachyvox.engine.procedure import Model, Procedure, Results
from tachyvox.metrics.classification import Outcomes, membership
from tachyvox.tasks.classification.classifier import Decision, probabilities
from tachyvox.tasks.classification.preparation import Preparation
from tachyvox.tasks.classification.recipe import Recipe

# Balanced accuracy itself can reach 1 in the first epoch by luck, and no later model could then beat it.
KEY_SCORE = "soft_balanced_accuracy"


class Validation(Procedure):
    title = "Validation"

    def __init__(self, recipe: Recipe, decide: Decision, items: Sequence[Item]) -> None:
        self.recipe, self.decide, self.items = recipe, decide, items

    def load(self, item: Item) -> Entry:
        return Preparation.of(self.recipe)(item)

    def predict(self, entry: Entry, model: Model) -> np.ndarray:
        return probabilities(entry.arrays["image"], self.recipe, model)

    def finish(self, item: Item, prediction: np.ndarray, is_padding: bool) -> np.ndarray:
        return prediction

    def conclude(self, results: Results) -> dict[str, Any]:
        if not results:
            return {}
        classes, table = self.recipe.classes, np.array([row for _, row in results])
        true = membership([item.case.classes for item, _ in results], classes)
        outcomes = Outcomes(classes, self.recipe.multi_label, true, self.decide(table), table)
        return {
            KEY_SCORE: outcomes.soft_balanced_accuracy(),
            **{name: float(value) for name, value in outcomes.scores().items()},
            "loss": float(outcomes.log_loss.mean()),
        }
