"""Divides cases into training, validation and test sets, and never puts a subject on two sides."""

import hashlib
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tachyvox.case import Case
from tachyvox.errors import UserError, counted, listing, suggestion
from tachyvox.formats.documents import read_json
from tachyvox.layouts.columns import SETS, as_number, column_value, plain_value, require_column, value_order
from tachyvox.left_out import leave_out

logger = logging.getLogger(__name__)
Fold = int | Literal["all"]


@dataclass(frozen=True)
class Split:
    """The names of the cases to train on, to validate on, and to keep aside."""

    train: tuple[str, ...]
    validation: tuple[str, ...]
    test: tuple[str, ...] = ()
    left_out: dict[str, str] = field(default_factory=dict, compare=False)  # why each other case is on no side

    def to_json(self) -> dict[str, list[str]]:
        content = {"train": list(self.train), "validation": list(self.validation)}
        return {**content, "test": list(self.test)} if self.test else content


def hold_out(cases: Sequence[Case], selection: Mapping[str, Sequence[str]]) -> tuple[list[Case], list[Case]]:
    """(rest, test): the test set is every subject that has a case with any of the selected values."""
    subjects: set[str] = set()
    for column, values in selection.items():
        require_column(cases, column)
        wanted = {plain_value(str(value)) for value in values}
        present = {column_value(case, column) for case in cases}
        if unknown := sorted(wanted - present):
            heading = f"No case has {column} '{unknown[0]}'. The values are:"
            raise UserError(listing(heading, sorted(present)))
        subjects.update(case.subject for case in cases if column_value(case, column) in wanted)
    return [c for c in cases if c.subject not in subjects], [c for c in cases if c.subject in subjects]


def own_sets(cases: Sequence[Case]) -> dict[str, str]:
    """Each case's set by the dataset's own column. A subject that is in several moves to the last of them."""
    stated = defaultdict(set)
    for case in cases:
        if case.columns.get("set") in SETS:
            stated[case.subject].add(case.columns["set"])
    if mixed := sorted(subject for subject, sets in stated.items() if len(sets) > 1):
        heading = "The dataset has these subjects in several sets. Each goes wholly to test, or else to validation:"
        logger.warning(listing(heading, mixed))
    return {case.name: max(stated[case.subject], key=SETS.index) for case in cases if case.subject in stated}


def make_split(
    cases: Sequence[Case],
    folds: int,
    fold: Fold,
    seed: int,
    stratify_by: str | None = None,
    duplicate_images: Iterable[Sequence[str]] = (),
) -> Split:
    """One fold of a cross-validation by subject. Each group of `twins` stays on one side, with its subjects."""
    if not cases:
        raise UserError("No case is left to train on.")
    if stratify_by is not None:
        require_column(cases, stratify_by)
    names = {case.name for case in cases}
    if fold == "all":
        return Split(tuple(sorted(names)), ())
    if folds < 2:
        raise UserError(f"folds is {folds}, but must be at least 2. To train on every case, set fold to 'all'.")
    _check_fold(fold, folds, f"there are {folds} folds")

    groups = sorted(inseparable(cases, duplicate_images), key=lambda group: _lot(seed, min(c.subject for c in group)))
    if len(groups) < folds:
        folds = len(groups)
        _check_fold(fold, folds, f"there are only {counted(folds, 'subject')} to make folds of")
        if folds == 1:
            logger.warning("There is only one subject, so nothing is left to validate on.")
            return Split(tuple(sorted(names)), ())
        logger.warning("There are only %d subjects, so each is a fold of its own.", folds)
    if stratify_by is not None:
        groups = _stratified(groups, stratify_by, folds, seed)
    validation = {case.name for group in groups[fold::folds] for case in group}
    return Split(tuple(sorted(names - validation)), tuple(sorted(validation)))


