"""Keeps the files and cases that a command passes over, so that its results can list them."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from tachyvox.errors import listing

logger = logging.getLogger(__name__)

LEFT_OUT_FILE = "left_out.csv"
OWN_RESULTS = "the results that tachyvox wrote there; to use them as data, delete the hidden .tachyvox-* files"

_gathered: ContextVar[dict[str, str] | None] = ContextVar("left_out", default=None)


@contextmanager
def gathering_left_out() -> Iterator[dict[str, str]]:
    """Yields the reason for each file or case that the block leaves out."""
    reasons: dict[str, str] = {}
    earlier = _gathered.set(reasons)
    try:
        yield reasons
    finally:
        _gathered.reset(earlier)


def leave_out(reasons: Mapping[str, str]) -> None:
    """Logs why each of these files or cases is not used, and hands that to whoever is gathering."""
    gathered = _gathered.get()
    if new := {name: why for name, why in reasons.items() if name not in (gathered or ())}:
        logger.warning(listing(f"Left out ({len(new)}):", in_lines(new)))
        if gathered is not None:
            gathered.update(new)


def in_lines(reasons: Mapping[str, str]) -> list[str]:
    """Returns each name and its reason as a line of a message."""
    return [f"{name}: {why}" for name, why in reasons.items()]


def in_rows(reasons: Mapping[str, str]) -> list[dict[str, str]]:
    """Returns each name and its reason as a row of a table, sorted by name."""
    return [{"name": name, "reason": why} for name, why in sorted(reasons.items())]
