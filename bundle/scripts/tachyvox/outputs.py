"""Writes results so that nobody's work is lost: a file is replaced only while it holds what tachyvox wrote there.

A ledger in each output folder lists every file with its content's digest, and what it was made from.
"""

import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tachyvox.draws import file_digest
from tachyvox.errors import UserError, listing
from tachyvox.plan import require_format
from tachyvox.system.atomic import PARTIAL_PREFIX
from tachyvox.system.logs import append_line

LEDGER = ".tachyvox-outputs"
FIRST_LEDGER = ".tachyvox-predictions"  # 0.1.0's, which has no digests
LOCK = ".tachyvox-lock"
LOCK_SECONDS = 5  # the processes of a command that was just killed need a moment to end
WRITING_SECONDS = 60  # 0.1.0 noted a prediction, and then wrote it

LedgerEntry = dict[str, Any]

FORMAT_VERSION = 1


class FolderLock:
    """Keeps other commands out of a folder. The system releases it when its process dies, however it dies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = FileLock(folder / LOCK, timeout=LOCK_SECONDS)

    def take(self) -> None:
        """Creates and locks the folder, and deletes what a killed command was writing. Refuses one that is in use."""
        if self._lock.is_locked:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            message = f"Another run is using {self._folder} now. Wait for it, or choose another output_dir."
            raise UserError(message) from None
        except OSError as error:
            raise UserError(f"Cannot write to output_dir {self._folder}: {error.strerror}.") from error
        for stage in self._folder.glob(f"{PARTIAL_PREFIX}*"):  # what a killed command was writing
            shutil.rmtree(stage, ignore_errors=True)

    def release(self) -> None:
        """Unlocks the folder, and removes it if it holds nothing else."""
        if self._lock.is_locked:
            if [path.name for path in self._folder.iterdir()] == [LOCK]:  # a refused command leaves nothing
                with suppress(OSError):
                    (self._folder / LOCK).unlink()
                    self._folder.rmdir()
            self._lock.release()


class Outputs:
    """The files that one command wrote into a folder. Names are paths below it. It sees the ledger as it was opened."""

    def __init__(self, folder: Path, command: str) -> None:
        self.folder, self._command = folder, command
        self._journal = Journal(folder / LEDGER)
        self._entries = _read_entries(folder)

    @property
    def names(self) -> list[str]:
        """The names of the command's files that are still there, edited or not."""
        return [name for name in self._entries if self.entry(name) and (self.folder / name).exists()]

    @property
    def has_ledger(self) -> bool:
        return self._journal.path.exists()

    def entry(self, name: str) -> LedgerEntry:
        """Returns what was noted when the command last wrote the file; nothing if it never did."""
        latest = self._entries.get(name, [{}])[-1]
        return latest if latest.get("command") == self._command else {}

    def is_ours(self, name: str) -> bool:
        """Returns whether the file still holds what the command wrote."""
        own = (entry for entry in self._entries.get(name, ()) if entry["command"] == self._command)
        return _holds_one_of(self.folder / name, own)

    def require_free(self, names: Iterable[str]) -> None:
        """Refuses the files that are there, and may not be replaced."""
        taken = [name for name in names if os.path.lexists(self.folder / name) and not self.is_ours(name)]
        if taken:
            heading = "These files are in the way, and would be lost. Move them, or write somewhere else:"
            raise UserError(listing(heading, (f"{self.folder / name}: {self._whose(name)}" for name in sorted(taken))))

    @contextmanager
    def writing(
        self,
        wanted: Callable[[str], bool] = lambda name: True,
        own: Mapping[str, LedgerEntry] | None = None,
        **facts: Any,
    ) -> Iterator[Path]:
        """Yields an empty folder. When the block ends, the `wanted` files in it take their places in ours.

        A file is noted before it is moved, so a kill leaves either the old content or the new, and both are ours.
        `facts` are noted of every file, and those in `own` of the file that they stand under.
        """
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=self.folder) as stage:
                try:
                    yield Path(stage)
                except UserError as error:
                    raise UserError(str(error).replace(stage, str(self.folder))) from error
                self._publish(Path(stage), wanted, lambda name: facts | (own or {}).get(name, {}))
        except OSError as error:
            raise UserError(f"Cannot write to {self.folder}: {error.strerror or error}.") from error

    def adopt(self, names: Iterable[str]) -> None:
        """Notes files that a release wrote before there was a ledger."""
        for name in names:
            self._note(name, file_digest(self.folder / name), {})

    def amend(self, name: str, **facts: Any) -> None:
        """Adds to what is noted of a file, which stays as it is. A file of 0.1.0 has no entry to add to."""
        if "sha256" in (entry := self.entry(name)):
            self._note(name, entry["sha256"], {**entry, **facts})

    def remove(self, names: Iterable[str]) -> None:
        """Deletes those of the files that still hold what the command wrote."""
        for name in filter(self.is_ours, names):
            (self.folder / name).unlink()

    def _publish(self, stage: Path, wanted: Callable[[str], bool], facts: Callable[[str], LedgerEntry]) -> None:
        staged = {path.relative_to(stage).as_posix(): path for path in stage.rglob("*") if path.is_file()}
        digests = {name: file_digest(path) for name, path in staged.items() if wanted(name)}
        changed = (name for name, own in digests.items() if not _holds_one_of(self.folder / name, [{"sha256": own}]))
        self.require_free(changed)
        for name, sha256 in digests.items():
            self._note(name, sha256, {**facts(name), "bytes": staged[name].stat().st_size})
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staged[name], self.folder / name)  # a rename, unless a link leads to another disk

    def _note(self, name: str, sha256: str, facts: LedgerEntry) -> None:
        entry = {"file": name, "sha256": sha256, "command": self._command, **facts}
        self._journal.add(**entry)
        self._entries.setdefault(name, []).append(entry)

    def _whose(self, name: str) -> str:
        latest = self._entries.get(name, [None])[-1]
        if latest is None:
            return "not ours"
        if latest["command"] != self._command:
            return f"written by {latest['command']}"
        return "edited since it was written" if "sha256" in latest else "from tachyvox 0.1.0, and perhaps edited since"


