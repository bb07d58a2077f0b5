"""Sorts DICOM files into series, and reads each as a volume or a picture."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats import nifti
from tachyvox.formats.delineations import is_delineation
from tachyvox.formats.dicom_files import Header, read_frames, read_header
from tachyvox.formats.refusal import check_present, reading
from tachyvox.formats.suv import in_suv
from tachyvox.formats.volume import LPS_TO_RAS, Volume, as_picture, check_grid, check_size

logger = logging.getLogger(__name__)

EXTENSIONS: tuple[str, ...] = (".dcm", ".ima", ".dicom")
UNEVEN_SLICES = 0.15  # how far a slice may lie from its place; positions are rounded, and a gap moves some by a third
TILT_DEGREES = 0.5
NO_OR_NUMERIC_EXTENSION = re.compile(r"[^.]+|.*\.(\d+|[^.]*[ _][^.]*)")
SLICES_PER_STRAY = 5
SLICE_NAME = re.compile(r"[A-Za-z_]{0,5}[\d._-]*\d{2,}|\d+")  # such as IM0001, or a UID


def read(source: Source) -> Volume:
    """Reads a series or a multi-frame file as a volume of (columns, rows, slices)."""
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
    volume = Volume(voxels, affine, sized=headers[0].is_sized, columns_first=True)
    return (
        in_suv(volume, [header.path for header in headers], slice_of_frame)
        if source.as_suv and headers[0].is_activity
        else volume
    )


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    """Writes NIfTI on the grid of the DICOM volume `like`."""
    with reading(like.path):
        headers = _headers(like)
        affine, slice_of_frame = _grid(headers)
    check_grid(voxels, (*headers[0].size[:2], slice_of_frame.max() + 1))
    nifti.write_with_affine(path, voxels, affine)


def grid_of(source: Source) -> tuple[np.ndarray, np.ndarray]:
    """Returns a volume's affine, and the slice that each frame of each of its files belongs to."""
    with reading(source.path):
        return _grid(_headers(source))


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
    """Returns the affine, and the slice that each frame of each file belongs to."""
    first = headers[0]
    for header in headers:
        if header.size != first.size or not np.allclose(header.steps_mm, first.steps_mm[0], rtol=0, atol=1e-3):
            raise ValueError(f"its slices differ in size, pixel spacing or orientation, as in {header.path.name}")
    positions = np.concatenate([header.positions_mm for header in headers])
    order = np.argsort(positions @ first.normal, kind="stable")
    positions = positions[order]
    affine = np.eye(4)
    affine[:3, :2] = first.steps_mm[0].T
    affine[:3, 2] = _slice_step_mm(positions) if len(positions) > 1 else first.normal * abs(first.thickness_mm)
    affine[:3, 3] = positions[0]
    return LPS_TO_RAS @ affine, np.argsort(order)


def _slice_step_mm(positions: np.ndarray) -> np.ndarray:
    slices = np.arange(len(positions))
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


def is_radiograph(source: Source) -> bool:
    """Returns whether a source is one DICOM picture with no position: a radiograph, photograph or screenshot."""
    header = read_header(source.series[0] if source.series else source.path) if len(source.series) < 2 else None
    return header is not None and header.is_picture


def read_radiograph(source: Source) -> Volume:
    """Reads a DICOM picture, measured in pixels: the detector's spacing is not the patient's, and is often absent."""
    header = read_header(source.series[0] if source.series else source.path)
    if header is None:
        raise ValueError("it is DICOM, but not an image")
    return as_picture(np.ascontiguousarray(read_frames(header)[..., 0].T), source.pixel_size_mm)


def is_dicom(path: Path) -> bool:
    """Returns whether a file is DICOM, by its extension or, where it has none, by its content."""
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


class Series(NamedTuple):
    """The DICOM files that make one image, and what kind of image it is."""

    source: Source
    study: tuple[str, ...] = ()  # the patient's id and the study's
    is_volume: bool = False
    aside: str = ""  # what it is, if it is no scan but comes with one
    uid: tuple[str, ...] = ()  # if it has a file for each slice


