"""Reads any tool's table of predictions: ours, or ISIC's, with a column of names and one for each class."""

import logging
import math
from collections.abc import Sequence
from itertools import compress
from pathlib import Path, PurePosixPath

import numpy as np

from tachyvox.case import Case, Cohort, Item
from tachyvox.distributed import Group
from tachyvox.errors import UserError, counted, listing
from tachyvox.formats.tables import read_rows
from tachyvox.metrics.classification import PROBABILITY, SEPARATOR, Outcomes, membership
from tachyvox.scans.reading import read_scan
from tachyvox.scans.resampling import PREVIEW_SIDE
from tachyvox.settings import Settings
from tachyvox.system.atomic import as_written
from tachyvox.tasks.base import StoredPredictions
from tachyvox.tasks.classification.predict import TABLE, Classified, Decision
from tachyvox.tasks.classification.preprocess import panels_of_scan
from tachyvox.tasks.classification.score import TrueClasses

logger = logging.getLogger(__name__)

NAME_COLUMNS = ("case", "image", "image_id", "image_name", "file", "filename", "path", "id")
DECISION_COLUMNS = ("predicted", "prediction", "predicted_class")
OTHER_COLUMNS = ("true", "label", "class", "target", "fold", "confidence", "score_weight", "validation_weight")
ROUNDING = 0.02  # of a row's sum

TextRow = dict[str, str]


def find_rows(cohort: Cohort, multi_label: bool, settings: Settings, group: Group) -> StoredPredictions:
    """Reads the table of `settings.predictions` at once. Only the scans that the report shows are opened."""
    outcomes = group.on_rank_zero(lambda: read_predictions(cohort, multi_label, settings))
    decision = Decision(outcomes.classes, multi_label, positive=outcomes.positive_name)
    places = {case.name: index for index, case in enumerate(cohort.cases)}

    def read(item: Item) -> tuple[Classified, TrueClasses]:
        case, index = item.case, places[item.case.name]
        prediction = Classified(decision, outcomes.probabilities[index], outcomes.predicted[index])
        return prediction, TrueClasses(case.classes, lambda: panels_of_scan(read_scan(case, PREVIEW_SIDE)))

    return StoredPredictions([Item(case) for case in cohort.cases], read)


def read_predictions(cohort: Cohort, multi_label: bool, settings: Settings) -> Outcomes:
    """Reads the table of `settings.predictions`, and returns each case's true and predicted classes."""
    assert settings.predictions is not None
    path = settings.predictions / TABLE if settings.predictions.is_dir() else settings.predictions
    table = read_rows(path)
    if not table:
        raise UserError(f"predictions: {path} has no rows.")
    key = next((name for name in NAME_COLUMNS if name in table[0]), next(iter(table[0])))
    rows = _rows_of(cohort.cases, table, key, path)
    decided_in = next((name for name in DECISION_COLUMNS if name in table[0]), None)
    columns = _Columns(path, rows, key, ignored={key, *DECISION_COLUMNS, *OTHER_COLUMNS})
    named = [[row[decided_in]] for row in rows] if decided_in and settings.threshold is None else None
    if named and multi_label:
        named = [[name.strip() for name in cell.split(SEPARATOR)] for (cell,) in named]
    if named and not any(map(columns.has, cohort.info.classes)):
        logger.warning("%s holds no probabilities, so there is no AUC.", path)
        found = {name: np.full(len(rows), np.nan) for name in cohort.info.classes}
    else:
        found = columns.probabilities(cohort, multi_label)
    classes = tuple(sorted(found))
    probabilities = np.transpose([found[name] for name in classes])
    decide = Decision(classes, multi_label, settings.threshold, settings.positive_class)
    predicted = _named(named, decide, columns) if named else _without_ties(decide, probabilities)
    true = membership([case.classes for case in cohort.cases], classes)
    return Outcomes(classes, multi_label, true, predicted, probabilities, decide.positive)