def read_split(path: Path, cases: Sequence[Case], fold: Fold) -> Split:
    """Reads a run's split.json, which holds one fold, or nnU-Net's splits_final.json, which lists them all."""
    content = read_json(path)
    if isinstance(content, list) and content and fold != "all":
        _check_fold(fold, len(content), f"{path} lists {counted(len(content), 'fold')}")
        content = content[fold]
    elif fold not in (0, "all"):
        raise UserError(f"fold is {fold}, but {path} holds a single split. Leave fold out.")
    entries = content if isinstance(content, list) else [content]
    train, validation, test = (
        {name for entry in entries for name in _names(path, entry, keys)}
        for keys in (("train",), ("validation", "val"), ("test",))
    )
    if fold == "all":
        train, validation = train | validation, set()
    if not train:
        raise UserError(f"{path} lists no case under 'train'.")
    _check_sides(path, {case.name: case.subject for case in cases}, [train, validation, test])
    return Split(tuple(sorted(train)), tuple(sorted(validation)), tuple(sorted(test)))


def _check_fold(fold: int, count: int, reason: str) -> None:
    if not 0 <= fold < count:
        raise UserError(f"fold is {fold}, but {reason}. Choose from 0 to {count - 1}, or 'all'.")


def _lot(*key: object) -> bytes:
    """A sort key that shuffles alike on every platform and library version."""
    return hashlib.sha256("/".join(map(str, key)).encode(errors="surrogateescape")).digest()


def inseparable(cases: Sequence[Case], duplicate_images: Iterable[Sequence[str]]) -> list[list[Case]]:
    """Returns the groups of cases that are linked by their subjects, or by holding one image."""
    subject_of = {case.name: case.subject for case in cases}
    linked = {case.subject: {case.subject} for case in cases}
    for names in duplicate_images:
        subjects = {other for name in names if name in subject_of for other in linked[subject_of[name]]}
        linked.update(dict.fromkeys(subjects, subjects))
    groups = defaultdict(list)
    for case in cases:
        groups[min(linked[case.subject])].append(case)
    return list(groups.values())


def _stratified(groups: list[list[Case]], column: str, folds: int, seed: int) -> list[list[Case]]:
    """Orders shuffled groups so that dealing them out in turn spreads the column evenly over the folds."""
    is_class = column.lower() == "class"
    found = [Counter(sorted(column_value(case, column) for case in group)) for group in groups]
    if is_class:  # a patient counts for their rarest class, which is the one that a fold might lack
        spread = Counter(value for counts in found for value in counts)
        values = [min(counts, key=spread.__getitem__) for counts in found]
    else:
        values = [counts.most_common(1)[0][0] for counts in found]
    order = sorted(range(len(groups)), key=lambda i: value_order(values[i]))
    if not is_class and len({as_number(value) for value in values} - {math.inf}) > folds:
        # A continuous column: each round of neighbours in rank is shuffled, or fold 0 would always get the lowest.
        ranks = sorted(range(len(order)), key=lambda rank: (rank // folds, _lot(seed, rank)))
        order = [order[rank] for rank in ranks]
    return [groups[i] for i in order]


def _names(path: Path, entry: Any, keys: Sequence[str]) -> list[str]:
    if isinstance(entry, dict):
        if unknown := sorted(set(entry) - {"train", "validation", "val", "test"}):
            hint = suggestion(unknown[0], ["train", "validation", "test"])
            raise UserError(f"{path} has the unknown key '{unknown[0]}'. {hint}")
        lists = [entry.get(key, []) for key in keys]
        if all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in lists):
            return [name for names in lists for name in names]
    raise UserError(f"{path} is not a split: expected lists of case names under 'train' and 'validation' or 'val'.")


def _check_sides(path: Path, subject_of: Mapping[str, str], sides: Sequence[set[str]]) -> None:
    listed = set().union(*sides)
    if unknown := sorted(listed - subject_of.keys()):
        raise UserError(listing(f"{path} names cases that the dataset does not have:", unknown))
    sides_of = Counter(subject for side in sides for subject in {subject_of[name] for name in side})
    if leaking := sorted(subject for subject, count in sides_of.items() if count > 1):
        heading = (
            f"{path} puts these subjects on both sides of the split. Mend it, or set subject_pattern if they are none:"
        )
        raise UserError(listing(heading, leaking))
    leave_out(dict.fromkeys(sorted(subject_of.keys() - listed), f"{path.name} does not list it"))
