"""Tells cheaply whether a case's files have changed, without reading them."""

from tachyvox.case import Case, Source
from tachyvox.draws import digest
from tachyvox.errors import UserError
from tachyvox.formats.images import source_files


def stamp(case: Case) -> str:
    """The change time is part of it, because copying tools restore the modification time."""
    groups = (case.images, *case.labels)
    classes = [sorted(case.classes)] if case.classes else []  # they come from a table, or a folder's name
    return digest([[_source_stamp(source) for source in sources] for sources in groups], *classes)


def require_unchanged(case: Case, surveyed_stamp: str) -> None:
    if stamp(case) != surveyed_stamp:
        raise UserError(f"The files of {case.name} changed or vanished while they were being trained on.")


def _source_stamp(source: Source) -> list:
    try:
        statuses = [(str(path), path.stat()) for path in source_files(source)]
    except (OSError, UserError):
        return [str(source.path)]  # reading it will say what is wrong
    return [source.pixel_size_mm, [(path, at.st_size, at.st_mtime_ns, at.st_ctime_ns) for path, at in statuses]]
