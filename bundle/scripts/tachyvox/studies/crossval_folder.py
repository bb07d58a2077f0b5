"""A cross-validation's folder, and the record by which all its folds get the same settings."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.plan import require_format
from tachyvox.records import convert, to_plain
from tachyvox.runs.folder import CROSSVAL_RECORD, RunFolder
from tachyvox.runs.overrides import from_version_1
from tachyvox.system.atomic import write_json

FORMAT_VERSION = 2  # version 1 has overrides as whole nodes
POOLED = ("metrics.csv", "summary.json", "confusion_matrix.csv", "report.html")
RAISABLE = ("epochs", "max_minutes", "patience")


@dataclass(frozen=True)
class CrossvalRecord:
    folds: tuple[str, ...]  # the runs' folder names
    settings: dict[str, Any]  # those that shape the models, and the overridden leaves
    splits: str  # a digest


class CrossvalFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / CROSSVAL_RECORD
        self.splits = path / "splits.json"

    def run(self, fold: int) -> Path:
        return self.path / f"fold_{fold}"

    def last_weights(self, fold: int) -> Path:
        return RunFolder(self.run(fold)).last_weights

    def scores(self, fold: int) -> Path:
        return self.run(fold) / "validation"

    def stamp(self, fold: int) -> Path:
        """Says which state of the run its scores are of."""
        return self.scores(fold) / ".scored"

    def earlier_record(self) -> CrossvalRecord | None:
        """None if there is nothing to lose."""
        if self.record.exists():
            has_work = any(self.path.glob("fold_*/checkpoint.pt")) or any(self.path.glob("fold_*/models/model.pt"))
            return self.read_record() if has_work else None
        names = ("run.json", self.splits.name, *POOLED)
        if present := [str(self.path / name) for name in names if (self.path / name).exists()]:
            heading = "output_dir holds results that are no cross-validation's. Choose another:"
            raise UserError(listing(heading, present))
        return None

    def read_record(self) -> CrossvalRecord:
        content = read_json(self.record)
        require_format(content, FORMAT_VERSION, str(self.record))
        version = content.pop("format_version")
        record: CrossvalRecord = convert(content, CrossvalRecord, f"{self.record}: cross-validation")
        return replace(record, settings=from_version_1(record.settings)) if version == 1 else record

    def write_record(self, record: CrossvalRecord) -> None:
        write_json(self.record, {"format_version": FORMAT_VERSION, **to_plain(record)})

    def discard_if_unused(self) -> None:
        """A refused command leaves nothing."""
        if set(self.path.glob("*")) <= {self.record, self.splits} and self.record.exists():
            self.record.unlink()
            self.splits.unlink(missing_ok=True)
            with suppress(OSError):  # it may be a link, or a mount point
                self.path.rmdir()

    def refuse_if_any(self, changes: list[str]) -> None:
        if changes:
            advice = "To continue it, undo these; or choose a new output_dir:"
            raise UserError(listing(f"{self.path} holds another cross-validation. {advice}", changes))


def changed_settings(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Leaving one out is a change too: a fold that has begun would keep it, and the next would not."""
    for name in sorted(earlier.keys() | now.keys()):
        before, after = earlier.get(name, "unset"), now.get(name, "unset")
        is_raised = name in RAISABLE and name in now and (name not in earlier or after > before)
        if before != after and not is_raised:
            yield f"{name}: was {str(before)[:120]}, is now {str(after)[:120]}"