def find_series(paths: list[Path]) -> dict[str, Series]:
    """Returns the series and delineations among one folder's files, each by a name that other files do not change.

    A file that cannot be read may belong to any series of slices, so it joins them all, and reading refuses them.
    """
    headers, unreadable, drawn = [], [], set(filter(is_delineation, paths))
    for path in (path for path in paths if path not in drawn):
        try:
            header = read_header(path)
        except UserError:
            unreadable.append(path)
            continue
        if header is None:
            logger.info("%s is left out: it is DICOM, but not an image.", path)
        else:
            headers.append(header)
    stacks, strays = _stacks(headers)
    stacked = {header.path for stack in stacks for header in stack}
    found = {path.name: Series(Source(path, (path,))) for path in ([] if stacks else unreadable)}
    found |= {path.name: Series(Source(path, is_delineation=True)) for path in paths if path in drawn}
    for one in (header for header in headers if header.path not in stacked):
        aside = "no slice of its series" if one.path in strays else _aside(one)
        is_volume, uid = len(one.positions_mm) > 1 and not aside, () if one.stands_alone or aside else one.series
        found[one.path.name] = Series(Source(one.path, (one.path,)), one.examination[:2], is_volume, aside, uid)
    for stack in stacks:
        source, aside = Source(stack[0].path.parent, (*_by_position(stack), *unreadable)), _aside(stack[0])
        found[_name(stack[0])] = Series(source, stack[0].examination[:2], not aside, aside, stack[0].series)
    return found


def joined(parts: list[Source]) -> Source | None:
    """Returns the one volume that the parts of a series make; None if they are copies, or do not fit each other."""
    with suppress(ValueError, UserError):
        headers = [header for part in parts for header in _headers(part)]
        _grid(headers)
        return Source(parts[0].path, tuple(_by_position(headers)))
    return None


def patient_id(source: Source) -> str:
    """Returns DICOM's PatientID; nothing for another format, or for a file that cannot be read."""
    with suppress(UserError):
        if source.series or source.path.name.lower().endswith(EXTENSIONS):
            header = read_header((source.series or (source.path,))[0])
            return header.patient_id if header else ""
    return ""


def _aside(header: Header) -> str:
    if header.is_dose:
        return "a dose grid"
    return "a localizer" if header.is_localizer else "a screenshot" if header.is_capture and header.is_picture else ""


def _stacks(headers: list[Header]) -> tuple[list[list[Header]], set[Path]]:
    """Returns the slices of each volume, and the files that share a volume's series but not its planes."""
    groups = _grouped((header for header in headers if not header.stands_alone), lambda header: header.series)
    stacks, strays = [], set()
    for group in (group for group in groups if len(group) > 1):
        usual = max(_grouped(group, _plane), key=len)
        others = [header for header in group if _plane(header) != _plane(usual[0])]
        are_strays = len(others) * SLICES_PER_STRAY <= len(usual) and all(_is_stray(one, usual[0]) for one in others)
        stacks.append(usual if are_strays else group)
        strays |= {header.path for header in others if are_strays}
    # Some anonymizers give each slice a series of its own.
    alone = _grouped((group[0] for group in groups if len(group) == 1), lambda one: (one.examination, _plane(one)))
    return [*stacks, *filter(_are_consecutive, alone)], strays


def _grouped(headers: Iterable[Header], key: Callable[[Header], Hashable]) -> list[list[Header]]:
    groups = defaultdict(list)
    for header in headers:
        groups[key(header)].append(header)
    return list(groups.values())


def _plane(header: Header) -> Hashable:
    return header.size, *header.steps_mm[0].round(2).ravel().tolist()


def _is_stray(header: Header, usual: Header) -> bool:
    """Returns whether an odd slice is a reference picture that lies across the others, or a screenshot."""
    return abs(header.normal @ usual.normal) < 0.9 or header.is_capture > usual.is_capture


def _are_consecutive(headers: list[Header]) -> bool:
    """Returns whether single slices follow each other as those of one volume do, even with one missing."""
    positions = np.concatenate([header.positions_mm for header in headers])
    steps = np.diff(positions[np.argsort(positions @ headers[0].normal)], axis=0)
    if len(steps) < 2 or np.linalg.norm(steps, axis=1).min() < 1e-3:
        return False
    usual = np.median(steps, axis=0)
    return bool((np.linalg.norm(steps - usual, axis=1) < 0.1 * np.linalg.norm(usual)).mean() > 0.6)


def _by_position(headers: list[Header]) -> list[Path]:
    normal = headers[0].normal
    return [header.path for header in sorted(headers, key=lambda header: float(header.positions_mm[0] @ normal))]


def _name(header: Header) -> str:
    digest = hashlib.sha256(" ".join(header.series).encode()).hexdigest()[:8]
    return f"series{re.sub(r'[^0-9]', '', header.series_number)}-{digest}"
