"""Inference for any task: which cases still lack their files, and writing each once."""

import logging
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tachyvox.case import Case
from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.data.signatures import file_signature
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.engine.procedure import DeviceNetwork, Procedure, Results
from tachyvox.engine.stopwatch import Stopwatch
from tachyvox.errors import UserError, counted, listing
from tachyvox.outputs import Outputs
from tachyvox.runs.scan_identity import is_same_scan, is_unchanged, require_same_scans, source_of

logger = logging.getLogger(__name__)

EMPTY = "the prediction is empty"


class Writer(ABC):
    """A task's part in inference."""

    facts: Mapping[str, Any] = {}  # to note once, with the first case's files

    @cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch()

    def begin(self, outputs: Outputs) -> None:  # noqa: B027
        """Writes what belongs to the whole folder. Runs once, in the lead process."""

    @abstractmethod
    def names(self, case: Case) -> list[str]:
        """Returns the files that `write` makes for this case, as paths below its folder."""

    @abstractmethod
    def load(self, case: Case) -> Preprocessed: ...

    @abstractmethod
    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> Any: ...

    def refined(self, prediction: Any) -> Any:
        """The last steps, which need no device. The methods below get what it gives."""
        return prediction

    @abstractmethod
    def is_empty(self, prediction: Any) -> bool: ...

    @abstractmethod
    def example(self, case: Case, prediction: Any) -> Any:
        """For the contact sheet."""

    @abstractmethod
    def write(self, case: Case, prediction: Any, folder: Path) -> None: ...


@dataclass(frozen=True)
class Origins:
    """Digests of a model with the settings that shape its predictions."""

    model: str = ""  # of the model alone
    now: str = ""
    first: str = ""  # as 0.1.0 noted it, with the settings that only add files


class Inference(Procedure):
    """Writes the files that are missing or stale. One that was edited, or is another scan's, is never replaced."""

    title, goes_on = "Inference", True

    def __init__(self, writer: Writer, cases: Sequence[Case], folder: Path, origins: Origins, group: Group) -> None:
        self._writer, self._origins, self.stopwatch = writer, origins, writer.stopwatch
        self._cases = {case.name: case for case in cases}
        self._outputs = Outputs(folder, "predict")
        self._current = group.on_rank_zero(self._find_current)
        self._kept = {name for name, case in self._cases.items() if self._current.issuperset(writer.names(case))}
        self.items = [Item(case) for case in cases if case.name not in self._kept]

    def show(self, cases: int) -> None:
        """Cases that are there already are predicted again, as far as the sheet needs them, but not written."""
        super().show(cases)
        wanted = sorted(self._kept, key=lambda name: (not self._earlier_flags(name), name))[:cases]
        self.items = [*self.items, *(Item(self._cases[name]) for name in wanted)]

    def load(self, item: Item) -> Preprocessed:
        source, entry = source_of(item.case, self._outputs.folder), self._writer.load(item.case)
        return Preprocessed(entry.arrays, {**entry.meta, "source": source})

    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> Any:
        return self._writer.predict(entry, model), entry.meta["source"]

    def finish(self, item: Item, prediction: Any, is_padding: bool) -> None:
        if is_padding:
            return
        case, source, prediction = item.case, prediction[1], self._writer.refined(prediction[0])
        self.notes.flag(case.name, [EMPTY] if self._writer.is_empty(prediction) else [])
        if case.name not in self._kept:
            facts, self._writer.facts = {**self._writer.facts, **source}, {}
            facts.update(model=self._origins.model, origin=self._origins.now, flags=self.notes.flags.get(case.name, []))
            with self._outputs.writing(lambda name: name not in self._current, **facts) as folder:
                self._writer.write(case, prediction, folder)
        self.notes.offer(case.name, 0, lambda: self._writer.example(case, prediction))

    def conclude(self, results: Results) -> dict[str, Any]:
        for name in self._kept:
            self.notes.flag(name, self._earlier_flags(name))
        kept, predicted = len(self._kept), sum(item.case.name not in self._kept for item, _ in results)
        if predicted:  # what the new files did not replace would pass for theirs
            outputs = Outputs(self._outputs.folder, "predict")
            outputs.remove(name for name in outputs.names if self._is_stale(outputs.entry(name)))
        already = f"; {kept} were there already" if kept else ""
        logger.info("Predicted %s%s. The files are in %s", counted(predicted, "case"), already, self._outputs.folder)
        return {"predicted": predicted, "kept": kept}

    def _find_current(self) -> set[str]:
        """Returns the files that are there, of this model and these scans. Refuses to lose any other."""
        outputs = self._outputs
        planned = [(name, case) for case in self._cases.values() for name in self._writer.names(case)]
        if clashes := [name for name, count in Counter(name for name, _ in planned).items() if count > 1]:
            raise UserError(listing("Two inputs would write the same file; rename one of them:", clashes))
        present = {name: case for name, case in planned if os.path.lexists(outputs.folder / name)}
        require_same_scans(((name, outputs.entry(name), case) for name, case in present.items()), outputs.folder)
        current = {name for name, case in present.items() if self._is_current(outputs.entry(name), case)}
        entries = {
            name: entry for name in outputs.names if name not in current and "origin" in (entry := outputs.entry(name))
        }
        others = (name for name, entry in entries.items() if entry.get("model") not in (None, self._origins.model))
        if mixed := [name for name in others if not self._is_among(entries[name])]:
            heading = (
                f"{outputs.folder} holds predictions of another model, which these would not all replace. "
                "Choose another output_dir:"
            )
            raise UserError(listing(heading, mixed))
        outputs.require_free({*present.keys() - current, *(name for name in entries if self._is_stale(entries[name]))})
        if stale := {case.name for name, case in present.items() if name not in current}:
            logger.warning("Replacing %d prediction(s) of another model, other settings or changed scans.", len(stale))
        self._writer.begin(outputs)
        beside = (name for name, entry in entries.items() if self._is_among(entry) and not self._is_stale(entry))
        return current.union(beside)  # such as a detached header's voxels

    def _is_current(self, entry: Mapping[str, Any], case: Case) -> bool:
        if "case" not in entry:
            return entry.get("origin") == digest(self._origins.first, file_signature(case))
        return entry["origin"] == self._origins.now and is_unchanged(entry, case)

    def _is_among(self, entry: Mapping[str, Any]) -> bool:
        """Whether a file was made from one of this command's scans."""
        case = self._cases.get(entry.get("case", ""))
        return case is not None and is_same_scan(entry, case, self._outputs.folder)

    def _is_stale(self, entry: Mapping[str, Any]) -> bool:
        return self._is_among(entry) and not self._is_current(entry, self._cases[entry["case"]])

    def _earlier_flags(self, name: str) -> list[str]:
        return list(self._outputs.entry(self._writer.names(self._cases[name])[0]).get("flags", ()))
