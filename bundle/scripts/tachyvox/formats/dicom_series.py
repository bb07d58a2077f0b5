"""Sorts the DICOM files of a folder into series."""

import hashlib
import logging
import re
from collections import defaultdict
from pathlib import Path

from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats.dicom import EXTENSIONS
from tachyvox.formats.dicom_header import Header, read_header
from tachyvox.formats.refusal import check_present, reading

logger = logging.getLogger(__name__)

NO_OR_NUMERIC_EXTENSION = re.compile(r"[^.]+|.*\.\d+")
SLICE_NAME = re.compile(r"[A-Za-z_]{0,5}[\d._-]*\d{2,}|\d+")  # such as IM0001, or a UID


def is_dicom(path: Path) -> bool:
    """By its extension or, where it has none, by its content."""
    if path.name.lower().endswith(EXTENSIONS):
        return True
    if not NO_OR_NUMERIC_EXTENSION.fullmatch(path.name) or path.name.upper() == "DICOMDIR":
        return False
    try:
        if path.exists() and not path.is_file():
            return False
        check_present(path)
    except UserError:  # it has no content to go by, and a series must not lose a slice unnoticed
        return bool(SLICE_NAME.fullmatch(path.name))
    with reading(path), path.open("rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or (start[:2] == b"\x08\x00" and start[3:4] == b"\x00")  # old files lack the mark


def find_series(paths: list[Path]) -> dict[str, Source]:
    """The series among one folder's files, each by a name that other files in the folder do not change.

    A file that cannot be read may belong to any series of slices, so it joins them all, and reading refuses them.
    """
    groups: defaultdict[object, list[Header]] = defaultdict(list)
    unreadable = []
    for path in paths:
        try:
            header = read_header(path)
        except UserError:
            unreadable.append(path)
            continue
        if header is None:
            logger.info("%s is left out: it is DICOM, but not an image.", path)
        else:
            groups[path if header.stands_alone else header.series].append(header)
    stacks = [headers for headers in groups.values() if len(headers) > 1]
    singles = [headers[0].path for headers in groups.values() if len(headers) == 1]
    found = {path.name: Source(path, (path,)) for path in singles + ([] if stacks else unreadable)}
    for headers in stacks:
        found[_name(headers[0])] = Source(headers[0].path.parent, (*_by_position(headers), *unreadable))
    return found


def _by_position(headers: list[Header]) -> list[Path]:
    normal = headers[0].normal
    return [header.path for header in sorted(headers, key=lambda header: float(header.positions_mm[0] @ normal))]


def _name(header: Header) -> str:
    digest = hashlib.sha256(" ".join(header.series).encode()).hexdigest()[:8]
    return f"series{re.sub(r'[^0-9]', '', header.series_number)}-{digest}"
