"""Reads and writes, through ITK, NRRD and MetaImage.

Each has its voxels attached (.nrrd, .mha) or in a file beside the header (.nhdr, .mhd).
"""

import os
import re
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tachyvox.case import Source
from tachyvox.formats.refusal import reading
from tachyvox.formats.volume import COMPLEX, LPS_TO_RAS, Volume, check_grid, check_size, mm_per, ordered, spatial_shape
from tachyvox.system.atomic import PARTIAL_PREFIX, as_written, atomic_path

PIECE_BYTES = 2**15  # inflates to 32 MB at most
ZLIB_OR_GZIP = zlib.MAX_WBITS + 32
MAX_HEADER_BYTES = 2**20  # Slicer writes some 600 bytes for each segment
# By stored type, the narrowest that holds it among those that ITK is built for; else double.
VECTOR_TYPES = {"unsigned_char": "UC", "char": "SS", "short": "SS", "unsigned_short": "US", "float": "F"}
SCALAR_TYPES = {**VECTOR_TYPES, "int": "SI", "unsigned_int": "UI"}
LOCK = threading.Lock()  # ITK's NRRD and MetaImage code keeps global state


def read_nrrd(source: Source) -> Volume:
    """Reads a NRRD image, with its affine in millimetres."""
    volume, header = read("Nrrd", source.path), nrrd_header(source.path).lower()
    scale = [*(mm_per(unit) or 1 for unit in _nrrd_units(source.path)), 1, 1, 1][:3]  # ITK takes each for a millimetre
    placed = bool(re.search(rb"^space ?directions:", header, re.MULTILINE))
    sized = placed or bool(re.search(rb"^spacings:", header, re.MULTILINE))
    return replace(volume, affine=np.diag([*scale, 1]) @ volume.affine, placed=placed, sized=sized)


def write_nrrd(path: Path, voxels: np.ndarray, like: Source) -> None:
    """Writes NRRD on the grid of `like` and in its unit, so that it overlays whether or not a viewer converts units."""

    def add_units(written: Path) -> None:
        line = "space units:" + "".join(f' "{unit}"' for unit in units)
        written.write_bytes(written.read_bytes().replace(b"\nkinds:", f"\n{line}\nkinds:".encode(), 1))

    units = _nrrd_units(like.path)
    write("Nrrd", path, voxels, like.path, add_units if set(map(mm_per, units)) - {1, None} else None)


def nrrd_data_files(path: Path) -> tuple[Path, ...]:
    """Returns the file that holds a NRRD header's voxels; nothing if they are attached."""
    field = re.search(rb"^data ?file: (.+)", nrrd_header(path), re.MULTILINE | re.IGNORECASE)
    return (_data_file(path, field[1]),) if field else ()


def nrrd_header(path: Path) -> bytes:
    """Returns the lines before a NRRD file's voxels."""
    return re.split(rb"\n\r?\n", _header_bytes(path), maxsplit=1)[0]


def _nrrd_units(path: Path) -> list[str]:
    header = nrrd_header(path).decode(errors="replace")
    field = re.search(r"^(?:space ?)?units: (.+)", header, re.MULTILINE | re.IGNORECASE)
    return re.findall(r'"([^"]*)"', field[1].replace('""', ""))[:3] if field else []


def read_metaimage(source: Source) -> Volume:
    """Reads a MetaImage, with its affine in millimetres."""
    header, path, offset = _locate_data(source.path)
    if re.search(rb"^\s*CompressedData\s*=\s*[Tt1]", header, re.MULTILINE):
        _check_inflates(path, offset)
    volume, unit = read("Meta", source.path), _metaimage_unit(header)
    placed = re.search(rb"^\s*(Offset|Position|Origin|TransformMatrix|Rotation|Orientation)\s*=", header, re.MULTILINE)
    sized = re.search(rb"^\s*Element(Spacing|Size)\s*=", header, re.MULTILINE)
    scale = mm_per(unit.decode(errors="replace")) or 1  # ITK takes every unit for a millimetre
    return replace(volume, affine=np.diag([scale] * 3 + [1]) @ volume.affine, placed=bool(placed), sized=bool(sized))


