"""Works out a cross-validation's folds before any is trained."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from tachyvox.case import Case
from tachyvox.data.split import Split, hold_out, require_column
from tachyvox.distributed import Group
from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.logs import log_levels
from tachyvox.planning.survey import twins
from tachyvox.settings import Settings
from tachyvox.workflows.config import Request
from tachyvox.workflows.groundwork import Groundwork
from tachyvox.workflows.splitting import choose_split

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Folds:
    splits: tuple[Split, ...]
    replace_own_split: bool = False  # training would take the dataset's one split, unless it is handed these


def find_folds(given: Settings, scoring: Settings) -> Folds:
    """The splits that `train` makes for each `fold`. Its survey is remembered, so training does not repeat it."""
    with log_levels({"tachyvox": logging.ERROR}):  # each fold's training says the same
        folds = _find(given, scoring)
    _check(folds.splits)
    if folds.replace_own_split:
        logger.warning("The dataset's own training and validation sets are joined, and divided into folds.")
    if len(folds.splits) != given.folds and "folds" in given.given():
        logger.warning("folds is %d, but the data or its file of splits gives %d.", given.folds, len(folds.splits))
    return folds


def _find(given: Settings, scoring: Settings) -> Folds:
    groundwork = Groundwork(Request(given, {}, None, None), Group(torch.device("cpu")))
    settings, collection = groundwork.settings, groundwork.collection
    scoring.require_task(collection.task)
    for column in scoring.group_by or ():
        if column == "fold":
            raise UserError("group_by cannot be fold here: the scores' own column has that name, and is always shown.")
        require_column(collection.cases, column)
    groundwork.survey()
    groundwork.require_usable()
    cases, test = hold_out(collection.cases, settings.hold_out) if settings.hold_out else (collection.cases, [])
    same_images = twins(groundwork.findings)

    def split_of(among: Sequence[Case]) -> Callable[[int], Split]:
        return lambda fold: choose_split(collection, among, test, same_images, replace(settings, fold=fold))

    beside_data = collection.roots[0] / "splits_final.json"
    if file := settings.split or (beside_data if len(collection.roots) == 1 and beside_data.is_file() else None):
        return Folds(tuple(map(split_of(cases), range(_count_in(file)))))
    splits = _until_all_are_validated(split_of(cases), settings.folds)
    if len(set(splits)) == len(splits):
        return Folds(splits)
    used = {*splits[0].train, *splits[0].validation}
    joined = [replace(case, columns={**case.columns, "set": ""}) for case in cases if case.name in used]
    others = tuple(case.name for case in collection.cases if case.name not in used)
    splits = _until_all_are_validated(split_of(joined), settings.folds)
    return Folds(tuple(replace(split, test=others) for split in splits), replace_own_split=True)


def _count_in(file: Path) -> int:
    content = read_json(file)
    if not isinstance(content, list) or len(content) < 2:
        raise UserError(f"{file} holds no list of several folds, which a cross-validation needs.")
    return len(content)


def _until_all_are_validated(split_of: Callable[[int], Split], at_most: int) -> tuple[Split, ...]:
    """Sooner than `at_most`, if there are fewer subjects."""
    splits = [split_of(0)]
    if not splits[0].validation:
        raise UserError("A cross-validation needs at least two subjects, and the data has one.")
    waiting = set(splits[0].train)
    while waiting and len(splits) < at_most:
        splits.append(split_of(len(splits)))
        waiting -= set(splits[-1].validation)
    return tuple(splits)


def _check(splits: Sequence[Split]) -> None:
    if empty := [str(fold) for fold, split in enumerate(splits) if not split.validation]:
        raise UserError(f"The split leaves fold {', '.join(empty)} no case to validate on.")
    times = Counter(name for split in splits for name in split.validation)
    if repeated := sorted(name for name, count in times.items() if count > 1):
        raise UserError(listing("Several folds validate on these cases, which would then count twice:", repeated))
