"""The parts of a section: tables, tiles, galleries and charts. Each is empty if it has nothing to show."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
from markupsafe import Markup

from tachyvox.report.page import COLOURS, LONGEST_WORD, Section, render, score_name, shown
from tachyvox.report.pictures import Card, Example

OPEN_ROWS = 12
MOST_ROWS = 1000
MOST_MATRIX_CLASSES = 30
MOST_NUMBER_COLUMNS = 6  # side by side, in a table of scores
# Pages hold no script, so widths are estimated: in characters of a table, of 9.3 pixels each, as for capitals.
PAGE_WIDTH = 122  # in a window of 1200 pixels
INTERVAL_WIDTH, PADDING = 13, 2
CARD_WIDTH, COMPACT_CARD_WIDTH = 56, 36  # the most that a long name may stretch a gallery's cards to
DASHES = ("none", "7 3", "2 3", "9 3 2 3", "12 5", "4 4")
MOST_POINTS = 500
MOST_INTERVALS = 120


def table(
    rows: Sequence[Mapping[str, Any]], open_rows: int = MOST_ROWS, summary: Mapping[str, Any] | None = None
) -> Markup:
    """Lays out rows as a table, with a column for each key. A cell is text, a number, or {"mean", "low", "high"}.

    The rows after `open_rows` are folded away, and those after MOST_ROWS are only counted. A column of scores is
    headed by their `score_name`, in the units of `summary`; a column of text keeps its key, which may be a user's.
    With a `summary` or intervals, many columns are shared out over several tables, which each repeat the text.
    """
    columns = list(dict.fromkeys(name for row in rows for name in row))
    texts = [name for name in columns if any(isinstance(row.get(name), str) for row in rows)]
    headings = {name: name if name in texts else score_name(name, summary) for name in columns}
    parts = rows[:open_rows], rows[open_rows:MOST_ROWS]
    cells = {name: [row.get(name) for row in rows[:MOST_ROWS]] for name in columns}
    widths = {name: _longest_word([headings[name], *cells[name]]) for name in columns}
    numbers = [name for name in columns if name not in texts]
    of_scores = summary or any(isinstance(cell, Mapping) for name in numbers for cell in cells[name])
    count = max(1, math.ceil(len(numbers) / MOST_NUMBER_COLUMNS)) if of_scores else 1

    def band(shared_out: np.ndarray) -> Markup:
        own = {name: heading for name, heading in headings.items() if name in texts or name in shared_out}
        longest = _longest_that_fits([widths[name] for name in own])
        return render("table", headings=own, texts=texts, parts=parts, total=len(rows), longest=longest)

    return Markup().join(map(band, np.array_split(numbers, count))) if rows else Markup()


def facts(entries: Mapping[str, Any]) -> Markup:
    """Lists names beside their values."""
    return render("facts", entries=entries) if entries else Markup()


def tiles(figures: Mapping[str, Any]) -> Markup:
    """Shows a few large figures under their names. Each is text, a number, or a score with its interval."""
    return render("tiles", figures=figures) if figures else Markup()


def gallery(
    examples: Sequence[Example | Card], warnings: Mapping[str, Sequence[str]] | None = None, compact: bool = False
) -> Markup:
    """Draws the pictures, each with its case's warnings. `compact` is for a contact sheet."""
    cards = [one if isinstance(one, Card) else Card.of(one) for one in examples]
    legend = sorted({pen for card in cards for pen in card.pens}, key=lambda pen: pen.order)
    tallest = max((image.height / image.side for card in cards for image in card.pictures), default=1)
    words = _longest_word(text for card in cards for text in (card.case, card.caption))
    longest = min(words, COMPACT_CARD_WIDTH if compact else CARD_WIDTH)
    layout = {"tallest": tallest, "compact": compact, "longest": longest}
    return render("gallery", cards=cards, legend=legend, warnings=warnings or {}, **layout) if cards else Markup()


