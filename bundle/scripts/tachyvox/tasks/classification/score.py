"""Scores classes: in validation, of a trained model, or from a table."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tachyvox.case import Case, Cohort
from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.engine.procedure import DeviceNetwork, Procedure, Results, Review
from tachyvox.errors import UserError, listing
from tachyvox.metrics.classification import Outcomes, membership
from tachyvox.report.pictures import Example, Panel
from tachyvox.report.scores import ScoreSheet
from tachyvox.scans.reading import read_scan
from tachyvox.scans.resampling import PREVIEW_SIDE
from tachyvox.tasks.base import Assignment
from tachyvox.tasks.classification.plan import ClassificationPlan
from tachyvox.tasks.classification.predict import Classifier, Decision, probabilities
from tachyvox.tasks.classification.prediction_files import read_predictions
from tachyvox.tasks.classification.preprocess import Preprocess
from tachyvox.tasks.classification.review import caption, merits, panels_of_prepared, panels_of_scan, review_of
from tachyvox.tasks.classification.scoring import case_rows, sheet_of_outcomes, summarise

logger = logging.getLogger(__name__)

# Balanced accuracy itself can reach 1 in the first epoch by luck, and no later model could then beat it.
KEY_METRIC = "soft_balanced_accuracy"

Prediction = tuple[np.ndarray, Callable[[], list[Panel]]]  # the probabilities, and what would show the case


class Scoring(Procedure):
    """Of a network's probabilities."""

    def __init__(self, decide: Decision, items: Sequence[Item], scored: Sequence[int]) -> None:
        self.decide, self.items, self._scored = decide, items, list(scored)

    def finish(self, item: Item, prediction: Prediction, is_padding: bool) -> np.ndarray:
        (row, panels), name = prediction, item.case.name
        outcome = self.outcomes([(item, row)])
        self.notes.offer(name, float(merits(outcome)[0]), lambda: Example(name, caption(outcome), panels()))
        return row

    def outcomes(self, results: Results) -> Outcomes:
        classes = tuple(self.decide.classes[index] for index in self._scored)
        true, table = membership([item.case.classes for item, _ in results], classes), np.array([r for _, r in results])
        predicted, table = self.decide(table)[:, self._scored], table[:, self._scored]
        return Outcomes(classes, self.decide.multi_label, true, predicted, table, self.decide.positive)

    def review(self, results: Results, conclusion: Mapping[str, Any]) -> Review | None:
        if not results:
            return None
        rows = case_rows([item.case for item, _ in results], self.outcomes(results))
        return review_of(rows, summarise(rows))


class Validation(Scoring):
    title = "Validation"

    def __init__(self, recipe: ClassificationPlan, decide: Decision, items: Sequence[Item]) -> None:
        super().__init__(decide, items, range(len(recipe.classes)))
        self.recipe = recipe

    def load(self, item: Item) -> Preprocessed:
        return Preprocess.of(self.recipe)(item)

    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> Prediction:
        image = entry.arrays["image"]
        return probabilities(image, self.recipe, model), partial(panels_of_prepared, image, self.recipe)

    def conclude(self, results: Results) -> dict[str, Any]:
        if not results:
            return {}
        outcomes = self.outcomes(results)
        scores = {name: float(value) for name, value in outcomes.scores().items()}
        return {KEY_METRIC: outcomes.soft_balanced_accuracy(), **scores, "log_loss": float(outcomes.log_loss.mean())}


class ModelScoring(Scoring):
    title = "Evaluation"

    def __init__(self, classifier: Classifier, assignment: Assignment) -> None:
        self._classifier, cohort = classifier, assignment.cohort
        scored = assignment.group.on_rank_zero(lambda: _scored_classes(classifier.decide, cohort))
        super().__init__(classifier.decide, [Item(case) for case in cohort.cases], scored)

    def load(self, item: Item) -> Preprocessed:
        return self._classifier.load(item.case)

    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> Prediction:
        return self._classifier.predict(entry, model), lambda: entry.meta["panels"]

    def score_sheet(self, results: Results, group_by: Sequence[str] | None) -> ScoreSheet:
        return sheet_of_outcomes([item.case for item, _ in results], self.outcomes(results), group_by)


class TableScoring(Procedure):
    """The table is read at once, so there are no items. Only the scans that the report shows are opened."""

    title = "Evaluation"

    def __init__(self, assignment: Assignment, recipe: ClassificationPlan | None) -> None:
        cohort, self._settings = assignment.cohort, assignment.settings
        self._cases, self.items = cohort.cases, []
        multi_label = cohort.info.multi_label or bool(recipe and recipe.multi_label)
        self._outcomes = assignment.group.on_rank_zero(lambda: read_predictions(cohort, multi_label, self._settings))

    def load(self, item: Item) -> Preprocessed:
        return Preprocessed({})

    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> None:
        return None

    def finish(self, item: Item, prediction: None, is_padding: bool) -> None:
        return None

    def conclude(self, results: Results) -> dict[str, Any]:
        scores = merits(self._outcomes)
        for index in np.argsort(scores, kind="stable")[: self.notes.room].tolist():
            self.notes.offer(self._cases[index].name, float(scores[index]), partial(self._example, index))
        return {}

    def score_sheet(self, results: Results, group_by: Sequence[str] | None) -> ScoreSheet:
        return sheet_of_outcomes(self._cases, self._outcomes, group_by)

    def _example(self, index: int) -> Example:
        case = self._cases[index]
        return Example(case.name, caption(self._outcomes.among([index])), panels_of_scan(read_scan(case, PREVIEW_SIDE)))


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


def _scored_classes(decide: Decision, cohort: Cohort) -> list[int]:
    """Where a case may have several classes, one that the dataset does not mention is unknown, not absent."""
    require_classes(cohort.cases, decide.classes, decide.multi_label)
    mentioned = membership([cohort.info.classes], decide.classes)[0] | (not decide.multi_label)
    if not mentioned.any():
        raise UserError(f"The dataset has none of the model's classes: {', '.join(decide.classes)}.")
    if left_out := [name for name, known in zip(decide.classes, mentioned, strict=True) if not known]:
        logger.warning("The dataset says nothing of these classes, so they are not scored: %s.", ", ".join(left_out))
    return np.flatnonzero(mentioned).tolist()
