"""Sorts the names of structures into classes, and says which names a dataset has."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tachyvox.errors import UserError, counted, listing
from tachyvox.meanings import letters, meaning, near_misses

logger = logging.getLogger(__name__)

Classes = Mapping[str, Sequence[str]]  # each class with the names that stand for it
Names = Sequence[Collection[str]]  # of each case


def grouped(cases: Names) -> dict[str, list[str]]:
    """Returns a class for each name with its other spellings, under the commonest, in the alphabet's order.

    Names such as `lung` and `lungs` mean the same only if no case has both.
    """
    uses = Counter(name for own in cases for name in set(own))
    holders: dict[str, set[int]] = defaultdict(set)
    for index, own in enumerate(cases):
        for name in own:
            holders[letters(name)].add(index)
    class_of: dict[str, str] = {}
    by_meaning: dict[str, str] = {}
    classes = defaultdict(list)
    for name in sorted(uses, key=lambda name: (-uses[name], name)):
        if letters(name) not in class_of:
            other = by_meaning.setdefault(meaning(name), name)
            is_same = other != name and holders[letters(other)].isdisjoint(holders[letters(name)])
            class_of[letters(name)] = other if is_same else name
            holders[letters(other)] |= holders[letters(name)] if is_same else set()
        classes[class_of[letters(name)]].append(name)
    return {name: classes[name] for name in sorted(classes, key=str.casefold)}


class ClassIndex:
    """Finds the classes that one case's structures belong to."""

    def __init__(self, classes: Classes) -> None:
        self._by_letters: dict[str, dict[str, None]] = defaultdict(dict)
        self._by_meaning: dict[str, dict[str, str]] = defaultdict(dict)
        for own, names in classes.items():
            for name in names:
                self._by_letters[letters(name)][own] = None
                self._by_meaning[meaning(name)][own] = letters(name)

    def __call__(self, names: Collection[str]) -> dict[str, list[str]]:
        """Returns each name's classes. One with other words, or in another order, counts if the exact one is absent."""
        present = set(map(letters, names))

        def classes_of(name: str) -> list[str]:
            similar = self._by_meaning.get(meaning(name), {})
            return list(self._by_letters.get(letters(name)) or (own for own in similar if similar[own] not in present))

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
