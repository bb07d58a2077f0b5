"""Sorts the names of structures into classes, and says which names a dataset has."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tachyvox.errors import UserError, counted, listing
from tachyvox.meanings import letters, meaning, near_misses

logger = logging.getLogger(__name__)

Classes = Mapping[str, Sequence[str]]  # each class with the names that stand for it
Names = Sequence[Collection[str]]  # of each case


def spelling(name: str) -> str:
    """Returns a name without its capitals, spaces and underscores. Names that share this are the same structure."""
    return "-".join(map(letters, name.split("-")))


def _variants(name: str) -> list[str]:
    """Returns the forms that a name shares with its looser variants. In radiotherapy, a hyphen may be a minus."""
    if "-" not in name:
        return [f" {meaning(name)}", letters(name)]
    return [] if re.search(r"-\s*\d+\s*[cm]m", name, re.IGNORECASE) else [letters(name)]


def grouped(cases: Names) -> dict[str, list[str]]:
    """Returns a class for each name with its other spellings, under the commonest, in the alphabet's order.

    Variants such as `lung` and `lungs` mean the same only if no case has both.
    """
    uses = Counter(name for own in cases for name in set(own))
    holders: dict[str, set[int]] = defaultdict(set)
    for index, own in enumerate(cases):
        for name in own:
            holders[spelling(name)].add(index)
    class_of: dict[str, str] = {}
    by_variant: dict[str, str] = {}
    classes = defaultdict(list)
    for name in sorted(uses, key=lambda name: (-uses[name], name)):
        if (key := spelling(name)) not in class_of:
            similar = (by_variant[form] for form in _variants(name) if form in by_variant)
            first = class_of[key] = next(
                (one for one in similar if holders[spelling(one)].isdisjoint(holders[key])), name
            )
            holders[spelling(first)] |= holders[key]
            by_variant |= {form: first for form in _variants(name) if form not in by_variant}
        classes[class_of[key]].append(name)
    return {name: classes[name] for name in sorted(classes, key=str.casefold)}


class ClassIndex:
    """Finds the classes that one case's structures belong to."""

    def __init__(self, classes: Classes) -> None:
        self._by_spelling: dict[str, dict[str, None]] = defaultdict(dict)
        self._by_variant: dict[str, dict[str, str]] = defaultdict(dict)
        for own, names in classes.items():
            for name in names:
                self._by_spelling[spelling(name)][own] = None
                for form in _variants(name):
                    self._by_variant[form][own] = spelling(name)

    def __call__(self, names: Collection[str]) -> dict[str, list[str]]:
        """Returns each name's classes. A variant counts only if the case lacks the name that it is a variant of."""
        present = set(map(spelling, names))

        def classes_of(name: str) -> list[str]:
            similar = (pair for form in _variants(name) for pair in self._by_variant.get(form, {}).items())
            return list(
                self._by_spelling.get(spelling(name)) or {own: None for own, exact in similar if exact not in present}
            )

        return {name: classes_of(name) for name in names}


def survey(cases: Names, classes: Classes) -> tuple[dict[str, Any], ...]:
    """Logs every name with its number of cases, and the near misses. Returns the same as rows."""
    index, class_of, holders = ClassIndex(classes), defaultdict(set), defaultdict(set)
    spellings = grouped(cases)
    first = {name: own for own, names in spellings.items() for name in names}
    for number, own in enumerate(cases):
        for name, found in index(own).items():
            class_of[first[name]].update(found)
            holders[first[name]].add(number)
    # Names that one case has both of are two structures.
    pairs = [
        (a, b) for a, b in near_misses(spellings) if holders[a].isdisjoint(holders[b]) and class_of[a] != class_of[b]
    ]
    rows = tuple(
        {
            "name": ", ".join(names),
            "cases": len(holders[own]),
            "class": ", ".join(sorted(class_of[own])) or "not used",
            "near miss": ", ".join(other for pair in pairs if own in pair for other in pair if other != own),
        }
        for own, names in spellings.items()
    )
    logger.info(listing("The labels name these structures:", map(_in_words, rows)))
    if pairs:
        merged = {pairs[0][0]: list(pairs[0])}
        heading = f'These names are near misses. If two are one structure, merge them, as with --classes "{merged}":'
        logger.warning(listing(heading, (f"{one} and {other}" for one, other in pairs)))
    return rows


def _in_words(row: Mapping[str, Any]) -> str:
    use = "" if row["class"] in row["name"].split(", ") else f" ({row['class']})"
    return f"{row['name']}: {counted(row['cases'], 'case')}{use}"


def require_found(classes: Iterable[str], found: Collection[str], cases: Names) -> None:
    """Refuses the classes that no case has a structure of."""
    if absent := [name for name in classes if name not in found]:
        example = {absent[0]: ["NAME"]}
        heading = (
            f'No label has a structure for {", ".join(absent)}. Give its name, as with --classes "{example}". '
            "The labels have:"
        )
        raise UserError(listing(heading, grouped(cases)))
