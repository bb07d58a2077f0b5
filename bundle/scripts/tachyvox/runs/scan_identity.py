"""Notes which scan a prediction was made from, and tells later whether a case is that scan."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from tachyvox.case import Case
from tachyvox.data.prefetch import attempt
from tachyvox.data.signatures import content_digest, file_signature
from tachyvox.draws import digest
from tachyvox.errors import UserError, listing


def source_of(case: Case, folder: Path) -> dict[str, Any]:
    """Returns what a prediction in `folder` notes of its scan. Call it before reading, so that no change is missed."""
    now = _stamp(case)
    return {"case": case.name, "source": _path_from(folder, case), "stamp": now, "scan": _content(case, now)}


def is_unchanged(entry: Mapping[str, Any], case: Case) -> bool:
    """Whether the case is the scan that a prediction was made from, even if it was copied or moved since."""
    now = _stamp(case)
    return entry["stamp"] == now or entry.get("scan", "") == _content(case, now)


def is_same_scan(entry: Mapping[str, Any], case: Case, folder: Path) -> bool:
    """Whether a prediction is of this scan, or of an earlier state of its file."""
    return entry["source"] in (_path_from(folder, case), str(case.images[0].path)) or is_unchanged(entry, case)


def require_same_scans(earlier: Iterable[tuple[str, Mapping[str, Any], Case]], folder: Path) -> None:
    """Refuses to replace the predictions of other scans that have these cases' names."""
    others = (
        f"{name}: made from {os.path.normpath(folder.resolve() / entry['source'])}"
        for name, entry, case in earlier
        if "source" in entry and not is_same_scan(entry, case, folder)
    )
    if lines := list(others):
        heading = (
            f"{folder} holds predictions of other scans with the same names. Give each folder of scans its own "
            "output_dir, or give the folder above them all:"
        )
        raise UserError(listing(heading, lines))


def _stamp(case: Case) -> str:
    return file_signature(replace(case, labels=(), classes=()))


def _content(case: Case, file_signature: str) -> str | None:
    return _content_at(Case(case.name, "", case.images), file_signature)


@lru_cache(maxsize=2**16)
def _content_at(case: Case, file_signature: str) -> str | None:
    """Returns None for files that cannot be read. `stamp` only keys the cache."""
    content, sizes = attempt(content_digest, case), [(one.pixel_size_mm, one.voxel_size_mm) for one in case.images]
    return digest(content, sizes) if isinstance(content, str) else None


def _path_from(folder: Path, case: Case) -> str:
    return os.path.relpath(case.images[0].path.parent.resolve() / case.images[0].path.name, folder.resolve())
