"""Judges a segmentation without a reference: whether its scan is of the right kind, its expected Dice, and why."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from tachyvox.errors import UserError, counted
from tachyvox.quality.calibration import Signs
from tachyvox.quality.verdicts import Quality
from tachyvox.records import Count
from tachyvox.report.scores import Rows
from tachyvox.tasks.base import EMPTY, UNFAMILIAR
from tachyvox.tasks.segmentation.anatomy import Anatomy, ClassNorm, Departures, Seen, deviation_of
from tachyvox.tasks.segmentation.expected_dice import DiceCurves
from tachyvox.tasks.segmentation.findings import Findings
from tachyvox.tasks.segmentation.predict import Segmented
from tachyvox.tasks.segmentation.score import ReferenceLabels

EXPECTED_DICE = "expected_dice"
LEAST_DICE = 0.5  # on its own cases; a worse network finds nothing sensible in any scan
LEAST_DROP, DROP_IN_DEVIATIONS = 0.05, 2  # below the usual expected Dice, from where it is low
MOST_NAMED = 3
SIDES_FIRST = 100  # divides the rank
SIDES_UNSURE = (
    "its file has left and right the other way round than the training scans, and the anatomy cannot show whether "
    "its header is right about that"
)

# The evidence that a scan is of the wrong kind is a sum of log-odds.
WRONG_FROM, FEW_CASES = 5.5, 11.0  # the fewer cases a model knows, the stranger its own kind may look to it
NOVELTY, UNSURE, EXCESS, SHORTFALL, SCATTER, RESCALED, SPACING = 2.0, 2.6, 3.0, 3.2, 7.0, 6.0, 1.0
COARSER, COARSER_FROM = 5.0, math.log(2)
# Below this novelty a scan looks like a degraded copy, so the network's failure soon says nothing of its kind.
LEAST_NOVELTY, FAMILIARITY = 0.25, 40.0
FAR_BEYOND = math.log(2)  # the farthest of its own scans; for a model without organs to look for


@dataclass(frozen=True)
class Norms:
    """A segmentation's own part of the calibration."""

    anatomy: Anatomy
    curves: DiceCurves
    low: float  # an expected Dice under this needs a reason
    has_learned: bool  # well enough for its findings to tell a scan's kind
    cases: Count = 1  # that the norms are from
    validation_cases: int = 0  # that had a Dice; without any, the estimate only ranks
    mean_error: float = 0.0  # on those

    def __post_init__(self) -> None:
        if len(self.anatomy.classes) != len(self.curves.levels):
            raise UserError("The calibration's curves do not fit its classes.")

    @staticmethod
    def fitted(train: Sequence[Seen], validation: Sequence[Seen], names: Sequence[str]) -> "Norms":
        """Returns the norms of a run's cases."""
        anatomy = Anatomy.of([*train, *validation], names)
        scored = [case for case in validation if np.isfinite(case.dice).any()]
        curves = DiceCurves.fitted(anatomy, scored)
        expected = np.array([curves.mean(case.kept, anatomy.departures(case.kept)) for case in (*scored, *train)])
        middle = np.median(expected[: len(scored) or None])
        low = middle - max(LEAST_DROP, DROP_IN_DEVIATIONS * float(deviation_of(expected)))
        errors = [abs(own - np.nanmean(case.dice)) for own, case in zip(expected, scored, strict=False)]
        dice = [np.nanmean(case.dice) for case in (*train, *scored) if np.isfinite(case.dice).any()]
        has_learned = bool(np.median(dice or expected) >= LEAST_DICE)
        return Norms(
            anatomy, curves, float(low), has_learned, len(expected), len(scored), float(np.mean(errors or [0]))
        )

    @staticmethod
    def unknown(classes: int) -> "Norms":
        """Returns norms for a model that has none, which rank by the network's confidence alone."""
        anatomy = Anatomy((ClassNorm(1, 0, 0, 1, 0.9),) * classes)
        return Norms(anatomy, DiceCurves.fitted(anatomy, []), 0, False)

    def in_words(self) -> str:
        """Says how well the estimate fits the validation cases."""
        if not self.validation_cases:
            return "no validation case has a Dice, so predictions are ranked but get no expected Dice"
        cases = counted(self.validation_cases, "case")
        return f"the expected Dice is off by {self.mean_error:.3f} on the {cases} that it was fitted to"


