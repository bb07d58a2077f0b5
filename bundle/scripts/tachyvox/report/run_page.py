"""The sections of a run's page that come from its history."""

from collections.abc import Mapping, Sequence
from typing import Any

from tachyvox.report.charts import line_chart
from tachyvox.report.page import Section

History = Sequence[Mapping[str, Any]]
MOST_LINES = 6
MOST_CHARTS = 3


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
