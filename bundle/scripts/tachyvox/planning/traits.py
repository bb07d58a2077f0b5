"""The ranges of the training scans' traits, and whether another scan lies far outside them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tachyvox.case import CaseStats
from tachyvox.errors import UserError, listing

Ranges = Mapping[str, Sequence[float]]  # a trait's lowest and highest

LOW, HIGH, COILS = "low intensity", "high intensity", "coils"
MARGIN = 1.5  # a factor; augmentation teaches about this much
INTENSITY_MARGIN = 3.0
CLEARLY_NEGATIVE = 0.2  # of the span of intensities; interpolation leaves less than this below 0

FENCE_IQRS = 3  # Tukey's "far out"
LEAST_FACTOR = 1.5
LEAST_CASES = 5
WRONG_FACTORS = (8, 4)  # along one axis, or along each of two
WRONG_FACTOR_OF_PICTURES = 20  # micrographs of one study differ in magnification
WRONG_DEVIATIONS = 5


def trait_ranges(scans: Iterable[Mapping[str, float | Sequence[float]]]) -> dict[str, tuple[float, ...]]:
    """Returns each trait's lowest and highest, over scans' traits or over several models' ranges."""
    values: dict[str, list[float]] = {}
    for traits in scans:
        for name, value in traits.items():
            values.setdefault(name, []).extend(value if isinstance(value, Sequence) else [value])
    return {name: (_rounded(min(own)), _rounded(max(own))) for name, own in sorted(values.items()) if own}


def oddities(ranges: Ranges, traits: Mapping[str, float]) -> list[str]:
    """Returns a phrase for each trait that is unlike training. A trait that only one side has says nothing."""
    return [
        f"{name} is {value:.4g}, but was {range_in_words(ranges[name])} in training"
        for name, value in traits.items()
        if name in ranges and not _is_usual(name, traits, ranges)
    ]


def range_in_words(ends: Sequence[float]) -> str:
    """Returns "1 to 2", or one number where the ends are alike."""
    return " to ".join(dict.fromkeys(f"{end:.4g}" for end in ends))


def middle_spacing(ranges: Ranges) -> list[float]:
    """Returns the middle of the training volumes' spacings, in RAS order; 1 where it is not known."""
    ends = (ranges.get(f"spacing ({name})", (1.0,)) for name in ("left–right", "back–front", "foot–head"))
    return [sum(own) / len(own) for own in ends]


def _is_usual(name: str, traits: Mapping[str, float], ranges: Ranges) -> bool:
    value, (low, high) = traits[name], ranges[name]
    if name == LOW:
        return HIGH not in traits or HIGH not in ranges or _sign_is_usual(traits, ranges)
    # A scale that varied in training is arbitrary, as MRI's is, and may vary as much again.
    if name == HIGH and low > 0:
        margin = max(INTENSITY_MARGIN, high / low)
        return low / margin <= value <= high * margin
    if name == HIGH or low <= 0:
        span = INTENSITY_MARGIN * (high - min(low, *ranges.get(LOW, ()), 0))
        return low - span <= value <= high + span
    margin = 1 if name == COILS else MARGIN
    return low / margin <= value <= high * margin


def _sign_is_usual(traits: Mapping[str, float], ranges: Ranges) -> bool:
    """Returns whether the darkest values are negative or not as in training. Padding moves them too much for more."""
    if ranges[LOW][0] >= 0:
        return traits[LOW] >= -CLEARLY_NEGATIVE * (traits[HIGH] - traits[LOW])
    return traits[LOW] < 0 or ranges[LOW][1] >= -CLEARLY_NEGATIVE * (ranges[HIGH][0] - ranges[LOW][1])


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def trait_table(stats: Mapping[str, CaseStats]) -> list[dict[str, Any]]:
    """Returns a row for each trait, with its lowest, median and highest value over the cases."""
    rows = []
    for trait, values in _by_trait(stats).items():
        lowest, median, highest = np.percentile([*values.values()], [0, 50, 100]).tolist()
        rows.append({"trait": trait, "lowest": lowest, "median": median, "highest": highest})
    return rows


def outliers(stats: Mapping[str, CaseStats]) -> dict[str, list[str]]:
    """Returns what is odd about each case. Traits are compared as ratios, so those that reach zero are passed over."""
    reasons = defaultdict(list)
    for trait, values in _by_trait(stats).items():
        if len(values) < LEAST_CASES or min(values.values()) <= 0:
            continue
        low, median, high = np.percentile([*values.values()], [25, 50, 75])
        factor = max(LEAST_FACTOR, (high / low) ** FENCE_IQRS)
        for name, value in values.items():
            if not low / factor <= value <= high * factor:
                reasons[name].append(f"{trait} is {value:.4g}, where the median is {median:.4g}")
    return dict(sorted(reasons.items()))


def refuse_wrong_spacings(stats: Mapping[str, CaseStats]) -> None:
    """Refuses the scans whose spacing and size are both many times the others', as with a wrong unit."""
    traits, factors = _by_trait(stats), defaultdict(list)
    for trait, spacings in traits.items():
        if trait.startswith("spacing"):
            far = [_far_factors(own) for own in (spacings, traits[trait.replace("spacing", "size")])]
            for name in far[0].keys() & far[1].keys():
                if (far[0][name] > 1) == (far[1][name] > 1):
                    factors[name].append((min(max(one[name], 1 / one[name]) for one in far), trait))
    lines = []
    for name, own in sorted(factors.items()):
        own.sort(reverse=True)
        limits = (WRONG_FACTOR_OF_PICTURES,) if "spacing (width)" in stats[name].traits else WRONG_FACTORS
        if any(factor >= limit for (factor, _), limit in zip(own, limits, strict=False)):
            trait = own[0][1]
            median = np.median([*traits[trait].values()])
            lines.append(f"{name}: {trait} is {traits[trait][name]:.4g}, where the median is {median:.4g}")
    if lines:
        heading = "By their headers, these scans are many times larger or smaller than the others. Mend their spacing:"
        raise UserError(listing(heading, lines))


def _far_factors(values: Mapping[str, float]) -> dict[str, float]:
    """Returns each value over the median, for those that lie far outside the others' spread."""
    logs = np.log([*values.values()])
    logs -= np.median(logs)
    far = np.abs(logs) > WRONG_DEVIATIONS * np.median(np.abs(logs))
    return {name: float(np.exp(log)) for name, log, is_far in zip(values, logs, far, strict=True) if is_far}


def _by_trait(stats: Mapping[str, CaseStats]) -> dict[str, dict[str, float]]:
    traits: dict[str, dict[str, float]] = defaultdict(dict)
    for name, case in stats.items():
        for trait, value in case.traits.items():
            traits[trait][name] = value
    return traits
