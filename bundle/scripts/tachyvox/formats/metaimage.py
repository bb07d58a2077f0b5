"""MetaImage, with its voxels attached (.mha) or in a file beside it (.mhd)."""

import re
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from tachyvox.case import Source
from tachyvox.formats import itk_files
from tachyvox.formats.detached import data_file, header_bytes
from tachyvox.formats.refusal import reading
from tachyvox.formats.volume import Volume, mm_per

PIECE_BYTES = 2**15  # inflates to 32 MB at most
ZLIB_OR_GZIP = zlib.MAX_WBITS + 32


def read(source: Source) -> Volume:
    header, path, offset = _locate_data(source.path)
    if re.search(rb"^\s*CompressedData\s*=\s*[Tt1]", header, re.MULTILINE):
        _check_inflates(path, offset)
    volume, unit = itk_files.read("Meta", source.path), _unit(header)
    placed = re.search(rb"^\s*(Offset|Position|Origin|TransformMatrix|Rotation|Orientation)\s*=", header, re.MULTILINE)
    sized = re.search(rb"^\s*Element(Spacing|Size)\s*=", header, re.MULTILINE)
    scale = mm_per(unit.decode(errors="replace")) or 1  # ITK takes every unit for a millimetre
    return replace(volume, affine=np.diag([scale] * 3 + [1]) @ volume.affine, placed=bool(placed), sized=bool(sized))


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    """In the input's own unit."""

    def add_unit(written: Path) -> None:
        written.write_bytes(written.read_bytes().replace(b"\nDimSize", b"\nDistanceUnits = " + unit + b"\nDimSize", 1))

    with reading(like.path):
        unit = _unit(_locate_data(like.path)[0])
    itk_files.write("Meta", path, voxels, like.path, add_unit if unit else None)


def data_files(path: Path) -> tuple[Path, ...]:
    _, data, _ = _locate_data(path)
    return () if data == path else (data,)


def _unit(header: bytes) -> bytes:
    field = re.search(rb"^\s*DistanceUnits *= *(\S+)", header, re.MULTILINE)
    return field[1] if field else b""


def _locate_data(path: Path) -> tuple[bytes, Path, int]:
    """The header, the file that holds the voxels, and where they start in it."""
    start = header_bytes(path)
    field = re.search(rb"^[ \t]*ElementDataFile *= *(.+)\n?", start, re.MULTILINE)
    if not field:
        raise ValueError("it does not start with a whole MetaImage header")
    header = start[: field.end()]
    return (
        (header, path, len(header)) if field[1].strip().upper() == b"LOCAL" else (header, data_file(path, field[1]), 0)
    )


def _check_inflates(path: Path, offset: int) -> None:
    """ITK answers a damaged compressed stream with wrong voxels instead of an error."""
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
