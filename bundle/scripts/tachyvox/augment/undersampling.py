"""Draws the masks that choose which k-space columns are measured, equal to fastMRI's for the same generator state."""

from collections.abc import Callable, Sequence
from pathlib import PurePath

import numpy as np
from numpy.random import RandomState

from tachyvox.errors import UserError, suggestion


def _random(columns: int, acceleration: float, centre_lines: int, rng: RandomState) -> np.ndarray:
    return rng.uniform(size=columns) < (columns / acceleration - centre_lines) / (columns - centre_lines)


def _equispaced(columns: int, acceleration: float, centre_lines: int, rng: RandomState) -> np.ndarray:
    return np.arange(columns) % acceleration == rng.randint(int(acceleration))


def _equispaced_fraction(columns: int, acceleration: float, centre_lines: int, rng: RandomState) -> np.ndarray:
    """Returns lines spaced more widely than `equispaced`, to make up for the centre lines."""
    spacing = acceleration * (centre_lines - columns) / (centre_lines * acceleration - columns)
    return np.isin(np.arange(columns), np.arange(rng.randint(round(spacing)), columns - 1, spacing).round())


def _magic(columns: int, acceleration: float, centre_lines: int, rng: RandomState) -> np.ndarray:
    """Returns equispaced lines, with the two halves offset so that a line's mirror image is seldom measured too."""
    step = int(acceleration)
    offset = rng.randint(step)
    first_positive, first_negative = (offset + 2, offset - 1) if offset % 2 else (offset + 1, offset + 2)
    positive, negative = np.zeros((columns + 1) // 2, bool), np.zeros(columns // 2, bool)
    positive[first_positive::step] = True
    negative[first_negative::step] = True
    return np.concatenate([negative[::-1], positive])


def _magic_fraction(columns: int, acceleration: float, centre_lines: int, rng: RandomState) -> np.ndarray:
    return _magic(columns, round(columns / (round(columns / acceleration) - centre_lines)), centre_lines, rng)


_OUTER_LINES: dict[str, Callable[[int, float, int, RandomState], np.ndarray]] = {
    "random": _random,
    "equispaced": _equispaced,
    "equispaced_fraction": _equispaced_fraction,
    "magic": _magic,
    "magic_fraction": _magic_fraction,
}
MASK_TYPES = tuple(_OUTER_LINES)


def file_rng(file_name: str) -> RandomState:
    """Returns the generator of a file's mask outside training: seeded by its base name, extension included."""
    return RandomState([ord(character) for character in PurePath(file_name).name])


def draw_mask(
    columns: int, mask_type: str, accelerations: Sequence[float], center_fractions: Sequence[float], rng: RandomState
) -> tuple[np.ndarray, int]:
    """Picks one pair of acceleration and centre fraction. Returns a bool (columns,) mask and its centre line count.

    Every pair is checked on every call, so that one call shows whether the settings suit this width.
    """
    if mask_type not in MASK_TYPES:
        raise UserError(f"mask_type '{mask_type}' is unknown. {suggestion(str(mask_type), MASK_TYPES)}")
    if len(accelerations) != len(center_fractions) or len(accelerations) == 0:
        raise UserError(
            f"accelerations {list(accelerations)} and center_fractions {list(center_fractions)} are used in pairs: "
            "give one centre fraction for each acceleration."
        )
    counts = [_centre_lines(columns, mask_type, *pair) for pair in zip(accelerations, center_fractions, strict=True)]
    choice = rng.randint(len(counts))
    centre_lines = counts[choice]
    mask = _OUTER_LINES[mask_type](columns, accelerations[choice], centre_lines, rng)
    first = (columns - centre_lines + 1) // 2
    mask[first : first + centre_lines] = True
    return mask, centre_lines


def _centre_lines(columns: int, mask_type: str, acceleration: float, fraction: float) -> int:
    if not 1 <= acceleration <= columns:
        raise UserError(f"accelerations must be between 1 and the {columns} columns of k-space, not {acceleration}.")
    if not 0 <= fraction < 1:
        raise UserError(f"center_fractions must be at least 0 and below 1, not {fraction}.")
    count = round(columns * fraction)
    if mask_type in ("equispaced", "magic"):  # their centre lines come on top of the others
        if acceleration != int(acceleration):
            raise UserError(f"mask_type {mask_type} needs whole accelerations, not {acceleration}.")
        return count
    allowed = columns / acceleration
    if mask_type == "magic_fraction":
        count, allowed = max(count, 1), round(allowed)
    only_centre = mask_type == "random" and count == allowed < columns
    if count >= allowed and not only_centre:
        raise UserError(
            f"center_fractions {fraction} takes {count} of {columns} columns, which leaves no others at acceleration "
            f"{acceleration}. Lower center_fractions or accelerations."
        )
    return count