def observe(prediction: Segmented, reference: ReferenceLabels, rows: Rows) -> Seen:
    """Returns the figures of one of a run's own cases."""
    sketch = prediction.sketch
    assert sketch is not None
    predicted, kept = prediction.findings
    labelled = kept if reference.is_scribbled else sketch.measured(lambda index: sketch.sampled(reference.plane(index)))
    return Seen(
        labelled, ~np.array(reference.unknown), predicted, kept, np.array([row.get("dice", math.nan) for row in rows])
    )


def judge(prediction: Segmented, members: Sequence[Norms], signs: Signs) -> Quality:
    """Returns the quality by the mean of the members' norms. The reasons are the first one's."""
    (predicted, kept), first = prediction.findings, members[0]
    departures = [norms.anatomy.departures(kept) for norms in members]
    novelty = signs.novelty or 0.0
    estimate = np.mean([norms.curves.mean(kept, own, novelty) for norms, own in zip(members, departures, strict=True)])
    odds = float(np.mean([wrong_kind_odds(norms, predicted, signs) for norms in members]))
    expected = 0.0 if signs.is_refused else float(estimate * expit(-odds))
    names = [one.name for one in prediction.volumes.masks.labels.classes]
    reasons = [UNFAMILIAR] if odds > 0 else []
    if not kept.is_found.any() and not prediction.volumes.masks.codes.any():
        reasons.append(EMPTY)
    elif odds > 0:
        reasons += _reasons(first, predicted, first.anatomy.departures(predicted), names)
    elif expected < np.mean([norms.low for norms in members]):
        reasons += list(_reasons(first, kept, departures[0], names)) or [UNFAMILIAR]
    figure = round(expected, 4) if all(norms.validation_cases for norms in members) else None
    if signs.is_stored_mirrored and first.anatomy.is_symmetric:  # most such files are right, so the figure stands
        return Quality(expected / SIDES_FIRST, {EXPECTED_DICE: figure}, (SIDES_UNSURE, *reasons), odds > 0)
    return Quality(expected, {EXPECTED_DICE: figure}, tuple(reasons), odds > 0)


def wrong_kind_odds(norms: Norms, predicted: Findings, signs: Signs) -> float:
    """Returns the log-odds that a scan is of another kind, from what the network saw and found in it."""
    if signs.novelty is None or not norms.has_learned:
        return -math.inf
    off, scale = norms.anatomy.departures(predicted, with_layout=False), signs.scale
    evidence = (
        NOVELTY * signs.novelty
        - FAMILIARITY * max(0, LEAST_NOVELTY - signs.novelty)
        + UNSURE * off.unsure.clip(0).mean()
        + EXCESS * off.excess.mean()
        + SHORTFALL * off.shortfall.mean() * (not (scale.is_familiar and scale.is_cut))
        + SCATTER * off.scatter.mean()
        + RESCALED * scale.rescaled
        + COARSER * max(0, scale.coarser - COARSER_FROM)
        + (-SPACING if scale.is_familiar else SPACING)
    )
    alone = -math.inf if norms.anatomy.are_organs.any() else FAMILIARITY * (signs.novelty - signs.farthest - FAR_BEYOND)
    return float(max(evidence - WRONG_FROM - FEW_CASES / math.sqrt(norms.cases), alone))


def _reasons(norms: Norms, findings: Findings, off: Departures, names: Sequence[str]) -> Iterator[str]:
    """Yields what lowers the estimate, with the few classes that each is worst for."""

    def worst(values: np.ndarray, least: float) -> list[int]:
        return [index for index in np.argsort(-values, kind="stable").tolist() if values[index] > least]

    def named(indices: Sequence[int], lead: str = ": ") -> str:
        more = f" and {len(indices) - MOST_NAMED} more" if len(indices) > MOST_NAMED else ""
        return lead + ", ".join(names[index] for index in indices[:MOST_NAMED]) + more if len(names) > 1 else ""

    found = findings.is_found
    if off.turned > 7:
        yield "the structures lie as if the scan were mirrored or turned, so check its header's orientation"
    if missing := worst(~found * np.array(norms.curves.missed), 0.2):
        yield f"not found{named(missing)}"
    if large := worst(off.excess, 0.15):
        yield f"up to {math.exp(off.excess.max()):.1f} times larger than in training{named(large)}"
    if small := worst(off.shortfall * found, 0.25):
        yield f"smaller than in training{named(small)}"
    if scattered := worst(off.scatter, 0.1):
        yield f"in more pieces than in training{named(scattered)}"
    if unsure := worst(off.unsure * found, min(0.2, max(0, 0.9 * (off.unsure * found).max()))):
        yield f"the network is less sure than usual{named(unsure, ' of ')}"
