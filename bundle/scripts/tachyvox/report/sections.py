"""The sections on scores and on training that pages share, and an evaluation's whole page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tachyvox.left_out import in_rows
from tachyvox.report.blocks import OPEN_ROWS, gallery, interval_chart, line_chart, table, tiles
from tachyvox.report.page import Section, score_name, write_page
from tachyvox.report.pictures import Example
from tachyvox.report.scores import Rows, caveats

TILES = 4  # unless the summary names its own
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
    """Writes the page of an evaluation, from what its summary.json holds. The summary's "warnings" head the page.

    `cases` are `worst_first`. `sections` follow the worst cases, and `ending` comes last.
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
    """Returns the section of tiles: the headline scores, the number of cases, and `further` figures."""
    leading = {score_name(metric, summary): summary["metrics"][metric] for metric in _headline(summary)}
    has_lengths = "unit" in summary and "hd95" in summary["metrics"]
    note = f"{INTERVALS} Distances are in {summary['unit']}." if has_lengths else INTERVALS
    return Section(
        title, [tiles({**leading, "cases": summary["cases"], **further})], " ".join([note, *caveats(summary)])
    )


def left_out_section(reasons: Mapping[str, str]) -> Section:
    """Returns the section that lists what was not used, each with its reason."""
    return Section("Left out", [table(in_rows(reasons), OPEN_ROWS)], "These were not used.")


def worst_section(examples: Sequence[Example]) -> Section:
    """Returns the section with pictures of the worst cases."""
    return Section("Worst cases", [gallery(examples)], "The worst comes first.")


def detail_sections(summary: Mapping[str, Any], cases: Rows) -> list[Section]:
    """Returns the sections with the scores by class and by group, with all scores unless the tiles do, and by case."""
    labels = summary.get("labels", {})
    splits = {**({"class": labels} if len(labels) > 1 else {}), **summary.get("groups", {})}
    every = [{"score": score_name(metric, summary), **score} for metric, score in summary["metrics"].items()]
    return [
        *(breakdown_section(column, parts, summary) for column, parts in splits.items()),
        Section("All scores", [table(every)] if summary["metrics"].keys() - _headline(summary) else [], INTERVALS),
        Section("Cases", [table(cases, OPEN_ROWS, summary)], "The worst comes first."),
    ]


def breakdown_section(column: str, parts: Mapping[str, Any], summary: Mapping[str, Any], note: str = "") -> Section:
    """Returns the section "By `column`": a chart of the first headline score, and a table of all, for each part.

    `parts` has the "cases" and "metrics" of each class, site or fold; `summary` is that of the whole.
    """
    metric = _headline(summary)[0]
    scores = {name: part["metrics"][metric] for name, part in parts.items() if metric in part["metrics"]}
    rows = [{column: name, "cases": part["cases"], **part["metrics"]} for name, part in parts.items()]
    blocks = [interval_chart(score_name(metric, summary), scores), table(rows, OPEN_ROWS, summary)]
    return Section(f"By {column}", blocks, note)


def curve_sections(history: History, key_metric: str, best_epoch: int | None) -> list[Section]:
    """Returns a run's two sections of curves: its loss and validation scores, and its speed."""

    def line(column: str, factor: float = 1) -> list[tuple[float, Any]]:
        return [(row["epoch"], factor * row[column]) for row in history if row.get(column) is not None]

    losses = {"training": line("train_loss"), "validation": line("val_loss")}
    scores = []
    for name, family in _families(history, key_metric).items():
        lines = {_line_name(one, name): line(f"val_{one}") for one in family}
        scores.append(line_chart(f"Validation {score_name(name)}", lines, best_epoch))
    speed = [
        line_chart("Samples per second", {"samples": line("samples_per_second")}, from_zero=True),
        line_chart("Data wait, % of training time", {"wait": line("data_wait", 100)}, from_zero=True),
    ]
    return [
        Section("Learning", [line_chart("Loss", losses, best_epoch), *scores]),
        Section("Speed", speed, "Data wait is the time in which the network had no batch to work on."),
    ]


def _headline(summary: Mapping[str, Any]) -> list[str]:
    """Returns the metrics that the summary's "headline" names and that it has; else its first few."""
    named = [metric for metric in summary.get("headline") or () if metric in summary["metrics"]]
    return named or list(summary["metrics"])[:TILES]


def _line_name(name: str, metric: str) -> str:
    """Returns the class as it was typed for a name such as dice_left_kidney, and else the score's name."""
    return name.removeprefix(f"{metric}_") if name.startswith(f"{metric}_") else score_name(name)


def _families(history: History, key_metric: str) -> dict[str, list[str]]:
    """Scores that share a chart, such as dice with dice_liver, or ssim with zero_filled_ssim."""
    columns = dict.fromkeys(column for row in history for column in row if column.startswith("val_"))
    families: dict[str, list[str]] = {}
    for name in sorted((column.removeprefix("val_") for column in columns), key=lambda name: name != key_metric):
        head = next((head for head in families if name.startswith(f"{head}_") or name.endswith(f"_{head}")), name)
        families.setdefault(head, []).append(name)
    families.pop("loss", None)
    return {head: family[:MOST_LINES] for head, family in list(families.items())[:MOST_CHARTS]}
