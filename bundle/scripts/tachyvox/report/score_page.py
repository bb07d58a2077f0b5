"""The page of an evaluation, and the sections on scores that a run's page shares with it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tachyvox.left_out import in_rows
from tachyvox.report.blocks import OPEN_ROWS, gallery, table, tiles
from tachyvox.report.charts import interval_chart
from tachyvox.report.page import Section, write_page
from tachyvox.report.pictures import Example
from tachyvox.report.scores import Rows

TILES = 4
INTERVALS = "With 95% bootstrap intervals over subjects."


def write_score_page(
    path: Path,
    title: str,
    subtitle: str,
    summary: Mapping[str, Any],
    cases: Rows = (),
    examples: Sequence[Example] = (),
    sections: Sequence[Section] = (),
    ending: Sequence[Section] = (),
) -> None:
    """`summary` is summary.json's, whose "warnings" head the page; `cases` are `worst_first`.

    `sections` follow the worst cases, and `ending` comes last.
    """
    parts = [
        headline_section(summary),
        worst_section(examples),
        *sections,
        *detail_sections(summary, cases),
        left_out_section(summary.get("left_out", {})),
        *ending,
    ]
    write_page(path, title, subtitle, parts, summary.get("warnings", ()))


def headline_section(summary: Mapping[str, Any], title: str = "Scores", **further: Any) -> Section:
    """The first few scores, the number of cases, and `further` figures."""
    leading = dict(list(summary["metrics"].items())[:TILES])
    has_lengths = "unit" in summary and "hd95" in summary["metrics"]
    note = f"{INTERVALS} Distances are in {summary['unit']}." if has_lengths else INTERVALS
    return Section(title, [tiles({**leading, "cases": summary["cases"], **further})], note)


def left_out_section(reasons: Mapping[str, str]) -> Section:
    return Section("Left out", [table(in_rows(reasons), OPEN_ROWS)], "These were not used.")


def worst_section(examples: Sequence[Example]) -> Section:
    return Section("Worst cases", [gallery(examples)], "The worst comes first.")


def detail_sections(summary: Mapping[str, Any], cases: Rows) -> list[Section]:
    labels = summary.get("labels", {})
    splits = {**({"class": labels} if len(labels) > 1 else {}), **summary.get("groups", {})}
    every = [{"score": name, **score} for name, score in summary["metrics"].items()]
    return [
        *(_breakdown(column, parts) for column, parts in splits.items()),
        Section("All scores", [table(every)] if len(every) > TILES else [], INTERVALS),
        Section("Cases", [table(cases, OPEN_ROWS)], "The worst comes first."),
    ]


def _breakdown(column: str, parts: Mapping[str, Any]) -> Section:
    headline = next(iter(next(iter(parts.values()))["metrics"]))
    chart = interval_chart(
        headline.replace("_", " "), {name: part["metrics"][headline] for name, part in parts.items()}
    )
    rows = [{column: name, "cases": part["cases"], **part["metrics"]} for name, part in parts.items()]
    return Section(f"By {column}", [chart, table(rows, OPEN_ROWS)])
