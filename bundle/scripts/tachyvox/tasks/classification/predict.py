"""Gives each scan's probabilities and classes, and writes them as one table from a journal that grows with each."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tachyvox.case import Case, Preprocessed
from tachyvox.draws import file_digest
from tachyvox.engine.precision import DeviceNetwork, require_finite
from tachyvox.errors import UserError
from tachyvox.formats.tables import write_rows
from tachyvox.metrics.calibration import probability_of
from tachyvox.metrics.classification import PROBABILITY, joined, positive_class
from tachyvox.outputs import Journal, Outputs
from tachyvox.quality.verdicts import NOT_JUDGED, Quality
from tachyvox.report.pictures import Panel
from tachyvox.runs.predictions import Origins, is_unchanged, require_same_scans

logger = logging.getLogger(__name__)

TABLE = "predictions.csv"
JOURNAL = ".tachyvox-classes"
CONFIDENCE = "confidence"  # the column with the calibrated probability that an answer is right


@dataclass(frozen=True)
class Decision:
    """The rule that turns probabilities into classes."""

    classes: tuple[str, ...]
    multi_label: bool
    threshold: float | None = None
    positive: str | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and not self.multi_label and len(self.classes) > 2:
            raise UserError(
                f"threshold is for two classes, or for cases that may have several. Of these {len(self.classes)} "
                "the likeliest is predicted; leave it out."
            )
        has_positive = not self.multi_label and positive_class(self.classes, self.positive) is not None
        if self.positive is not None and not has_positive:
            classes = ", ".join(self.classes)
            raise UserError(f"positive_class must be one of two exclusive classes, and these are {classes}.")
        if self.threshold is not None and not (self.multi_label or has_positive):
            raise UserError(f"threshold needs positive_class: set it to {' or '.join(self.classes)}.")

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """Marks the predicted ones among (cases, classes)."""
        if self.multi_label:
            return probabilities >= (self.threshold or 0.5)
        chosen = probabilities.argmax(axis=1)
        if self.threshold is not None:
            positive = positive_class(self.classes, self.positive) or 0
            chosen = np.where(probabilities[:, positive] >= self.threshold, positive, 1 - positive)
        return chosen[:, None] == np.arange(len(self.classes))


@dataclass(frozen=True, kw_only=True)
class FramedScan(Preprocessed):
    """A scan to classify, with its thumbnails for a contact sheet."""

    panels: Sequence[Panel]


@dataclass(frozen=True)
class Classified:
    """A classifier's prediction."""

    decision: Decision
    probabilities: np.ndarray  # for each class; NaN where another tool gave none
    chosen: np.ndarray  # marks the predicted classes
    panels: Sequence[Panel] = ()
    calibrated: np.ndarray | None = None  # the probabilities, where the model had validation cases

    @property
    def confidence(self) -> float | None:
        """The calibrated probability that the answer is right."""
        if self.calibrated is None:
            return None
        return float(probability_of(self.calibrated, self.chosen, self.decision.multi_label))


def class_probabilities(
    image: np.ndarray, network: DeviceNetwork, multi_label: bool, mirrored: Sequence[int]
) -> np.ndarray:
    """Returns each class's probability, averaged over the copies that are mirrored along these axes.

    An image goes through alone, so that no other can change its rounding. The result is in double precision, or
    confident answers would all be 1 and could not be ranked.
    """
    inputs, axes = torch.tensor(image).to(network.device).float(), [1 + axis for axis in mirrored]
    flips = [subset for count in range(len(axes) + 1) for subset in itertools.combinations(axes, count)]
    logits = require_finite(network.inferer(torch.stack([inputs.flip(flip) for flip in flips]), network).cpu().double())
    return (logits.sigmoid() if multi_label else logits.softmax(1)).mean(0).numpy()


@dataclass(frozen=True)
class PredictionTable:
    """One table for all cases. A journal holds each case's probabilities with what they were made from.

    So a repeat predicts only what is new, and the table never mixes models.
    """

    folder: Path
    origins: Origins
    decision: Decision
    cases: Sequence[Case]
    earlier: Mapping[str, list[float]]  # the probabilities that are there already
    judged: Mapping[str, Quality]  # of those, the ones that this calibration has judged

    def remaining(self, shown: int) -> list[Case]:
        """Returns the cases that are not done; all of them for a contact sheet, as pictures are not kept."""
        return [case for case in self.cases if shown or case.name not in self.judged]

    def has(self, case: Case) -> bool:
        return case.name in self.earlier

    def add(self, case: Case, prediction: Classified, source: Mapping[str, Any], quality: Quality) -> list[float]:
        row = prediction.probabilities.tolist()
        Journal(self.folder / JOURNAL).add(
            **source, origin=self.origins.now, probabilities=row, **self.origins.noted(quality)
        )
        return row

    def earlier_qualities(self) -> Mapping[str, Quality]:
        return {**dict.fromkeys(self.earlier, NOT_JUDGED), **self.judged}

    def close(self, added: Mapping[str, Any], has_held: bool) -> tuple[int, int, Path]:
        outputs = Outputs(self.folder, "predict")
        if rows := dict(sorted({**self.earlier, **added}.items())):
            predicted = joined(self.decision(np.array(list(rows.values()))), self.decision.classes)
            columns = [PROBABILITY + name for name in self.decision.classes]
            table = [
                {"case": name, "predicted": chosen, **dict(zip(columns, row, strict=True))}
                for (name, row), chosen in zip(rows.items(), predicted, strict=True)
            ]
            with outputs.writing(origin=self.origins.now) as stage:
                write_rows(stage / TABLE, table)
        elif has_held or outputs.entry(TABLE).get("origin") == self.origins.now:
            outputs.remove([TABLE])  # all its scans have changed, or are held back
        return len(added), len(rows) - len(added), self.folder / TABLE


def earlier_rows(
    folder: Path, origins: Origins, cases: Sequence[Case]
) -> tuple[dict[str, list[float]], dict[str, Quality]]:
    """Returns the folder's probabilities by this model, and their qualities. Refuses to lose a table."""
    notes, outputs, table = Journal(folder / JOURNAL).entries(), Outputs(folder, "predict"), folder / TABLE
    if not outputs.has_ledger and table.is_file() and file_digest(table) in {note.get("table") for note in notes}:
        outputs.adopt([TABLE])  # 0.1.0 noted its digest in the journal
    outputs.require_free([TABLE])
    latest = {note["case"]: {"source": note.get("file"), **note} for note in notes if "case" in note}
    if table.exists():
        require_same_scans(((case.name, latest[case.name], case) for case in cases if case.name in latest), folder)
        if outputs.entry(TABLE).get("origin", origins.now) != origins.now:
            logger.warning("Replacing %s, which holds predictions of another model or other settings.", table)
    own = {name: note for name, note in latest.items() if note["origin"] in (origins.now, origins.first)}
    unchanged = {case.name for case in cases if case.name in own and is_unchanged(own[case.name], case)}
    given = {case.name for case in cases}
    earlier = {
        name: note["probabilities"]
        for name, note in own.items()
        if name in unchanged or (name not in given and (folder / note["source"]).exists())
    }
    return earlier, {name: quality for name in earlier if (quality := origins.quality_in(own[name]))}
