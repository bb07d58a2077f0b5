"""Estimates a prediction's Dice without a reference: a logistic curve for each class, fitted on validation cases."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit

from tachyvox.errors import UserError
from tachyvox.records import Fraction, NonNegative
from tachyvox.tasks.segmentation.anatomy import Anatomy, Departures, Seen, sureness
from tachyvox.tasks.segmentation.findings import Findings

# What each departure costs, in logits of Dice. Validation cases seldom show a bad failure, so the fit starts from
# these and is held near them.
USUAL_WEIGHTS = (1.6, 0.25, 1.5, 0.7, 1.0, 0.1)  # unsure, smallness, excess, shortfall, scatter, turned
WEIGHT_LEEWAY, CLASS_LEEWAY = 0.25, 0.7  # as a share of each weight; in logits, about all classes' common level
EVEN_SURENESS = 1.35  # the logit of a confidence at which Dice is about a half
NOVELTY_WEIGHT = 0.3  # not fitted: the validation cases' novelty is about 0
DICE_NOISE = 0.05
TURNED_FROM, TURNED_UP_TO = 5.0, 20.0


@dataclass(frozen=True)
class DiceCurves:
    """Each class's Dice from its departures."""

    levels: tuple[float, ...]  # for each class, the logit of its Dice without any
    missed: tuple[Fraction, ...]  # for each class, how often it is there although it was not found
    weights: tuple[NonNegative, ...] = USUAL_WEIGHTS

    def __post_init__(self) -> None:
        if len(self.levels) != len(self.missed) or len(self.weights) != len(USUAL_WEIGHTS):
            raise UserError("The calibration's curves have lists of the wrong lengths.")

    @staticmethod
    def fitted(anatomy: Anatomy, cases: Sequence[Seen]) -> "DiceCurves":
        """Returns the curves for these validation cases; without any, those that the confidence alone suggests."""
        guesses = unfitted_logits(np.array([norm.confidence for norm in anatomy.classes]))
        empty = [~case.kept.is_found & case.is_known for case in cases]
        overlooked = sum(own & case.labelled.is_found for own, case in zip(empty, cases, strict=True))
        missed = tuple(((overlooked + np.array([one.presence for one in anatomy.classes])) / (sum(empty) + 1)).tolist())
        if not cases or not (used := np.array([case.kept.is_found & np.isfinite(case.dice) for case in cases])).any():
            return DiceCurves(tuple(guesses.tolist()), missed)
        terms = np.array([_terms(anatomy.departures(case.kept)) for case in cases])[used]
        dice, classes, usual = np.array([case.dice for case in cases])[used], used.nonzero()[1], np.array(USUAL_WEIGHTS)

        def residuals(values: np.ndarray) -> np.ndarray:
            (common,), factors, own = np.split(values, [1, 1 + len(usual)])
            errors = (expit((guesses + common + own)[classes] - terms @ (usual * np.exp(factors))) - dice) / DICE_NOISE
            robust = errors / (1 + np.square(errors) / 4) ** 0.25  # a wrong label must not drag the curve down
            return np.concatenate([robust, factors / WEIGHT_LEEWAY, own / CLASS_LEEWAY, [common / 3]])

        (common,), factors, own = np.split(
            least_squares(residuals, np.zeros(1 + len(usual) + len(guesses))).x, [1, 1 + len(usual)]
        )
        return DiceCurves(tuple((guesses + common + own).tolist()), missed, tuple((usual * np.exp(factors)).tolist()))

    def mean(self, findings: Findings, departures: Departures, novelty: float = 0.0) -> float:
        """Returns the mean over the classes that are found or there. A rightly empty prediction counts as 1."""
        found, missed = findings.is_found, np.array(self.missed)
        if not found.any():
            return float(np.prod(1 - missed))
        each = expit(self.levels - _terms(departures) @ self.weights - NOVELTY_WEIGHT * max(novelty, -1))
        return float(each[found].sum() / (found.sum() + missed[~found].sum()))


def unfitted_logits(confidence: np.ndarray) -> np.ndarray:
    """Returns the logit of the Dice that a confidence usually stands for."""
    return USUAL_WEIGHTS[0] * (sureness(confidence) - EVEN_SURENESS)


def _terms(off: Departures) -> np.ndarray:
    turned = np.full_like(off.unsure, np.clip(off.turned, TURNED_FROM, TURNED_UP_TO) - TURNED_FROM)
    return np.stack([off.unsure, off.smallness, off.excess, off.shortfall, off.scatter, turned], axis=1)
