"""Inference: one table for all cases, written at the end from a journal that grows with each."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tachyvox.atomic import atomic_path
from tachyvox.case import Case
from tachyvox.data.entries import Entry, Item
from tachyvox.data.stamps import stamp
from tachyvox.draws import file_digest
from tachyvox.engine.journal import Journal
from tachyvox.engine.procedure import Model, Procedure, Results
from tachyvox.errors import UserError
from tachyvox.formats.tables import write_rows
from tachyvox.metrics.classification import PROBABILITY, joined
from tachyvox.report.pictures import Example, Panel
from tachyvox.tasks.classification.classifier import Classifier
from tachyvox.tasks.classification.review import answer
from tachyvox.tasks.protocol import Assignment

logger = logging.getLogger(__name__)

TABLE = "predictions.csv"
JOURNAL = ".tachyvox-classes"


class TableInference(Procedure):
    """The journal holds each case's probabilities with what they were made from, and a digest of each table written.

    So a repeat predicts only what is new, the table never mixes models, and nobody else's file is replaced.
    """

    title = "Inference"

    def __init__(self, classifier: Classifier, assignment: Assignment) -> None:
        self._classifier, self._origin = classifier, assignment.origin
        self._table, self._journal = assignment.settings.output / TABLE, Journal(assignment.settings.output / JOURNAL)
        self._pictured = assignment.settings.contact_sheet
        self.items = assignment.group.by_lead(lambda: self._remaining(assignment.collection.cases))

    def load(self, item: Item) -> Entry:
        return self._classifier.load(item.case)

    def predict(self, entry: Entry, model: Model) -> tuple[np.ndarray, list[Panel]]:
        return self._classifier.predict(entry, model), entry.meta["panels"]

    def finish(self, item: Item, prediction: tuple[np.ndarray, list[Panel]], is_padding: bool) -> list[float]:
        (row, panels), name, decide = prediction, item.case.name, self._classifier.decide
        if not is_padding:
            source = {"case": name, "file": str(item.case.images[0].path), "stamp": item.findings}
            self._journal.add(
                **source, origin=self._origin, probabilities=row.tolist(), flagged=name in self.notes.flags
            )
        certainty = np.maximum(row, 1 - row).min() if decide.multi_label else row.max()
        self.notes.offer(
            name, float(certainty), lambda: Example(name, answer(decide.classes, decide(row[None])[0], row), panels)
        )
        return row.tolist()

    def conclude(self, results: Results) -> dict[str, Any]:
        rows = dict(sorted({**self._earlier, **{item.case.name: row for item, row in results}}.items()))
        decide = self._classifier.decide
        predicted = joined(decide(np.array(list(rows.values()))), decide.classes)
        columns = [PROBABILITY + name for name in decide.classes]
        table = [
            {"case": name, "predicted": chosen, **dict(zip(columns, row, strict=True))}
            for (name, row), chosen in zip(rows.items(), predicted, strict=True)
        ]
        self._require_own_table(self._journal.entries())
        with atomic_path(self._table) as partial:
            write_rows(partial, table)
            self._journal.add(table=file_digest(partial), origin=self._origin)
        kept = len(rows) - len(results)
        already = f"; {kept} were there already" if kept else ""
        logger.info("Predicted %d case(s)%s. The classes are in %s", len(results), already, self._table)
        return {"predicted": len(results), "kept": kept}

    def _remaining(self, cases: Sequence[Case]) -> list[Item]:
        notes = self._journal.entries()
        self._require_own_table(notes)
        latest = {note["case"]: note for note in notes if "case" in note}
        own = {name: note for name, note in latest.items() if note["origin"] == self._origin}
        made_by = [note["origin"] for note in notes if "table" in note]
        if self._table.exists() and made_by[-1] != self._origin:
            logger.warning("Replacing %s, which holds predictions of another model or other settings.", self._table)
        self._earlier = {name: note["probabilities"] for name, note in own.items() if Path(note["file"]).exists()}
        self._journal.begin()
        items = [Item(case, findings=stamp(case)) for case in cases]
        # Flags and pictures are not kept, so the cases that need them are predicted again.
        done = {} if self._pictured else {name: note["stamp"] for name, note in own.items() if not note.get("flagged")}
        return [item for item in items if done.get(item.case.name) != item.findings]

    def _require_own_table(self, notes: list[dict[str, Any]]) -> None:
        ours = {note["table"] for note in notes if "table" in note}
        if self._table.exists() and not (self._table.is_file() and file_digest(self._table) in ours):
            raise UserError(
                f"{self._table} is in the way: it is not ours, or was edited since. Move it, or choose another "
                "output_dir."
            )
