"""Reads and writes an image of any format. A new format is a reader, a writer and an entry in `FORMATS`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats import dicom, itk_files, nifti, pictures, stacks
from tachyvox.formats.refusal import check_present, reading
from tachyvox.formats.volume import Volume, check_affine
from tachyvox.voxels import distinct_values


@dataclass(frozen=True)
class Format:
    """A file format's extensions, and the functions that read and write it."""

    extensions: tuple[str, ...]  # in lower case
    read: Callable[[Source], Volume]
    write: Callable[[Path, np.ndarray, Source], None]  # (path, voxels, the image whose grid they lie on)
    output_extension: str | None = None  # where results do not keep the input's extension
    read_labels: Callable[[Source], Volume] | None = None  # where masks are read in another way than images
    data_files: Callable[[Path], tuple[Path, ...]] | None = None  # where a header can keep its voxels in other files
    read_reduced: Callable[[Source, int], Volume] | None = None  # where a smaller picture is quicker to decode
    claims: Callable[[Source], bool] | None = None  # where only the header tells it from another of its extension


PICTURE = Format(
    (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".pgm", ".ppm", ".pbm", ".jp2"),
    pictures.read,
    pictures.write,
    ".png",
    pictures.read_mask,
    read_reduced=pictures.read,
)
DICOM = Format(dicom.EXTENSIONS, dicom.read, dicom.write, ".nii.gz")
RADIOGRAPH = Format(dicom.EXTENSIONS, dicom.read_radiograph, pictures.write, ".png", claims=dicom.is_radiograph)
FORMATS = (
    Format((".nii.gz", ".nii"), nifti.read, nifti.write),
    Format((".hdr", ".hdr.gz"), nifti.read_pair, nifti.write_pair, ".nii.gz", data_files=nifti.pair_files),
    Format((".mgz", ".mgh", ".mgh.gz"), nifti.read_mgh, nifti.write_mgh),
    Format((".nrrd", ".nhdr"), itk_files.read_nrrd, itk_files.write_nrrd, data_files=itk_files.nrrd_data_files),
    Format(
        (".mha", ".mhd"), itk_files.read_metaimage, itk_files.write_metaimage, data_files=itk_files.metaimage_data_files
    ),
    RADIOGRAPH,
    DICOM,
    Format(stacks.EXTENSIONS, stacks.read, stacks.write, claims=stacks.claims),
    PICTURE,
)
BY_EXTENSION = {extension: format for format in FORMATS if not format.claims for extension in format.extensions}


def read_image(source: Source, long_side: int | None = None) -> Volume:
    """Reads an image. Raises `UserError`, naming the file and the cause, if it cannot be read in full.

    With `long_side` a picture may come at a reduced scale, though with no fewer pixels than that along its long side.
    """
    format = _format_of(source)
    if long_side and (read_reduced := format.read_reduced):
        return _checked(lambda source: read_reduced(source, long_side), source)
    return _checked(format.read, source)


def read_labels(source: Source) -> Volume:
    """Reads one channel of labels, renumbered as `source` asks. A palette gives indices, and colours 0x1RRGGBB."""
    format = _format_of(source)
    volume = _checked(format.read_labels or format.read, source)
    if len(volume.voxels) > 1:
        raise UserError(f"Cannot read {source.path} as labels: it has {len(volume.voxels)} channels, not one.")
    if source.declared_values and (
        others := sorted({*distinct_values(volume.voxels.round())} - {*source.declared_values})
    ):
        raise UserError(f"{source.path} holds the value {others[0]:g}, which its dataset.json does not declare.")
    values = dict(source.renumbering)
    return replace(volume, voxels=_renumbered(volume.voxels, values)) if values else volume


def mask_colours(source: Source) -> list[int] | None:
    """Returns the colour of each index of a palette mask; nothing for a mask in colour, and None for any other."""
    with suppress(UserError), reading(source.path):
        if source.segments is None and _usual_format(source) is PICTURE:
            return pictures.colours(source.path)
    return None


def _renumbered(labels: np.ndarray, values: dict[int, int]) -> np.ndarray:
    result = labels.astype(np.promote_types(labels.dtype, np.min_scalar_type(max(values.values()))))
    whole = labels.round() if labels.dtype.kind == "f" else labels
    for stored in values.keys() & {0, *distinct_values(whole)}:
        result[whole == stored] = values[stored]
    return result


def write_image(path: Path, voxels: np.ndarray, like: Source) -> None:
    """Writes (i, j, k) voxels on the grid of `like`, atomically. `path` ends in `output_extension(like)`."""
    if voxels.dtype == bool:
        voxels = voxels.view(np.uint8)
    elif voxels.dtype.kind in "iu" and voxels.itemsize == 8 and voxels.min() >= -(2**31) and voxels.max() < 2**31:
        voxels = voxels.astype(np.int32)  # many viewers cannot open 64-bit integers
    _format_of(like).write(path, voxels, like)


def output_extension(source: Source) -> str:
    """Returns the extension of the results for an image."""
    return _format_of(source).output_extension or image_extension(source.path.name)


def is_picture(source: Source) -> bool:
    """Returns whether a source is a 2D picture, and not a volume."""
    return bool(_extension(source)) and _format_of(source) in (PICTURE, RADIOGRAPH)


def source_files(source: Source) -> tuple[Path, ...]:
    """Returns every file that an image is read from."""
    if source.segments is not None:
        return tuple(
            file for path in dict.fromkeys(one.path for one in source.segments) for file in source_files(Source(path))
        )
    if source.series or source.further_masks:
        return source.series or (source.path, *source.further_masks)
    data_files = _usual_format(source).data_files if _extension(source) else None
    if data_files is None or not source.path.is_file():
        return (source.path,)
    check_present(source.path)
    with reading(source.path):
        return (source.path, *data_files(source.path))


def image_extension(name: str) -> str:
    """Returns the image extension that a file name ends in, in lower case; empty if there is none."""
    _, *suffixes = name.lower().rsplit(".", 2)
    endings = ("." + ".".join(suffixes[start:]) for start in range(len(suffixes)))
    return next((ending for ending in endings if ending in BY_EXTENSION), "")


def image_stem(path: Path) -> str | None:
    """Returns a file's name without its image extension; None if the name is not an image's."""
    extension = image_extension(path.name)
    return path.name[: -len(extension)] if extension else None


def _extension(source: Source) -> str:
    return DICOM.extensions[0] if source.series or source.is_delineation else image_extension(source.path.name)


def _usual_format(source: Source) -> Format:
    if extension := _extension(source):
        return BY_EXTENSION[extension]
    raise UserError(f"Cannot read {source.path}: its name ends in none of {', '.join(BY_EXTENSION)}.")


def _format_of(source: Source) -> Format:
    for format in FORMATS:
        if format.claims and _extension(source) in format.extensions:
            with suppress(UserError), reading(source.path):  # reading it in the usual way will say what is wrong
                if format.claims(source):
                    return format
    return _usual_format(source)


def _checked(read: Callable[[Source], Volume], source: Source) -> Volume:
    for path in source_files(source):
        check_present(path)
    with reading(source.path):
        volume = read(source)
        check_affine(volume.affine)
    return volume
