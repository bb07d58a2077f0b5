"""Small pictures and masks with known pixels."""

import struct
import zlib

import numpy as np
from PIL import Image

from tachyvox.case import Source

COLOURS = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
MASK = np.zeros((24, 40), np.uint8)
MASK[5:15, 7:30] = 1


def saved(image, path, **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return Source(path)


def pixels(volume):
    return np.moveaxis(volume.voxels, 0, -1).squeeze()


def png(path, values, colour_type, size=None):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = struct.pack(">IIBBBBB", *(size or values.shape[1::-1]), 16, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + data) + chunk(b"IEND"))
    return Source(path)
