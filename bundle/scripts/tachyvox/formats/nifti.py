"""Reads and writes NIfTI and its relatives: .hdr/.img pairs (NIfTI or Analyze 7.5) and FreeSurfer's MGH.

nibabel interprets the headers. The voxels are streamed here: nibabel's reader holds a gzipped image twice and never
reaches the checksum, and ISA-L is faster than zlib.
"""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import nibabel
import numpy as np
from isal import igzip, isal_zlib
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader, footer_dtype, header_dtype
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from numpy.lib.recfunctions import structured_to_unstructured

from tachyvox.case import Source
from tachyvox.formats.refusal import reading
from tachyvox.formats.volume import COMPLEX, MM_PER_UNIT, Volume, check_grid, check_size, ordered, spatial_shape
from tachyvox.system.atomic import atomic_path

logger = logging.getLogger(__name__)

MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}  # by the low three bits of xyzt_units: metres, micrometres
CONFLICT_VOXELS = 0.5  # a qform cannot hold shear and rounds its rotation, so less than this is ordinary
GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "dim_info", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
MGH_VERSION = b"\0\0\0\1"  # FreeSurfer 8 keeps a file's intent, such as "labels", in the middle two bytes
MGH_TYPES = ("uint8", "int16", "int32", "float32")
PIECE_BYTES = 2**20
SLAB_SLICES = 64
GZIP_SUFFIXES = (".gz", ".mgz")
GZIP_START = b"\x1f\x8b\x08"


def read(source: Source) -> Volume:
    """Reads a NIfTI-1 or NIfTI-2 file, with its values scaled and its affine in millimetres."""
    with open_stream(source.path) as stream:
        header = _read_header(stream)
        stream.seek(max(header.get_data_offset(), header.single_vox_offset))
        voxels = read_voxels(stream, header.get_data_shape(), header.get_data_dtype())
    placed, affine = is_placed(header), affine_mm(header, source.path)
    sized = placed or bool(header["xyzt_units"] & 7 or (header["pixdim"][1:4] != 1).any())  # nibabel reads 0 as 1
    return Volume(scaled(voxels, *header.get_slope_inter()), affine, placed=placed, sized=sized)


def scaled(voxels: np.ndarray, slope: float | None, intercept: float | None) -> np.ndarray:
    """Returns the voxels times the slope plus the intercept; float32 voxels are changed in place."""
    if slope is not None and (slope, intercept) != (1, 0):
        voxels = voxels.astype(np.float32, copy=False)
        voxels *= slope
        voxels += intercept
    return voxels


def is_placed(header: Any) -> bool:
    """Returns whether a header states a position. If not, nibabel makes up an affine that mirrors the first axis."""
    return bool(header["qform_code"] or header["sform_code"])


def affine_mm(header: Any, path: Path) -> np.ndarray:
    """Returns a header's affine in millimetres: its sform, else its qform. Warns if they disagree."""
    if _forms_conflict(header):
        _warn_of_conflict(path)
    affine = header.get_best_affine()
    if spatial_shape(header.get_data_shape())[2] == 1 and not affine[:3, 2].any():  # one slice, of no thickness
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    affine[:3] *= MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) & 7, 1.0)
    return affine


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    """Writes NIfTI on the grid of the NIfTI file `like`."""
    write_with_header(path, voxels, header_of(like.path))


def write_with_header(path: Path, voxels: np.ndarray, original: Any) -> None:
    """Writes NIfTI with the geometry of the header `original`."""
    check_grid(voxels, original.get_data_shape())
    _write(path, voxels, geometry_header(original))


def geometry_header(original: Any) -> Any:
    """Returns a header for one channel, with the geometry of `original` and none of its other fields."""
    header, shape = Nifti2Header() if isinstance(original, Nifti2Header) else Nifti1Header(), original.get_data_shape()
    header.set_data_shape(shape if np.prod(shape[3:]) == 1 else shape[:3])
    for name in GEOMETRY_FIELDS:
        header[name] = original[name]
    return header


