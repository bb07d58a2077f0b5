"""Opens and writes HDF5 files, and reads single slices of their arrays. Bad content raises ValueError."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from tachyvox.formats.refusal import check_present
from tachyvox.system.atomic import atomic_path

MAX_SLICES = 2**14
MAX_SLICE_VALUES = 2**28  # 44 times a 20-coil 768×396 slice


def open_hdf5(path: Path) -> h5py.File:
    """Opens an HDF5 file for reading."""
    check_present(path)
    # Read-only and network file systems often have no locks, and nothing here changes a file in place.
    return h5py.File(path, "r", locking=False)


@contextmanager
def writing(path: Path) -> Iterator[h5py.File]:
    """A new file that appears whole or not at all. Python does the writing, so a full disk is a plain OSError."""
    with atomic_path(path) as partial, partial.open("w+b") as stream, h5py.File(stream, "w") as file:
        yield file


@dataclass(frozen=True)
class Stack:
    """An array of slices in a file. It holds no handle, so threads and forked processes may share it."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int | None  # where its bytes start, if they lie in one uncompressed run in NumPy's own layout

    @classmethod
    def locate(cls, path: Path, file: h5py.File, name: str, ranks: tuple[int, ...]) -> "Stack":
        """Finds an array in an open file. Refuses one that is missing, too large, or not of these ranks."""
        dataset = file.get(name)
        if not isinstance(dataset, h5py.Dataset):
            raise ValueError(f"it has no '{name}' array")
        shape = tuple(dataset.shape or ())
        if len(shape) not in ranks or 0 in shape:
            raise ValueError(f"'{name}' has the shape {shape}, but needs {' or '.join(map(str, ranks))} non-empty axes")
        if shape[0] > MAX_SLICES or math.prod(shape[1:]) > MAX_SLICE_VALUES:
            limit = f"{MAX_SLICES} slices of {MAX_SLICE_VALUES} values"
            raise ValueError(f"'{name}' claims the shape {shape}; the limit is {limit}")
        if dataset.dtype.kind not in "iufc":
            raise ValueError(f"'{name}' holds {dataset.dtype}, not numbers")
        plain = (
            dataset.file == file
            and dataset.id.get_storage_size() == dataset.nbytes
            and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        )
        return cls(path, name, shape, dataset.dtype, dataset.id.get_offset() if plain else None)

    def read(self, index: int, dtype: type[np.inexact]) -> np.ndarray:
        """One slice, with finite values only. A plain read skips the opening of the file and h5py's global lock."""
        if not 0 <= index < self.shape[0]:
            raise ValueError(f"it has no slice {index}")
        if self.offset is None:
            with open_hdf5(self.path) as file:
                values = file[self.name][index]
        else:
            count = math.prod(self.shape[1:])
            start = self.offset + index * count * self.dtype.itemsize
            values = np.fromfile(self.path, self.dtype, count, offset=start).reshape(self.shape[1:])
        values = values.astype(dtype, copy=False)
        if not np.isfinite(values.view(np.float32)).all():
            raise ValueError(f"slice {index} of '{self.name}' holds NaN or infinite values")
        return values
