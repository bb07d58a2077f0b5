"""Reads fastMRI's HDF5 files a slice at a time, with their ISMRMRD header; reads and writes its submission format."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np

from tachyvox.crop import centre_crop, square_crop
from tachyvox.formats.hdf5 import MAX_SLICE_VALUES, Stack, open_hdf5, writing
from tachyvox.formats.kspace import check_layout, check_target, combined_magnitude, sampling_pattern, stored_pattern
from tachyvox.formats.refusal import reading
from tachyvox.formats.volume import check_size

NAMESPACE = "http://www.ismrm.org/ISMRMRD"
ON_A_GRID = ("cartesian", "epi")
INTERPOLATED = 1.05
_LIMITS = "encodingLimits/kspace_encoding_step_1"

EXTENSIONS = (".h5", ".hdf5")
FILES_REMEMBERED = 8192


@dataclass(frozen=True)
class Encoding:
    """Whatever a header leaves out is None."""

    image_shape: tuple[int, int] | None = None
    padding: tuple[int, int] | None = None
    pixel_size_mm: tuple[float, float] | None = None
    slice_thickness_mm: float | None = None
    unstored: tuple[int, int] = (0, 0)  # the columns before and after the stored ones, as with partial Fourier
    coils: int = 0


def parse_encoding(xml: bytes, rows: int, columns: int) -> Encoding:
    """Raises ValueError for a damaged header. `rows` and `columns` are those of the stored k-space."""
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError as error:
        raise ValueError(f"its ismrmrd_header is not valid XML ({error})") from error

    def number(path: str) -> float:
        value = float(root.findtext("/".join(f"{{*}}{tag}" for tag in f"encoding/{path}".split("/"))) or 0)
        return value if 0 < value < math.inf else 0

    if (trajectory := (root.findtext("{*}encoding/{*}trajectory") or "cartesian").strip()) not in ON_A_GRID:
        raise ValueError(f"its trajectory is {trajectory[:20]}, and only Cartesian k-space can be reconstructed")
    height, width, depth = (int(number(f"reconSpace/matrixSize/{axis}")) for axis in "xyz")
    height_mm, width_mm, depth_mm = (number(f"reconSpace/fieldOfView_mm/{axis}") for axis in "xyz")
    encoded = tuple(int(number(f"encodedSpace/matrixSize/{axis}")) for axis in "xy")
    if encoded == (columns, rows) and rows != columns:
        raise ValueError(f"its header says {columns}×{rows}, so the last two axes of 'kspace' seem to be swapped")
    centre, last = (int(number(f"{_LIMITS}/{name}")) for name in ("center", "maximum"))
    first = encoded[1] // 2 - centre
    end = first + last + 1
    lacks_lines = centre > 0 and first >= 0 and columns == last + 1 < encoded[1] <= 4 * columns and end <= encoded[1]
    unstored = (first, encoded[1] - end) if lacks_lines else (0, 0)
    columns += sum(unstored)
    # Limits that were never filled in, or that describe k-space before someone resized it, would hide real lines.
    limits_apply = encoded[1] == columns and first < columns // 2 < end

    shape = (height, width) if height and width else None
    pixel_mm = (height_mm / height, width_mm / width) if all((height, width, height_mm, width_mm)) else None
    own_mm = tuple(number(f"encodedSpace/fieldOfView_mm/{axis}") / size for axis, size in (("x", rows), ("y", columns)))
    if pixel_mm and all(own_mm) and encoded == (rows, columns) and max(np.divide(own_mm, pixel_mm)) > INTERPOLATED:
        # The scanner would have interpolated. Our image has the pixels that were measured.
        pixel_mm = own_mm[0], own_mm[1]
        shape = shape if width > columns else (round(height_mm / own_mm[0]), round(width_mm / own_mm[1]))
    coils = int(root.findtext("{*}acquisitionSystemInformation/{*}receiverChannels") or 0)
    padding = (max(first, 0), min(end, columns)) if limits_apply else None
    return Encoding(shape, padding, pixel_mm, depth_mm / max(depth, 1) or None, unstored, coils)


def header_xml(shape: tuple[int, int], pixel_size_mm: tuple[float, float], slice_thickness_mm: float) -> bytes:
    """The header of a fully sampled Cartesian scan without oversampling."""
    height, width = shape
    space = (
        f"<matrixSize><x>{height}</x><y>{width}</y><z>1</z></matrixSize><fieldOfView_mm>"
        f"<x>{height * pixel_size_mm[0]}</x><y>{width * pixel_size_mm[1]}</y><z>{slice_thickness_mm}</z>"
        "</fieldOfView_mm>"
    )
    return (
        f'<?xml version="1.0" encoding="utf-8"?><ismrmrdHeader xmlns="{NAMESPACE}"><encoding>'
        f"<encodedSpace>{space}</encodedSpace><reconSpace>{space}</reconSpace>"
        "<encodingLimits><kspace_encoding_step_1>"
        f"<minimum>0</minimum><maximum>{width - 1}</maximum><center>{width // 2}</center>"
        "</kspace_encoding_step_1></encodingLimits><trajectory>cartesian</trajectory></encoding></ismrmrdHeader>"
    ).encode()


@dataclass(frozen=True)
class KspaceLabels:
    """What a file says of its scan, which is cheap to read. Missing text is empty."""

    patient_id: str
    acquisition: str
    coils: int


@dataclass(frozen=True)
class KspaceHeader:
    """What is known of a file of k-space as a whole."""

    slices: int
    coils: int
    shape: tuple[int, int]  # of k-space: rows (the readout), columns (the phase encoding)
    crop: tuple[int, int]  # of the target and of reconstructions
    maximum: float | None  # of the target volume; None when the file is undersampled and stores no target
    square_maximum: float | None  # of the target volume's centre square: the data range of the scores
    padding: tuple[int, int]  # only the columns [first:end] were acquired
    has_mask: bool  # it is already undersampled, and its slices come with their own mask
    num_low_frequency: int  # the centre lines of that mask; 0 when unknown
    patient_id: str
    acquisition: str
    pixel_size_mm: tuple[float, float] | None  # from row to row, from column to column
    slice_thickness_mm: float | None


@dataclass(frozen=True)
class KspaceSlice:
    """One slice's k-space, with its target and its mask where the file has them."""

    kspace: np.ndarray  # complex64 (coils, H, W); the caller may change it
    target: np.ndarray | None  # float32, in the header's crop
    mask: np.ndarray | None  # bool (W,), or (H, W) for a pattern that is not made of whole columns


