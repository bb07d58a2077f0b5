"""A folder of predictions: which cases still lack theirs, and writing each once without losing anyone's work."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol, cast

from tachyvox.case import Case
from tachyvox.data.disk_cache import content_digest, file_signature
from tachyvox.data.prefetch import attempt
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.errors import UserError, counted, listing
from tachyvox.formats.tables import write_rows
from tachyvox.outputs import Outputs
from tachyvox.quality.verdicts import NOT_JUDGED, Quality
from tachyvox.records import convert, to_plain

logger = logging.getLogger(__name__)


def source_of(case: Case, folder: Path) -> dict[str, Any]:
    """Returns what a prediction in `folder` notes of its scan. Call it before reading, so that no change is missed."""
    now = _image_signature(case)
    return {"case": case.name, "source": _path_from(folder, case), "stamp": now, "scan": _content(case, now)}


def is_unchanged(entry: Mapping[str, Any], case: Case) -> bool:
    """Returns whether the case is the scan that a prediction was made from, even if it was copied or moved since."""
    now = _image_signature(case)
    return entry["stamp"] == now or entry.get("scan", "") == _content(case, now)


def is_same_scan(entry: Mapping[str, Any], case: Case, folder: Path) -> bool:
    """Returns whether a prediction is of this scan, or of an earlier state of its file."""
    return entry["source"] in (_path_from(folder, case), str(case.images[0].path)) or is_unchanged(entry, case)


def require_same_scans(earlier: Iterable[tuple[str, Mapping[str, Any], Case]], folder: Path) -> None:
    """Refuses to replace the predictions of other scans that have these cases' names."""
    others = (
        f"{name}: made from {os.path.normpath(folder.resolve() / entry['source'])}"
        for name, entry, case in earlier
        if "source" in entry and not is_same_scan(entry, case, folder)
    )
    if lines := list(others):
        heading = (
            f"{folder} holds predictions of other scans with the same names. Give each folder of scans its own "
            "output_dir, or give the folder above them all:"
        )
        raise UserError(listing(heading, lines))


def _image_signature(case: Case) -> str:
    return file_signature(replace(case, labels=(), classes=()))


def _content(case: Case, signature: str) -> str | None:
    return _content_at(Case(case.name, "", case.images), signature)


@lru_cache(maxsize=2**16)
def _content_at(case: Case, signature: str) -> str | None:
    """Returns None for files that cannot be read. `signature` only keys the cache."""
    content, sizes = attempt(content_digest, case), [(one.pixel_size_mm, one.voxel_size_mm) for one in case.images]
    return digest(content, sizes) if isinstance(content, str) else None


def _path_from(folder: Path, case: Case) -> str:
    return os.path.relpath(case.images[0].path.parent.resolve() / case.images[0].path.name, folder.resolve())


@dataclass(frozen=True)
class Origins:
    """Digests of a model with the settings that shape its predictions."""

    model: str = ""  # of the model alone
    now: str = ""
    first: str = ""  # as 0.1.0 noted it, with the settings that only add files
    calibration: str = ""  # which shapes only what is said of the predictions

    def noted(self, quality: Quality) -> dict[str, Any]:
        """Returns what a ledger keeps of a prediction's quality."""
        return {"quality": to_plain(quality), "calibration": self.calibration}

    def quality_in(self, entry: Mapping[str, Any]) -> Quality | None:
        """Returns the quality that a ledger's entry has; None if it has none by this calibration."""
        if entry.get("calibration") != self.calibration or "quality" not in entry:
            return None
        return cast(Quality, convert(entry["quality"], Quality, "The noted quality"))


class Destination(Protocol):
    """Where a command's predictions go."""

    def remaining(self, shown: int) -> list[Case]:
        """Returns the cases to predict: those not there yet, and as many more as a contact sheet of `shown` needs."""

    def has(self, case: Case) -> bool:
        """Returns whether the case's prediction was there already."""

    def add(self, case: Case, prediction: Any, source: Mapping[str, Any], quality: Quality) -> Any:
        """Stores one prediction, in any process. `source` is from `source_of`. What it returns goes to `close`."""

    def earlier_qualities(self) -> Mapping[str, Quality]:
        """Returns the quality of each prediction that stays in the folder, also of other commands' scans."""

    def close(self, added: Mapping[str, Any], has_held: bool) -> tuple[int, int, Path]:
        """Ends the command on rank zero. Returns how many cases were predicted, how many kept, and where they are."""


@dataclass(frozen=True)
class CaseTable:
    """A table with rows for every prediction in the folder. The ledger keeps them, for commands that add cases."""

    name: str
    rows: Callable[[Any], list[dict[str, Any]]]  # of one prediction


