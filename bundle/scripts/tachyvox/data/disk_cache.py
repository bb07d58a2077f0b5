"""The cache on disk, and the signatures that tell whether a case's files have changed since it was filled.

An entry is a JSON header and uncompressed arrays, named by a digest of all that made it.
"""

import json
import math
import mmap
import os
import struct
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from isal import isal_zlib

from tachyvox.case import Case, Preprocessed, Source
from tachyvox.draws import digest, file_digest
from tachyvox.errors import UserError
from tachyvox.formats.images import source_files
from tachyvox.formats.refusal import reading
from tachyvox.records import to_plain
from tachyvox.system.atomic import PARTIAL_PREFIX, atomic_path
from tachyvox.system.machine import free_disk_bytes

HEADER_LENGTH = struct.Struct("<Q")
ALIGNMENT = 64

# "survey" holds the fingerprint's figures. It leaves a case "decoded", so that preprocessing need not read it again.
Kind = Literal["survey", "decoded", "prepared"]
SUFFIX = ".tachyvox"
BUFFERED_BYTES = 2**29  # so much is written to RAM alone; more has to wait for the disk
DISK_BYTES_PER_SECOND = 1e8
OWNER_ONLY = 0o700
ABANDONED_SECONDS = 3600  # a newer unfinished file may be one that a run is writing


def write_entry(path: Path, entry: Preprocessed, dataset: str) -> None:
    """Writes an entry atomically, with a checksum. Only its owner can read the file."""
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
    """Maps an entry; None if it is missing or damaged. The checksum is read on request, or if the seal is broken."""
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
    """Returns the name of the dataset that an entry is from; None if it cannot be read."""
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


@dataclass(frozen=True)
class DiskCache:
    """A folder of entries, each found by its kind and its key."""

    folder: Path
    dataset: str = ""  # for `tachyvox cache` to show
    free_at_start: int = 0  # bytes; 0 where no decoded case is to be left

    def make_private(self) -> None:
        """Creates the folders so that only their owner can enter them: entries are patients' images."""
        self.folder.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        for folder in (self.folder / kind for kind in get_args(Kind)):
            folder.mkdir(OWNER_ONLY, exist_ok=True)
            folder.chmod(OWNER_ONLY)

    def load(self, kind: Kind, key: str, verify: bool = False) -> Preprocessed | None:
        """Returns an entry, mapped into memory; None if it is missing or damaged."""
        return read_entry(self._path(kind, key), verify)

    def save(self, kind: Kind, key: str, entry: Preprocessed) -> None:
        """Writes an entry, in the place of any earlier one."""
        if not (self.folder / kind).is_dir():  # it was deleted meanwhile
            with suppress(OSError):  # writing will say what is wrong
                self.make_private()
        write_entry(self._path(kind, key), entry, self.dataset)

    def leave_decoded(self, key: str, entry: Preprocessed, reading_seconds: float) -> None:
        """Saves a decoded case where that is quicker than reading its source again, and the disk has room to spare."""
        nbytes = sum(array.nbytes for array in entry.arrays.values())
        is_slow = nbytes < DISK_BYTES_PER_SECOND * reading_seconds
        room = min(self.free_at_start / 2, math.inf if is_slow else BUFFERED_BYTES)
        if self.free_at_start and self.free_at_start - self.free_bytes() + nbytes < room:
            self.save("decoded", key, entry)

    def size(self, kind: Kind, key: str) -> int:
        """Returns an entry's bytes on disk; 0 if it is not there."""
        return size_of(self._path(kind, key))

    def state(self, kind: Kind, key: str) -> object:
        """Returns a value that changes whenever the entry's file does."""
        with suppress(FileNotFoundError):
            status = self._path(kind, key).stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return object()

    def discard(self, kind: Kind, key: str) -> None:
        """Deletes an entry, if it is there."""
        self._path(kind, key).unlink(missing_ok=True)

    def free_bytes(self) -> int:
        """Returns the room that is left on the folder's disk."""
        return free_disk_bytes(self.folder)

    def leave_mark(self) -> Path:
        """Creates and returns a file by which other processes can tell whether they see this same folder."""
        mark = self.folder / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{SUFFIX}"
        mark.touch()
        return mark

    def contents(self) -> dict[str, list[Path]]:
        """Returns our files, by dataset. Nothing else in the folder is ever listed or removed."""
        files = defaultdict(list)
        for path in (path for kind in get_args(Kind) for path in (self.folder / kind).glob(f"*/*{SUFFIX}")):
            whole = not path.name.startswith(PARTIAL_PREFIX)
            with suppress(FileNotFoundError):  # a run has renamed or used it meanwhile
                if whole or time.time() - path.stat().st_ctime > ABANDONED_SECONDS:
                    files[(whole and dataset_of(path)) or "(unfinished or damaged)"].append(path)
        return dict(sorted(files.items()))

    def _path(self, kind: Kind, key: str) -> Path:
        return self.folder / f"{kind}/{key[:2]}/{key}{SUFFIX}"


def size_of(path: Path) -> int:
    """Returns the file's size in bytes; 0 if it is not there."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def file_signature(case: Case) -> str:
    """Returns a hash of the files' paths, sizes and times. That includes ctime, as copying tools restore mtime."""
    groups = (case.images, *case.labels)
    classes = [sorted(case.classes)] if case.classes else []  # they come from a table, or a folder's name
    return digest([[_source_state(source) for source in sources] for sources in groups], *classes)


def content_digest(case: Case) -> str:
    """Returns a digest of the bytes of the case's images, which a copy of them shares."""
    with reading(case.images[0].path):
        return digest([file_digest(path) for source in case.images for path in source_files(source)])


def require_unchanged(case: Case, earlier_signature: str) -> None:
    """Refuses a case whose files have changed since this signature was taken."""
    if file_signature(case) != earlier_signature:
        raise UserError(f"The files of {case.name} changed or vanished while they were being trained on.")


def _source_state(source: Source) -> list:
    usual = vars(Source(source.path, source.series, source.pixel_size_mm))
    reading = {name: value for name, value in vars(source).items() if value != usual[name]}
    try:
        files = source_files(source)
    except UserError:  # its header is damaged, and reading it will say so
        files = (source.path,)
    return [source.pixel_size_mm, list(map(_file_state, files)), *([to_plain(reading)] if reading else [])]


def _file_state(path: Path) -> tuple:
    try:
        status = path.stat()
    except OSError:
        return (str(path),)
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
