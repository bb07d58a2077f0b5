"""The doubtful labels of an evaluation: their table, their section, and the file that a cross-validation pools."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tachyvox.errors import counted
from tachyvox.formats.tables import write_rows
from tachyvox.outputs import Outputs
from tachyvox.quality.verdicts import DOUBTS_FILE, Doubt, doubt_rows
from tachyvox.records import to_plain
from tachyvox.report.blocks import OPEN_ROWS, gallery, table
from tachyvox.report.page import Section
from tachyvox.report.pictures import Card
from tachyvox.system.atomic import write_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLD_FILE = ".tachyvox-doubts"
DOUBTS_SHOWN = 20
NOTE = (
    "The model confidently contradicts these labels. The most doubtful comes first. "
    "The model may be the one that is wrong, so look before you change any."
)


@dataclass(frozen=True)
class DoubtfulLabels:
    """The doubt of each case that has one, and pictures of the first few."""

    cases: dict[str, Doubt]
    cards: tuple[Card, ...]

    @staticmethod
    def joined(parts: Iterable["DoubtfulLabels"]) -> "DoubtfulLabels":
        """Returns those of several folds together."""
        parts = list(parts)
        cases = {name: doubt for part in parts for name, doubt in part.cases.items()}
        return DoubtfulLabels(cases, tuple(card for part in parts for card in part.cards))

    def only(self, listed: Mapping[str, Doubt]) -> "DoubtfulLabels":
        """Returns the listed ones, with the pictures in their order."""
        cards = {card.case: card for card in self.cards}
        rows = [row for row in doubt_rows(listed) if row["case"] in cards][:DOUBTS_SHOWN]
        return DoubtfulLabels(dict(listed), tuple(replace(cards[row["case"]], caption=row["reason"]) for row in rows))

    def section(self) -> Section:
        """Returns the report's section; an empty one if no label is doubtful."""
        return Section("Doubtful labels", [table(doubt_rows(self.cases), OPEN_ROWS), gallery(self.cards)], NOTE)

    def write_table(self, outputs: Outputs) -> None:
        """Writes the table, if any label is doubtful."""
        if self.cases:
            with outputs.writing() as folder:
                write_rows(folder / DOUBTS_FILE, doubt_rows(self.cases))
            logger.info(
                "The model contradicts %s; see %s", counted(len(self.cases), "label"), outputs.folder / DOUBTS_FILE
            )

    def store(self, folder: Path) -> None:
        """Writes them for a cross-validation to pool."""
        write_json(folder / FOLD_FILE, {"format_version": FORMAT_VERSION, **to_plain(self)})
