"""Inference for any task: which cases still lack their files, and writing each once."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tachyvox.case import Case
from tachyvox.data.entries import Entry, Item
from tachyvox.data.stamps import stamp
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.engine.journal import Journal
from tachyvox.engine.procedure import Model, Procedure, Results
from tachyvox.engine.stopwatch import Stopwatch
from tachyvox.errors import UserError, listing

logger = logging.getLogger(__name__)

JOURNAL = ".tachyvox-predictions"
EMPTY = "the prediction is empty"


class Writer(ABC):
    """A task's part in inference."""

    @cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch()

    def begin(self) -> None:  # noqa: B027
        """Writes what belongs to the whole folder. Runs once, in the lead process."""

    @abstractmethod
    def paths(self, case: Case) -> list[Path]:
        """Every file that `write` makes for this case."""

    @abstractmethod
    def load(self, case: Case) -> Entry: ...

    @abstractmethod
    def predict(self, entry: Entry, model: Model) -> Any: ...

    def refined(self, prediction: Any) -> Any:
        """The last steps, which need no device. The methods below get what it gives."""
        return prediction

    @abstractmethod
    def is_empty(self, prediction: Any) -> bool: ...

    @abstractmethod
    def example(self, case: Case, prediction: Any) -> Any:
        """For the contact sheet."""

    @abstractmethod
    def write(self, case: Case, prediction: Any) -> None: ...


class Inference(Procedure):
    """A journal in the output folder says what each case's files were made from, so that none is ever stale."""

    title = "Inference"

    def __init__(self, writer: Writer, cases: Sequence[Case], folder: Path, recipe: str, group: Group) -> None:
        """`recipe` is a digest of the model and of the settings."""
        self._writer, self._folder, self._recipe = writer, folder, recipe
        self._journal = Journal(folder / JOURNAL)
        self.stopwatch = writer.stopwatch
        self.items, self._kept, self._kept_flags = group.by_lead(lambda: self._remaining(cases))

    def show(self, cases: int) -> None:
        """Cases that are there already are predicted again, as far as the sheet needs them, but not written."""
        super().show(cases)
        wanted = sorted(self._kept, key=lambda name: (name not in self._kept_flags, name))[:cases]
        self.items = [*self.items, *(Item(self._kept[name]) for name in wanted)]

    def load(self, item: Item) -> Entry:
        return self._writer.load(item.case)

    def predict(self, entry: Entry, model: Model) -> Any:
        return self._writer.predict(entry, model)

    def finish(self, item: Item, prediction: Any, is_padding: bool) -> None:
        if is_padding:
            return
        case, prediction = item.case, self._writer.refined(prediction)
        self.notes.flag(case.name, [EMPTY] if self._writer.is_empty(prediction) else [])
        if case.name not in self._kept:
            paths, flags = self._writer.paths(case), self.notes.flags.get(case.name, [])
            for path in paths:
                path.unlink(missing_ok=True)
            self._journal.add(origin=item.findings, files=list(map(self._name, paths)), flags=flags)
            self._writer.write(case, prediction)
        self.notes.offer(case.name, 0, lambda: self._writer.example(case, prediction))

    def conclude(self, results: Results) -> dict[str, Any]:
        for name, flags in self._kept_flags.items():
            self.notes.flag(name, flags)
        kept, predicted = len(self._kept), sum(item.case.name not in self._kept for item, _ in results)
        already = f"; {kept} were there already" if kept else ""
        logger.info("Predicted %d case(s)%s. The files are in %s", predicted, already, self._folder)
        return {"predicted": predicted, "kept": kept}

    def _remaining(self, cases: Sequence[Case]) -> tuple[list[Item], dict[str, Case], dict[str, list[str]]]:
        """And, by name, the other cases and their flags."""
        entries = {name: entry for entry in self._journal.entries() for name in entry["files"]}  # each file's latest
        origins = {name: entry["origin"] for name, entry in entries.items()}
        cases = [case for case in cases if not self._is_ours(case.images[0].path, origins)]
        planned = Counter(path for case in cases for path in self._writer.paths(case))
        present = {path for path in planned if path.exists()}
        if clashes := [str(path) for path, count in planned.items() if count > 1]:
            raise UserError(listing("Two inputs would write the same file; rename one of them:", clashes))
        if foreign := sorted(str(path) for path in present if not self._is_ours(path, origins)):
            raise UserError(
                listing("These files are in the way, and are not ours. Choose another output_dir:", foreign)
            )
        items = [Item(case, findings=digest(self._recipe, stamp(case))) for case in cases]
        remaining = [
            item
            for item in items
            if not all(path in present and origins[self._name(path)] == item.findings for path in self._paths(item))
        ]
        stale = [item for item in remaining if present.issuperset(self._paths(item))]
        if stale:
            logger.warning("Replacing %d prediction(s) of another model, other settings or changed scans.", len(stale))
        self._journal.begin()
        self._writer.begin()
        names = {item.case.name for item in remaining}
        kept = {case.name: case for case in cases if case.name not in names}
        flags = {name: entries[self._name(self._writer.paths(case)[0])].get("flags") for name, case in kept.items()}
        return remaining, kept, {name: own for name, own in flags.items() if own}

    def _paths(self, item: Item) -> list[Path]:
        return self._writer.paths(item.case)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()

    def _is_ours(self, path: Path, origins: dict[str, str]) -> bool:
        return path.is_relative_to(self._folder) and self._name(path) in origins
