"""A prepared case, and its file: a JSON header, then uncompressed arrays that are mapped rather than read."""

import json
import math
import mmap
import os
import struct
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from isal import isal_zlib

from tachyvox.case import Case, CaseStats
from tachyvox.system.atomic import atomic_path

HEADER_LENGTH = struct.Struct("<Q")
ALIGNMENT = 64


Stats = TypeVar("Stats", bound=CaseStats)


@dataclass(frozen=True)
class Item(Generic[Stats]):
    """A unit of work: a case, or one of its slices."""

    case: Case
    slice: int | None = None
    stats: Stats = None  # type: ignore[assignment]  # None where no fingerprint is taken, as in prediction
    nbytes: int = 0  # once preprocessed

    @property
    def identity(self) -> tuple[str, int | None]:
        return self.case.name, self.slice


@dataclass(frozen=True)
class Preprocessed:
    """An item as the network sees it. This is what the cache holds."""

    arrays: dict[str, np.ndarray]
    meta: dict[str, Any] = field(default_factory=dict)  # plain values only, so that a hit equals a miss


def write_entry(path: Path, entry: Preprocessed, dataset: str) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in entry.arrays.items()}
    content = {"meta": entry.meta, "arrays": {name: [array.dtype.str, array.shape] for name, array in arrays.items()}}
    # Any later write moves the file's time off this seal. Some file systems keep only even seconds.
    seal = int(time.time()) // 2 * 2 - 2
    header = json.dumps({**content, "dataset": dataset, "seal": seal, "crc": _checksum(content, arrays)}).encode()
    with atomic_path(path) as partial:
        partial.touch(0o600)
        with partial.open("wb") as file:
            file.write(HEADER_LENGTH.pack(len(header)) + header)
            for array in arrays.values():
                file.write(bytes(-file.tell() % ALIGNMENT))
                file.write(array.reshape(-1).view(np.uint8).data)
        os.utime(partial, (time.time(), seal))


def read_entry(path: Path, verify: bool = False) -> Preprocessed | None:
    """None if the file is missing or damaged. Its checksum is read on request, or when its seal is broken."""
    try:
        mapped, header, modified = _open(path)
        arrays, offset = {}, HEADER_LENGTH.size + HEADER_LENGTH.unpack_from(mapped)[0]
        for name, (dtype, shape) in header["arrays"].items():
            offset += -offset % ALIGNMENT
            arrays[name] = np.frombuffer(mapped, dtype, math.prod(shape), offset).reshape(shape)
            offset += arrays[name].nbytes
        sealed = modified == header["seal"]
        content = {"meta": header["meta"], "arrays": header["arrays"]}
        if (verify or not sealed) and _checksum(content, arrays) != header["crc"]:
            return None
    except (OSError, ValueError, KeyError, TypeError, struct.error):
        return None
    if not sealed:
        with suppress(OSError):  # another user's cache may be read-only
            os.utime(path, (time.time(), header["seal"]))
    return Preprocessed(arrays, header["meta"])


def dataset_of(path: Path) -> str | None:
    try:
        return str(_open(path)[1]["dataset"])
    except (OSError, ValueError, KeyError, TypeError, struct.error):
        return None


def _open(path: Path) -> tuple[mmap.mmap, dict[str, Any], float]:
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        modified = os.fstat(file.fileno()).st_mtime
    (length,) = HEADER_LENGTH.unpack_from(mapped)
    return mapped, json.loads(mapped[HEADER_LENGTH.size : HEADER_LENGTH.size + length]), modified


def _checksum(content: dict[str, Any], arrays: dict[str, np.ndarray]) -> int:
    checksum = isal_zlib.crc32(json.dumps(content).encode())
    for array in arrays.values():
        checksum = isal_zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum
