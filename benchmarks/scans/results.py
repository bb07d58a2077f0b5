"""Reads the trials of a benchmark's folder, and prints their tables. Seeds are averaged."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

MONAI, SCRIPT = "MONAI, tuned", "script"
MISSED_DICE, GOAL_MINUTES = 0.05, 2


class Point(NamedTuple):
    minutes: float
    seconds: float  # of the whole training command; the script's are those of training alone
    dice: float
    classes: np.ndarray


def read(work: Path) -> list[dict]:
    file = work / "trials.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def curves(rows: list[dict], title: str) -> dict[str, list[Point]]:
    """Returns each contender's results on one set, the shortest run first."""
    found: dict[str, list[Point]] = {}
    rows = [row for row in rows if row["set"] == title]
    for contender, minutes in sorted({(row["contender"], row["minutes"]) for row in rows}):
        own = [row for row in rows if (row["contender"], row["minutes"]) == (contender, minutes)]
        means = (np.mean([row[key] for row in own], axis=0) for key in Point._fields[1:])
        found.setdefault(contender, []).append(Point(minutes, *means))
    return found


def print_tables(rows: list[dict], classes: dict[str, dict]) -> None:
    by_set = {title: curves(rows, title) for title in classes}
    for title, names in classes.items():
        print(f"\n{title}: {', '.join(names)}")
        for contender, points in by_set[title].items():
            for point in points:
                missed = f" ({count} missed)" if (count := (point.classes < MISSED_DICE).sum()) else ""
                print(f"  {point.minutes:g} min, {contender}: {' '.join(f'{d:.2f}' for d in point.classes)}{missed}")
    _print_dice(by_set)
    _print_times(by_set)


def _print_dice(by_set: dict[str, dict[str, list[Point]]]) -> None:
    dice = {
        (point.minutes, contender, title): point.dice
        for title, own in by_set.items()
        for contender, points in own.items()
        for point in points
    }
    _print_header("Minutes", "", *by_set, "Mean")
    for minutes, contender in sorted({key[:2] for key in dice}):
        each = [dice.get((minutes, contender, title), np.nan) for title in by_set]
        _print_row(f"{minutes:g}", contender, *(f"{one:.3f}".replace("nan", "") for one in (*each, np.mean(each))))


def _print_times(by_set: dict[str, dict[str, list[Point]]]) -> None:
    """Prints each contender's shortest run that is as good as the script's of two minutes."""
    goals = {
        title: point.dice
        for title, own in by_set.items()
        for point in own.get(SCRIPT, [])
        if point.minutes == GOAL_MINUTES
    }
    if goals:
        _print_header("Seconds to the script's Dice", *goals)
    for contender in sorted({name for title in goals for name in by_set[title]} - {SCRIPT}):
        _print_row(contender, *(_time_to(goal, by_set[title].get(contender, [])) for title, goal in goals.items()))


def _time_to(goal: float, points: list[Point]) -> str:
    reached = [f"{point.seconds:.0f}" for point in points if point.dice >= goal]
    return reached[0] if reached else f"over {points[-1].seconds:.0f}" if points else ""


def _print_header(*cells: str) -> None:
    print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")
