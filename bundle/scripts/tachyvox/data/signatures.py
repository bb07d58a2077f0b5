"""Tells cheaply whether a case's files have changed, without reading them."""

from pathlib import Path

from tachyvox.case import Case, Source
from tachyvox.draws import digest, file_digest
from tachyvox.errors import UserError
from tachyvox.formats.images import source_files
from tachyvox.formats.refusal import reading


def file_signature(case: Case) -> str:
    """Returns a hash of the files' paths, sizes and times. That includes ctime, as copying tools restore mtime."""
    groups = (case.images, *case.labels)
    classes = [sorted(case.classes)] if case.classes else []  # they come from a table, or a folder's name
    return digest([[_source_state(source) for source in sources] for sources in groups], *classes)


def content_digest(case: Case) -> str:
    """Returns a digest of the bytes of the case's images, which a copy of them shares."""
    with reading(case.images[0].path):
        return digest([file_digest(path) for source in case.images for path in source_files(source)])


def require_unchanged(case: Case, earlier_signature: str) -> None:
    """Refuses a case whose files have changed since this signature was taken."""
    if file_signature(case) != earlier_signature:
        raise UserError(f"The files of {case.name} changed or vanished while they were being trained on.")


def _source_state(source: Source) -> list:
    usual = vars(Source(source.path, source.series, source.pixel_size_mm))
    reading = {name: value for name, value in vars(source).items() if value != usual[name]}
    try:
        files = source_files(source)
    except UserError:  # its header is damaged, and reading it will say so
        files = (source.path,)
    return [source.pixel_size_mm, list(map(_file_state, files)), *([reading] if reading else [])]


def _file_state(path: Path) -> tuple:
    try:
        status = path.stat()
    except OSError:
        return (str(path),)
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
