"""What the training labels show of each class's size, parts and place, and how a prediction departs from that."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logit

from tachyvox.errors import UserError
from tachyvox.meanings import LESION_NAME
from tachyvox.records import Fraction, Index, NonNegative
from tachyvox.tasks.segmentation.findings import Findings

REGULAR_PRESENCE, REGULAR_SPREAD = 0.75, 2.0  # an organ's, unlike a lesion's; the spread is a factor in size
MOST_WANDERING = 1.5  # the deviation of an organ's place, in those of its own extent
MOST_SCATTER = 0.5  # beyond it a class is many objects, such as cells, whose sum follows the field of view
LEAST_SAMPLES = 20  # fewer say nothing of size
MOST_SHORTFALL = 3.0
TWIN_DISTANCE, TWIN_FACTOR, SYMMETRIC_SHARE = 0.33, 1.5, 0.8  # in its extent; in size; of all classes' volume
LAYOUT_CLASSES, LAYOUT_CASES = 8, 48
LAYOUT_FLOORS = (0.15, 0.08, 0.08)  # of the deviations of centre, extent and skewness
TURNS = [
    (list(order), signs) for order in itertools.permutations(range(3)) for signs in itertools.product((1, -1), repeat=3)
]


@dataclass(frozen=True)
class Seen:
    """One of a run's own cases."""

    labelled: Findings  # for scribbles, the prediction's
    is_known: np.ndarray  # for each class, whether the label says anything of it
    predicted: Findings  # before the clean-up
    kept: Findings
    dice: np.ndarray  # for each class; NaN where there is none


@dataclass(frozen=True)
class ClassNorm:
    """One class in the training labels."""

    presence: Fraction  # among the cases that know it
    smallest: NonNegative  # 0 where a small size is no sign of a mistake
    largest: NonNegative  # likewise
    scatter: Fraction
    confidence: Fraction  # the network's usual one
    usual: NonNegative = 0.0  # its median size; 0 where that says nothing

    @staticmethod
    def of(cases: Sequence[Seen], index: int, name: str) -> "ClassNorm":
        """Returns the norm of the class with this index and name."""
        known = [case.labelled for case in cases if case.is_known[index]]
        found = [case.predicted.confidence[index] for case in cases if case.predicted.is_found[index]]
        confidence = float(np.median(found or [0.5]))
        if not (having := [one for one in known if one.is_found[index]]):
            return ClassNorm(0, 0, 0, 1, confidence)
        logs, presence = np.log([one.sizes[index] for one in having]), len(having) / len(known)
        scatter = float(np.mean([one.scatter[index] for one in having]))
        if scatter > MOST_SCATTER or np.median([one.samples[index] for one in having]) < LEAST_SAMPLES:
            return ClassNorm(presence, 0, 0, 1, confidence)
        low, below, usual, above, high = np.exp(np.percentile(logs, [1, 16, 50, 84, 99])).tolist()
        spread = math.sqrt(above / below)
        is_lesion = LESION_NAME.search(name) or (len(cases[0].dice) == 1 and _wanders(having, index))
        if presence >= REGULAR_PRESENCE and spread < REGULAR_SPREAD and not is_lesion:
            return ClassNorm(presence, low, high, scatter, confidence, usual)
        return ClassNorm(presence, 0, high * spread, scatter, confidence, usual)


@dataclass(frozen=True)
class Departures:
    """How far each class of a prediction lies from its norm."""

    unsure: np.ndarray  # in logits of the confidence; negative where it is surer than usual
    smallness: np.ndarray  # in logarithms of the size; likewise negative where it is larger
    excess: np.ndarray  # beyond the range of sizes, as is the shortfall; both are 0 within it
    shortfall: np.ndarray
    scatter: np.ndarray
    turned: float  # how much better all classes would lie if mirrored or turned, as a log-likelihood