def header_of(path: Path) -> Any:
    """Returns a NIfTI file's header."""
    with reading(path), open_stream(path) as stream:
        return _read_header(stream)


def write_with_affine(path: Path, voxels: np.ndarray, affine: np.ndarray) -> None:
    """Writes NIfTI-1 with an affine from voxel indices to the scanner's RAS millimetres."""
    header = Nifti1Header()
    header.set_data_shape(voxels.shape)
    header.set_xyzt_units("mm")
    header.set_sform(affine, "scanner")
    header.set_qform(affine, "scanner")
    if _forms_conflict(header):  # a qform cannot hold a gantry tilt
        header["qform_code"] = 0
    _write(path, voxels, header)


def _write(path: Path, voxels: np.ndarray, header: Any) -> None:
    header.set_data_dtype(voxels.dtype)
    header.set_data_offset(header.single_vox_offset)
    write_voxels(path, header.binaryblock.ljust(header.single_vox_offset, b"\0"), voxels, header.get_data_dtype())


def _read_header(stream: Any) -> Any:
    block = b""
    for kind in (Nifti1Header, Nifti2Header):
        block += stream.read(kind.sizeof_hdr - len(block))
        if kind.may_contain_header(block):
            return kind(block)
    raise ValueError("it does not start with a whole NIfTI header")


def _forms_conflict(header: Any) -> bool:
    if not (header["qform_code"] and header["sform_code"]):
        return False
    try:
        qform = header.get_qform()
    except ValueError:  # its quaternion is no rotation
        return True
    corners = np.array([(*(np.array(spatial_shape(header.get_data_shape())) * at), 1) for at in np.ndindex(2, 2, 2)])
    apart = np.linalg.norm(corners @ (qform - header.get_sform()).T, axis=1).max()
    return bool(apart > CONFLICT_VOXELS * header["pixdim"][1:4].min())


@lru_cache(maxsize=2**16)
def _warn_of_conflict(path: Path) -> None:
    logger.warning("%s: its qform and sform disagree. The sform is used; some viewers use the qform.", path)


def read_pair(source: Source) -> Volume:
    """Reads a .hdr with its voxels in an .img: a NIfTI pair, or Analyze 7.5."""
    image = _open_pair(source.path)
    stored = image.dataobj
    with open_stream(pair_files(source.path)[0]) as stream:
        stream.seek(stored.offset)
        voxels = scaled(read_voxels(stream, stored.shape, stored.dtype), stored.slope, stored.inter)
    if isinstance(image, nibabel.Nifti1Pair):
        return Volume(voxels, affine_mm(image.header, source.path), placed=is_placed(image.header))
    return Volume(voxels, _analyze_affine_mm(image), placed=len(pair_files(source.path)) > 1)


def write_pair(path: Path, voxels: np.ndarray, like: Source) -> None:
    """Writes one NIfTI file on the grid of the .hdr/.img pair `like`."""
    with reading(like.path):
        image = _open_pair(like.path)
    if isinstance(image, nibabel.Nifti1Pair):
        write_with_header(path, voxels, image.header)
    else:
        check_grid(voxels, image.shape)
        write_with_affine(path, voxels, _analyze_affine_mm(image))


def pair_files(path: Path) -> tuple[Path, ...]:
    """Returns a .hdr's file of voxels, and SPM's file of geometry if there is one."""
    stem = path.name[: path.name.lower().rindex(".hdr")]
    voxels, geometry = (
        [file for ending in endings if os.path.lexists(file := path.with_name(stem + ending))][:1]
        for endings in ((".img", ".img.gz", ".IMG", ".IMG.GZ"), (".mat",))
    )
    return (*(voxels or [path.with_name(f"{stem}.img")]), *geometry)


def _analyze_affine_mm(image: Any) -> np.ndarray:
    unit = image.header["vox_units"].item().partition(b"\0")[0].decode("latin-1").rstrip(". ")
    return np.diag([*[MM_PER_UNIT.get(unit, 1.0)] * 3, 1]) @ image.affine  # most tools leave the field unset


