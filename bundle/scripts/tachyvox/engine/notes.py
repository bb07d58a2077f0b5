"""What a loop notes beside its results: flags, and a fixed number of cases to show."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

from tachyvox.errors import Interrupted

logger = logging.getLogger(__name__)

WORST_SHOWN = 8
_lock = Lock()  # not a field, since notes travel between processes


@dataclass
class Notes:
    """The flags of each case, and pictures of the worst few. The evaluator merges those of all processes."""

    room: int = WORST_SHOWN
    flagged_first: bool = False
    traits: dict[str, Mapping[str, float]] = field(default_factory=dict)
    flags: dict[str, list[str]] = field(default_factory=dict)
    _shown: dict[str, tuple[tuple, Any]] = field(default_factory=dict)

    @property
    def examples(self) -> list[Any]:
        """Worst first. The same whatever the order of the offers, and the number of processes."""
        return [example for _, example in sorted(self._shown.values(), key=lambda kept: kept[0])]

    def offer(self, case: str, score: float, make: Callable[[], Any], part: int = 0) -> None:
        """Keeps the cases of the lowest `score`; NaN is never kept. Equal scores go by name, and then by `part`.

        `make` gives a `report.pictures.Example`. It is called at once, and only if the case is among the worst so far.
        A case that is offered in parts, such as slices, is shown by its worst.
        """
        rank = (self.flagged_first and case not in self.flags, score, case, part)
        if not math.isnan(score) and self._has_room(case, rank):
            with sparing_results(f"The picture of {case}"):
                self._keep(case, rank, make())

    def flag(self, case: str, reasons: Iterable[str]) -> None:
        """Why someone should look at this case. Call it before `offer`."""
        with _lock:
            if merged := list(dict.fromkeys([*self.flags.get(case, ()), *reasons])):
                self.flags[case] = merged

    def emptied(self) -> "Notes":
        return Notes(self.room, self.flagged_first)

    def merge(self, other: "Notes") -> None:
        self.traits.update(other.traits)
        for case, reasons in other.flags.items():
            self.flag(case, reasons)
        for case, (rank, example) in other._shown.items():
            self._keep(case, rank, example)

    def _has_room(self, case: str, rank: tuple) -> bool:
        with _lock:
            if case in self._shown:
                return rank < self._shown[case][0]
            return len(self._shown) < self.room or any(rank < other for other, _ in self._shown.values())

    def _keep(self, case: str, rank: tuple, example: Any) -> None:
        with _lock:
            if case not in self._shown or rank < self._shown[case][0]:
                self._shown[case] = rank, example
            if len(self._shown) > self.room:
                del self._shown[max(self._shown, key=lambda name: self._shown[name][0])]


@contextmanager
def sparing_results(what: str) -> Iterator[None]:
    """A fault in drawing must never cost a run its results, so it becomes a warning."""
    try:
        yield
    except Interrupted:
        raise
    except Exception as error:
        logger.warning(
            "%s could not be made (%s: %s). The results are not affected.", what, type(error).__name__, error
        )
