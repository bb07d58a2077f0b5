"""Judges a classifier's answers, and the labels that it contradicts, by calibrated probabilities."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tachyvox.errors import counted
from tachyvox.metrics.calibration import calibration_error, fitted_temperature, probability_of, tempered
from tachyvox.metrics.classification import Outcomes, joined
from tachyvox.quality.calibration import Signs
from tachyvox.quality.verdicts import Doubt, Quality
from tachyvox.records import Positive
from tachyvox.report.scores import Rows
from tachyvox.tasks.base import UNFAMILIAR, Glance
from tachyvox.tasks.classification.predict import CONFIDENCE, Classified
from tachyvox.tasks.classification.score import TrueClasses, answer

LOW_CONFIDENCE = 0.75
LEAST_DOUBT = 0.75
FAR_BEYOND = math.log(1.5)  # the farthest of the run's own scans and their copies


@dataclass(frozen=True)
class Tempering:
    """A classifier's own part of the calibration."""

    temperature: Positive
    validation_cases: int
    error_before: float  # on those
    error_after: float

    @staticmethod
    def fitted(rows: Rows) -> "Tempering":
        """Returns the calibration on the validation cases' rows."""
        outcomes = Outcomes.of_rows(rows)
        temperature = fitted_temperature(outcomes.probabilities, outcomes.true, outcomes.multi_label)
        both = (tempered(outcomes.probabilities, one, outcomes.multi_label) for one in (1, temperature))
        errors = (
            calibration_error(probability_of(own, outcomes.predicted, outcomes.multi_label), outcomes.correct)
            for own in both
        )
        return Tempering(temperature, len(rows), *errors)

    def in_words(self) -> str:
        """Says what the temperature does for the validation cases."""
        return (
            f"a temperature of {self.temperature:.2f} takes the calibration error from {self.error_before:.3f} to "
            f"{self.error_after:.3f} on the {counted(self.validation_cases, 'case')} that it was fitted to"
        )


def judge(prediction: Classified, signs: Signs) -> Quality:
    """Ranks an answer by the probability that it is right."""
    classes, multi_label, chosen = prediction.decision.classes, prediction.decision.multi_label, prediction.chosen
    row = prediction.probabilities if prediction.calibrated is None else prediction.calibrated
    rank, figures = float(probability_of(row, chosen, multi_label)), {CONFIDENCE: prediction.confidence}
    if signs.novelty is not None and signs.novelty > signs.farthest + FAR_BEYOND:
        return Quality(rank - 1, figures, (UNFAMILIAR,), is_unusual=True)
    rivals = np.argsort(np.abs(row - 0.5) if multi_label else -row, kind="stable")[: 1 if multi_label else 2]
    torn = answer(classes, np.isin(np.arange(len(row)), rivals), row)
    return Quality(rank, figures, (f"the network is unsure: {torn}",) if rank < LOW_CONFIDENCE else ())


def doubt(prediction: Classified, reference: TrueClasses, rows: Rows) -> Glance | None:
    """Offers every mistake's picture. Which of them are listed is for `doubts` to say."""
    outcome = Outcomes.of_rows(rows)
    if outcome.correct[0] or np.isnan(outcome.probabilities).any():
        return None
    return Glance(-float(_contradiction(outcome.probabilities, outcome)[0]), "", reference.panels)


def doubts(rows: Rows, each: Mapping[str, Doubt]) -> dict[str, Doubt]:
    """Returns the confident mistakes. The rows are of unseen cases, so the probabilities are calibrated on them."""
    outcomes = Outcomes.of_rows(rows)
    if not each or np.isnan(outcomes.probabilities).any():
        return {}
    multi_label, classes = outcomes.multi_label, outcomes.classes
    scaled = tempered(
        outcomes.probabilities, fitted_temperature(outcomes.probabilities, outcomes.true, multi_label), multi_label
    )
    amounts, given = _contradiction(scaled, outcomes), joined(outcomes.true, classes)
    return {
        row["case"]: Doubt(
            round(float(amount), 4), f"it says {label or 'none'}, but the model {answer(classes, chosen, own)}"
        )
        for row, amount, label, chosen, own in zip(rows, amounts, given, outcomes.predicted, scaled, strict=True)
        if row["case"] in each and amount >= LEAST_DOUBT
    }


def _contradiction(probabilities: np.ndarray, outcomes: Outcomes) -> np.ndarray:
    """Returns for each case the probability of the likeliest single claim against its label."""
    against = np.where(outcomes.true, (1 - probabilities) * outcomes.multi_label, probabilities)
    return np.asarray(against.max(axis=1))
