"""A .hdr with its voxels in an .img: Analyze 7.5, or a NIfTI pair. Results are written as one NIfTI file."""

import os
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from tachyvox.case import Source
from tachyvox.formats import nifti
from tachyvox.formats.refusal import reading
from tachyvox.formats.streams import open_stream, read_voxels
from tachyvox.formats.volume import MM_PER_UNIT, Volume, check_grid

EXTENSIONS = (".hdr", ".hdr.gz")


def read(source: Source) -> Volume:
    image = _opened(source.path)
    stored = image.dataobj
    with open_stream(data_files(source.path)[0]) as stream:
        stream.seek(stored.offset)
        voxels = nifti.scaled(read_voxels(stream, stored.shape, stored.dtype), stored.slope, stored.inter)
    if isinstance(image, nibabel.Nifti1Pair):
        return Volume(voxels, nifti.affine_mm(image.header, source.path), placed=nifti.is_placed(image.header))
    return Volume(voxels, _affine_mm(image), placed=len(data_files(source.path)) > 1)


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    with reading(like.path):
        image = _opened(like.path)
    if isinstance(image, nibabel.Nifti1Pair):
        nifti.write_with_header(path, voxels, image.header)
    else:
        check_grid(voxels, image.shape)
        nifti.write_with_affine(path, voxels, _affine_mm(image))


def data_files(path: Path) -> tuple[Path, ...]:
    """The voxels, and SPM's file of geometry if there is one."""
    stem = path.name[: path.name.lower().rindex(".hdr")]
    voxels, geometry = (
        [file for ending in endings if os.path.lexists(file := path.with_name(stem + ending))][:1]
        for endings in ((".img", ".img.gz", ".IMG", ".IMG.GZ"), (".mat",))
    )
    return (*(voxels or [path.with_name(f"{stem}.img")]), *geometry)


def _affine_mm(image: Any) -> np.ndarray:
    unit = image.header["vox_units"].item().partition(b"\0")[0].decode("latin-1").rstrip(". ")
    return np.diag([*[MM_PER_UNIT.get(unit, 1.0)] * 3, 1]) @ image.affine  # most tools leave the field unset


def _opened(path: Path) -> Any:
    """Reads no voxels."""
    try:
        return nibabel.load(path)
    except nibabel.filebasedimages.ImageFileError:
        raise ValueError("it does not start with a whole Analyze or NIfTI header") from None
