"""Reads CSV and TSV as spreadsheets save them, and writes CSV."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path

from tachyvox.formats.refusal import read_text, reading
from tachyvox.system.atomic import write_text

LIMIT_MB = 256
MAX_CELLS = 20_000_000
DELIMITERS = ",\t;"
LINES_SAMPLED = 20  # for the delimiter, and for where the header is
FORMULA = re.compile(r"'*[=+\-@\t\r]")  # with any apostrophes before it, so that escaping can be undone

csv.field_size_limit(LIMIT_MB * 2**20)  # a cell may hold a run-length encoded mask


def read_rows(path: Path) -> list[dict[str, str]]:
    """Returns a dict for each row that is not blank, by lower-case column name. Cells are stripped, and stay text."""
    return read_table(path)[0]


def read_table(path: Path) -> tuple[list[dict[str, str]], dict[str, str]]:
    """Returns the rows as `read_rows` gives them, and how the file spells each column's name."""
    text = read_text(path, LIMIT_MB).lstrip("\n")
    first_line, _, rest = text.partition("\n")
    if re.fullmatch("sep=.", first_line):  # Excel's way to name the delimiter
        delimiter, text = first_line[-1], "\n" + rest
    elif path.suffix.lower() == ".tsv" and "\t" in first_line:
        delimiter = "\t"
    else:
        delimiter = _delimiter(text)
    with reading(path):
        _check_cells(text.count(delimiter) + text.count("\n"))
        lines = _without_title(_lines(text, delimiter))
        if not lines:
            raise ValueError("it has no header row")
        names = [name.lower() for name in lines[0][1]]
        _check_cells(len(lines) * sum(map(bool, names)))
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise ValueError(f"the column '{repeated[0]}' appears twice")
        columns = {name: index for index, name in enumerate(names) if name}
        spellings = {name: lines[0][1][index] for name, index in columns.items()}
        return [_row(columns, len(names), cells, number) for number, cells in lines[1:]], spellings


def write_rows(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Writes a CSV of every column that any row has. None and NaN are empty; formula-like text gets an apostrophe."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    write_text(path, text.getvalue())


def _delimiter(text: str) -> str:
    """Returns the delimiter that cuts at least half of the lines into equally many cells; else the first line's."""
    lines = [re.sub('"[^"]*"', "", line) for line in text.split("\n", LINES_SAMPLED)[:LINES_SAMPLED] if line.strip()]

    def evidence(delimiter: str) -> tuple[int, int]:
        counts = [line.count(delimiter) for line in lines] or [0]
        alike = max(Counter(filter(None, counts)).values(), default=0)
        return alike if alike >= max(2, len(counts) / 2) else 0, counts[0]

    return max(DELIMITERS, key=evidence)


def _check_cells(count: int) -> None:
    if count > MAX_CELLS:
        raise ValueError(f"it has more cells than the limit of {MAX_CELLS:,}")


def _without_title(lines: list[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """Drops the lines above a table of several columns that fill only their first cell: a title or comments."""
    is_wide = [any(cells[1:]) for _, cells in lines[:LINES_SAMPLED]]
    start = is_wide.index(True) if sum(is_wide) >= max(2, len(is_wide) / 2) else 0
    return lines[start:]


def _lines(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        lines = [(reader.line_num, [_unescaped(cell.strip()) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}; check the quotation marks") from error
    return [(number, cells) for number, cells in lines if any(cells)]


def _row(columns: Mapping[str, int], width: int, cells: list[str], line_number: int) -> dict[str, str]:
    if any(cells[width:]):
        raise ValueError(f"line {line_number} has {len(cells)} cells, but the header has {width}")
    return {name: cells[index] if index < len(cells) else "" for name, index in columns.items()}


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def _cell(value: object) -> str:
    if isinstance(value, Integral):
        return str(value)
    if isinstance(value, Real):
        return "" if math.isnan(value) else repr(float(value))
    text = "" if value is None else str(value)
    return "'" + text if FORMULA.match(text) else text
