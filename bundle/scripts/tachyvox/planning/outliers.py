"""Describes the spread of a dataset's traits, and finds the cases that stand far from the rest."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from tachyvox.planning.survey import Findings

FENCE_IQRS = 3  # Tukey's "far out"
LEAST_FACTOR = 1.5
LEAST_CASES = 5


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


def _by_trait(findings: Mapping[str, Findings]) -> dict[str, dict[str, float]]:
    traits: dict[str, dict[str, float]] = defaultdict(dict)
    for name, found in findings.items():
        for trait, value in found.traits.items():
            traits[trait][name] = value
    return traits
