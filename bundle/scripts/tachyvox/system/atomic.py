"""Writes files so that a reader, or a run that was killed, sees the old content or the new and nothing between."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tachyvox.errors import UserError

PARTIAL_PREFIX = ".partial-"


@contextmanager
def atomic_path(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yields a temporary name beside `path`, with the same extension, and renames it when the block ends.

    `durable` also waits for the disk, so that the file survives a power cut.
    """
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if durable:
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8 text atomically, with its line ends as they are."""
    with atomic_path(path) as partial:
        # A file's name need not be valid Unicode. JSON reads the escape back as it was.
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, content: Any) -> None:
    """Writes indented JSON atomically. NaN and infinity raise ValueError."""
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def as_written(name: str) -> str:
    """Returns a name as `write_text` writes it: with escapes for the bytes that are not UTF-8."""
    return name.encode("utf-8", "backslashreplace").decode()


def require_writable(folder: Path) -> None:
    """Refuses a folder that cannot be written to, before hours are spent on what is to go there. Creates nothing."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"Cannot write to {folder}: {nearest} is not a folder that may be written to.")
