"""The sections on scores and on training that pages share, and an evaluation's whole page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tachyvox.left_out import in_rows
from tachyvox.report.blocks import OPEN_ROWS, gallery, interval_chart, line_chart, table, tiles
from tachyvox.report.page import Section, write_page
from tachyvox.report.pictures import Example
from tachyvox.report.scores import Rows

TILES = 4
INTERVALS = "With 95% bootstrap intervals over subjects."
History = Sequence[Mapping[str, Any]]
MOST_LINES = 6
MOST_CHARTS = 3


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


def curve_sections(history: History, key_metric: str, best_epoch: int | None) -> list[Section]:
    def line(column: str, factor: float = 1) -> list[tuple[float, Any]]:
        return [(row["epoch"], factor * row[column]) for row in history if row.get(column) is not None]

    losses = {"training": line("train_loss"), "validation": line("val_loss")}
    scores = [
        line_chart(f"Validation {_spaced(name)}", {_spaced(one): line(f"val_{one}") for one in family}, best_epoch)
        for name, family in _families(history, key_metric).items()
    ]
    speed = [
        line_chart("Samples per second", {"samples": line("samples_per_second")}, from_zero=True),
        line_chart("Data wait, % of training time", {"wait": line("data_wait", 100)}, from_zero=True),
    ]
    return [
        Section("Learning", [line_chart("Loss", losses, best_epoch), *scores]),
        Section("Speed", speed, "Data wait is the time in which the network had no batch to work on."),
    ]


def _spaced(name: str) -> str:
    return name.replace("_", " ")


def _families(history: History, key_metric: str) -> dict[str, list[str]]:
    """Scores that share a chart, such as dice with dice_liver, or ssim with zero_filled_ssim."""
    columns = dict.fromkeys(column for row in history for column in row if column.startswith("val_"))
    families: dict[str, list[str]] = {}
    for name in sorted((column.removeprefix("val_") for column in columns), key=lambda name: name != key_metric):
        head = next((head for head in families if name.startswith(f"{head}_") or name.endswith(f"_{head}")), name)
        families.setdefault(head, []).append(name)
    families.pop("loss", None)
    return {head: family[:MOST_LINES] for head, family in list(families.items())[:MOST_CHARTS]}
