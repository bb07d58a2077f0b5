"""Reads the text of a table or a document."""

from pathlib import Path

from tachyvox.formats.refusal import check_present, reading


def read_text(path: Path, limit_mb: int) -> str:
    """UTF-8, with or without a byte order mark."""
    with reading(path):
        if path.is_file() and path.stat().st_size > limit_mb * 2**20:
            raise ValueError(f"it is larger than the limit of {limit_mb} MB")
        check_present(path)
        return path.read_text(encoding="utf-8-sig")
