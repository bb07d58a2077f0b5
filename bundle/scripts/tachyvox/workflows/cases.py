"""Finds a workflow's cases, once for all processes."""

import logging
from collections.abc import Callable

from tachyvox.case import Collection, Query
from tachyvox.data.layouts import find_cases
from tachyvox.distributed import Group
from tachyvox.settings import Settings

logger = logging.getLogger(__name__)

BIDS_SETTINGS = ("contrasts", "multichannel", "label_suffix")


def collect(
    given: Settings, settings: Settings, labelled: bool, group: Group, refine: Callable[[Query], Query] = lambda q: q
) -> Collection:
    """`given` are the user's own settings, and `settings` the same with a plan's defaults filled in."""
    query = Query(
        labelled,
        settings.contrasts or (),
        bool(settings.multichannel),
        settings.label_suffix or (),
        task=_task_asked_for(settings),
        class_column=settings.class_column or (),
    )
    collection = group.by_lead(lambda: find_cases(settings.roots, refine(query)))
    given.require_task(collection.task)
    idle = [name for name in BIDS_SETTINGS if name in given.given() and "bids" not in collection.layout]
    if group.is_lead:
        if idle:
            logger.warning("%s has no effect, as the data is not BIDS.", " and ".join(idle))
        subjects = len({case.subject for case in collection.cases})
        logger.info(
            "Found %d case(s) of %d subject(s), in the %s layout.", len(collection.cases), subjects, collection.layout
        )
    return collection


def _task_asked_for(settings: Settings) -> str:
    if settings.task != "auto":
        return settings.task
    scores_a_table = str(settings.predictions).lower().endswith(".csv")
    return "classification" if settings.class_column or scores_a_table else ""


def layout_defaults(collection: Collection, settings: Settings) -> dict[str, object]:
    """What the layout worked out for itself, so that inference and evaluation take the same."""
    if not collection.declared.suffixes:
        return {}
    contrasts = sorted({case.columns["contrast"] for case in collection.cases})
    return {
        "label_suffix": [list(raters) for raters in collection.declared.suffixes],
        "contrasts": list(collection.declared.channels) if settings.multichannel else contrasts,
    }
