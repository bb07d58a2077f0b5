"""Trains every fold, scores each on the cases that it has not seen, and pools those scores into one evaluation."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tachyvox.case import EACH_CASE
from tachyvox.data.prefetch import attempt
from tachyvox.draws import digest
from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.launching.invocation import Invocation, with_args_file
from tachyvox.records import to_plain
from tachyvox.report import doubts
from tachyvox.report.doubts import DoubtfulLabels
from tachyvox.report.page import shown
from tachyvox.report.scores import IN_TRAINING, read_as_written, score_outputs, unseen, write_results
from tachyvox.report.sections import breakdown_section, write_score_page
from tachyvox.runs.folder import RunFolder, read_plan, read_versioned, save_tensors
from tachyvox.runs.overrides import comparable
from tachyvox.settings import SCORING
from tachyvox.studies.folds import POOLED, CrossvalFolder, CrossvalRecord, Folds, changed_settings, find_folds
from tachyvox.system.atomic import require_writable, write_json, write_text
from tachyvox.system.redaction import without_secrets
from tachyvox.system.signals import deferring_signals, raise_if_stop_requested
from tachyvox.tasks import task_class
from tachyvox.workflows.leakage import leak_warning

logger = logging.getLogger(__name__)
# Training lets these change or be left out as a run continues, since the run's plan remembers them.
PLANNED = (
    *("model", "plan", "epochs", "steps_per_epoch", "max_minutes", "batch_size", "learning_rate", "patience"),
    *("min_improvement", "subject_pattern"),
)
FOLD_NOTE = (
    "Each fold is scored with its last weights, which these cases had no say in. "
    "Its worst cases are pictured in FOLD/validation/report.html."
)
SHARED = ("dataset_dir", "task", "trust", "amp", "gpu_ids", "num_workers", "class_column")


def cross_validate(given: Mapping[str, Any]) -> Path:
    """Runs a cross-validation, or with `fold` only that one, and returns its folder. Takes scoring's settings too."""
    with deferring_signals():
        study = Study(with_args_file(given))
        try:
            study.run()
        finally:
            study.folder.discard_if_unused()
    return study.folder.path


