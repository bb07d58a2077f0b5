"""Finds a command's cases, once for all processes."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tachyvox.case import Cohort, Query
from tachyvox.distributed import Group
from tachyvox.errors import UserError, counted, listing
from tachyvox.formats.documents import read_json
from tachyvox.layouts import find_cases
from tachyvox.layouts.columns import require_column
from tachyvox.models.trained_model import TrainedModel
from tachyvox.settings import CLASSIFICATION, Settings, refuse_idle
from tachyvox.tasks import task_class
from tachyvox.tasks.base import Task

logger = logging.getLogger(__name__)

BIDS_SETTINGS = ("contrasts", "multichannel", "label_suffix")


def query_for(settings: Settings, labelled: bool, model: Task | None = None, told: Iterable[str] = ()) -> Query:
    """Returns what the layouts are to look for. `told` names the settings that must fit the data."""
    scores_a_table = str(settings.predictions).lower().endswith(".csv")
    implied = CLASSIFICATION if settings.class_column or scores_a_table else ""
    query = Query(
        labelled,
        settings.contrasts or (),
        bool(settings.multichannel),
        settings.label_suffix or (),
        task=implied if settings.task == "auto" else settings.task,
        class_column=settings.class_column or (),
        subject_pattern=settings.subject_pattern or "",
        soft_labels=bool(settings.soft_labels),
        classes=settings.merged_classes,
        partial_labels=settings.partial_labels,
        told=frozenset(told),
    )
    return model.query(replace(query, task=model.plan.task)) if model else query


def find_cohort(roots: Sequence[Path], query: Query) -> Cohort:
    """Returns the cases. They are for the query's task if they have its kind of labels, else for the layout's."""
    labelled_as = query.task and task_class(query.task).labelled_as
    cohort = find_cases(roots, replace(query, task=labelled_as))
    info = replace(cohort.info, is_bids=cohort.layout == "bids")
    return replace(cohort, task=query.task if cohort.task == labelled_as else cohort.task, info=info)


def collect(given: Settings, query: Query, group: Group) -> Cohort:
    """Returns the cases of `dataset_dir` in every process, and refuses the user's settings that do not fit them."""
    cohort = group.on_rank_zero(lambda: find_cohort(given.roots, query))
    given.require_task(cohort.task)
    if "bids" not in cohort.layout:
        refuse_idle(query.told, (name for name in BIDS_SETTINGS if getattr(given, name)), "the data is not BIDS")
    if group.is_rank_zero:
        subjects = counted(len({case.subject for case in cohort.cases}), "subject")
        logger.info("Found %s of %s, in the %s layout.", counted(len(cohort.cases), "case"), subjects, cohort.layout)
        if query.labelled:
            logger.info("%s", _grouping_in_words(cohort))
    return cohort


def cases_to_apply(settings: Settings, trained: TrainedModel | None, labelled: bool, group: Group) -> Cohort:
    """Returns the cases to predict or to score, read as the model's plan says. Refuses data of another kind."""
    inherited = settings.inheriting(trained.plan.defaults) if trained else settings
    query = query_for(inherited, labelled, trained.task if trained else None, settings.given())
    cohort = collect(settings, query, group)
    if trained and trained.plan.task != cohort.task:
        baselines = "".join(f" or {name}" for name in task_class(cohort.task).untrained_models)
        raise UserError(
            f"The model {trained.name} is for {trained.plan.task}, but the data is for {cohort.task}. "
            f"Give a run{baselines} as --model."
        )
    if trained and not settings.predictions:
        trained.tasks(settings)[0].require_fitting(cohort.info)
    for column in settings.group_by or ():
        require_column(cohort.cases, column)
    return _subset(cohort, settings.subset, trained) if settings.subset else cohort


def _subset(cohort: Cohort, subset: str, trained: TrainedModel | None) -> Cohort:
    if trained is None or not trained.folder.split.is_file():
        raise UserError("subset needs a run's split.json: give the run's folder as model.")
    split = read_json(trained.folder.split)
    names = set(split.get(subset, []) if isinstance(split, dict) else [])
    if not names:
        raise UserError(f"subset: {trained.folder.split} lists no {subset} cases.")
    if missing := sorted(names - {case.name for case in cohort.cases}):
        raise UserError(listing(f"dataset_dir lacks these {subset} cases of the run:", missing))
    return replace(cohort, cases=tuple(case for case in cohort.cases if case.name in names))


def _grouping_in_words(cohort: Cohort) -> str:
    if not cohort.subjects_from:
        return "Each case counts as a subject of its own. If some share a patient, add a table or --subject_pattern."
    subject, count = Counter(case.subject for case in cohort.cases).most_common(1)[0]
    names = [case.name for case in cohort.cases if case.subject == subject][:2]
    more = f" and {count - len(names)} more" if count > len(names) else ""
    return f"The subjects come from {cohort.subjects_from}: {subject} has {', '.join(names)}{more}."
