"""The three loops that serve every task: validate, predict and evaluate. Each is load -> predict -> finish."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tachyvox.case import Case, Cohort, Item, Preprocessed
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.engine.evaluator import Loop, Results
from tachyvox.engine.notes import Lowest, Notes
from tachyvox.engine.precision import DeviceNetwork
from tachyvox.errors import counted
from tachyvox.models.predictor import Predicted, Predictor, Screened
from tachyvox.models.trained_model import TrainedModel
from tachyvox.quality.verdicts import Doubt, Quality
from tachyvox.records import to_plain
from tachyvox.report.page import score_name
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

    inputs: Sequence[Preprocessed]  # for each member of the model; none for a scan that is held back by its header
    screened: Screened
    beside: Any  # the reference to score against; or, in prediction, which scan this is


@dataclass(frozen=True)
class Passed:
    """An item that the network is done with. It no longer holds its inputs."""

    predicted: Predicted | None
    screened: Screened
    beside: Any


@dataclass(frozen=True)
class Outcome:
    """What prediction did with a case."""

    quality: Quality
    is_held: bool = False
    added: Any = None  # from the destination


def validation_loop(task: Task, items: Sequence[Item]) -> Loop:
    """Scores preprocessed cases from the cache, after each epoch."""

    def predict(item: Item, case: Preprocessed, network: DeviceNetwork, notes: Notes) -> tuple[Any, Any]:
        return task.predict(case, network), task.reference(item, case, None)

    finish = (
        partial(_scored, type(task), task.validation_score) if task.validates_on_own_grid else partial(_observed, task)
    )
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
    judged_by = digest([to_plain(member.calibration) for member in trained.members])
    destination = task.destination(cohort.cases, Origins(trained.content_hash, now, first, judged_by), group)

    def may_hold(case: Case) -> bool:
        return not (settings.accept_unusual or destination.has(case))

    def load(item: Item) -> Loaded:
        source = source_of(item.case, settings.output)
        return _loaded(predictor, Item(replace(item.case, labels=())), lambda *_: source, stops=may_hold(item.case))

    def finish(item: Item, passed: Passed, notes: Notes) -> Outcome:
        if passed.predicted is None:
            return Outcome(Quality(reasons=tuple(passed.screened.refusals), is_unusual=True), is_held=True)
        predicted = predictor.finish(passed.predicted)
        if (quality := predictor.judge(predicted, passed.screened)).is_unusual and may_hold(item.case):
            return Outcome(quality, is_held=True)
        if shown and (glance := task.show_prediction(predicted.prediction)):
            _offer(notes.worst, item, replace(glance, rank=quality.rank, caption=_caption(glance, quality)))
        return Outcome(quality, added=destination.add(item.case, predicted.prediction, passed.beside, quality))

    def conclude(results: Results, notes: Notes) -> dict[str, Any]:
        notes.qualities = {**destination.earlier_qualities(), **{item.case.name: own.quality for item, own in results}}
        added = {item.case.name: own.added for item, own in results if not own.is_held}
        predicted, kept, where = destination.close(added, has_held=len(added) < len(results))
        already = f"; {kept} {'was' if kept == 1 else 'were'} there already" if kept else ""
        logger.info("Predicted %s%s. The results are in %s", counted(predicted, "case"), already, where)
        return {"predicted": predicted, "kept": kept}

    items: list[Item] = [Item(case) for case in destination.remaining(shown)]
    return Loop(
        "Inference", items, load, partial(_passed, predictor), finish, conclude, Notes(Lowest(shown)), goes_on=True
    )


def evaluation_loop(
    predictor: Predictor | None, trained: TrainedModel | None, cohort: Cohort, settings: Settings, group: Group
) -> Loop:
    """Scores each case on its own grid: the model's prediction, or without a predictor the files of `predictions`."""
    kind = task_class(cohort.task)
    if predictor:
        predictor = predictor.for_dataset(cohort.info)
        return _scoring_loop(
            "Evaluation", predictor, predictor.task.test_items(cohort, group), partial(_evaluated, predictor)
        )
    refuse_idle(settings.given(), ("mirror", "overlap"), "the predictions exist")
    plan = trained.plan if trained else None
    stored = kind.stored_predictions(cohort, settings.inheriting(plan.defaults) if plan else settings, plan, group)
    finish = partial(_scored, kind, kind.score)
    return Loop("Evaluation", stored.items, stored.read, lambda item, pair, *_: pair, finish)


