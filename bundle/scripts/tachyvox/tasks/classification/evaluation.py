"""Scores classes, whether a model predicts them now or a table holds them."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from tachyvox.case import Case, Collection
from tachyvox.data.entries import Entry, Item
from tachyvox.engine.procedure import Model, Procedure, Results
from tachyvox.errors import UserError, listing
from tachyvox.metrics.classification import Outcomes, membership
from tachyvox.tasks.classification.classifier import Classifier
from tachyvox.tasks.classification.prediction_table import read_predictions
from tachyvox.tasks.classification.recipe import Recipe
from tachyvox.tasks.classification.scoring import write_scores
from tachyvox.tasks.protocol import Assignment

logger = logging.getLogger(__name__)


class ModelScoring(Procedure):
    title = "Evaluation"

    def __init__(self, classifier: Classifier, assignment: Assignment) -> None:
        self._classifier, self._settings = classifier, assignment.settings
        self.items = [Item(case) for case in assignment.collection.cases]
        self._scored = assignment.group.by_lead(lambda: self._scored_classes(assignment.collection))

    def load(self, item: Item) -> Entry:
        return self._classifier.load(item.case)

    def predict(self, entry: Entry, model: Model) -> np.ndarray:
        return self._classifier.predict(entry, model)

    def finish(self, item: Item, prediction: np.ndarray, is_padding: bool) -> np.ndarray:
        return prediction

    def conclude(self, results: Results) -> dict[str, Any]:
        decide, cases = self._classifier.decide, [item.case for item, _ in results]
        classes, table = tuple(decide.classes[index] for index in self._scored), np.array([row for _, row in results])
        true = membership([case.classes for case in cases], classes)
        outcomes = Outcomes(classes, decide.multi_label, true, decide(table)[:, self._scored], table[:, self._scored])
        return write_scores(cases, outcomes, self._settings)

    def _scored_classes(self, collection: Collection) -> list[int]:
        """Where a case may have several classes, one that the dataset does not mention is unknown, not absent."""
        classes, multi_label = self._classifier.decide.classes, self._classifier.decide.multi_label
        require_classes(collection.cases, classes, multi_label)
        mentioned = membership([collection.declared.classes], classes)[0] | (not multi_label)
        if not mentioned.any():
            raise UserError(f"The dataset has none of the model's classes: {', '.join(classes)}.")
        if left_out := [name for name, known in zip(classes, mentioned, strict=True) if not known]:
            logger.warning(
                "The dataset says nothing of these classes, so they are not scored: %s.", ", ".join(left_out)
            )
        return np.flatnonzero(mentioned).tolist()


class TableScoring(Procedure):
    """The table is read at once, so there are no items."""

    title = "Evaluation"

    def __init__(self, assignment: Assignment, recipe: Recipe | None) -> None:
        self._cases: Sequence[Case] = assignment.collection.cases
        self._settings, self.items = assignment.settings, []
        multi_label = assignment.collection.declared.multi_label or bool(recipe and recipe.multi_label)
        self._outcomes = assignment.group.by_lead(
            lambda: read_predictions(assignment.collection, multi_label, assignment.settings)
        )

    def load(self, item: Item) -> Entry:
        return Entry({})

    def predict(self, entry: Entry, model: Model) -> None:
        return None

    def finish(self, item: Item, prediction: None, is_padding: bool) -> None:
        return None

    def conclude(self, results: Results) -> dict[str, Any]:
        return write_scores(self._cases, self._outcomes, self._settings)


def require_classes(cases: Sequence[Case], classes: Sequence[str], multi_label: bool) -> None:
    """Refuses cases that a model of these classes could never get right."""
    known = {name.lower() for name in classes}
    unknown = {one: case.name for case in cases for one in case.classes if one.lower() not in known}
    if unknown:
        heading = f"The model's classes are {', '.join(classes)}, but the data also has:"
        raise UserError(listing(heading, (f"{name} (such as {case})" for name, case in sorted(unknown.items()))))
    odd = [f"{case.name}: {', '.join(case.classes) or 'none'}" for case in cases if len(case.classes) != 1]
    if odd and not multi_label:
        raise UserError(listing("The model gives each case one class, but these have another number:", odd))