def write_metaimage(path: Path, voxels: np.ndarray, like: Source) -> None:
    """Writes a MetaImage on the grid of `like` and in its unit."""

    def add_unit(written: Path) -> None:
        written.write_bytes(written.read_bytes().replace(b"\nDimSize", b"\nDistanceUnits = " + unit + b"\nDimSize", 1))

    with reading(like.path):
        unit = _metaimage_unit(_locate_data(like.path)[0])
    write("Meta", path, voxels, like.path, add_unit if unit else None)


def metaimage_data_files(path: Path) -> tuple[Path, ...]:
    """Returns the file that holds a MetaImage header's voxels; nothing if they are attached."""
    _, data, _ = _locate_data(path)
    return () if data == path else (data,)


def _metaimage_unit(header: bytes) -> bytes:
    field = re.search(rb"^\s*DistanceUnits *= *(\S+)", header, re.MULTILINE)
    return field[1] if field else b""


def _locate_data(path: Path) -> tuple[bytes, Path, int]:
    """Returns a MetaImage's header, the file that holds its voxels, and where they start in it."""
    start = _header_bytes(path)
    field = re.search(rb"^[ \t]*ElementDataFile *= *(.+)\n?", start, re.MULTILINE)
    if not field:
        raise ValueError("it does not start with a whole MetaImage header")
    header, is_attached = start[: field.end()], field[1].strip().upper() == b"LOCAL"
    return (header, path, len(header)) if is_attached else (header, _data_file(path, field[1]), 0)


def _check_inflates(path: Path, offset: int) -> None:
    """Refuses a damaged compressed stream, for which ITK would give wrong voxels and no error."""
    inflater = zlib.decompressobj(ZLIB_OR_GZIP)
    with path.open("rb") as file:
        file.seek(offset)
        while not inflater.eof:
            if not (piece := file.read(PIECE_BYTES)):
                raise EOFError
            try:
                inflater.decompress(piece)
            except zlib.error as error:
                raise ValueError(f"its compressed data is damaged ({error})") from error


def _header_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_HEADER_BYTES)


def _data_file(header: Path, field: bytes) -> Path:
    name = os.fsdecode(field.strip())
    if re.fullmatch(r"LIST( .*)?|.*%\d*d.*( +-?\d+){2,}", name):
        raise ValueError("its voxels are spread over a list of files; save it as one file")
    return header.parent / name


def read(kind: str, path: Path) -> Volume:
    """Reads a file with the ITK reader that `kind` names: "Nrrd", "Meta" or "GDCM"."""
    with _itk() as itk, _named_in_unicode(path) as path:
        header = _header(kind, path)
        shape, components = _shape(header), header.GetNumberOfComponents()
        stored = header.GetComponentTypeAsString(header.GetComponentType())
        template, types = (itk.Image, SCALAR_TYPES) if components == 1 else (itk.VectorImage, VECTOR_TYPES)
        image_type = template[getattr(itk, types.get(stored, "D")), len(shape)]
        reader = itk.ImageFileReader[image_type].New(FileName=str(path), ImageIO=_io(kind))
        reader.Update()
        # The memoryview keeps ITK's buffer alive, which a plain view of its array would not.
        values = np.asarray(itk.array_view_from_image(reader.GetOutput()).data)
        by_channel = values.reshape(-1, *spatial_shape(shape)[::-1], components).transpose(0, 4, 3, 2, 1)
        return Volume(by_channel.reshape(-1, *spatial_shape(shape)), _affine(header), columns_first=True)


