"""Holds a scan's header and intensities against those of the training scans, before any network runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from nibabel.orientations import ornt2axcodes

from tachyvox.planning.channels import AIR_HU, LEAST_FAT_HU
from tachyvox.planning.fingerprint import COILS, HIGH, LOW, Ranges, range_in_words
from tachyvox.scans.normalization import Channel, percentiles
from tachyvox.scans.reading import Scan
from tachyvox.voxels import bounding_box

MARGIN = 1.5  # a factor; augmentation teaches about this much
INTENSITY_MARGIN = 3.0
CLEARLY_NEGATIVE = 0.2  # of the span of intensities; interpolation leaves less than this below 0

# Each pair is a factor in size and one in spacing, which no other scanner or field of view explains together.
TOO_LARGE, TOO_SMALL = ((2.0, 4.0), (3.0, 2.5)), ((3.5, 3.5),)
MOST_TIMES_THE_LARGEST = 3.0  # along most axes, whatever the spacing
ALIKE = 0.02  # lengths that differ by less than this share
BRIGHTEST_HU = (-200, 3100)  # a CT's 99th percentile
SAMPLED_SIDE = 24


@dataclass(frozen=True)
class Scale:
    """How a scan's header differs from those of the training scans. The figures are logarithms."""

    size: float = 0.0  # beside their usual size, as a mean over the axes
    spacing: float = 0.0  # beyond the range of their spacings, likewise
    coarser: float = 0.0  # that, along most axes
    is_familiar: bool = True  # the spacing lies within that range along every axis
    is_cut: bool = False  # it is shorter than any of them along some axis

    @staticmethod
    def of(ranges: Ranges, traits: Mapping[str, float]) -> "Scale":
        """Returns the scan's. Only axes that have a spacing on both sides count."""
        if not (axes := _axes(ranges, traits)):
            return Scale()
        sizes = [math.log(traits[f"size {axis}"]) - np.log(ranges[f"size {axis}"]).mean() for axis in axes]
        steps = [(traits[f"spacing {axis}"], ranges[f"spacing {axis}"]) for axis in axes]
        beyond = np.log([step / min(max(step, low), high) for step, (low, high) in steps])
        is_cut = any(traits[f"size {axis}"] < (1 - ALIKE) * ranges[f"size {axis}"][0] for axis in axes)
        is_familiar = bool(np.abs(beyond).max() <= ALIKE)
        return Scale(float(np.mean(sizes)), float(beyond.mean()), float(np.median(beyond)), is_familiar, is_cut)

    @property
    def rescaled(self) -> float:
        """How far size and spacing are off together, as a wrong unit makes them."""
        return min(abs(self.size), abs(self.spacing)) if self.size * self.spacing > 0 else 0.0


def wrong_scale(ranges: Ranges, traits: Mapping[str, float], scan: Scan) -> list[str]:
    """Says why a scan cannot be of the training scans' kind, by its size. Nothing for pictures: they vary too much."""
    if scan.picture or not scan.in_mm or len(axes := _axes(ranges, traits)) < 3:
        return []
    scale, largest = Scale.of(ranges, traits), [ranges[f"size {axis}"][1] for axis in axes]
    sizes = " × ".join(f"{traits[f'size {axis}']:.3g}" for axis in axes)
    usual = " × ".join(f"{math.sqrt(math.prod(ranges[f'size {axis}'])):.3g}" for axis in axes)
    reason = f"by its header it measures {sizes} mm, but the training scans about {usual} mm"
    factors = np.exp([scale.size, scale.spacing])
    if any((factors >= pair).all() for pair in TOO_LARGE) or any((1 / factors >= pair).all() for pair in TOO_SMALL):
        return [reason]

    def is_too_large(shape: Sequence[int]) -> bool:
        return bool(np.median(np.multiply(shape, scan.spacing_mm) / largest) > MOST_TIMES_THE_LARGEST)

    return [reason] if is_too_large(scan.shape) and is_too_large(_shape_without_padding(scan.image[0])) else []


def are_ct(scan: Scan) -> list[bool | None]:
    """Returns for each channel whether it is a CT in Hounsfield units. None where no air shows, but fat may."""
    steps = tuple(slice(None, None, max(1, size // SAMPLED_SIDE)) for size in scan.image.shape[1:])

    def is_ct(channel: np.ndarray) -> bool | None:
        low, high = percentiles(channel[steps], 1, 99)
        if AIR_HU[0] <= low <= AIR_HU[1] and BRIGHTEST_HU[0] <= high <= BRIGHTEST_HU[1]:
            return True
        return None if low < LEAST_FAT_HU or channel.min() < LEAST_FAT_HU else False

    return list(map(is_ct, scan.image))


def common_modality(scans: Sequence[Sequence[bool | None]], planned: Sequence[Channel]) -> tuple[bool | None, ...]:
    """Returns what `are_ct` said of all the training scans; None where they differ, or the plan contradicts them."""
    said = [set(own) | ({True} if channel.is_ct else set()) for channel, *own in zip(planned, *scans, strict=False)]
    return tuple(own.pop() if len(own) == 1 else None for own in said) if scans else ()


def wrong_modality(trained: Sequence[bool | None], scan: Scan) -> list[str]:
    """Says which channels are CT where training's were not, or the reverse."""
    if scan.picture or len(trained) != len(scan.image):
        return []
    reasons = []
    for index, pair in enumerate(zip(trained, are_ct(scan), strict=True)):
        it = f"channel {index}" if len(trained) > 1 else "it"
        if pair == (True, False):
            lowest = scan.image[index].min()
            reasons.append(f"{it} is no CT in Hounsfield units, as in training: its lowest value is {lowest:.4g}")
        elif pair == (False, True):
            reasons.append(f"{it} has the values of a CT, which the model was not trained on")
    return reasons


def axis_codes(scan: Scan) -> str:
    """Returns where the file's axes point, such as LPS; nothing for a picture."""
    return "" if scan.picture else "".join(ornt2axcodes(np.array(scan.orientation)))


def are_mirrored(codes: str, trained: str) -> bool:
    """Returns whether two files' axes differ in left and right alone."""
    return codes != trained and codes == trained.translate(str.maketrans("LR", "RL"))


def oddities(ranges: Ranges, traits: Mapping[str, float]) -> list[str]:
    """Returns a phrase for each trait that is unlike training. A trait that only one side has says nothing."""
    return [
        f"{name} is {value:.4g}, but was {range_in_words(ranges[name])} in training"
        for name, value in traits.items()
        if name in ranges and not _is_usual(name, traits, ranges)
    ]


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


def _axes(ranges: Ranges, traits: Mapping[str, float]) -> list[str]:
    axes = (name.removeprefix("spacing ") for name in traits if name.startswith("spacing "))
    return [axis for axis in axes if all(min(ranges.get(f"{kind} {axis}", [0])) > 0 for kind in ("size", "spacing"))]


def _shape_without_padding(channel: np.ndarray) -> list[int]:
    return [axis.stop - axis.start for axis in bounding_box(channel != channel[0, 0, 0])]
