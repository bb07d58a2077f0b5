"""NIfTI-1 and NIfTI-2. nibabel interprets the header, and its rule chooses the affine: sform, else qform."""

import logging
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from tachyvox.case import Source
from tachyvox.formats.refusal import reading
from tachyvox.formats.streams import open_stream, read_voxels, write_voxels
from tachyvox.formats.volume import Volume, check_grid, spatial_shape

logger = logging.getLogger(__name__)

MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # by the low three bits of xyzt_units: metres, micrometres
CONFLICT_VOXELS = 0.5  # a qform cannot hold shear and rounds its rotation, so less than this is ordinary
GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "dim_info", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def read(source: Source) -> Volume:
    with open_stream(source.path) as stream:
        header = _read_header(stream)
        stream.seek(max(header.get_data_offset(), header.single_vox_offset))
        voxels = read_voxels(stream, header.get_data_shape(), header.get_data_dtype())
    placed, affine = is_placed(header), affine_mm(header, source.path)
    sized = placed or bool(header["xyzt_units"] & 7 or (header["pixdim"][1:4] != 1).any())  # nibabel reads 0 as 1
    return Volume(scaled(voxels, *header.get_slope_inter()), affine, placed=placed, sized=sized)


def scaled(voxels: np.ndarray, slope: float | None, intercept: float | None) -> np.ndarray:
    if slope is not None and (slope, intercept) != (1, 0):
        voxels = voxels.astype(np.float32, copy=False)
        voxels *= slope
        voxels += intercept
    return voxels


def is_placed(header: Any) -> bool:
    """With both codes 0, nibabel makes up an affine that mirrors the first axis."""
    return bool(header["qform_code"] or header["sform_code"])


def affine_mm(header: Any, path: Path) -> np.ndarray:
    if _forms_conflict(header):
        _warn_of_conflict(path)
    affine = header.get_best_affine()
    if spatial_shape(header.get_data_shape())[2] == 1 and not affine[:3, 2].any():  # one slice, of no thickness
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    affine[:3] *= MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    return affine


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    with reading(like.path), open_stream(like.path) as stream:
        original = _read_header(stream)
    write_with_header(path, voxels, original)


def write_with_header(path: Path, voxels: np.ndarray, original: Any) -> None:
    """Takes its geometry, and nothing else."""
    shape = original.get_data_shape()
    check_grid(voxels, shape)
    header = Nifti2Header() if isinstance(original, Nifti2Header) else Nifti1Header()
    header.set_data_shape(shape if np.prod(shape[3:]) == 1 else shape[:3])
    for name in GEOMETRY_FIELDS:
        header[name] = original[name]
    _write(path, voxels, header)


def write_with_affine(path: Path, voxels: np.ndarray, affine: np.ndarray) -> None:
    """For a grid that comes from a scanner, and not from another NIfTI file."""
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
