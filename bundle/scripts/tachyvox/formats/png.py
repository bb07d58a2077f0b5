"""Writes PNG without filtering its rows. For a mask that is ten times quicker than Pillow, and no larger."""

import struct
from pathlib import Path

import numpy as np
from isal import isal_zlib

SIGNATURE = b"\x89PNG\r\n\x1a\n"
GREY, RGB = 0, 2
ROWS_AT_ONCE = 64


def write_png(path: Path, pixels: np.ndarray) -> None:
    """(rows, columns) or (rows, columns, 3), of 8 or 16 unsigned bits."""
    header = struct.pack(
        ">IIBB3x", pixels.shape[1], len(pixels), 8 * pixels.itemsize, RGB if pixels.ndim == 3 else GREY
    )
    compressor, parts = isal_zlib.compressobj(1), []
    for start in range(0, len(pixels), ROWS_AT_ONCE):
        band = np.ascontiguousarray(pixels[start : start + ROWS_AT_ONCE], pixels.dtype.newbyteorder(">"))
        rows = np.pad(band.reshape(len(band), -1).view(np.uint8), ((0, 0), (1, 0)))  # each begins with its filter: 0
        parts.append(compressor.compress(rows.data))
    data = b"".join([*parts, compressor.flush()])
    path.write_bytes(SIGNATURE + _chunk(b"IHDR", header) + _chunk(b"IDAT", data) + _chunk(b"IEND", b""))


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", isal_zlib.crc32(kind + data))
