"""Inference: one table for all cases, written at the end from a journal that grows with each."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from tachyvox.case import Case
from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.draws import file_digest
from tachyvox.engine.procedure import DeviceNetwork, Procedure, Results
from tachyvox.errors import counted
from tachyvox.formats.tables import write_rows
from tachyvox.metrics.classification import PROBABILITY, joined
from tachyvox.outputs import Journal, Outputs
from tachyvox.report.pictures import Example
from tachyvox.runs.scan_identity import is_unchanged, require_same_scans, source_of
from tachyvox.tasks.base import Assignment
from tachyvox.tasks.classification.predict import Classifier
from tachyvox.tasks.classification.review import answer

logger = logging.getLogger(__name__)

TABLE = "predictions.csv"
JOURNAL = ".tachyvox-classes"


class TableInference(Procedure):
    """The journal holds each case's probabilities with what they were made from.

    So a repeat predicts only what is new, and the table never mixes models.
    """

    title, goes_on = "Inference", True

    def __init__(self, classifier: Classifier, assignment: Assignment) -> None:
        self._classifier, self._origins, self._folder = classifier, assignment.origins, assignment.settings.output
        self._journal = Journal(self._folder / JOURNAL)
        self._pictured = assignment.settings.contact_sheet
        self.items = assignment.group.on_rank_zero(lambda: self._remaining(assignment.cohort.cases))

    def load(self, item: Item) -> Preprocessed:
        source, entry = source_of(item.case, self._folder), self._classifier.load(item.case)
        return Preprocessed(entry.arrays, {**entry.meta, "source": source})

    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> tuple[np.ndarray, dict[str, Any]]:
        return self._classifier.predict(entry, model), entry.meta

    def finish(self, item: Item, prediction: tuple[np.ndarray, dict[str, Any]], is_padding: bool) -> list[float]:
        (row, meta), name, decide = prediction, item.case.name, self._classifier.decide
        if not is_padding:
            flagged = name in self.notes.flags
            self._journal.add(**meta["source"], origin=self._origins.now, probabilities=row.tolist(), flagged=flagged)
        certainty = np.maximum(row, 1 - row).min() if decide.multi_label else row.max()
        caption = answer(decide.classes, decide(row[None])[0], row)
        self.notes.offer(name, float(certainty), lambda: Example(name, caption, meta["panels"]))
        return row.tolist()

    def conclude(self, results: Results) -> dict[str, Any]:
        rows = dict(sorted({**self._earlier, **{item.case.name: row for item, row in results}}.items()))
        if rows:
            with Outputs(self._folder, "predict").writing(origin=self._origins.now) as folder:
                write_rows(folder / TABLE, self._table(rows))
        kept = len(rows) - len(results)
        already = f"; {kept} were there already" if kept else ""
        logger.info(
            "Predicted %s%s. The classes are in %s", counted(len(results), "case"), already, self._folder / TABLE
        )
        return {"predicted": len(results), "kept": kept}

    def _table(self, rows: dict[str, list[float]]) -> list[dict[str, Any]]:
        decide = self._classifier.decide
        predicted = joined(decide(np.array(list(rows.values()))), decide.classes)
        columns = [PROBABILITY + name for name in decide.classes]
        return [
            {"case": name, "predicted": chosen, **dict(zip(columns, row, strict=True))}
            for (name, row), chosen in zip(rows.items(), predicted, strict=True)
        ]

    def _remaining(self, cases: Sequence[Case]) -> list[Item]:
        notes, outputs, table = self._journal.entries(), Outputs(self._folder, "predict"), self._folder / TABLE
        if not outputs.has_ledger and table.is_file() and file_digest(table) in {note.get("table") for note in notes}:
            outputs.adopt([TABLE])  # 0.1.0 noted its digest in the journal
        outputs.require_free([TABLE])
        latest = {note["case"]: {"source": note.get("file"), **note} for note in notes if "case" in note}
        if table.exists():
            named = ((case.name, latest[case.name], case) for case in cases if case.name in latest)
            require_same_scans(named, self._folder)
            if outputs.entry(TABLE).get("origin", self._origins.now) != self._origins.now:
                logger.warning("Replacing %s, which holds predictions of another model or other settings.", table)
        own = {
            name: note for name, note in latest.items() if note["origin"] in (self._origins.now, self._origins.first)
        }
        done = {case.name for case in cases if case.name in own and is_unchanged(own[case.name], case)}
        given = {case.name for case in cases}
        self._earlier = {
            name: note["probabilities"]
            for name, note in own.items()
            if name in done or (name not in given and (self._folder / note["source"]).exists())
        }
        # Flags and pictures are not kept, so the cases that need them are predicted again.
        return [
            Item(case) for case in cases if self._pictured or case.name not in done or own[case.name].get("flagged")
        ]
