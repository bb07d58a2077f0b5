"""What DICOM's structure sets and segmentations share: they name the images, the patient and the study they are of."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tachyvox import __version__
from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats.dicom_files import UNDEFINED_LENGTH
from tachyvox.formats.refusal import check_present, reading

STRUCTURE_SET = "1.2.840.10008.5.1.4.1.1.481.3"
SEGMENTATIONS = ("1.2.840.10008.5.1.4.1.1.66.4", "1.2.840.10008.5.1.4.1.1.66.7")  # the second is a label map
DATE = r"[12]\d{3}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
SOP_CLASS_TAG = 0x00080016
IDENTIFIERS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID")
# Required of a result, but allowed to be empty.
PATIENT_AND_STUDY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID"),
    *("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
# Anonymizers leave words such as REMOVED in these, which no valid file may hold.
FORMS = {"PatientSex": "[MFO]", "PatientBirthDate": DATE, "StudyDate": DATE, "StudyTime": r"(\d\d){1,3}(\.\d{1,6})?"}
UTF_8 = "ISO_IR 192"
MAKER = "tachyvox"
DESCRIPTION = f"Segmented automatically by {MAKER} {__version__}"[:64]
SERIES_NUMBER = 300  # so that viewers list it after the scans
LONGEST_NAME = 64


@dataclass(frozen=True)
class Drawn:
    """A structure to write."""

    name: str
    value: int
    colour: str  # as #rrggbb
    mask: Callable[[], np.ndarray]  # (i, j, k), on the image's grid; made when it is needed, as there may be many

    @property
    def rgb(self) -> list[int]:
        return list(bytes.fromhex(self.colour[1:]))

    @property
    def dicom_name(self) -> str:
        """The name as DICOM can hold it: one short line, without the backslash that would part it."""
        return " ".join(self.name.replace("\\", "/").split()).encode()[:LONGEST_NAME].decode(errors="ignore")


@dataclass(frozen=True)
class Identity:
    """The UIDs of a series, or of the images that a structure set or a segmentation refers to."""

    series: frozenset[str]
    instances: frozenset[str]
    frames_of_reference: frozenset[str]

    @staticmethod
    def of(series: Sequence[Any], instances: Sequence[Any], frames: Sequence[Any]) -> "Identity":
        """Returns the identity with these UIDs, less the empty ones."""
        return Identity(*(frozenset(map(str, filter(None, own))) for own in (series, instances, frames)))


def sop_class(path: Path) -> str:
    """Returns the UID of the kind of a DICOM file, from its first bytes; nothing if they cannot be read."""
    from pydicom.filereader import read_partial

    with suppress(UserError), reading(path), path.open("rb") as file:
        start = read_partial(file, lambda tag, *_: tag > SOP_CLASS_TAG, force=True)
        return str(start.get("SOPClassUID") or start.file_meta.get("MediaStorageSOPClassUID") or "")
    return ""


def is_delineation(path: Path) -> bool:
    """Returns whether a DICOM file is a structure set or a segmentation."""
    return sop_class(path) in (STRUCTURE_SET, *SEGMENTATIONS)


def read_whole(path: Path, **options: Any) -> Any:
    """Reads a DICOM file, and refuses one that is cut short, of which pydicom would give the start."""
    import pydicom

    check_present(path)
    content = pydicom.dcmread(path, force=True, **options)
    last: Any = content.get_item(max(content.keys()))
    if last.is_raw and last.length != UNDEFINED_LENGTH and len(last.value or b"") < last.length:
        raise EOFError
    return content


def nested(content: Any, *sequences: str) -> list[Any]:
    """Returns all items of the last of these sequences, each of which lies within the one before."""
    items = [content]
    for name in sequences:
        items = [item for holder in items for item in holder.get(name) or ()]
    return items


def identity_of(source: Source, with_instances: bool) -> Identity:
    """Returns the UIDs of an image: none if it is not DICOM. Without its instances, only one file is read."""
    import pydicom

    headers = []
    for path in source.series if with_instances else source.series[:1]:
        with suppress(UserError), reading(path):  # reading the image will say what is wrong
            headers.append(pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=list(IDENTIFIERS)))
    names = "SeriesInstanceUID", "SOPInstanceUID", "FrameOfReferenceUID"
    return Identity.of(*([header.get(name) for header in headers] for name in names))


def source_images(source: Source) -> list[Any]:
    """Returns the headers of a series for a result to refer to. Refuses one that lacks the UIDs for that."""
    import pydicom

    with reading(source.path):
        headers: list[Any] = [pydicom.dcmread(path, stop_before_pixels=True, force=True) for path in source.series]
    if lacking := [name for name in IDENTIFIERS if not all(header.get(name) for header in headers)]:
        raise UserError(f"{source.path} has no {lacking[0]}, so a DICOM result cannot refer to it.")
    for header in headers:
        header.update({name: "" for name in PATIENT_AND_STUDY if name not in header})
        header.update({name: "" for name, form in FORMS.items() if not re.fullmatch(form, str(header.get(name)))})
    return headers
