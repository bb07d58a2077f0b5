"""FreeSurfer's .mgh and .mgz."""

from pathlib import Path
from typing import Any

import numpy as np
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader, footer_dtype, header_dtype

from tachyvox.case import Source
from tachyvox.formats.refusal import reading
from tachyvox.formats.streams import open_stream, read_voxels, write_voxels
from tachyvox.formats.volume import Volume, check_grid

VERSION_1 = b"\0\0\0\1"  # FreeSurfer 8 keeps a file's intent, such as "labels", in the middle two bytes
STORED_TYPES = ("uint8", "int16", "int32", "float32")


def read(source: Source) -> Volume:
    with open_stream(source.path) as stream:
        header = _read_header(stream)
        voxels = read_voxels(stream, header.get_data_shape(), header.get_data_dtype())
    return Volume(voxels, header.get_affine().astype(np.float64))


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    with reading(like.path), open_stream(like.path) as stream:
        header = _read_header(stream)
    check_grid(voxels, header.get_data_shape())
    header["dims"][3] = 1  # set_data_shape would reset the voxel size
    widest = np.float32 if voxels.dtype.kind == "f" else np.int32
    header.set_data_dtype(voxels.dtype if voxels.dtype.name in STORED_TYPES else widest)
    start = header.binaryblock[: header_dtype.itemsize].ljust(DATA_OFFSET, b"\0")
    write_voxels(path, start, voxels, header.get_data_dtype(), footer=bytes(footer_dtype.itemsize))


def _read_header(stream: Any) -> Any:
    block = stream.read(DATA_OFFSET)
    if len(block) < DATA_OFFSET or block[:4:3] != VERSION_1[::3]:
        raise ValueError("it does not start with a whole MGH header")
    return MGHHeader(VERSION_1 + block[len(VERSION_1) : header_dtype.itemsize])
