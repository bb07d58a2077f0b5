"""What a loop notes beside its results: small facts of each case, and pictures of the worst few."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

from tachyvox.errors import Interrupted
from tachyvox.quality.verdicts import Doubt, Quality
from tachyvox.report.doubts import DOUBTS_SHOWN
from tachyvox.report.pictures import Example

logger = logging.getLogger(__name__)

WORST_SHOWN = 8
_lock = Lock()  # not a field, since notes travel between processes


@dataclass
class Lowest:
    """Pictures of the cases of the lowest rank: the same whatever the order of the offers, and the processes."""

    room: int
    _kept: dict[str, tuple[tuple, Example]] = field(default_factory=dict)

    @property
    def examples(self) -> list[Example]:
        """The lowest first."""
        return [example for _, example in sorted(self._kept.values(), key=lambda kept: kept[0])]

    def offer(self, case: str, score: float, make: Callable[[], Example], part: int = 0) -> None:
        """Keeps the cases of the lowest `score`; NaN is never kept. Equal scores go by name, and then by `part`.

        `make` is called at once, and only if the case is among the lowest so far. A case that is offered in parts,
        such as slices, is shown by its lowest.
        """
        rank = (score, case, part)
        if not math.isnan(score) and self._has_room(case, rank):
            with sparing_results(f"The picture of {case}"):
                self._keep(case, rank, make())

    def merge(self, other: "Lowest") -> None:
        """Takes in another process's pictures."""
        for case, (rank, example) in other._kept.items():
            self._keep(case, rank, example)

    def _has_room(self, case: str, rank: tuple) -> bool:
        with _lock:
            if case in self._kept:
                return rank < self._kept[case][0]
            return len(self._kept) < self.room or any(rank < other for other, _ in self._kept.values())

    def _keep(self, case: str, rank: tuple, example: Example) -> None:
        with _lock:
            if case not in self._kept or rank < self._kept[case][0]:
                self._kept[case] = rank, example
            if len(self._kept) > self.room:
                del self._kept[max(self._kept, key=lambda name: self._kept[name][0])]


@dataclass
class Notes:
    """Each entry is by the case's name. The evaluator merges those of all processes."""

    worst: Lowest = field(default_factory=lambda: Lowest(WORST_SHOWN))
    doubted: Lowest = field(default_factory=lambda: Lowest(DOUBTS_SHOWN))
    doubts: dict[str, Doubt] = field(default_factory=dict)
    qualities: dict[str, Quality] = field(default_factory=dict)  # of all the predictions in a folder
    traits: dict[str, Mapping[str, float]] = field(default_factory=dict)
    oddities: dict[str, str] = field(default_factory=dict)  # how a scan is unlike the training scans
    observed: dict[str, Any] = field(default_factory=dict)  # for a run's calibration

    def emptied(self) -> "Notes":
        """Returns empty notes with as much room."""
        return Notes(Lowest(self.worst.room))

    def merge(self, other: "Notes") -> None:
        """Takes in another process's notes."""
        for name, own in vars(self).items():
            (own.merge if isinstance(own, Lowest) else own.update)(getattr(other, name))


@contextmanager
def sparing_results(what: str) -> Iterator[None]:
    """Turns an error in the block into a warning: a fault in an extra must never cost a run its results."""
    try:
        yield
    except Interrupted:
        raise
    except Exception as error:
        logger.warning(f"{what} could not be made ({type(error).__name__}: {error}). The results are not affected.")
