"""A DICOM series or multi-frame file, as a volume of (columns, rows, slices). Results are written as NIfTI."""

import logging
from pathlib import Path

import numpy as np

from tachyvox.case import Source
from tachyvox.formats import nifti
from tachyvox.formats.dicom_header import Header, read_header
from tachyvox.formats.dicom_pixels import read_frames
from tachyvox.formats.refusal import reading
from tachyvox.formats.volume import LPS_TO_RAS, Volume, check_grid, check_size

logger = logging.getLogger(__name__)

EXTENSIONS = (".dcm", ".ima", ".dicom")
UNEVEN_SLICES = 0.15  # how far a slice may lie from its place; positions are rounded, and a gap moves some by a third
TILT_DEGREES = 0.5


def read(source: Source) -> Volume:
    headers = _headers(source)
    affine, slice_of_frame = _grid(headers)
    columns, rows, samples = headers[0].size
    shape = (samples, columns, rows, slice_of_frame.max() + 1)
    check_size(shape)
    voxels = np.empty(0, np.uint8)
    done = 0
    for header in headers:
        frames = read_frames(header)
        if not done:
            voxels = np.zeros((len(frames), *shape[1:]), frames.dtype, order="F")  # a palette gives three channels
        common = np.result_type(voxels, frames)  # each slice has its own rescaling
        voxels = voxels.astype(np.float32 if common.kind == "f" else common, copy=False)
        voxels[..., slice_of_frame[done : done + frames.shape[3]]] = frames
        done += frames.shape[3]
    if (tilt := _tilt_degrees(affine)) > TILT_DEGREES:
        logger.info("%s has a gantry tilt of %.1f degrees, which is kept as shear in its affine.", source.path, tilt)
    return Volume(voxels, affine, sized=headers[0].is_sized, columns_first=True)


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    with reading(like.path):
        headers = _headers(like)
        affine, slice_of_frame = _grid(headers)
    check_grid(voxels, (*headers[0].size[:2], slice_of_frame.max() + 1))
    nifti.write_with_affine(path, voxels, affine)


def _headers(source: Source) -> list[Header]:
    headers = []
    for path in source.series or (source.path,):
        header = read_header(path)
        if header is None:
            raise ValueError("it is DICOM, but not an image")
        if header.obstacle:
            raise ValueError(header.obstacle)
        headers.append(header)
    return headers


def _grid(headers: list[Header]) -> tuple[np.ndarray, np.ndarray]:
    """The affine, and the slice that each frame of each file is."""
    first = headers[0]
    for header in headers:
        if header.size != first.size or not np.allclose(header.steps_mm, first.steps_mm[0], rtol=0, atol=1e-3):
            raise ValueError(f"its slices differ in size, pixel spacing or orientation, as in {header.path.name}")
    positions = np.concatenate([header.positions_mm for header in headers])
    order = np.argsort(positions @ first.normal, kind="stable")
    positions = positions[order]
    affine = np.eye(4)
    affine[:3, :2] = first.steps_mm[0].T
    slices = _slices_of_segmentation(positions, first) if first.is_segmentation else np.arange(len(positions))
    affine[:3, 2] = _slice_step_mm(positions, slices) if len(positions) > 1 else first.normal * abs(first.thickness_mm)
    affine[:3, 3] = positions[0]
    return LPS_TO_RAS @ affine, slices[np.argsort(order)]


def _slices_of_segmentation(positions: np.ndarray, header: Header) -> np.ndarray:
    """Returns each frame's slice, with room for the empty frames that were not stored."""
    depths, stated = (positions - positions[0]) @ header.normal, abs(header.thickness_mm)
    nearest = np.diff(depths).min() if len(depths) > 1 else stated
    step = max(nearest, 1e-3) / max(1, round(nearest / stated))
    return np.concatenate([[0], np.rint(np.diff(depths) / step).clip(1).cumsum()]).astype(int)


def _slice_step_mm(positions: np.ndarray, slices: np.ndarray) -> np.ndarray:
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    if gaps.min() < 1e-3:
        raise ValueError("several slices share a position, as copies or time points do; convert it with dcm2niix")
    step = (positions[-1] - positions[0]) / slices[-1]
    misplaced = np.linalg.norm(positions - positions[0] - np.outer(slices, step), axis=1)
    if misplaced.max() > UNEVEN_SLICES * np.linalg.norm(step):
        raise ValueError(f"a slice is missing or the spacing is uneven: {gaps.min():.4g} to {gaps.max():.4g} mm apart")
    return step


def _tilt_degrees(affine: np.ndarray) -> float:
    normal, step = np.cross(affine[:3, 0], affine[:3, 1]), affine[:3, 2]
    return float(np.degrees(np.arctan2(np.linalg.norm(np.cross(normal, step)), normal @ step)))
