"""Finds a workflow's cases, once for all processes."""

import logging
from collections import Counter
from collections.abc import Callable

from tachyvox.case import Cohort, Query
from tachyvox.distributed import Group
from tachyvox.errors import UserError, counted
from tachyvox.layouts import find_cases
from tachyvox.settings import Settings

logger = logging.getLogger(__name__)

BIDS_SETTINGS = ("contrasts", "multichannel", "label_suffix")


def collect(
    given: Settings,
    settings: Settings,
    labelled: bool,
    group: Group,
    refine: Callable[[Query], Query] = lambda query: query,
    is_continued: bool = False,
    is_vetted: bool = False,
) -> Cohort:
    """`given` are the user's own settings, and `settings` the same with a plan's defaults filled in."""
    query = Query(
        labelled,
        settings.contrasts or (),
        bool(settings.multichannel),
        settings.label_suffix or (),
        task=_task_asked_for(settings),
        class_column=settings.class_column or (),
        subject_pattern=(labelled and settings.subject_pattern) or "",
        soft_labels=bool(settings.soft_labels),
        told=frozenset(() if is_continued or is_vetted else given.given()),
        is_continued=is_continued,
    )
    cohort = group.on_rank_zero(lambda: find_cases(settings.roots, refine(query)))
    given.require_task(cohort.task)
    idle = [name for name in BIDS_SETTINGS if name in query.told and getattr(given, name)]
    if idle and "bids" not in cohort.layout:
        raise UserError(f"{' and '.join(idle)} can have no effect, as the data is not BIDS. Leave it out.")
    if group.is_rank_zero:
        subjects = len({case.subject for case in cohort.cases})
        logger.info(
            "Found %s of %s, in the %s layout.",
            counted(len(cohort.cases), "case"),
            counted(subjects, "subject"),
            cohort.layout,
        )
        if labelled:
            logger.info("%s", _grouping_in_words(cohort))
    return cohort


def _grouping_in_words(cohort: Cohort) -> str:
    if not cohort.subjects_from:
        return "Each case counts as a subject of its own. If some share a patient, add a table or --subject_pattern."
    subject, count = Counter(case.subject for case in cohort.cases).most_common(1)[0]
    names = [case.name for case in cohort.cases if case.subject == subject][:2]
    more = f" and {count - len(names)} more" if count > len(names) else ""
    return f"The subjects come from {cohort.subjects_from}: {subject} has {', '.join(names)}{more}."


def _task_asked_for(settings: Settings) -> str:
    if settings.task != "auto":
        return settings.task
    scores_a_table = str(settings.predictions).lower().endswith(".csv")
    return "classification" if settings.class_column or scores_a_table else ""


def layout_defaults(cohort: Cohort, settings: Settings) -> dict[str, object]:
    """What the layout worked out for itself, so that inference and evaluation take the same."""
    if not cohort.info.suffixes:
        return {}
    contrasts = sorted({case.columns["contrast"] for case in cohort.cases})
    return {
        "label_suffix": [list(raters) for raters in cohort.info.suffixes],
        "contrasts": list(cohort.info.channels) if settings.multichannel else contrasts,
    }
