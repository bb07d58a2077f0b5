"""Describes the spread of a dataset's traits, and finds the cases that stand far from the rest."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from tachyvox.errors import UserError, listing
from tachyvox.planning.survey import Findings

FENCE_IQRS = 3  # Tukey's "far out"
LEAST_FACTOR = 1.5
LEAST_CASES = 5
WRONG_FACTORS = (8, 4)  # along one axis, or along each of two
WRONG_FACTOR_OF_PICTURES = 20  # micrographs of one study differ in magnification
WRONG_DEVIATIONS = 5


def trait_table(findings: Mapping[str, Findings]) -> list[dict[str, Any]]:
    return [
        {
            "trait": trait,
            **dict(
                zip(
                    ("lowest", "median", "highest"),
                    np.percentile([*values.values()], [0, 50, 100]).tolist(),
                    strict=True,
                )
            ),
        }
        for trait, values in _by_trait(findings).items()
    ]


def outliers(findings: Mapping[str, Findings]) -> dict[str, list[str]]:
    """By case, what is odd about it. Traits are compared as ratios, so those that reach zero are passed over."""
    reasons = defaultdict(list)
    for trait, values in _by_trait(findings).items():
        if len(values) < LEAST_CASES or min(values.values()) <= 0:
            continue
        low, median, high = np.percentile([*values.values()], [25, 50, 75])
        factor = max(LEAST_FACTOR, (high / low) ** FENCE_IQRS)
        for name, value in values.items():
            if not low / factor <= value <= high * factor:
                reasons[name].append(f"{trait} is {value:.4g}, where the median is {median:.4g}")
    return dict(sorted(reasons.items()))


def refuse_wrong_spacings(findings: Mapping[str, Findings]) -> None:
    """Refuses the scans whose spacing and size are both many times the others', as with a wrong unit."""
    traits, factors = _by_trait(findings), defaultdict(list)
    for trait, spacings in traits.items():
        if trait.startswith("spacing"):
            far = [_far_factors(own) for own in (spacings, traits[trait.replace("spacing", "size")])]
            for name in far[0].keys() & far[1].keys():
                if (far[0][name] > 1) == (far[1][name] > 1):
                    factors[name].append((min(max(one[name], 1 / one[name]) for one in far), trait))
    lines = []
    for name, own in sorted(factors.items()):
        own.sort(reverse=True)
        limits = (WRONG_FACTOR_OF_PICTURES,) if "spacing (width)" in findings[name].traits else WRONG_FACTORS
        if any(factor >= limit for (factor, _), limit in zip(own, limits, strict=False)):
            values = traits[own[0][1]]
            lines.append(
                f"{name}: {own[0][1]} is {values[name]:.4g}, where the median is {np.median([*values.values()]):.4g}"
            )
    if lines:
        heading = "By their headers, these scans are many times larger or smaller than the others. Mend their spacing:"
        raise UserError(listing(heading, lines))


def _far_factors(values: Mapping[str, float]) -> dict[str, float]:
    """Returns each value over the median, for those that lie far outside the others' spread."""
    logs = np.log([*values.values()])
    logs -= np.median(logs)
    far = np.abs(logs) > WRONG_DEVIATIONS * np.median(np.abs(logs))
    return {name: float(np.exp(log)) for name, log, is_far in zip(values, logs, far, strict=True) if is_far}


def _by_trait(findings: Mapping[str, Findings]) -> dict[str, dict[str, float]]:
    traits: dict[str, dict[str, float]] = defaultdict(dict)
    for name, found in findings.items():
        for trait, value in found.traits.items():
            traits[trait][name] = value
    return traits
