"""Charts as inline SVG. Lines differ in dashes as well as in colour."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from markupsafe import Markup

from tachyvox.report.page import COLOURS, render

DASHES = ("none", "7 3", "2 3", "9 3 2 3", "12 5", "4 4")
MOST_POINTS = 500
MOST_INTERVALS = 120


@dataclass(frozen=True)
class Scale:
    """From values to positions, between round numbers."""

    ticks: list[float]
    start: float
    end: float

    @staticmethod
    def spanning(values: Iterable[float], start: float, end: float, least_step: float = 0) -> "Scale":
        low, high = min(values := list(values)), max(values)
        span = (high - low if high - low > 1e-9 * abs(high) else abs(high) / 10) or 1
        unit = 10 ** math.floor(math.log10(span / 5))
        step = max(least_step, next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= span / 5))
        first = math.floor(low / step + 1e-9)
        last = max(first + 1, math.ceil(high / step - 1e-9))
        return Scale([float(f"{index * step:.10g}") for index in range(first, last + 1)], start, end)

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


def line_chart(
    title: str, lines: Mapping[str, Sequence[tuple[float, Any]]], mark: float | None = None, from_zero: bool = False
) -> Markup:
    """Each line's (epoch, value) points; undefined values are left out. `mark` is the best epoch."""
    known = {name: [(x, y) for x, y in points if _is_finite(y)] for name, points in lines.items()}
    known = {name: points[:: -math.ceil(len(points) / MOST_POINTS)][::-1] for name, points in known.items() if points}
    if not known:
        return Markup()
    xs, ys = zip(*(point for points in known.values() for point in points), strict=True)
    x, y = Scale.spanning(xs, 52, 448, least_step=1), Scale.spanning([*ys, *([0] * from_zero)], 186, 12)
    styled = list(zip(known.items(), cycle(COLOURS[:6]), cycle(DASHES)))
    return render("line_chart", title=title, lines=styled, x=x, y=y, mark=mark)


def interval_chart(title: str, scores: Mapping[str, Mapping[str, Any]], reference: float | None = None) -> Markup:
    """A forest plot, with a row for each {"mean", "low", "high"}. `reference` draws a line, as at no difference."""
    rows = [(name, score) for name, score in scores.items() if _is_finite(score["mean"])][:MOST_INTERVALS]
    ends = [score[end] for _, score in rows for end in ("mean", "low", "high") if _is_finite(score[end])]
    if not rows:
        return Markup()
    x = Scale.spanning([*ends, *([] if reference is None else [reference])], 250, 730)
    return render("interval_chart", title=title, rows=rows, x=x, reference=reference, finite=_is_finite)


def _is_finite(value: Any) -> bool:
    return value is not None and math.isfinite(value)
