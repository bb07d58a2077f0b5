"""The classes of a dataset's images, wherever they are stated."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tachyvox.case import Case
from tachyvox.layouts.columns import value_order


@dataclass(frozen=True)
class Classes:
    origin: str  # for the log
    of: Mapping[str, tuple[str, ...]]  # by case name; a case whose class is not stated is absent
    names: tuple[str, ...]
    multi_label: bool = False
    columns: tuple[str, ...] = ()  # those of a table that they were read from
    sets: Mapping[str, str] = field(default_factory=dict)  # by case name, where the same place states these too
    is_doubtful: bool = False  # nothing but the lack of anything better says that these are the classes

    def with_class_column(self, case: Case) -> Case:
        """The case with its classes as a column, by which it can be split, drawn and grouped."""
        if case.name not in self.of:
            return case
        own = {"set": self.sets[case.name]} if case.name in self.sets else {}
        return replace(case, columns={**own, **case.columns, "class": "+".join(self.of[case.name]) or "none"})


def class_names(classes: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """All that occur: numbers by their value, then text."""
    return tuple(sorted({name for names in classes for name in names}, key=value_order))