def write(kind: str, path: Path, voxels: np.ndarray, like: Path, amend: Callable[[Path], None] | None = None) -> None:
    """Writes voxels on the grid of `like`, atomically. `amend` may change the header before it gets its name."""
    with _itk() as itk:
        with reading(like), _named_in_unicode(like) as readable:
            header = _header(kind, readable)
        shape = _shape(header)
        check_grid(voxels, shape)
        shape = shape if np.prod(shape[3:]) == 1 else shape[:3]
        dtype = np.dtype(np.int16) if voxels.dtype == np.int8 else voxels.dtype
        values = ordered(voxels, "F", dtype).T.reshape(shape[::-1])
        image = itk.image_view_from_array(values)
        axes, origin = _geometry(header, len(shape))
        spacing = np.linalg.norm(axes, axis=0)
        image.SetSpacing(spacing.tolist())
        image.SetOrigin(origin.tolist())
        image.SetDirection(itk.matrix_from_array(np.ascontiguousarray(axes / spacing)))
        writer = itk.ImageFileWriter[type(image)].New(Input=image, ImageIO=_io(kind))
        writer.UseCompressionOn()
        writer.SetCompressionLevel(1)
        _write_header_last(writer, path, amend)


def _write_header_last(writer: Any, path: Path, amend: Callable[[Path], None] | None) -> None:
    """Writes into a hidden folder, then moves the files: a detached header names its data file after itself."""
    with atomic_path(path) as partial, tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as folder:
        written = Path(folder, as_written(path.stem).replace("\\", "_") + path.suffix.lower())
        try:
            with _named_in_unicode(Path(folder)) as writable:
                writer.SetFileName(str(writable / written.name))
                writer.Update()
        except RuntimeError as error:
            raise OSError(_description(error)) from error
        if amend:
            amend(written)
        written.replace(partial)
        for data_file in Path(folder).iterdir():
            path.unlink(missing_ok=True)  # an older header must not describe the new data
            data_file.replace(path.with_name(data_file.name))


@contextmanager
def _itk() -> Iterator[Any]:
    with LOCK:
        import itk

        try:
            yield itk
        except RuntimeError as error:
            raise ValueError(f"it is truncated or damaged ({_description(error)})") from error


@contextmanager
def _named_in_unicode(path: Path) -> Iterator[Path]:
    """Yields the path, or a link to it where it is not UTF-8, which ITK cannot take."""
    if as_written(str(path)) == str(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="tachyvox-") as folder:
        is_own_name = as_written(path.name) != path.name
        link = Path(folder, "link" + as_written(path.suffix))
        link.symlink_to((path if is_own_name else path.parent).absolute())
        yield link if is_own_name else link / path.name


def _description(error: RuntimeError) -> str:
    """Returns the last line of ITK's message, without its source location and object address."""
    return re.sub(r"^.*\(0x[0-9a-f]+\): |^\[nrrd\] \w+: ", "", str(error).strip().splitlines()[-1])


def _io(kind: str) -> Any:
    import itk

    return getattr(itk, f"{kind}ImageIO").New()


def _header(kind: str, path: Path) -> Any:
    header = _io(kind)
    header.SetFileName(str(path))
    header.ReadImageInformation()
    check_size((*_shape(header), header.GetNumberOfComponents()))
    if not 2 <= header.GetNumberOfDimensions() <= 4:
        raise ValueError(f"it has {header.GetNumberOfDimensions()} axes, not 2 to 4")
    if header.GetPixelTypeAsString(header.GetPixelType()) == "complex":
        raise ValueError(COMPLEX)
    return header


def _shape(header: Any) -> tuple[int, ...]:
    return tuple(header.GetDimensions(axis) for axis in range(header.GetNumberOfDimensions()))


def _geometry(header: Any, axis_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a step along each of the first axes, as columns, and the origin; in LPS."""
    steps = [np.multiply(header.GetDirection(axis)[:axis_count], header.GetSpacing(axis)) for axis in range(axis_count)]
    return np.column_stack(steps), np.array([header.GetOrigin(axis) for axis in range(axis_count)])


def _affine(header: Any) -> np.ndarray:
    count = min(header.GetNumberOfDimensions(), 3)
    affine = np.eye(4)
    affine[:count, :count], affine[:count, 3] = _geometry(header, count)
    return LPS_TO_RAS @ affine
