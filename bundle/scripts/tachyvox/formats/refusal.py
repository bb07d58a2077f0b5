"""Checks that a file is there, reads text, and turns any failure to read into one short message."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tachyvox.errors import UserError

POINTER_STARTS = (b"/annex/objects/", b"version https://git-lfs")
FETCH = "fetch its content with 'datalad get', 'git annex get' or 'git lfs pull'"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any error in the block into a `UserError` that names `path`. Readers raise `ValueError(cause)`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # decoders answer damaged bytes with errors of every class
        raise UserError(f"Cannot read {path}: {_cause(error).rstrip('.')}.") from error


def check_present(path: Path) -> None:
    """Refuses a file that is missing or empty, or only stands in for content kept elsewhere."""
    with reading(path):
        if path.is_symlink() and not path.exists():
            raise ValueError(f"it links to a file that is not there; if a dataset tool made the link, {FETCH}")
        with path.open("rb") as file:
            start = file.read(256)
        if not start:
            raise ValueError("the file is empty")
        if start.startswith(POINTER_STARTS) or start.lstrip(b"./").startswith(b"git/annex/objects/"):
            raise ValueError(f"it is only a pointer; {FETCH}")


def _cause(error: Exception) -> str:
    if isinstance(error, EOFError):
        return "the file is truncated"
    if isinstance(error, MemoryError):
        return "it does not fit in memory"
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8 text; save it as UTF-8"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return " ".join(str(error).split()) or type(error).__name__


def read_text(path: Path, limit_mb: int) -> str:
    """Reads UTF-8 text, with or without a byte order mark. Refuses a file above `limit_mb`."""
    with reading(path):
        if path.is_file() and path.stat().st_size > limit_mb * 2**20:
            raise ValueError(f"it is larger than the limit of {limit_mb} MB")
        check_present(path)
        return path.read_text(encoding="utf-8-sig")
