"""The ranges of the training scans' traits, and whether another scan lies far outside them."""

from collections.abc import Iterable, Mapping, Sequence

Ranges = Mapping[str, Sequence[float]]  # a trait's lowest and highest

LOW, HIGH, COILS = "low intensity", "high intensity", "coils"
MARGIN = 1.5  # a factor; augmentation teaches about this much
INTENSITY_MARGIN = 3.0
CLEARLY_NEGATIVE = 0.2  # of the span of intensities; interpolation leaves less than this below 0


def trait_ranges(scans: Iterable[Mapping[str, float | Sequence[float]]]) -> dict[str, tuple[float, ...]]:
    """Of scans' traits, or of several models' ranges."""
    values: dict[str, list[float]] = {}
    for traits in scans:
        for name, value in traits.items():
            values.setdefault(name, []).extend(value if isinstance(value, Sequence) else [value])
    return {name: (_rounded(min(own)), _rounded(max(own))) for name, own in sorted(values.items()) if own}


def oddities(ranges: Ranges, traits: Mapping[str, float]) -> list[str]:
    """A phrase for each trait that is unlike training. A trait that only one side has says nothing."""
    return [
        f"{name} is {value:.4g}, but was {range_in_words(ranges[name])} in training"
        for name, value in traits.items()
        if name in ranges and not _is_usual(name, traits, ranges)
    ]


def range_in_words(ends: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{end:.4g}" for end in ends))


def _is_usual(name: str, traits: Mapping[str, float], ranges: Ranges) -> bool:
    value, (low, high) = traits[name], ranges[name]
    if name == LOW:
        return HIGH not in traits or HIGH not in ranges or _sign_is_usual(traits, ranges)
    if (
        name == HIGH and low > 0
    ):  # a scale that varied in training is arbitrary, as MRI's is, and may vary as much again
        margin = max(INTENSITY_MARGIN, high / low)
        return low / margin <= value <= high * margin
    if name == HIGH or low <= 0:
        span = INTENSITY_MARGIN * (high - min(low, *ranges.get(LOW, ()), 0))
        return low - span <= value <= high + span
    margin = 1 if name == COILS else MARGIN
    return low / margin <= value <= high * margin


def _sign_is_usual(traits: Mapping[str, float], ranges: Ranges) -> bool:
    """The darkest values tell Hounsfield units or z-scores from magnitudes; padding moves them too much to say more."""
    if ranges[LOW][0] >= 0:
        return traits[LOW] >= -CLEARLY_NEGATIVE * (traits[HIGH] - traits[LOW])
    return traits[LOW] < 0 or ranges[LOW][1] >= -CLEARLY_NEGATIVE * (ranges[HIGH][0] - ranges[LOW][1])


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
