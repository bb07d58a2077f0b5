"""CSV and TSV, as spreadsheets save and open them."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path

from tachyvox.atomic import write_text
from tachyvox.formats.refusal import reading
from tachyvox.formats.text import read_text

LIMIT_MB = 256
DELIMITERS = ",\t;"
FORMULA = re.compile(r"'*[=+\-@\t\r]")  # with any apostrophes before it, so that escaping can be undone


def read_rows(path: Path) -> list[dict[str, str]]:
    """A dict per row that is not blank, by lower-case column name. Cells are stripped, and stay text."""
    text = read_text(path, LIMIT_MB).lstrip("\n")
    first_line, _, rest = text.partition("\n")
    if re.fullmatch("sep=.", first_line):  # Excel's way to name the delimiter
        delimiter, text = first_line[-1], "\n" + rest
    elif path.suffix.lower() == ".tsv" and "\t" in first_line:
        delimiter = "\t"
    else:
        delimiter = max(DELIMITERS, key=re.sub('"[^"]*"', "", first_line).count)
    with reading(path):
        lines = _lines(text, delimiter)
        if not lines:
            raise ValueError("it has no header row")
        names = [name.lower() for name in lines[0][1]]
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise ValueError(f"the column '{repeated[0]}' appears twice")
        return [_row(names, cells, number) for number, cells in lines[1:]]


def write_rows(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Writes a CSV of every column that any row has. None and NaN are empty; formula-like text gets an apostrophe."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    write_text(path, text.getvalue())


def _lines(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        lines = [(reader.line_num, [_unescaped(cell.strip()) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}; check the quotation marks") from error
    return [(number, cells) for number, cells in lines if any(cells)]


def _row(names: list[str], cells: list[str], line_number: int) -> dict[str, str]:
    if any(cells[len(names) :]):
        raise ValueError(f"line {line_number} has {len(cells)} cells, but the header has {len(names)}")
    return {name: cells[index] if index < len(cells) else "" for index, name in enumerate(names) if name}


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def _cell(value: object) -> str:
    if isinstance(value, Integral):
        return str(value)
    if isinstance(value, Real):
        return "" if math.isnan(value) else repr(float(value))
    text = "" if value is None else str(value)
    return "'" + text if FORMULA.match(text) else text
