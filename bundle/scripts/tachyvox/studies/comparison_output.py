"""A comparison as text, as a table in a file, and as a page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from tachyvox.errors import counted
from tachyvox.formats.tables import write_rows
from tachyvox.outputs import Outputs
from tachyvox.report.blocks import OPEN_ROWS, interval_chart, table
from tachyvox.report.page import Section, score_name, shown, write_page
from tachyvox.report.scores import Row
from tachyvox.studies.compare import ComparedResults

TABLE, PAGE = "comparison.csv", "comparison.html"
HALF_PLOT = 10  # characters on each side of zero


def write_comparison(comparison: ComparedResults, folder: Path) -> None:
    """Writes comparison.csv and comparison.html into a folder."""
    with Outputs(folder, "compare").writing() as stage:
        write_rows(stage / TABLE, comparison.rows)
        write_comparison_page(comparison, stage / PAGE)


def write_comparison_page(comparison: ComparedResults, path: Path) -> None:
    """Writes the page with the differences' plots and tables."""
    headline, *others = dict.fromkeys(row["metric"] for row in comparison.rows)
    overall = [_cells(row, comparison.unit) for row in comparison.rows if not row["label"]]
    by_label = [_cells(row, comparison.unit) for row in comparison.rows if row["label"]]
    note = "Where an interval crosses the line at zero, these cases do not show a difference."
    sections = [
        Section("Paired differences", [_chart(comparison, headline), table(overall)], note),
        Section("By label", [table(by_label, OPEN_ROWS)]),
        Section("Other scores", [_chart(comparison, metric) for metric in others]),
    ]
    write_page(path, "Comparison", in_words(comparison), sections, comparison.notes)


def in_words(comparison: ComparedResults) -> str:
    """Says in a sentence what was compared."""
    return (
        f"Differences from {comparison.baseline} on {counted(comparison.cases, 'shared case')} of "
        f"{counted(comparison.subjects, 'subject')}, with 95% bootstrap intervals over subjects."
    )


def as_text(comparison: ComparedResults) -> str:
    """Returns every metric over all labels, and the headline for each."""
    headline, lines = comparison.rows[0]["metric"], [in_words(comparison)]
    rows = [row for row in comparison.rows if row["metric"] == headline or not row["label"]]
    scale = "0".center(2 * HALF_PLOT + 1)
    for name in dict.fromkeys(row["result"] for row in comparison.rows):
        own = [row for row in rows if row["result"] == name]
        header = ["", "cases", comparison.baseline, name, "difference", "low", "high", scale, ""]
        lines += ["", *_aligned([header, *(_line(row, own) for row in own)])]
    return "\n".join(lines)


def _chart(comparison: ComparedResults, metric: str) -> Markup:
    rows = (row for row in comparison.rows if row["metric"] == metric)
    intervals = {": ".join(filter(None, (row["result"], row["label"]))): _interval(row) for row in rows}
    title = f"{score_name(metric, {'unit': comparison.unit})}: difference from {comparison.baseline}"
    return interval_chart(title, intervals, 0)


def _interval(row: Row) -> dict[str, Any]:
    return {"mean": row["difference"], "low": row["low"], "high": row["high"]}


def _cells(row: Row, unit: str) -> dict[str, Any]:
    names = {name: row[name] for name in ("result", "metric", "label") if row[name]}
    names["metric"] = score_name(row["metric"], {"unit": unit})
    scores = {"baseline": row["baseline_score"], "score": row["score"], "difference": _interval(row)}
    return {**names, "cases": row["cases"], **scores, "verdict": row["verdict"]}


def _line(row: Row, among: Sequence[Row]) -> list[str]:
    numbers = (row[name] for name in ("cases", "baseline_score", "score", "difference", "low", "high"))
    figures = [shown(number).replace("−", "-") for number in numbers]
    return [f"  {row['label']}" if row["label"] else row["metric"], *figures, _plot(row, among), row["verdict"]]


def _plot(row: Row, among: Sequence[Row]) -> str:
    """Returns the interval in characters, on a scale that a metric's rows share."""
    marks = [" "] * (2 * HALF_PLOT + 1)
    marks[HALF_PLOT] = "|"
    if row["difference"] is not None:
        ends = (abs(end or 0) for one in among if one["metric"] == row["metric"] for end in _interval(one).values())
        reach = max(ends) or 1
        mean, low, high = (HALF_PLOT + round(HALF_PLOT * end / reach) for end in _interval(row).values())
        marks[low : high + 1] = ["+" if mark == "|" else "-" for mark in marks[low : high + 1]]
        marks[mean] = "o"
    return "".join(marks)


def _aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in lines]
