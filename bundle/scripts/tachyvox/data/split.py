"""Divides cases into training, validation and test sets, and never puts a subject on two sides."""

import hashlib
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from tachyvox.case import Case, Cohort
from tachyvox.draws import digest
from tachyvox.errors import UserError, counted, listing, suggestion
from tachyvox.formats.documents import read_json
from tachyvox.layouts.columns import SETS, as_number, column_value, plain_value, require_column, value_order
from tachyvox.left_out import leave_out
from tachyvox.settings import Settings, refuse_idle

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
        """Returns what split.json holds."""
        content = {"train": list(self.train), "validation": list(self.validation)}
        return {**content, "test": list(self.test)} if self.test else content


def hold_out(cases: Sequence[Case], selection: Mapping[str, Sequence[str]]) -> tuple[list[Case], list[Case]]:
    """Returns (rest, test). The test set is every subject that has a case with any of the selected values."""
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
    """Returns each case's set by the dataset's own column. A subject that is in several moves to the last of them."""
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
    """Returns one fold of a cross-validation by subject. Duplicate images stay on one side, with their subjects."""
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
    """Returns a sort key that shuffles alike on every platform and library version."""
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
    """Orders shuffled groups so that giving them to the folds in turn spreads the column evenly."""
    is_class = column.lower() == "class"
    tallies = [Counter(sorted(column_value(case, column) for case in group)) for group in groups]
    if is_class:  # a patient counts for their rarest class, which is the one that a fold might lack
        spread = Counter(value for counts in tallies for value in counts)
        values = [min(counts, key=spread.__getitem__) for counts in tallies]
    else:
        values = [counts.most_common(1)[0][0] for counts in tallies]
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
        advice = "Mend it, or set subject_pattern if they are none:"
        raise UserError(listing(f"{path} puts these subjects on both sides of the split. {advice}", leaking))
    leave_out(dict.fromkeys(sorted(subject_of.keys() - listed), f"{path.name} does not list it"))


def split_file(cohort: Cohort, settings: Settings) -> Path | None:
    """Returns the file that the user names; else nnU-Net's beside the data."""
    beside_data = cohort.roots[0] / "splits_final.json"
    return settings.split or (beside_data if len(cohort.roots) == 1 and beside_data.is_file() else None)


def choose_split(
    cohort: Cohort,
    duplicate_images: list[list[str]],
    settings: Settings,
    seen: AbstractSet[str] = frozenset(),
    told: Container[str] = (),
) -> Split:
    """Returns the split of the file of splits; else of the layout's own sets; else a new one.

    No case that a model to fine-tune has `seen` is validated on. The settings in `told` must have an effect.
    """
    told = [name for name in settings.given() if name in told]
    if duplicate_images:
        logger.warning(listing("These cases hold the same image:", (" = ".join(names) for names in duplicate_images)))
    cases, test = hold_out(cohort.cases, settings.hold_out) if settings.hold_out else (cohort.cases, [])
    if file := split_file(cohort, settings):
        logger.info("The split is from %s.", file)
        refuse_idle(told, ["stratify_by"], f"the split is from {file}")
        if "folds" in told and settings.folds != folds_in(file):
            raise UserError(f"folds is {settings.folds}, but {file} lists {folds_in(file) or 1}. Leave folds out.")
        split = read_split(file, cohort.cases, settings.fold)
    else:
        stratify_by = settings.stratify_by or ("class" if cohort.info.classes else None)
        split = _own_or_new(cases, duplicate_images, stratify_by, settings)
    held = {case.name for case in test}
    train, validation = (tuple(name for name in names if name not in held) for names in (split.train, split.validation))
    split = Split(train, validation, tuple(sorted(held.union(split.test))))
    is_fold = file is None and not any(case.columns.get("set") == "validation" for case in cases)
    if seen:
        split = _validating_on_unseen(split, inseparable(cohort.cases, duplicate_images), seen, settings, is_fold)
    split = _without_copies(split, duplicate_images)
    if not split.train:
        raise UserError("The split leaves no case to train on.")
    _note_rare_classes(cohort, split, settings.folds if is_fold else 0)
    return split