@dataclass(frozen=True)
class _Contents:
    """Where a file's slices are, and how to interpret them."""

    kspace: Stack
    target: Stack | None
    stored_mask: np.ndarray | None
    undersampled: bool
    crop: tuple[int, int]
    encoding: Encoding
    num_low_frequency: int

    @property
    def has_target(self) -> bool:
        return self.target is not None or not self.undersampled

    @property
    def shape(self) -> tuple[int, int]:
        return self.kspace.shape[-2], self.kspace.shape[-1] + sum(self.encoding.unstored)

    def read_kspace(self, index: int) -> np.ndarray:
        stored, unstored = _coils(self.kspace, index), self.encoding.unstored
        return np.pad(stored, ((0, 0), (0, 0), unstored)) if any(unstored) else stored

    def read_target(self, index: int, kspace: np.ndarray | None = None) -> np.ndarray:
        if self.target is not None:
            image = self.target.read(index, np.float32)
        else:
            image = combined_magnitude(self.read_kspace(index) if kspace is None else kspace)
        return np.ascontiguousarray(centre_crop(image, self.crop))

    def read_mask(self, kspace: np.ndarray) -> np.ndarray:
        return _measured(kspace) if self.stored_mask is None else self.stored_mask.copy()


def read_labels(path: Path) -> KspaceLabels:
    """Returns a file's patient, acquisition and number of coils, without reading any k-space."""
    with reading(path), open_hdf5(path) as file:
        shape = _locate_kspace(path, file).shape
        coils = shape[1] if len(shape) == 4 else 1
        return KspaceLabels(_attribute(file, "patient_id"), _attribute(file, "acquisition"), coils)


