"""Reads back a table that tachyvox has just written."""

import csv
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tachyvox.formats.tables import read_rows

TEXT_COLUMNS = ("case", "subject", "label", "true", "predicted", "empty", "positive_class")


def read_as_written(path: Path, further_texts: Iterable[str] = ()) -> list[dict[str, Any]]:
    """With numbers as numbers, NaN for those that are undefined, and the columns' names in their own letter case."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        names = {name.lower(): name for name in next(csv.reader(file), [])}
    texts = {*TEXT_COLUMNS, *further_texts}
    rows = ({names.get(name, name): cell for name, cell in row.items()} for row in (read_rows(path) if names else ()))
    return [{name: cell if name in texts else _number(cell) for name, cell in row.items()} for row in rows]


def _number(cell: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(cell or "nan")
    return cell
