"""Chooses a run's split: from a file, from the dataset's own sets, or by making folds."""

import logging
from collections import defaultdict
from collections.abc import Container, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace
from pathlib import Path

from tachyvox.case import Case, Cohort
from tachyvox.data.split import Split, hold_out, inseparable, make_split, own_sets, read_split
from tachyvox.draws import digest
from tachyvox.errors import UserError, counted, listing
from tachyvox.formats.documents import read_json
from tachyvox.layouts.columns import SETS
from tachyvox.left_out import leave_out
from tachyvox.settings import Settings, refuse_idle

logger = logging.getLogger(__name__)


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
    logger.warning(
        "The model to fine-tune knows %s, used only for training; %s.", counted(len(used - names), "case"), rest
    )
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
    """The dataset's test set is held out, unless it is all there is. Without a validation set, folds are made."""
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
    return replace(
        make_split(rest, settings.folds, settings.fold, settings.seed, stratify_by, duplicate_images), test=test
    )


def _note_rare_classes(cohort: Cohort, split: Split, folds: int) -> None:
    by_name = {case.name: case for case in cohort.cases}
    trained, validated = (
        {c for name in names for c in by_name[name].classes} for names in (split.train, split.validation)
    )
    subjects = defaultdict(set)
    for case in (by_name[name] for name in (*split.train, *split.validation)):
        for name in case.classes:
            subjects[name].add(case.subject)
    for name in cohort.info.classes:
        count = len(subjects[name])
        if name not in trained:
            logger.warning("The class '%s' has no training case, so the model cannot learn it.", name)
        elif split.validation and name not in validated:
            logger.warning(
                "The class '%s' has %s and no validation case, so it is not scored.", name, counted(count, "subject")
            )
        elif split.validation and count < folds:
            logger.warning("The class '%s' has only %d subjects, too few for %d folds.", name, count, folds)