@dataclass(frozen=True)
class Anatomy:
    """The norms of all classes, and how the largest organs lay in some training cases."""

    classes: tuple[ClassNorm, ...]
    placed: tuple[Index, ...] = ()  # those organs
    layouts: tuple[tuple[float, ...], ...] = ()  # for each case, their `Findings.moments`, free of shift and scale
    is_symmetric: bool = False  # mirrored, the classes look the same, and some change places

    def __post_init__(self) -> None:
        is_whole = all(len(one) == 9 * len(self.placed) for one in self.layouts)
        if not is_whole or max(self.placed, default=0) >= len(self.classes):
            raise UserError("The calibration's layouts do not fit its classes.")

    @staticmethod
    def of(cases: Sequence[Seen], names: Sequence[str]) -> "Anatomy":
        """Returns the norms in these cases."""
        norms = [ClassNorm.of(cases, index, name) for index, name in enumerate(names)]
        organs = sorted((index for index, norm in enumerate(norms) if norm.smallest), key=lambda i: -norms[i].largest)
        placed = sorted(organs[:LAYOUT_CLASSES]) if len(organs) > 1 else []
        # Where a label lacks an organ that nobody looked for, the prediction stands in.
        moments = (np.where(case.is_known[:, None, None], case.labelled.moments, case.kept.moments) for case in cases)
        whole = [own[placed] for own in moments if placed and np.isfinite(own[placed]).all()]
        layouts = tuple(tuple(_layout(own).round(3).ravel().tolist()) for own in whole[:LAYOUT_CASES])
        return Anatomy(tuple(norms), tuple(placed), layouts, _is_symmetric(cases, norms))

    @property
    def are_organs(self) -> np.ndarray:
        """Marks the classes that a scan of the right kind nearly always has, and at a similar size."""
        return self._each("smallest") > 0

    def departures(self, findings: Findings, with_layout: bool = True) -> Departures:
        """Returns how a prediction differs from the norms. A lesion that was not found is no departure."""
        smallest, largest, sizes = self._each("smallest"), self._each("largest"), findings.sizes
        unsure = sureness(self._each("confidence")) - sureness(findings.confidence)
        usual = self._each("usual")
        ratio = np.divide(usual, sizes, out=np.ones(len(sizes)), where=usual * sizes > 0)
        return Departures(
            unsure=unsure * (findings.is_found | self.are_organs),
            smallness=np.log(ratio).clip(-1, 1),
            excess=np.log(np.maximum(sizes / np.where(largest > 0, largest, np.inf), 1)),
            shortfall=np.log(np.maximum(smallest / np.maximum(sizes, 1e-30), 1)).clip(max=MOST_SHORTFALL),
            scatter=(findings.scatter - self._each("scatter")).clip(0),
            turned=self._turned(findings.moments[list(self.placed)]) if with_layout else 0.0,
        )

    def _each(self, name: str) -> np.ndarray:
        return np.array([getattr(norm, name) for norm in self.classes])

    def _turned(self, moments: np.ndarray) -> float:
        """Holds each of the 48 ways to store a scan's axes against the two most similar training cases."""
        if len(self.layouts) < 3 or (is_found := np.isfinite(moments[:, 0, 0])).sum() < 2:
            return 0.0
        known, scale = (one[..., is_found, :] for one in self._known_layouts)
        known[:, 0] -= known[:, 0].mean(axis=1, keepdims=True)
        layout = _layout(moments[is_found]).astype(np.float32)
        turns = np.stack(
            [layout[..., order] * np.array([signs, (1, 1, 1), signs], np.int8)[:, None] for order, signs in TURNS]
        )
        misfits = 2 * np.log1p(np.square((turns[:, None] - known) / (2 * scale))).sum(axis=(2, 3, 4))  # heavy tails
        nearest = np.sort(misfits, axis=1)[:, :2].mean(axis=1)
        return float(max(0, nearest[0] - nearest[1:].min()))

    @cached_property
    def _known_layouts(self) -> tuple[np.ndarray, np.ndarray]:
        known = np.array(self.layouts, np.float32).reshape(len(self.layouts), 3, -1, 3)
        return known, np.hypot(deviation_of(known), np.array(LAYOUT_FLOORS, np.float32)[:, None, None])


def sureness(confidence: np.ndarray) -> np.ndarray:
    """Returns the logit of a confidence, within bounds that a saturated network cannot leave."""
    return np.asarray(logit(confidence.clip(0.05, 0.998)))


def _is_symmetric(cases: Sequence[Seen], norms: Sequence[ClassNorm]) -> bool:
    organs = [index for index, norm in enumerate(norms) if norm.smallest]
    whole = [case.kept.moments[organs] for case in cases if case.kept.is_found[organs].all()]
    if len(organs) < 2 or not whole:
        return False
    centres, extents, _ = np.median(list(map(_layout, whole)), axis=0)
    sizes = np.array([norms[index].usual for index in organs])
    centres -= np.average(centres, axis=0, weights=sizes)
    distances = np.linalg.norm(centres[:, None] * (-1, 1, 1) - centres, axis=2)
    are_twins = distances < TWIN_DISTANCE * np.linalg.norm(np.exp(extents), axis=1)[:, None]
    are_twins &= np.abs(np.log(sizes[:, None] / sizes)) < math.log(TWIN_FACTOR)
    has_twin = are_twins.any(axis=1)
    return bool(np.average(has_twin, weights=sizes) >= SYMMETRIC_SHARE and (has_twin & ~are_twins.diagonal()).any())


def _wanders(cases: Sequence[Findings], index: int) -> bool:
    centres, deviations, _ = np.stack([case.moments[index] for case in cases], axis=1)
    return bool(np.linalg.norm(deviation_of(centres)) > MOST_WANDERING * np.linalg.norm(np.median(deviations, axis=0)))


def deviation_of(values: np.ndarray) -> np.ndarray:
    """Returns the standard deviation along the first axis, from the median, so that outliers hardly count."""
    return np.asarray(1.48 * np.median(np.abs(values - np.median(values, axis=0)), axis=0))


def _layout(moments: np.ndarray) -> np.ndarray:
    centres, deviations, skewness = moments.swapaxes(0, 1)
    size = np.sqrt(np.square(deviations).mean())
    return np.stack([(centres - centres.mean(axis=0)) / size, np.log(deviations / size), skewness])