class Study:
    """One call of `crossval`: it trains and scores the folds that are not done yet."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._scoring = {name: value for name, value in given.items() if name in SCORING}
        self._training = {name: value for name, value in given.items() if name not in SCORING}
        self._warnings: list[str] = []
        self._first = first = Invocation.of("training", self._training)
        self.folder = CrossvalFolder(first.settings.output)
        self._only = first.settings.fold if "fold" in given or first.settings.fold != 0 else None
        if self._only == "all":
            raise UserError("fold all leaves nothing to validate on. Leave it out, or use train.")
        _ = first.settings.roots, self._evaluation(0)  # refused now, if they are to be
        require_writable(self.folder.path)
        self._earlier = self.folder.earlier_record()
        if self._earlier:
            earlier, now = map(comparable, (self._earlier.settings, self._shaping_settings()))
            self.folder.refuse_if_any(list(changed_settings(earlier, now)))

    def run(self) -> None:
        """Trains and scores the folds, and pools their scores once all are done."""
        folds = range(self._begin())
        for fold in folds:
            if self._only in (None, fold):
                logger.info("Fold %d, of 0 to %d: %s", fold, folds[-1], self.folder.run(fold))
                self._train(fold)
                self._score(fold)
        if waiting := [str(fold) for fold in folds if not self._is_scored(fold)]:
            logger.warning("The scores are pooled once fold %s is done too. Without fold, all are.", ", ".join(waiting))
        else:
            pool(self.folder, len(folds), self._warnings)

    def _begin(self) -> int:
        """Checks the folds against earlier calls, writes the record, and returns their number."""
        folds = self._find_folds()
        splits = [split.to_json() for split in folds.splits]
        if self._only not in (None, *range(len(splits))):
            raise UserError(f"fold is {self._only}, but the folds are 0 to {len(splits) - 1}.")
        if self._earlier and self._earlier.splits != folds.digest:
            self.folder.refuse_if_any(["the dataset has other cases, or they fall into other folds"])
        require_same_data(self.folder, len(splits), folds.hashes)
        names = tuple(self.folder.run(fold).name for fold in range(len(splits)))
        self.folder.write_record(CrossvalRecord(names, self._shaping_settings(), folds.digest))
        if folds.replace_own_split:
            write_json(self.folder.splits, splits)
            self._training["split"] = self.folder.splits
        return len(splits)

    def _find_folds(self) -> Folds:
        """Returns the folds. A cross-validation of 0.1.0 keeps its own, which took no subject from names or headers."""
        settings, scoring = self._first.settings, self._evaluation(0).settings
        folds = attempt(find_folds, settings, scoring, self._earlier is not None)
        if self._earlier and not settings.subject_pattern and getattr(folds, "digest", "") != self._earlier.splits:
            first = attempt(find_folds, replace(settings, subject_pattern=EACH_CASE), scoring, True)
            if not isinstance(first, UserError) and first.digest == self._earlier.splits:
                self._warnings.append("The stored folds part some subjects' cases, which flatters the scores.")
                self._training["subject_pattern"] = self._scoring["subject_pattern"] = EACH_CASE
                return first
        if isinstance(folds, UserError):
            raise folds
        return folds

    def _shaping_settings(self) -> dict[str, Any]:
        given, fixed = self._first.settings.given(), self._first.settings.given(free=False)
        shaping = {**fixed, **{name: given[name] for name in PLANNED if name in given}, **self._first.request.overrides}
        return dict(without_secrets({name: value for name, value in shaping.items() if name != "fold"}))

    def _train(self, fold: int) -> None:
        raise_if_stop_requested()
        training = Invocation.of("training", {**self._training, "fold": fold, "output_dir": self.folder.run(fold)})
        try:
            training.run()
        except SystemExit as ending:
            if self._earlier and isinstance(ending.__cause__, UserError) and fold == (self._only or 0):
                self.folder.write_record(self._earlier)  # the command was refused, so it must not bind the next
            raise

    def _score(self, fold: int) -> None:
        if not self._is_scored(fold):
            self.folder.stamp(fold).unlink(missing_ok=True)
            discard_pooled(self.folder)
            raise_if_stop_requested()
            save_last_weights(RunFolder(self.folder.run(fold)))
            self._evaluation(fold).run()
            write_text(self.folder.stamp(fold), self._stamp(fold))

    def _evaluation(self, fold: int) -> Invocation:
        first, folder = self._first, self.folder
        shared = {name: to_plain(getattr(first.settings, name)) for name in SHARED}
        device = {"device": first.request.device} if first.request.device else {}
        own = {"model": [folder.last_weights(fold)], "subset": "validation", "output_dir": folder.scores(fold)}
        return Invocation.of("evaluation", {**self._scoring, **shared, **device, **own, "processes": first.processes})

    def _is_scored(self, fold: int) -> bool:
        run, stamp = RunFolder(self.folder.run(fold)), self.folder.stamp(fold)
        tables = (self.folder.scores(fold) / name for name in ("metrics.csv", "summary.json"))
        is_complete = all(file.is_file() for file in (stamp, run.record, run.last_weights, *tables))
        return is_complete and stamp.read_text() == self._stamp(fold)

    def _stamp(self, fold: int) -> str:
        """Returns a hash of all that a fold's scores depend on. The run's record covers its result and its cases."""
        record = (self.folder.run(fold) / "run.json").read_text(encoding="utf-8")
        return digest(record, self._shaping_settings(), self._evaluation(fold).settings.given(free=False))


def save_last_weights(run: RunFolder) -> None:
    """Saves the weights that a fold is scored with. Those in model.pt were picked on the very cases."""
    weights = run.read_checkpoint().network
    save_tensors(run.last_weights, {name: tensor.contiguous() for name, tensor in weights.items()})


def discard_pooled(folder: CrossvalFolder) -> None:
    """Removes the pooled scores, for when they are of an earlier state of a run."""
    outputs = score_outputs(folder.path, "crossval")
    outputs.require_free(POOLED)
    outputs.remove(outputs.names)


def require_same_data(folder: CrossvalFolder, count: int, now: Mapping[str, str] | None = None) -> None:
    """Refuses folds that were trained on other content than each other, or than the dataset has `now`."""
    runs = [RunFolder(folder.run(fold)) for fold in range(count)]
    known, changes = {name: (own, "the dataset") for name, own in (now or {}).items()}, []
    for run in (run for run in runs if run.record.is_file() and run.checkpoint.is_file()):
        for name, own in run.read_record().cases.items():
            if (first := known.setdefault(name, (own, run.path.name)))[0] != own:
                changes.append(f"the case {name} differs between {first[1]} and {run.path.name}")
    folder.refuse_if_any(changes)


def pool(folder: CrossvalFolder, count: int, warnings: Sequence[str] = ()) -> None:
    """Writes the tables and the report of all folds together."""
    require_same_data(folder, count)
    summaries = {folder.run(fold).name: read_json(folder.scores(fold) / "summary.json") for fold in range(count)}
    first = summaries[folder.run(0).name]
    columns = list(dict.fromkeys(column for one in summaries.values() for column in one.get("groups", {})))
    rows = [
        {**dict.fromkeys(columns, "n/a"), **row, "fold": fold}
        for fold in range(count)
        for row in read_as_written(folder.scores(fold) / "metrics.csv", columns)
    ]
    rows.sort(key=lambda row: row["case"])
    kind = task_class(read_plan(RunFolder(folder.run(0)).plan).task)
    board, fair = kind.scoreboard(), unseen(rows)
    summary = board.summarise(fair, columns) | {key: first[key] for key in ("headline", "tolerance") if key in first}
    summary["folds"] = {name: {"cases": one["cases"], "metrics": one["metrics"]} for name, one in summaries.items()}
    if leaked := sorted(case for one in summaries.values() for case in one.get(IN_TRAINING, ())):
        warnings = [*warnings, leak_warning(dict.fromkeys(leaked, ""), len({row["case"] for row in rows}))]
    for warning in warnings:
        logger.warning(warning)
    summary |= {"warnings": list(warnings), IN_TRAINING: leaked} if warnings else {}
    logger.info("Out-of-fold scores:")
    for name, one in summaries.items():
        metric, score = next(iter(one["metrics"].items()))
        logger.info("  %s: %s %s", name, metric, shown(score["mean"]))
    outputs = score_outputs(folder.path, "crossval")
    outputs.require_free(POOLED)
    summary = write_results(outputs, summary, rows, RunFolder(folder.run(0)).read_record().left_out)
    noted = _doubts_of_folds(folder, count)
    doubtful = noted.only(kind.doubts(fair, noted.cases))
    doubtful.write_table(outputs)
    subtitle = f"{folder.path.name}: {count} folds, each scored on the cases that it was not trained on."
    by_fold = breakdown_section("fold", summary["folds"], summary, FOLD_NOTE)
    parts = board.worst_cases(fair), (), [doubtful.section(), by_fold, *board.sections(summary)]
    with outputs.writing() as stage:
        write_score_page(stage / "report.html", "Cross-validation", subtitle, summary, *parts)


def _doubts_of_folds(folder: CrossvalFolder, count: int) -> DoubtfulLabels:
    paths = [folder.scores(fold) / doubts.FOLD_FILE for fold in range(count)]
    if lacking := [str(path.parent) for path in paths if not path.is_file()]:
        logger.warning(
            listing(
                "These folds' labels were not checked. To have that done, delete these folders and repeat:", lacking
            )
        )
    stored = (read_versioned(path, DoubtfulLabels, doubts.FORMAT_VERSION, "doubts") for path in paths if path.is_file())
    return DoubtfulLabels.joined(own for own, _ in stored)
