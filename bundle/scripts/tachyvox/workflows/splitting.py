"""Which split a training run uses."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tachyvox.case import Case, Collection
from tachyvox.data.split import SETS, Split, make_split, own_sets, read_split
from tachyvox.errors import UserError, listing
from tachyvox.settings import Settings

logger = logging.getLogger(__name__)


def choose_split(
    collection: Collection, cases: Sequence[Case], test: Sequence[Case], twins: list[list[str]], settings: Settings
) -> Split:
    """The file that the user names; else nnU-Net's beside the data; else the layout's own sets; else a new one."""
    if twins:
        logger.warning(listing("These cases hold the same image:", (" = ".join(names) for names in twins)))
    beside_data = collection.roots[0] / "splits_final.json"
    file = settings.split or (beside_data if len(collection.roots) == 1 and beside_data.is_file() else None)
    if file is not None:
        logger.info("The split is from %s.", file)
        split = read_split(file, collection.cases, settings.fold)
    else:
        stratify_by = settings.stratify_by or ("class" if collection.declared.classes else None)
        split = _own_or_new(cases, twins, stratify_by, settings)
    held = {case.name for case in test}
    train, validation = (tuple(name for name in names if name not in held) for names in (split.train, split.validation))
    if not train:
        raise UserError("The split leaves no case to train on.")
    split = replace(split, train=train, validation=validation, test=tuple(sorted(held.union(split.test))))
    trained, scored = set(train), {*validation, *split.test}
    if leaks := [" = ".join(names) for names in twins if trained & set(names) and scored & set(names)]:
        logger.warning(listing("These images are both trained on and scored, which flatters the scores:", leaks))
    is_fold = file is None and not any(case.columns.get("set") == "validation" for case in cases)
    _note_rare_classes(collection, split, settings.folds if is_fold else 0)
    return split


def _own_or_new(cases: Sequence[Case], twins: list[list[str]], stratify_by: str | None, settings: Settings) -> Split:
    """The dataset's test set is held out, unless it is all there is. Without a validation set, folds are made."""
    sets = own_sets(cases)
    train, validation, test = (tuple(name for name in sets if sets[name] == each) for each in SETS)
    if len(test) == len(cases):
        test = ()
    if test:
        logger.info("The dataset's own test set, of %d case(s), is held out.", len(test))
    if train and validation and settings.fold != "all":
        logger.info("The split is the dataset's own.")
        if settings.fold:
            logger.warning("fold has no effect, as the dataset has its own validation set.")
        if unlisted := [case.name for case in cases if case.name not in sets]:
            logger.warning(listing("Left out, as they are in none of the dataset's sets:", unlisted))
        return Split(train, validation, test)
    rest = [case for case in cases if not test or sets.get(case.name) != "test"]
    return replace(make_split(rest, settings.folds, settings.fold, settings.seed, stratify_by, twins), test=test)


def _note_rare_classes(collection: Collection, split: Split, folds: int) -> None:
    by_name = {case.name: case for case in collection.cases}
    trained, validated = (
        {c for name in names for c in by_name[name].classes} for names in (split.train, split.validation)
    )
    subjects = defaultdict(set)
    for case in (by_name[name] for name in (*split.train, *split.validation)):
        for name in case.classes:
            subjects[name].add(case.subject)
    for name in collection.declared.classes:
        count = len(subjects[name])
        if name not in trained:
            logger.warning("The class '%s' has no training case, so the model cannot learn it.", name)
        elif split.validation and name not in validated:
            logger.warning("The class '%s' has %d subject(s) and no validation case, so it is not scored.", name, count)
        elif split.validation and count < folds:
            logger.warning("The class '%s' has only %d subjects, too few for %d folds.", name, count, folds)