def confusion_section(classes: Sequence[str], counts: Any) -> Section:
    """Returns the section with the confusion matrix, or with the commonest mistakes if a matrix would be too wide.

    `counts[true][predicted]` is in the order of `classes`.
    """
    counts = np.asarray(counts, int)
    if not (layout := _matrix_layout(classes, counts)):
        pairs = sorted((-counts[i, j], i, j) for i, j in zip(*counts.nonzero(), strict=True) if i != j)
        rows = [{"true": classes[i], "predicted": classes[j], "cases": -count} for count, i, j in pairs]
        return Section("Confusion", [table(rows, OPEN_ROWS)], "The commonest mistakes first.")
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    matrix = render("confusion", classes=classes, counts=counts.tolist(), shares=shares.tolist(), layout=layout)
    meaning = "shaded by" if "dense" in layout else "and"
    note = f"Cases, {meaning} their share of the true class. Right answers are framed."
    return Section("Confusion matrix", [matrix], note)


@dataclass(frozen=True)
class Scale:
    """From values to positions, between round numbers."""

    ticks: list[float]
    start: float
    end: float

    @staticmethod
    def spanning(values: Iterable[float], start: float, end: float, least_step: float = 0) -> "Scale":
        """Returns a scale of about five steps that covers the values, from position `start` to `end`."""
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
    """Draws lines through (epoch, value) points, and leaves out undefined values. `mark` is the best epoch."""
    known = {name: [(x, y) for x, y in points if _is_finite(y)] for name, points in lines.items()}
    known = {name: points[:: -math.ceil(len(points) / MOST_POINTS)][::-1] for name, points in known.items() if points}
    if not known:
        return Markup()
    xs, ys = zip(*(point for points in known.values() for point in points), strict=True)
    x, y = Scale.spanning(xs, 52, 448, least_step=1), Scale.spanning([*ys, *([0] * from_zero)], 186, 12)
    styled = list(zip(known.items(), cycle(COLOURS[:6]), cycle(DASHES)))
    return render("line_chart", title=title, lines=styled, x=x, y=y, mark=mark)


def interval_chart(title: str, scores: Mapping[str, Mapping[str, Any]], reference: float | None = None) -> Markup:
    """Draws a forest plot, with a row for each {"mean", "low", "high"}. `reference` adds a line, as at zero."""
    rows = [(name, score) for name, score in scores.items() if _is_finite(score["mean"])][:MOST_INTERVALS]
    ends = [score[end] for _, score in rows for end in ("mean", "low", "high") if _is_finite(score[end])]
    if not rows:
        return Markup()
    x = Scale.spanning([*ends, *([] if reference is None else [reference])], 0, 100)
    return render("interval_chart", title=title, rows=rows, x=x, reference=reference, finite=_is_finite)


def _longest_word(cells: Iterable[Any]) -> int:
    """Returns the width of the widest part of any cell that must stay on one line; 2 at the least."""
    texts = ("0" * INTERVAL_WIDTH if isinstance(cell, Mapping) else shown(cell) for cell in cells)
    return max([2, *(len(word) for text in texts for word in text.split())])


def _longest_that_fits(widths: Sequence[int]) -> int:
    """Returns the length beyond which words must be broken, for columns of these widths to fit the page."""
    lengths = range(LONGEST_WORD, INTERVAL_WIDTH, -1)
    return next((n for n in lengths if sum(min(n, width) + PADDING for width in widths) <= PAGE_WIDTH), LONGEST_WORD)


def _matrix_layout(classes: Sequence[str], counts: np.ndarray) -> str:
    """Returns the CSS classes of the roomiest matrix that fits the page, or "" if none does."""
    names, digits = _longest_word(classes) + PADDING, len(str(counts.max(initial=0)))
    widths = {
        "upright": names + sum(max(7, _longest_word([name]) + PADDING) for name in classes),
        "turned": names + len(classes) * (max(4, digits) + 1),  # the headings run upwards
        "turned dense": 0.85 * (names + len(classes) * max(3, digits + 0.6)),  # smaller, and without percentages
    }
    fitting = (layout for layout, width in widths.items() if width <= PAGE_WIDTH)
    return next(fitting, "") if len(classes) <= MOST_MATRIX_CLASSES else ""


def _is_finite(value: Any) -> bool:
    return value is not None and math.isfinite(value)