def read_header(path: Path) -> KspaceHeader:
    """Passes over the target a slice at a time, since a `max` attribute may be absent or left from a larger volume."""
    labels = read_labels(path)
    with reading(path):
        contents = _contents(path)
        slices, (height, width) = contents.kspace.shape[0], contents.shape
        check_layout(contents.read_kspace(slices // 2))
        targets = map(contents.read_target, range(slices if contents.has_target else 0))
        maxima = [(float(target.max()), float(square_crop(target).max())) for target in targets]
    return KspaceHeader(
        slices=slices,
        coils=labels.coils,
        shape=(height, width),
        crop=contents.crop,
        maximum=max((whole for whole, _ in maxima), default=None),
        square_maximum=max((square for _, square in maxima), default=None),
        padding=contents.encoding.padding or (0, width),
        has_mask=contents.undersampled,
        num_low_frequency=contents.num_low_frequency,
        patient_id=labels.patient_id,
        acquisition=labels.acquisition,
        pixel_size_mm=contents.encoding.pixel_size_mm,
        slice_thickness_mm=contents.encoding.slice_thickness_mm,
    )


def read_slice(path: Path, index: int) -> KspaceSlice:
    """Reads one slice of a file."""
    with reading(path):
        contents = _contents(path)
        kspace = contents.read_kspace(index)
        target = contents.read_target(index, kspace) if contents.has_target else None
        return KspaceSlice(kspace, target, contents.read_mask(kspace) if contents.undersampled else None)


def open_array(kspace: np.ndarray) -> tuple[KspaceHeader, Callable[[int], KspaceSlice]]:
    """Returns a header and a reader of slices for complex (slices[, coils], rows, columns) k-space in memory."""
    rows, columns = kspace.shape[-2:]
    stack = np.ascontiguousarray(kspace, np.complex64).reshape(len(kspace), -1, rows, columns)
    with reading(Path("the array")):
        if not np.isfinite(stack.view(np.float32)).all():
            raise ValueError("it holds NaN or infinite values")
        check_layout(stack[len(stack) // 2])
    has_mask, shape = _has_gaps(stack), (rows, columns)
    slices, coils = stack.shape[:2]
    header = KspaceHeader(slices, coils, shape, shape, None, None, (0, columns), has_mask, 0, "", "", None, None)
    return header, lambda index: KspaceSlice(stack[index], None, _measured(stack[index]) if has_mask else None)


def check_stored_target(path: Path) -> None:
    """Refuses a file whose target, in two of its slices, is not the image of its k-space."""
    with reading(path):
        contents = _contents(path)
        if contents.target is not None:
            slices = contents.kspace.shape[0]
            for index in {slices // 2, slices // 2 if contents.undersampled else slices // 4}:
                image = centre_crop(combined_magnitude(contents.read_kspace(index)), contents.crop)
                check_target(image, contents.read_target(index), contents.undersampled)


def read_target(path: Path) -> np.ndarray:
    """The float32 (slices, h, w) target: the stored one, else the root sum of squares of fully sampled k-space."""
    with reading(path):
        contents = _contents(path)
        if not contents.has_target:
            raise ValueError("it is already undersampled and stores no target")
        check_size((contents.kspace.shape[0], *contents.crop))
        return np.stack([contents.read_target(index) for index in range(contents.kspace.shape[0])])


def read_reconstruction(path: Path) -> np.ndarray:
    """A submission as float32 (slices, h, w). fastMRI's own scripts also write (slices, 1, h, w)."""
    with reading(path):
        with open_hdf5(path) as file:
            stack = _locate_magnitudes(path, file, "reconstruction", ranks=(3, 4))
        if stack.shape[1:-2] not in ((), (1,)):
            raise ValueError(f"'reconstruction' has the shape {stack.shape}, not (slices, height, width)")
        check_size(stack.shape)
        return np.stack([stack.read(index, np.float32).reshape(stack.shape[-2:]) for index in range(stack.shape[0])])


def write_reconstruction(path: Path, volume: np.ndarray) -> None:
    """Writes (slices, rows, columns) in fastMRI's submission format."""
    with writing(path) as file:
        file["reconstruction"] = np.asarray(volume, np.float32)


def _contents(path: Path) -> _Contents:
    status = path.stat()
    return _inspect(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=FILES_REMEMBERED)
def _inspect(path: Path, version: tuple[int, ...]) -> _Contents:
    """`version` only keys the cache, so that a file that was replaced is inspected again."""
    with open_hdf5(path) as file:
        kspace = _locate_kspace(path, file)
        height, width = kspace.shape[-2:]
        target = _locate_target(path, file, kspace)
        mask = stored_pattern(_small_array(file, "mask"), (height, width)) if "mask" in file else None
        xml = _small_array(file, "ismrmrd_header").item() if "ismrmrd_header" in file else b""
        centre_lines = int(float(_attribute(file, "num_low_frequency") or 0))
    encoding = parse_encoding(xml, height, width) if xml else Encoding()
    if len(kspace.shape) == 4 and target is None and kspace.shape[0] == encoding.coils != kspace.shape[1] > 1:
        coils = encoding.coils
        raise ValueError(f"its header says {coils} coils, so 'kspace' seems to have its coils before its slices")
    width += sum(encoding.unstored)
    if mask is not None:
        mask = np.pad(mask, [*[(0, 0)] * (mask.ndim - 1), encoding.unstored])
    crop_height, crop_width = target.shape[-2:] if target else encoding.image_shape or (height, width)
    if crop_width > width:  # some of fastMRI's FLAIR scans are narrower than their stated image
        crop_height, crop_width = min(crop_height, width), width
    undersampled = mask is not None or _has_gaps(_coils(kspace, index) for index in range(kspace.shape[0]))
    return _Contents(kspace, target, mask, undersampled, (min(crop_height, height), crop_width), encoding, centre_lines)


def _locate_kspace(path: Path, file: h5py.File) -> Stack:
    kspace = Stack.locate(path, file, "kspace", ranks=(3, 4))
    if kspace.dtype.kind != "c":
        raise ValueError(f"'kspace' holds {kspace.dtype}, not complex numbers")
    return kspace


def _locate_magnitudes(path: Path, file: h5py.File, name: str, ranks: tuple[int, ...]) -> Stack:
    stack = Stack.locate(path, file, name, ranks)
    if stack.dtype.kind == "c":
        raise ValueError(f"'{name}' holds complex numbers, not magnitudes")
    return stack


def _locate_target(path: Path, file: h5py.File, kspace: Stack) -> Stack | None:
    # Single-coil files also carry the multi-coil image, which is not their target.
    single_coil = kspace.shape[1:-2] in ((), (1,))
    name = "reconstruction_esc" if single_coil and "reconstruction_esc" in file else "reconstruction_rss"
    if name not in file:
        return None
    target = _locate_magnitudes(path, file, name, ranks=(3,))
    if target.shape[0] != kspace.shape[0]:
        raise ValueError(f"'{name}' has {target.shape[0]} slices and 'kspace' has {kspace.shape[0]}")
    return target


def _coils(kspace: Stack, index: int) -> np.ndarray:
    return kspace.read(index, np.complex64).reshape(-1, *kspace.shape[-2:])


def _has_gaps(slices: Iterable[np.ndarray]) -> bool:
    """Returns whether the first slice that holds anything is undersampled."""
    return next((sampling_pattern(coils) is not None for coils in slices if coils.any()), False)


def _measured(kspace: np.ndarray) -> np.ndarray:
    pattern = sampling_pattern(kspace)
    return np.ones(kspace.shape[-1], bool) if pattern is None else pattern


def _small_array(file: h5py.File, name: str) -> np.ndarray:
    if not isinstance(file[name], h5py.Dataset) or file[name].nbytes > MAX_SLICE_VALUES:
        raise ValueError(f"'{name}' is not an array of at most {MAX_SLICE_VALUES} bytes")
    return np.asarray(file[name][()])


def _attribute(file: h5py.File, name: str) -> str:
    value = np.asarray(file.attrs.get(name, "")).item()
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