class _Columns:
    """The columns that may hold probabilities, by the lower-case name of their class."""

    def __init__(self, path: Path, rows: Sequence[TextRow], key: str, ignored: set[str]) -> None:
        self.path, self._rows, self._key, self._ignored = path, rows, key, ignored
        prefixed = {name.removeprefix(PROBABILITY): name for name in rows[0] if name.startswith(PROBABILITY)}
        self._names = prefixed or {name: name for name in rows[0] if name != key}

    def has(self, name: str) -> bool:
        return name.lower() in self._names

    def probabilities(self, cohort: Cohort, multi_label: bool) -> dict[str, np.ndarray]:
        classes = cohort.info.classes
        found = {name: self._checked(name) for name in classes if self.has(name)}
        needed = classes if multi_label else sorted({name for case in cohort.cases for name in case.classes})
        missing = [name for name in needed if name not in found]
        rest = 1 - sum(found.values(), np.zeros(len(self._rows)))
        others = {} if multi_label or np.abs(rest).max() < ROUNDING else self._other_classes(classes)
        if len(missing) == 1 and found and not multi_label and not others and rest.max() > ROUNDING:
            logger.info("%s has no column for %s, which gets what the others leave of 1.", self.path, missing[0])
            return {**found, missing[0]: rest.clip(0)}
        if missing:
            has = ", ".join(self._rows[0])
            raise UserError(f"predictions: {self.path} has no column for {', '.join(missing)}. Its columns: {has}.")
        if others:
            logger.info("No case has these classes, but they can be predicted: %s.", ", ".join(others))
        return {**found, **others}

    def _other_classes(self, classes: Sequence[str]) -> dict[str, np.ndarray]:
        known = {name.lower() for name in classes}
        others = {name: self._numbers(name) for name in self._names if name not in known | self._ignored}
        return {name: values for name, values in others.items() if not np.isnan(values).any()}

    def _checked(self, name: str) -> np.ndarray:
        values, column = self._numbers(name), self._names[name.lower()]
        bad = [f"{row[self._key]}: '{row[column]}'" for row in compress(self._rows, np.isnan(values))]
        if bad:
            raise UserError(listing(f"predictions: in {self.path}, {column} must be a probability from 0 to 1:", bad))
        return values

    def _numbers(self, name: str) -> np.ndarray:
        return np.array([_probability(row[self._names[name.lower()]]) for row in self._rows])


def _probability(cell: str) -> float:
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        return math.nan
    return value if 0 <= value <= 1 else math.nan


def _named(named: list[list[str]], decide: Decision, columns: _Columns) -> np.ndarray:
    known = {"", *(name.lower() for name in decide.classes)}
    predicted = {one for names in named for one in names}
    if unknown := sorted(one for one in predicted if one.lower() not in known and not columns.has(one)):
        heading = f"predictions: the classes are {', '.join(decide.classes)}, but {columns.path} also predicts:"
        raise UserError(listing(heading, unknown))
    return membership(named, decide.classes)


def _without_ties(decide: Decision, probabilities: np.ndarray) -> np.ndarray:
    """Marks the predicted classes. As in ISIC's scoring a tie is wrong, so that the columns' order cannot matter."""
    if decide.multi_label or decide.threshold is not None:
        return decide(probabilities)
    leaders = probabilities == probabilities.max(axis=1, keepdims=True)
    return leaders & (leaders.sum(axis=1, keepdims=True) == 1)


def _rows_of(cases: Sequence[Case], table: Sequence[TextRow], key: str, path: Path) -> list[TextRow]:
    """Returns each case's row, which names it in full, or else by its file, with or without folders and extension."""
    exact: dict[str, list[TextRow]] = {}
    loose: dict[str, list[TextRow]] = {}
    for row in table:
        name = row[key].replace("\\", "/")
        for spelling in {name, row[key]}:
            exact.setdefault(spelling, []).append(row)
        loose.setdefault(PurePosixPath(name).name, []).append(row)
    found = {}
    for case in cases:
        stem, file = PurePosixPath(case.name).name, case.images[0].path
        alike = [*loose.get(stem, []), *(loose.get(file.name, []) if file.name != stem else [])]
        ends = (f"/{case.name}", f"/{file.parent.name}/{file.name}")
        within = [row for row in alike if ("/" + row[key].replace("\\", "/")).endswith(ends)]
        found[case.name] = exact.get(as_written(case.name)) or within or alike
    if missing := [name for name, rows in found.items() if not rows]:
        raise UserError(listing(f"predictions: the column '{key}' of {path} lacks these cases:", missing))
    taken: dict[int, str] = {}
    unclear = [name for name, own in found.items() if len(own) > 1 or taken.setdefault(id(own[0]), name) != name]
    if unclear:
        raise UserError(listing(f"predictions: {path} has no row that is for one of these cases alone:", unclear))
    if len(table) > len(cases):
        logger.info("Left out %s of %s, for other cases.", counted(len(table) - len(cases), "row"), path)
    return [rows[0] for rows in found.values()]
