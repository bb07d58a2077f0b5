"""Lists and reads the named structures of a label file, in whichever format it has them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tachyvox.case import Segment, Source
from tachyvox.errors import UserError
from tachyvox.formats import dicom_seg, rtstruct, slicer
from tachyvox.formats.delineations import STRUCTURE_SET, Identity, is_delineation, sop_class
from tachyvox.formats.dicom import is_dicom
from tachyvox.formats.images import image_extension
from tachyvox.formats.refusal import reading
from tachyvox.formats.volume import Volume, check_affine

NRRD = (".nrrd", ".nhdr")


def is_structure_set(path: Path) -> bool:
    """Returns whether a file is DICOM's RT Structure Set."""
    return is_dicom(path) and sop_class(path) == STRUCTURE_SET


def describe_delineation(path: Path, undrawn: bool = False) -> tuple[list[Segment], Identity, bool]:
    """Returns a structure set's or a segmentation's structures, the images they are of, and whether it was approved."""
    with reading(path):
        return rtstruct.describe(path, undrawn) if is_structure_set(path) else dicom_seg.describe(path)


def segments_in(source: Source, undrawn: bool = False) -> tuple[Segment, ...] | None:
    """Returns the structures that a label names; None for a plain label map, and for a damaged NRRD file."""
    if source.segments is not None:
        return source.segments
    if image_extension(source.path.name) in NRRD:
        with suppress(UserError), reading(source.path):
            return tuple(slicer.segments(source.path)) or None
    elif source.path.is_file() and is_dicom(source.path) and is_delineation(source.path):
        return tuple(describe_delineation(source.path, undrawn)[0])
    return None


def read_segments(segments: Sequence[Segment], grid: Volume) -> Iterator[Volume]:
    """Yields a mask for each of one file's segments, on a grid of its own. `grid` is that of its image."""
    path = segments[0].path
    format = slicer if image_extension(path.name) in NRRD else rtstruct if is_structure_set(path) else dicom_seg
    with reading(path):
        for volume in format.read(segments, grid):
            check_affine(volume.affine)
            yield volume
