"""The parts of a section, other than charts. Each is empty if it has nothing to show."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from tachyvox.report.drawing import drawn
from tachyvox.report.page import Section, render
from tachyvox.report.pictures import Example

OPEN_ROWS = 12
MOST_ROWS = 1000
MOST_MATRIX_CLASSES = 30


def table(rows: Sequence[Mapping[str, Any]], open_rows: int = MOST_ROWS) -> Markup:
    """A column for each key. A cell is text, a number, or a score: {"mean", "low", "high"}.

    The rows after `open_rows` are folded away, and those after MOST_ROWS are only counted.
    """
    columns = list(dict.fromkeys(name for row in rows for name in row))
    texts = [name for name in columns if any(isinstance(row.get(name), str) for row in rows)]
    parts = rows[:open_rows], rows[open_rows:MOST_ROWS]
    return render("table", columns=columns, texts=texts, parts=parts, total=len(rows)) if rows else Markup()


def facts(entries: Mapping[str, Any]) -> Markup:
    """Names beside their values."""
    return render("facts", entries=entries) if entries else Markup()


def tiles(figures: Mapping[str, Any]) -> Markup:
    """A few large figures. Each is text, a number, or a score with its interval."""
    return render("tiles", figures=figures) if figures else Markup()


def gallery(
    examples: Sequence[Example], flags: Mapping[str, Sequence[str]] | None = None, compact: bool = False
) -> Markup:
    """Draws the pictures, each with its case's flags. `compact` is for a contact sheet."""
    cards = [(example, [(panel, drawn(panel)) for panel in example.panels]) for example in examples]
    outlines = (outline for example in examples for panel in example.panels for outline in panel.outlines)
    legend = sorted({outline.pen for outline in outlines}, key=lambda pen: pen.order)
    tallest = max((image.height / panel.side for _, panels in cards for panel, image in panels), default=1)
    return (
        render("gallery", cards=cards, tallest=tallest, legend=legend, flags=flags or {}, compact=compact)
        if cards
        else Markup()
    )


def confusion_section(classes: Sequence[str], counts: Any) -> Section:
    """`counts[true][predicted]`, in the order of `classes`. Of very many classes, the commonest mistakes are listed."""
    counts = np.asarray(counts, int)
    if len(classes) > MOST_MATRIX_CLASSES:
        pairs = sorted((-counts[i, j], i, j) for i, j in zip(*counts.nonzero(), strict=True) if i != j)
        rows = [{"true": classes[i], "predicted": classes[j], "cases": -count} for count, i, j in pairs]
        return Section("Confusion", [table(rows, OPEN_ROWS)], "The commonest mistakes first.")
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    matrix = render("confusion", classes=classes, counts=counts.tolist(), shares=shares.tolist())
    return Section("Confusion matrix", [matrix], "Cases, and their share of the true class. Right answers are framed.")