def tuning_loop(task: Task, cases: Sequence[Case], measure: Score) -> Loop:
    """Gives what `measure` makes of each case's raw prediction and its reference."""

    def finish(item: Item, predicted: Predicted, passed: Passed, notes: Notes) -> Any:
        return measure(predicted.prediction, passed.beside)

    return _scoring_loop("Tuning", Predictor([task]), [Item(case) for case in cases], finish, aloud=False)


def final_validation_loop(task: Task, cases: Sequence[Case]) -> Loop:
    """Scores a run's own cases as an evaluation does, and observes each for the calibration."""
    predictor = Predictor([task])

    def finish(item: Item, predicted: Predicted, passed: Passed, notes: Notes) -> list[Row]:
        return _observed(task, item, (task.postprocess(predicted.prediction), passed.beside), notes)

    loop = _scoring_loop("Final validation", predictor, [Item(case) for case in cases], finish, aloud=False)
    return replace(loop, conclude=partial(_validation_metrics, task))


def _scoring_loop(
    title: str, predictor: Predictor, items: Sequence[Item], finish: Callable, aloud: bool = True
) -> Loop:
    def load(item: Item) -> Loaded:
        return _loaded(predictor, item, lambda scan, case: predictor.task.reference(item, case, scan), aloud)

    def finished(item: Item, passed: Passed, notes: Notes) -> Any:
        return finish(item, passed.predicted, passed, notes)

    return Loop(title, items, load, partial(_passed, predictor), finished)


def _loaded(
    predictor: Predictor,
    item: Item,
    beside: Callable[[Any, Preprocessed], Any],
    aloud: bool = True,
    stops: bool = False,
) -> Loaded:
    """Reads and preprocesses an item; with `stops`, not one that its header refuses. The scan itself is let go."""
    screened = predictor.screen(scan := predictor.task.read_item(item))
    for note in scan.notes if aloud else ():
        logger.warning(note)
    if stops and screened.refusals:
        return Loaded((), screened, None)
    inputs = predictor.preprocess(scan, lambda task: task.read_item(item))
    return Loaded(inputs, screened, beside(scan, inputs[0]))


def _passed(predictor: Predictor, item: Item, loaded: Loaded, network: DeviceNetwork, notes: Notes) -> Passed:
    return Passed(predictor.predict(loaded.inputs, network) if loaded.inputs else None, loaded.screened, loaded.beside)


def _evaluated(predictor: Predictor, item: Item, predicted: Predicted, passed: Passed, notes: Notes) -> list[Row]:
    """Scores a case even if prediction would hold it back: leaving it out would flatter the model."""
    name, predicted = item.case.name, predictor.finish(predicted)
    quality, notes.traits[name] = predictor.judge(predicted, passed.screened), passed.screened.traits
    if reasons := quality.reasons if quality.is_unusual else predictor.oddities(passed.screened):
        notes.oddities[name] = "; ".join(reasons)
    kind, pair = type(predictor.task), (predicted.prediction, passed.beside)
    rows = _scored(kind, kind.score, item, pair, notes)
    if not quality.is_unusual and (glance := kind.doubt(*pair, rows)):
        notes.doubts[name] = Doubt(round(-glance.rank, 4), glance.caption)
        _offer(notes.doubted, item, glance)
    return rows


def _observed(task: Task, item: Item, pair: tuple[Any, Any], notes: Notes) -> list[Row]:
    rows = _scored(type(task), task.validation_score, item, pair, notes)
    notes.observed[item.case.name] = task.observe(*pair, rows)
    return rows


def _scored(kind: type[Task], score: Score, item: Item, pair: tuple[Any, Any], notes: Notes) -> list[Row]:
    rows = score(*pair)
    if glance := kind.show_errors(*pair, rows):
        _offer(notes.worst, item, glance)
    return rows


def _offer(lowest: Lowest, item: Item, glance: Glance) -> None:
    name = item.case.name
    lowest.offer(name, glance.rank, lambda: Example(name, glance.caption, glance.panels()), glance.part)


def _caption(glance: Glance, quality: Quality) -> str:
    figures = (f"{score_name(name)} {value:.3f}" for name, value in quality.figures.items() if value is not None)
    return "; ".join(filter(None, (glance.caption, *figures)))


def _validation_metrics(task: Task, results: Results, notes: Notes) -> dict[str, Any]:
    return task.validation_metrics(results) if results else {}
