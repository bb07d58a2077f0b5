"""What is said of each prediction and of each doubtful label, and the rows of their two tables."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

QUALITY_FILE, DOUBTS_FILE = "quality.csv", "doubtful_labels.csv"


@dataclass(frozen=True)
class Quality:
    """How far one prediction can be trusted."""

    rank: float = 0.0  # the lowest is the worst
    figures: dict[str, float | None] = field(default_factory=dict)  # the task's columns of the table
    reasons: tuple[str, ...] = ()
    is_unusual: bool = False  # the scan is not of the kind that the model was trained on

    def also(self, reasons: Sequence[str]) -> "Quality":
        """Returns it with further reasons."""
        return replace(self, reasons=(*self.reasons, *reasons))

    @property
    def reason(self) -> str:
        return "; ".join(self.reasons)


NOT_JUDGED = Quality(reasons=("it has not been judged; to have that done, predict its scan again",))


@dataclass(frozen=True)
class Doubt:
    """How firmly a model contradicts a case's label."""

    doubt: float  # from 0 to 1
    reason: str


def quality_rows(
    qualities: Mapping[str, Quality], held: Collection[str], columns: Sequence[str]
) -> list[dict[str, Any]]:
    """Returns the rows of quality.csv: the cases that have no result, and then the others, worst first."""

    def row(name: str) -> dict[str, Any]:
        figures = {} if name in held else qualities[name].figures
        cells = {column: figures.get(column) for column in columns}
        return {"case": name, **cells, "held_back": int(name in held), "reason": qualities[name].reason}

    order = sorted(qualities, key=lambda name: (False, 0, name) if name in held else (True, qualities[name].rank, name))
    return list(map(row, order))


def doubt_rows(doubts: Mapping[str, Doubt]) -> list[dict[str, Any]]:
    """Returns the rows of doubtful_labels.csv, the most doubtful first."""
    order = sorted(doubts, key=lambda name: (-doubts[name].doubt, name))
    return [{"case": name, **vars(doubts[name])} for name in order]