def _open_pair(path: Path) -> Any:
    """Returns nibabel's image, without reading its voxels."""
    try:
        return nibabel.load(path)
    except nibabel.filebasedimages.ImageFileError:
        raise ValueError("it does not start with a whole Analyze or NIfTI header") from None


def read_mgh(source: Source) -> Volume:
    """Reads FreeSurfer's .mgh or .mgz."""
    with open_stream(source.path) as stream:
        header = _read_mgh_header(stream)
        voxels = read_voxels(stream, header.get_data_shape(), header.get_data_dtype())
    return Volume(voxels, header.get_affine().astype(np.float64))


def write_mgh(path: Path, voxels: np.ndarray, like: Source) -> None:
    """Writes MGH on the grid of the MGH file `like`."""
    with reading(like.path), open_stream(like.path) as stream:
        header = _read_mgh_header(stream)
    check_grid(voxels, header.get_data_shape())
    header["dims"][3] = 1  # set_data_shape would reset the voxel size
    widest = np.float32 if voxels.dtype.kind == "f" else np.int32
    header.set_data_dtype(voxels.dtype if voxels.dtype.name in MGH_TYPES else widest)
    start = header.binaryblock[: header_dtype.itemsize].ljust(DATA_OFFSET, b"\0")
    write_voxels(path, start, voxels, header.get_data_dtype(), footer=bytes(footer_dtype.itemsize))


def _read_mgh_header(stream: Any) -> Any:
    block = stream.read(DATA_OFFSET)
    if len(block) < DATA_OFFSET or block[:4:3] != MGH_VERSION[::3]:
        raise ValueError("it does not start with a whole MGH header")
    return MGHHeader(MGH_VERSION + block[len(MGH_VERSION) : header_dtype.itemsize])


@contextmanager
def open_stream(path: Path) -> Iterator[Any]:
    """Opens a file, and unpacks it if its content is gzip: browsers unpack a download and keep its name."""
    with path.open("rb") as file:
        is_gzipped = file.read(len(GZIP_START)) == GZIP_START
    try:
        with igzip.open(path) if is_gzipped else path.open("rb") as stream:
            yield stream
    except (igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise ValueError(f"its compressed data is damaged ({error})") from error


def read_voxels(stream: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Reads an array whose first axis runs fastest, as (channels, i, j, k) in native byte order."""
    check_size(shape)
    if dtype.kind == "c":
        raise ValueError(COMPLEX)
    if dtype.kind not in "iuf" and not dtype.names:
        raise ValueError("its voxel type is not supported")
    values = np.empty(math.prod(map(int, shape)), dtype)
    for start in range(0, values.nbytes, PIECE_BYTES):
        piece = values.view(np.uint8)[start : start + PIECE_BYTES]
        if stream.readinto(piece.data) < len(piece):
            raise EOFError
    while stream.read(PIECE_BYTES):  # gzip verifies its checksum at the end
        pass
    if dtype.names:  # RGB or RGBA
        return structured_to_unstructured(values).T[:3].reshape(3, *spatial_shape(shape), order="F")
    if not dtype.isnative:
        values = values.byteswap(inplace=True).view(dtype.newbyteorder("="))
    return np.moveaxis(values.reshape(*spatial_shape(shape), -1, order="F"), -1, 0)


def write_voxels(path: Path, header: bytes, voxels: np.ndarray, dtype: np.dtype, footer: bytes = b"") -> None:
    """Writes (i, j, k) voxels with i running fastest, atomically. The same voxels give the same bytes."""
    with atomic_path(path) as partial, partial.open("wb") as file, _compressing(file, path) as stream:
        stream.write(header)
        for k in range(0, voxels.shape[2], SLAB_SLICES):
            stream.write(ordered(voxels[:, :, k : k + SLAB_SLICES], "F", dtype).T.reshape(-1).view(np.uint8).data)
        stream.write(footer)


def _compressing(file: IO[bytes], path: Path) -> Any:
    return igzip.IGzipFile("", "wb", 1, file, mtime=0) if path.suffix.lower() in GZIP_SUFFIXES else file
