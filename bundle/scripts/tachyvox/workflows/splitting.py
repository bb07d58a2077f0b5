"""Which split a training run uses."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from tachyvox.case import Case, Collection
from tachyvox.data.split import Split, make_split, read_split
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
    sets = {
        name: tuple(case.name for case in cases if case.columns.get("set") == name) for name in ("train", "validation")
    }
    if file is not None:
        logger.info("The split is from %s.", file)
        split = read_split(file, collection.cases, settings.fold)
    elif all(sets.values()) and settings.fold != "all":
        logger.info("The split is the dataset's own.")
        split = Split(sets["train"], sets["validation"])
    else:
        split = make_split(cases, settings.folds, settings.fold, settings.seed, settings.stratify_by, twins)
    held = {case.name for case in test}
    train, validation = (tuple(name for name in names if name not in held) for names in (split.train, split.validation))
    if not train:
        raise UserError("The split leaves no case to train on.")
    split = replace(split, train=train, validation=validation, test=tuple(sorted(held.union(split.test))))
    trained, scored = set(train), {*validation, *split.test}
    if leaks := [" = ".join(names) for names in twins if trained & set(names) and scored & set(names)]:
        logger.warning(listing("These images are both trained on and scored, which flatters the scores:", leaks))
    return split


def spread(names: Sequence[str], count: int | None) -> Sequence[str]:
    """So many of the names, evenly spaced; all for None."""
    count = min(count or len(names), len(names))
    return [names[index * len(names) // count] for index in range(count)]
