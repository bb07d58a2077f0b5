"""Reads and compares the values in a case's columns, such as site, sex, or the set (train, test) that it is in."""

import math
import re
import unicodedata
from collections.abc import Sequence

from tachyvox.case import Case
from tachyvox.errors import UserError

MISSING = "n/a"
SETS = ("train", "validation", "test")  # the values of the column "set", by which a dataset brings its own split

SET_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def column_value(case: Case, column: str) -> str:
    """Returns the case's value in a column, whatever the letter case of its name, or "n/a"."""
    return plain_value(_columns(case).get(column.lower(), "")) or MISSING


def plain_value(value: str) -> str:
    """Returns a cell in one spelling: 1 for 1.0 or 1,0, and accents composed. 2.50 stays: it may be a code."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", value).strip())


def is_number(value: str) -> bool:
    """Returns whether the text is a finite number."""
    return as_number(value) != math.inf


def value_order(value: str) -> tuple[float, str]:
    """Returns a key that sorts numbers by their value, then text."""
    return as_number(value), value


def require_column(cases: Sequence[Case], column: str) -> None:
    """Refuses a column that no case has."""
    known = {name for case in cases for name in _columns(case)}
    if column.lower() not in known:
        raise UserError(f"The dataset has no column '{column}'. Its columns: {', '.join(sorted(known))}.")


def _columns(case: Case) -> dict[str, str]:
    return {"case": case.name, "subject": case.subject, **{k.lower(): v for k, v in case.columns.items()}}


def as_number(value: str) -> float:
    """Returns the text's number, or infinity if it is no finite one, so that text sorts after every number."""
    try:
        number = float(value)
    except ValueError:
        return math.inf
    return number if math.isfinite(number) else math.inf


def set_in(name: str) -> str:
    """Returns the set that a word in a file's or folder's name stands for; empty if there is none, or several."""
    sets = {SET_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in SET_WORDS}
    return sets.pop() if len(sets) == 1 else ""
