"""The Markdown table: medians with their range, and ratios of medians."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

MISSING = "not measured"


class Row(NamedTuple):
    measure: str
    contender: str
    figure: str
    comparison: str = ""
    target: str = ""


def spread(values: Sequence[float], digits: int = 1, unit: str = "") -> str:
    if not values:
        return MISSING
    middle, low, high = (f"{value:.{digits}f}" for value in (median(values), min(values), max(values)))
    return f"{middle}{unit} ({low}–{high}, {len(values)} runs)" if len(values) > 1 else f"{middle}{unit} (1 run)"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    return f"{median(above) / median(below):.2f}×" if above and below else ""


def difference(first: Sequence[float], second: Sequence[float]) -> str:
    return f"{median(first) - median(second):+.4f}" if first and second else ""


def column(trials: Iterable[dict], name: str) -> list[float]:
    return [trial[name] for trial in trials if name in trial]


def markdown(rows: Iterable[Row]) -> str:
    lines, above = [("Measure", "Contender", "Median (range)", "tachyvox against it", "Target"), ("---",) * 5], None
    for row in rows:
        lines.append(row._replace(measure="") if row.measure == above else row)
        above = row.measure
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