@dataclass(frozen=True)
class PredictionFiles:
    """The usual destination: files for each case. One that was edited, or is another scan's, is never replaced."""

    outputs: Outputs
    origins: Origins
    cases: Mapping[str, Case]
    names: Callable[[Case], list[str]]  # of the files that `write` makes, below the folder
    write: Callable[[Any, Case, Path], None]
    facts: dict[str, Any] = field(default_factory=dict)  # to note once, with the first case's files
    current: frozenset[str] = frozenset()  # the files that are there, of this model and these scans
    table: CaseTable | None = None

    def opened(self, group: Group) -> "PredictionFiles":
        """Returns these with the files that are current. Refuses to lose any other."""
        return replace(self, current=group.on_rank_zero(self._find_current))

    def remaining(self, shown: int) -> list[Case]:
        judged = {name: self._noted_quality(case) for name, case in self.cases.items() if self.has(case)}
        ranks = {name: quality.rank for name, quality in judged.items() if quality}
        worst = set(sorted(ranks, key=lambda name: (ranks[name], name))[:shown])
        return [case for name, case in self.cases.items() if name not in ranks or name in worst]

    def has(self, case: Case) -> bool:
        return bool(self.current) and self.current.issuperset(self.names(case))

    def add(self, case: Case, prediction: Any, source: Mapping[str, Any], quality: Quality) -> Any:
        rows, first = self.table.rows(prediction) if self.table else None, self.names(case)[0]
        noted = {**({"subject": case.subject, "rows": rows} if rows else {}), **self.origins.noted(quality)}
        if not self.has(case):
            facts = {**self.facts, **source, "model": self.origins.model, "origin": self.origins.now}
            self.facts.clear()
            with self.outputs.writing(lambda name: name not in self.current, {first: noted}, **facts) as folder:
                self.write(prediction, case, folder)
        if self._noted_quality(case) is None:
            self.outputs.amend(first, **noted)
        return rows

    def earlier_qualities(self) -> dict[str, Quality]:
        entries = (entry for entry in map(self.outputs.entry, self.outputs.names) if "case" in entry)
        kept = [entry for entry in entries if not self._is_stale(entry)]
        judged = {entry["case"]: quality for entry in kept if (quality := self.origins.quality_in(entry))}
        return {entry["case"]: NOT_JUDGED for entry in kept} | judged

    def close(self, added: Mapping[str, Any], has_held: bool) -> tuple[int, int, Path]:
        kept = {name for name, case in self.cases.items() if self.has(case)}
        outputs, predicted = Outputs(self.outputs.folder, "predict"), added.keys() - kept
        # What the new files did not replace would pass for theirs. If no scan could be read, another model's stay.
        stale = (name for name in outputs.names if self._is_stale(outputs.entry(name)))
        has_decided = bool(predicted) or has_held
        outputs.remove(name for name in stale if has_decided or outputs.entry(name)["origin"] == self.origins.now)
        if self.table:
            self._write_table(self.table.name, added)
        return len(predicted), len(kept), self.outputs.folder

    def _noted_quality(self, case: Case) -> Quality | None:
        return self.origins.quality_in(self.outputs.entry(self.names(case)[0]))

    def _write_table(self, name: str, added: Mapping[str, Any]) -> None:
        outputs = Outputs(self.outputs.folder, "predict")
        noted = (entry for entry in map(outputs.entry, outputs.names) if "rows" in entry and "case" in entry)
        by_case = {entry["case"]: (entry["subject"], entry["rows"]) for entry in noted}
        by_case |= {own: (self.cases[own].subject, rows) for own, rows in added.items()}
        rows = [
            {"case": own, "subject": subject, **row} for own, (subject, each) in sorted(by_case.items()) for row in each
        ]
        if rows:
            with outputs.writing() as folder:
                write_rows(folder / name, rows)
        else:
            outputs.remove([name])

    def _find_current(self) -> frozenset[str]:
        outputs = self.outputs
        planned = [(name, case) for case in self.cases.values() for name in self.names(case)]
        if clashes := [name for name, count in Counter(name for name, _ in planned).items() if count > 1]:
            raise UserError(listing("Two inputs would write the same file; rename one of them:", clashes))
        present = {name: case for name, case in planned if os.path.lexists(outputs.folder / name)}
        require_same_scans(((name, outputs.entry(name), case) for name, case in present.items()), outputs.folder)
        current = {name for name, case in present.items() if self._is_current(outputs.entry(name), case)}
        noted = {name: outputs.entry(name) for name in outputs.names if name not in current}
        entries = {name: entry for name, entry in noted.items() if "origin" in entry}
        others = (name for name, entry in entries.items() if entry.get("model") not in (None, self.origins.model))
        if mixed := [name for name in others if not self._is_among(entries[name])]:
            heading = (
                f"{outputs.folder} holds predictions of another model, which these would not all replace. "
                "Choose another output_dir:"
            )
            raise UserError(listing(heading, mixed))
        outputs.require_free({*present.keys() - current, *(name for name in entries if self._is_stale(entries[name]))})
        if stale := {case.name for name, case in present.items() if name not in current}:
            replaced = counted(len(stale), "prediction")
            logger.warning("Replacing %s of another model, other settings or changed scans.", replaced)
        beside = (name for name, entry in entries.items() if self._is_among(entry) and not self._is_stale(entry))
        return frozenset(current.union(beside))  # such as a detached header's voxels

    def _is_current(self, entry: Mapping[str, Any], case: Case) -> bool:
        if "case" not in entry:
            return entry.get("origin") == digest(self.origins.first, file_signature(case))
        return entry["origin"] == self.origins.now and is_unchanged(entry, case)

    def _is_among(self, entry: Mapping[str, Any]) -> bool:
        """Returns whether a file was made from one of this command's scans."""
        case = self.cases.get(entry.get("case", ""))
        return case is not None and is_same_scan(entry, case, self.outputs.folder)

    def _is_stale(self, entry: Mapping[str, Any]) -> bool:
        return self._is_among(entry) and not self._is_current(entry, self.cases[entry["case"]])
