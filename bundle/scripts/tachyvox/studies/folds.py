"""A cross-validation's folds: which cases each has, and the folder and record by which all get the same settings."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tachyvox.case import Cohort
from tachyvox.data.split import Split, choose_split, folds_in, own_sets, split_file
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.errors import UserError, listing
from tachyvox.layouts.columns import require_column
from tachyvox.records import to_plain
from tachyvox.report.scores import RESULT_FILES
from tachyvox.runs.folder import CROSSVAL_RECORD, RunFolder, read_versioned
from tachyvox.runs.overrides import from_version_1
from tachyvox.runs.resuming import differences
from tachyvox.settings import Settings
from tachyvox.system.atomic import write_json
from tachyvox.system.logs import log_levels
from tachyvox.workflows import stages
from tachyvox.workflows.leakage import known_to
from tachyvox.workflows.request import Request

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # version 1 has overrides as whole nodes
POOLED = (*RESULT_FILES, "report.html")
RAISABLE = ("epochs", "max_minutes", "patience")


@dataclass(frozen=True)
class Folds:
    """The splits of a cross-validation."""

    splits: tuple[Split, ...]
    hashes: Mapping[str, str]  # of the cases' content, by name
    replace_own_split: bool = False  # training would take the dataset's one split, unless it is handed these

    @property
    def digest(self) -> str:
        return digest([split.to_json() for split in self.splits])


def find_folds(given: Settings, scoring: Settings, has_begun: bool = False) -> Folds:
    """Returns the split that `train` makes for each `fold`. The fingerprint is remembered, so no fold repeats it."""
    with log_levels({"tachyvox": logging.ERROR}):  # each fold's training says the same
        folds = _find(given, scoring, has_begun)
    _check(folds.splits)
    if folds.replace_own_split:
        logger.warning("The dataset's own training and validation sets are joined, and divided into folds.")
    if len(folds.splits) != given.folds and "folds" in given.given():
        logger.warning("folds is %d, but the data has subjects for only %d.", given.folds, len(folds.splits))
    return folds


def _find(given: Settings, scoring: Settings, has_begun: bool) -> Folds:
    run = stages.rehearsed_run(Request("training", given, {}), Group(torch.device("cpu")))
    run = replace(run, told=frozenset()) if has_begun else run
    settings, cohort = run.settings, stages.find_cases(run)
    scoring.require_task(cohort.task)
    for column in scoring.group_by or ():
        if column == "fold":
            raise UserError("group_by cannot be fold here: the scores' own column has that name, and is always shown.")
        require_column(cohort.cases, column)
    fingerprint = stages.fingerprint(cohort, run)
    stages.require_usable(fingerprint, run)
    hashes, copies = {name: one.content_hash for name, one in fingerprint.stats.items()}, fingerprint.duplicate_images()
    seen = known_to(run.base.folder, fingerprint) if run.base else set()

    def split_of(among: Cohort, settings: Settings = settings) -> Callable[[int], Split]:
        return lambda fold: choose_split(among, copies, replace(settings, fold=fold), seen, run.told)

    if file := split_file(cohort, settings):
        if (count := folds_in(file)) < 2:
            raise UserError(f"{file} holds no list of several folds, which a cross-validation needs.")
        return Folds(tuple(map(split_of(cohort), range(count))), hashes)
    if not {"train", "validation"} <= set(own_sets(cohort.cases).values()):
        return Folds(_until_all_are_validated(split_of(cohort), settings.folds), hashes)

    own = split_of(cohort, replace(settings, folds=Settings().folds, stratify_by=None))(0)
    used = {*own.train, *own.validation}
    joined = [replace(case, columns={**case.columns, "set": ""}) for case in cohort.cases if case.name in used]
    others = tuple(case.name for case in cohort.cases if case.name not in used)
    unheld = split_of(replace(cohort, cases=tuple(joined)), replace(settings, hold_out=None))
    splits = _until_all_are_validated(unheld, settings.folds)
    return Folds(tuple(replace(split, test=others) for split in splits), hashes, replace_own_split=True)


def _until_all_are_validated(split_of: Callable[[int], Split], at_most: int) -> tuple[Split, ...]:
    """Returns `at_most` folds, or fewer if every subject has been validated on by then."""
    splits = [split_of(0)]
    if not splits[0].validation:
        raise UserError("A cross-validation needs at least two subjects. A model to fine-tune must not know them all.")
    waiting = set(splits[0].train)
    while waiting and len(splits) < at_most:
        splits.append(split_of(len(splits)))
        waiting -= set(splits[-1].validation)
    return tuple(dict.fromkeys(splits))


def _check(splits: Sequence[Split]) -> None:
    if empty := [str(fold) for fold, split in enumerate(splits) if not split.validation]:
        raise UserError(f"The split leaves fold {', '.join(empty)} no case to validate on.")
    times = Counter(name for split in splits for name in split.validation)
    if repeated := sorted(name for name, count in times.items() if count > 1):
        raise UserError(listing("Several folds validate on these cases, which would then count twice:", repeated))


@dataclass(frozen=True)
class CrossvalRecord:
    """What crossval.json holds, which every later call must agree with."""

    folds: tuple[str, ...]  # the runs' folder names
    settings: dict[str, Any]  # those that shape the models, and the overridden leaves
    splits: str  # a digest


class CrossvalFolder:
    """The paths of a cross-validation's files, and how its record is read and written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / CROSSVAL_RECORD
        self.splits = path / "splits.json"

    def run(self, fold: int) -> Path:
        """Returns the folder of a fold's run."""
        return self.path / f"fold_{fold}"

    def last_weights(self, fold: int) -> Path:
        """Returns the file of the weights that a fold is scored with."""
        return RunFolder(self.run(fold)).last_weights

    def scores(self, fold: int) -> Path:
        """Returns the folder of a fold's scores."""
        return self.run(fold) / "validation"

    def stamp(self, fold: int) -> Path:
        """Returns the file that says which state of the run a fold's scores are of."""
        return self.scores(fold) / ".scored"

    def earlier_record(self) -> CrossvalRecord | None:
        """Returns the record to continue from; None if there is nothing to lose. Refuses others' results."""
        if self.record.exists():
            has_work = any(self.path.glob("fold_*/checkpoint.pt")) or any(self.path.glob("fold_*/models/model.pt"))
            return self.read_record() if has_work else None
        names = ("run.json", self.splits.name, *POOLED)
        if present := [str(self.path / name) for name in names if (self.path / name).exists()]:
            heading = "output_dir holds results that are no cross-validation's. Choose another:"
            raise UserError(listing(heading, present))
        return None

    def read_record(self) -> CrossvalRecord:
        """Reads crossval.json, of this format version or an earlier one."""
        record, version = read_versioned(self.record, CrossvalRecord, FORMAT_VERSION, "cross-validation")
        return replace(record, settings=from_version_1(record.settings)) if version == 1 else record

    def write_record(self, record: CrossvalRecord) -> None:
        """Writes crossval.json."""
        write_json(self.record, {"format_version": FORMAT_VERSION, **to_plain(record)})

    def discard_if_unused(self) -> None:
        """Removes the folder if no fold has begun, so that a refused command leaves nothing."""
        if set(self.path.glob("*")) <= {self.record, self.splits} and self.record.exists():
            self.record.unlink()
            self.splits.unlink(missing_ok=True)
            with suppress(OSError):  # it may be a link, or a mount point
                self.path.rmdir()

    def refuse_if_any(self, changes: list[str]) -> None:
        """Refuses to continue the cross-validation, if any change is listed."""
        if changes:
            advice = "To continue it, undo these; or choose a new output_dir:"
            raise UserError(listing(f"{self.path} holds another cross-validation. {advice}", changes))


def changed_settings(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Yields a line for each change. Leaving one out is one too: a begun fold would keep it, and the next not."""
    raised = {name: now[name] for name in now.keys() & RAISABLE if name not in earlier or now[name] > earlier[name]}
    return differences({**earlier, **raised}, now)
