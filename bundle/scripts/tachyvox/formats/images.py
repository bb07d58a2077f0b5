"""Reads and writes an image of any format. A new format is one module, and one line in `FORMATS`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats import dicom, metaimage, mgh, nifti, nrrd, pictures
from tachyvox.formats.refusal import check_present, reading
from tachyvox.formats.volume import Volume, check_affine


@dataclass(frozen=True)
class Format:
    extensions: tuple[str, ...]  # in lower case
    read: Callable[[Source], Volume]
    write: Callable[[Path, np.ndarray, Source], None]  # (path, voxels, the image whose grid they lie on)
    output_extension: str | None = None  # where results do not keep the input's extension
    read_labels: Callable[[Source], Volume] | None = None  # where masks are read in another way than images
    data_files: Callable[[Path], tuple[Path, ...]] | None = None  # where a header can keep its voxels in other files
    read_reduced: Callable[[Source, int], Volume] | None = None  # where a smaller picture is quicker to decode


PICTURE = Format(
    (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp"),
    pictures.read,
    pictures.write,
    ".png",
    pictures.read_labels,
    read_reduced=pictures.read,
)
DICOM = Format(dicom.EXTENSIONS, dicom.read, dicom.write, ".nii.gz")
FORMATS = (
    Format((".nii.gz", ".nii"), nifti.read, nifti.write),
    Format((".mgz", ".mgh"), mgh.read, mgh.write),
    Format((".nrrd", ".nhdr"), nrrd.read, nrrd.write, data_files=nrrd.data_files),
    Format((".mha", ".mhd"), metaimage.read, metaimage.write, data_files=metaimage.data_files),
    DICOM,
    PICTURE,
)
BY_EXTENSION = {extension: format for format in FORMATS for extension in format.extensions}


def read_image(source: Source, long_side: int | None = None) -> Volume:
    """Raises `UserError`, naming the file and the cause, for anything that cannot be read in full.

    With `long_side` a picture may come at a reduced scale, though with no fewer pixels than that along its long side.
    """
    if long_side and (read_reduced := _format_of(source).read_reduced):
        return _checked(lambda source: read_reduced(source, long_side), source)
    return _checked(_format_of(source).read, source)


def read_labels(source: Source) -> Volume:
    """As `read_image`, with one channel: a palette gives its indices, and colours give 0x1RRGGBB."""
    format = _format_of(source)
    volume = _checked(format.read_labels or format.read, source)
    if len(volume.voxels) > 1:
        raise UserError(f"Cannot read {source.path} as labels: it has {len(volume.voxels)} channels, not one.")
    return volume


def write_image(path: Path, voxels: np.ndarray, like: Source) -> None:
    """Writes (i, j, k) voxels on the grid of `like`, atomically. `path` ends in `output_extension(like)`."""
    if voxels.dtype == bool:
        voxels = voxels.view(np.uint8)
    elif voxels.dtype.kind in "iu" and voxels.itemsize == 8 and voxels.min() >= -(2**31) and voxels.max() < 2**31:
        voxels = voxels.astype(np.int32)  # many viewers cannot open 64-bit integers
    _format_of(like).write(path, voxels, like)


def output_extension(source: Source) -> str:
    return _format_of(source).output_extension or image_extension(source.path.name)


def is_picture(source: Source) -> bool:
    return not source.series and image_extension(source.path.name) in PICTURE.extensions


def source_files(source: Source) -> tuple[Path, ...]:
    """Every file whose change changes the image."""
    if source.series:
        return source.series
    data_files = _format_of(source).data_files
    if data_files is None or not source.path.is_file():
        return (source.path,)
    check_present(source.path)
    with reading(source.path):
        return (source.path, *data_files(source.path))


def image_extension(name: str) -> str:
    """The image extension that a file name ends in, in lower case; empty if there is none."""
    _, *suffixes = name.lower().rsplit(".", 2)
    endings = ("." + ".".join(suffixes[start:]) for start in range(len(suffixes)))
    return next((ending for ending in endings if ending in BY_EXTENSION), "")


def image_stem(path: Path) -> str | None:
    """The name without its image extension; None if the name is not an image's."""
    extension = image_extension(path.name)
    return path.name[: -len(extension)] if extension else None


def _format_of(source: Source) -> Format:
    if source.series:
        return DICOM
    if extension := image_extension(source.path.name):
        return BY_EXTENSION[extension]
    raise UserError(f"Cannot read {source.path}: its name ends in none of {', '.join(BY_EXTENSION)}.")


def _checked(read: Callable[[Source], Volume], source: Source) -> Volume:
    for path in source_files(source):
        check_present(path)
    with reading(source.path):
        volume = read(source)
        check_affine(volume.affine)
    return volume
