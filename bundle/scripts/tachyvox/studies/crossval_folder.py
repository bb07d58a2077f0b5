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
    """What crossval.json holds, which every later call must agree with."""

    folds: tuple[str, ...]  # the runs' folder names
    settings: dict[str, Any]  # those that shape the models, and the overridden leaves
    splits: str  # a digest


class CrossvalFolder:
    """The paths of a cross-validation's files, and how its record is read and written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / CROSSVAL_RECORD
        self.splits = path / "splits.json"

    def run(self, fold: int) -> Path:
        """Returns the folder of a fold's run."""
        return self.path / f"fold_{fold}"

    def last_weights(self, fold: int) -> Path:
        """Returns the file of the weights that a fold is scored with."""
        return RunFolder(self.run(fold)).last_weights

    def scores(self, fold: int) -> Path:
        """Returns the folder of a fold's scores."""
        return self.run(fold) / "validation"

    def stamp(self, fold: int) -> Path:
        """Returns the file that says which state of the run a fold's scores are of."""
        return self.scores(fold) / ".scored"

    def earlier_record(self) -> CrossvalRecord | None:
        """Returns the record to continue from; None if there is nothing to lose. Refuses others' results."""
        if self.record.exists():
            has_work = any(self.path.glob("fold_*/checkpoint.pt")) or any(self.path.glob("fold_*/models/model.pt"))
            return self.read_record() if has_work else None
        names = ("run.json", self.splits.name, *POOLED)
        if present := [str(self.path / name) for name in names if (self.path / name).exists()]:
            heading = "output_dir holds results that are no cross-validation's. Choose another:"
            raise UserError(listing(heading, present))
        return None

    def read_record(self) -> CrossvalRecord:
        """Reads crossval.json, of this format version or an earlier one."""
        content = read_json(self.record)
        require_format(content, FORMAT_VERSION, str(self.record))
        version = content.pop("format_version")
        record: CrossvalRecord = convert(content, CrossvalRecord, f"{self.record}: cross-validation")
        return replace(record, settings=from_version_1(record.settings)) if version == 1 else record

    def write_record(self, record: CrossvalRecord) -> None:
        """Writes crossval.json."""
        write_json(self.record, {"format_version": FORMAT_VERSION, **to_plain(record)})

    def discard_if_unused(self) -> None:
        """Removes the folder if no fold has begun, so that a refused command leaves nothing."""
        if set(self.path.glob("*")) <= {self.record, self.splits} and self.record.exists():
            self.record.unlink()
            self.splits.unlink(missing_ok=True)
            with suppress(OSError):  # it may be a link, or a mount point
                self.path.rmdir()

    def refuse_if_any(self, changes: list[str]) -> None:
        """Refuses to continue the cross-validation, if any change is listed."""
        if changes:
            advice = "To continue it, undo these; or choose a new output_dir:"
            raise UserError(listing(f"{self.path} holds another cross-validation. {advice}", changes))


def changed_settings(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Yields a line for each change. Leaving one out is one too: a begun fold would keep it, and the next not."""
    for name in sorted(earlier.keys() | now.keys()):
        before, after = earlier.get(name, "unset"), now.get(name, "unset")
        is_raised = name in RAISABLE and name in now and (name not in earlier or after > before)
        if before != after and not is_raised:
            yield f"{name}: was {str(before)[:120]}, is now {str(after)[:120]}"