def folds_in(file: Path) -> int:
    """Returns how many folds a file of splits lists; 0 for a run's own split.json."""
    return len(content) if isinstance(content := read_json(file), list) else 0


def _validating_on_unseen(
    split: Split, groups: list[list[Case]], seen: AbstractSet[str], settings: Settings, is_fold: bool
) -> Split:
    """Trains on the subjects that a model to fine-tune was trained on. Folds are made of the others."""
    used = {*split.train, *split.validation}
    unseen = [{case.name for case in group} & used for group in groups if seen.isdisjoint(c.name for c in group)]
    names = set().union(*unseen)
    if names == used or not split.validation:
        return split
    validation = names.intersection(split.validation)
    if is_fold and names and settings.fold != "all":
        unseen = sorted(filter(None, unseen), key=lambda own: digest(settings.seed, min(own)))
        folds = min(settings.folds, len(unseen))
        validation = set().union(*unseen[settings.fold % folds :: folds])
    rest = f"validation keeps {counted(len(validation), 'other')}" if validation else "none is left to validate on"
    known = counted(len(used - names), "case")
    logger.warning("The model to fine-tune knows %s, used only for training; %s.", known, rest)
    return replace(split, train=tuple(sorted(used - validation)), validation=tuple(sorted(validation)))


def _without_copies(split: Split, duplicate_images: list[list[str]]) -> Split:
    scored, trained = {*split.validation, *split.test}, set(split.train)
    copies = {
        name: f"a copy of {min(scored.intersection(names))}, which is scored"
        for names in duplicate_images
        if not scored.isdisjoint(names)
        for name in trained.intersection(names)
    }
    leave_out(dict(sorted(copies.items())))
    return replace(split, train=tuple(name for name in split.train if name not in copies))


def _own_or_new(
    cases: Sequence[Case], duplicate_images: list[list[str]], stratify_by: str | None, settings: Settings
) -> Split:
    """Returns the dataset's own split, or else a new fold. Its test set is held out, unless that is all there is."""
    sets = own_sets(cases)
    train, validation, test = (tuple(name for name in sets if sets[name] == each) for each in SETS)
    if len(test) == len(cases):
        test = ()
    if test:
        logger.info("The dataset's own test set, of %s, is held out.", counted(len(test), "case"))
    if train and validation and settings.fold != "all":
        logger.info("The split is the dataset's own.")
        refuse_idle(settings.given(), ("fold", "folds", "stratify_by"), "the dataset has its own validation set")
        leave_out({case.name: "it is in none of the dataset's sets" for case in cases if case.name not in sets})
        return Split(train, validation, test)
    rest = [case for case in cases if not test or sets.get(case.name) != "test"]
    new = make_split(rest, settings.folds, settings.fold, settings.seed, stratify_by, duplicate_images)
    return replace(new, test=test)


def _note_rare_classes(cohort: Cohort, split: Split, folds: int) -> None:
    sides = cohort.named(split.train), cohort.named(split.validation)
    trained, validated = ({name for case in cases for name in case.classes} for cases in sides)
    subjects = defaultdict(set)
    for case in chain(*sides):
        for name in case.classes:
            subjects[name].add(case.subject)
    for name in cohort.info.classes:
        count = len(subjects[name])
        if name not in trained:
            logger.warning("The class '%s' has no training case, so the model cannot learn it.", name)
        elif split.validation and name not in validated:
            few = counted(count, "subject")
            logger.warning("The class '%s' has %s and no validation case, so it is not scored.", name, few)
        elif split.validation and count < folds:
            logger.warning("The class '%s' has only %d subjects, too few for %d folds.", name, count, folds)
