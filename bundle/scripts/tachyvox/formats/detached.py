"""Text headers that may keep their voxels in another file."""

import os
import re
from pathlib import Path

MAX_HEADER_BYTES = 2**20  # Slicer writes some 600 bytes for each segment


def header_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_HEADER_BYTES)


def data_file(header: Path, field: bytes) -> Path:
    name = os.fsdecode(field.strip())
    if re.fullmatch(r"LIST( .*)?|.*%\d*d.*( +-?\d+){2,}", name):
        raise ValueError("its voxels are spread over a list of files; save it as one file")
    return header.parent / name
