"""The three loops that serve every task: validate, predict and evaluate. Each is load -> predict -> finish."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tachyvox.case import Case, Cohort, Item, Preprocessed
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.engine.evaluator import Loop, Notes, Results
from tachyvox.engine.precision import DeviceNetwork
from tachyvox.errors import counted
from tachyvox.models.predictor import Predictor
from tachyvox.models.trained_model import TrainedModel
from tachyvox.report.pictures import Example
from tachyvox.report.scores import Row
from tachyvox.runs.predictions import Origins, source_of
from tachyvox.settings import Settings, refuse_idle
from tachyvox.tasks import task_class
from tachyvox.tasks.base import Glance, Preprocess, Task
from tachyvox.workflows.request import Request

logger = logging.getLogger(__name__)

SHEET_CASES = 200
NOT_SHAPING = ("probabilities", "nifti", "output_format")  # they add files, and change none
Score = Callable[[Any, Any], Any]  # of a prediction and its reference


@dataclass(frozen=True)
class Loaded:
    """An item that is ready for the network."""

    inputs: Sequence[Preprocessed]  # for each member of the model
    traits: Mapping[str, float]
    beside: Any  # the reference to score against; or, in prediction, which scan this is


def validation_loop(task: Task, items: Sequence[Item]) -> Loop:
    """Scores preprocessed cases from the cache, after each epoch."""

    def predict(item: Item, case: Preprocessed, network: DeviceNetwork, notes: Notes) -> tuple[Any, Any]:
        return task.predict(case, network), task.reference(item, case, None)

    finish = partial(_scored, type(task), task.validation_score)
    return Loop("Validation", items, Preprocess(task), predict, finish, partial(_validation_metrics, task))


def prediction_loop(
    predictor: Predictor, trained: TrainedModel, cohort: Cohort, request: Request, group: Group
) -> Loop:
    """Predicts the cases that the output folder lacks, and hands them to the task's destination."""
    predictor = predictor.for_dataset(cohort.info)
    task, settings = predictor.task, predictor.task.settings
    given, shown = settings.given(free=False), SHEET_CASES if settings.contact_sheet else 0
    shaping = {name: value for name, value in given.items() if name not in NOT_SHAPING}
    now, first = (digest(trained.content_hash, own, request.overrides) for own in (shaping, given))
    destination = task.destination(cohort.cases, Origins(trained.content_hash, now, first), group)

    def load(item: Item) -> Loaded:
        source = source_of(item.case, settings.output)
        return _loaded(predictor, Item(replace(item.case, labels=())), lambda scan, case: source)

    def finish(item: Item, predicted: tuple[Any, Any], notes: Notes) -> Any:
        name, prediction = item.case.name, task.postprocess(predicted[0])
        glance = task.show_prediction(prediction)
        notes.flag(name, glance.flags if glance else ())
        added = destination.add(item.case, prediction, predicted[1], notes.flags.get(name, []))
        _offer(notes, name, glance)
        return added

    def conclude(results: Results, notes: Notes) -> dict[str, Any]:
        for name, flags in destination.earlier_flags().items():
            notes.flag(name, flags)
        predicted, kept, where = destination.close({item.case.name: added for item, added in results})
        already = f"; {kept} {'was' if kept == 1 else 'were'} there already" if kept else ""
        logger.info("Predicted %s%s. The results are in %s", counted(predicted, "case"), already, where)
        return {"predicted": predicted, "kept": kept}

    items: list[Item] = [Item(case) for case in destination.remaining(shown)]
    notes = Notes(shown, flagged_first=True)
    return Loop("Inference", items, load, partial(_predicted, predictor), finish, conclude, notes, goes_on=True)


def evaluation_loop(
    predictor: Predictor | None, trained: TrainedModel | None, cohort: Cohort, settings: Settings, group: Group
) -> Loop:
    """Scores each case on its own grid: the model's prediction, or without a predictor the files of `predictions`."""
    kind = task_class(cohort.task)
    if predictor:
        predictor = predictor.for_dataset(cohort.info)
        return _scoring_loop("Evaluation", predictor, predictor.task.test_items(cohort, group), kind.score)
    refuse_idle(settings.given(), ("mirror", "overlap"), "the predictions exist")
    plan = trained.plan if trained else None
    stored = kind.stored_predictions(cohort, settings.inheriting(plan.defaults) if plan else settings, plan, group)
    finish = partial(_scored, kind, kind.score)
    return Loop("Evaluation", stored.items, stored.read, lambda item, pair, *_: pair, finish)


def final_validation_loop(task: Task, cases: Sequence[Case], measure: Score | None = None) -> Loop:
    """Scores a run's own cases as an evaluation does. With `measure`, gives what that makes of each raw prediction."""
    items: list[Item] = [Item(case) for case in cases]
    loop = _scoring_loop("Final validation", Predictor([task]), items, task.validation_score, aloud=False)
    if measure:
        return replace(loop, title="Tuning", finish=lambda item, pair, notes: measure(*pair))
    return replace(loop, conclude=partial(_validation_metrics, task))


def _scoring_loop(title: str, predictor: Predictor, items: Sequence[Item], score: Score, aloud: bool = True) -> Loop:
    task = predictor.task

    def load(item: Item) -> Loaded:
        return _loaded(predictor, item, lambda scan, case: task.reference(item, case, scan), aloud)

    def finish(item: Item, pair: tuple[Any, Any], notes: Notes) -> list[Row]:
        return _scored(type(task), score, item, (task.postprocess(pair[0]), pair[1]), notes)

    return Loop(title, items, load, partial(_predicted, predictor), finish)


def _loaded(predictor: Predictor, item: Item, beside: Callable[[Any, Preprocessed], Any], aloud: bool = True) -> Loaded:
    """Reads and preprocesses an item. The scan itself, which may be large, is let go."""
    scan, inputs = predictor.preprocess(lambda task: task.read_item(item))
    for note in scan.notes if aloud else ():
        logger.warning(note)
    return Loaded(inputs, predictor.task.traits(scan), beside(scan, inputs[0]))


def _predicted(
    predictor: Predictor, item: Item, loaded: Loaded, network: DeviceNetwork, notes: Notes
) -> tuple[Any, Any]:
    notes.traits[item.case.name] = loaded.traits
    notes.flag(item.case.name, predictor.oddities(loaded.traits))
    return predictor.predict(loaded.inputs, network), loaded.beside


def _scored(kind: type[Task], score: Score, item: Item, pair: tuple[Any, Any], notes: Notes) -> list[Row]:
    rows = score(*pair)
    _offer(notes, item.case.name, kind.show_errors(*pair, rows))
    return rows


def _offer(notes: Notes, name: str, glance: Glance | None) -> None:
    if glance:
        notes.offer(name, glance.rank, lambda: Example(name, glance.caption, glance.panels()), glance.part)


def _validation_metrics(task: Task, results: Results, notes: Notes) -> dict[str, Any]:
    return task.validation_metrics(results) if results else {}