def own_results(folder: Path) -> Callable[[str], bool]:
    """Returns a test of whether a file, by its path below `folder`, is a result of tachyvox that nobody has edited."""
    real = folder.resolve()
    ledgers = [
        (f"{real.relative_to(top).as_posix()}/".removeprefix("./"), _ledger_of(top, state))
        for top in (real, *real.parents)
        if any(state := tuple(_state(f"{top}/{name}") for name in (LEDGER, FIRST_LEDGER)))
    ]
    return lambda name: any(ledger.lists(below + name) for below, ledger in ledgers)


class _Results:
    """Knows a folder's results by their names, and its predictions even under other names."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._entries = folder, _read_entries(folder)
        self._by_size = defaultdict(list)
        for entry in (entry for own in self._entries.values() for entry in own if "scan" in entry):
            self._by_size[entry.get("bytes")].append(entry)

    def lists(self, name: str) -> bool:
        path, own = self._folder / name, self._entries.get(name, [])
        size, _ = _state(str(path)) or (-1, 0)
        if not own or "sha256" in own[-1]:
            return _holds_one_of(path, [*own, *self._by_size.get(size, ())])
        return size >= 0 and path.stat().st_mtime < (self._folder / FIRST_LEDGER).stat().st_mtime + WRITING_SECONDS


def _holds_one_of(path: Path, entries: Iterable[LedgerEntry]) -> bool:
    digests = {entry["sha256"] for entry in entries if "sha256" in entry}
    return bool(digests) and path.is_file() and os.access(path, os.R_OK) and file_digest(path) in digests


def _state(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116 - asked of every folder above every folder of a dataset
        return status.st_size, status.st_mtime_ns
    return None


@lru_cache(maxsize=16)
def _ledger_of(folder: Path, state: object) -> _Results:
    """Reads a folder's ledger. `state` only keys the cache, so that a ledger that has grown is read again."""
    return _Results(folder)


def _read_entries(folder: Path) -> dict[str, list[LedgerEntry]]:
    entries = defaultdict(list)
    for case in Journal(folder / FIRST_LEDGER).entries():
        for name in case["files"]:
            entries[name].append({"command": "predict", "origin": case["origin"]})
    for entry in Journal(folder / LEDGER).entries():
        if not (Path(entry["file"]).anchor or ".." in Path(entry["file"]).parts):  # the folder may be a stranger's
            entries[entry["file"]].append(entry)
    return dict(entries)


@dataclass(frozen=True)
class Journal:
    """A file of JSON lines that all processes add to, and that a run killed at any moment leaves readable."""

    path: Path

    def add(self, **content: Any) -> None:
        """Appends an entry. A line break comes first, to end a line that was cut short."""
        append_line(self.path, "\n" + json.dumps({"format_version": FORMAT_VERSION, **content}))

    def entries(self) -> list[dict[str, Any]]:
        """Returns the entries in order, without damaged lines; none if the file cannot be read."""
        entries = []
        for line in self.path.read_bytes().splitlines() if os.access(self.path, os.R_OK) else []:
            with suppress(ValueError):  # empty, or cut short by a full disk
                entries.append(json.loads(line.decode()))
        for entry in entries:
            require_format(entry, FORMAT_VERSION, str(self.path))
        return entries
