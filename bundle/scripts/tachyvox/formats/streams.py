"""Moves voxels between arrays and plain or gzipped files, a piece at a time.

nibabel's own reader holds a gzipped image twice and never reaches the checksum; ISA-L is also faster than zlib.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import igzip, isal_zlib
from numpy.lib.recfunctions import structured_to_unstructured

from tachyvox.formats.volume import COMPLEX, check_size, ordered, spatial_shape
from tachyvox.system.atomic import atomic_path

PIECE_BYTES = 2**20
SLAB_SLICES = 64
GZIP_SUFFIXES = (".gz", ".mgz")
GZIP_START = b"\x1f\x8b\x08"


@contextmanager
def open_stream(path: Path) -> Iterator[Any]:
    """By its content, since browsers unpack a download and keep its name, and people rename files."""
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
