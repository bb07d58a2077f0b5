"""Makes a collection for one task from images that have masks, classes, or both."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from tachyvox.case import Case, Cohort, DatasetInfo, Query
from tachyvox.errors import UserError
from tachyvox.layouts.case_tables import with_sheet
from tachyvox.layouts.class_columns import CLASS_COLUMN, classes_from_columns
from tachyvox.layouts.classes import Classes
from tachyvox.layouts.pairing import report_left_out
from tachyvox.layouts.sheet import UNKNOWN, Sheet

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelSources:
    """Where a layout found labels. Only those of the chosen task have to be in order."""

    sheet: Sheet
    with_masks: Callable[[], list[Case]] | None = None
    folder_classes: Classes | None = None
    info: DatasetInfo = field(default_factory=DatasetInfo)  # of the masks


def choose_task(layout: str, root: Path, query: Query, labels: LabelSources) -> Cohort | None:
    """Segmentation where there are masks, unless classification is asked for. None if there are no labels."""
    sheet = labels.sheet
    if labels.with_masks is None or query.task == "classification":
        classes = _classes(labels, query)
        if classes is not None:
            return _with_columns(_classification(layout, root, sheet, classes), sheet, query, classes)
    if labels.with_masks is None:
        return None
    cases = labels.with_masks()
    if any(case.name not in sheet.index.images for case in cases):  # a case of several files has a name of its own
        sheet = sheet.about({case.name: case.images[0] for case in cases})
    try:
        classes = _classes(replace(labels, sheet=sheet), query)
        origin = classes.origin if classes else ""
    except UserError:  # it does not matter here which column holds them
        classes, origin = None, sheet.title
    if origin and not query.task:
        note_both_tasks(root, origin)
    return _with_columns(Cohort(layout, "segmentation", (root,), tuple(cases), labels.info), sheet, query, classes)


def note_both_tasks(root: Path, origin: str) -> None:
    advice = "task auto takes segmentation; for the classes, add --task classification."
    logger.info("%s has masks, and also classes (%s). %s", root, origin, advice)


def _with_columns(cohort: Cohort, sheet: Sheet, query: Query, classes: Classes | None) -> Cohort:
    cohort = with_sheet(cohort, sheet, query, classes.columns if classes else ())
    return replace(cohort, cases=tuple(map(classes.with_class_column, cohort.cases))) if classes else cohort


def _classes(labels: LabelSources, query: Query) -> Classes | None:
    """A table's before the folders', unless only the table leaves doubt. Doubtful folders must be asked for."""
    folders = labels.folder_classes if query.is_continued else _without_unknown_folders(labels.folder_classes)
    fallback = folders if folders and not folders.is_doubtful else None
    try:
        labels.sheet.require_readable()
        listed = classes_from_columns(labels.sheet, query)
    except UserError:
        if fallback is None or query.class_column or any(map(CLASS_COLUMN.fullmatch, labels.sheet.columns)):
            raise
        listed = None
    if fallback and (listed is None or listed.is_doubtful):
        return fallback
    return listed or (folders if query.task == "classification" else None)


def _without_unknown_folders(folders: Classes | None) -> Classes | None:
    """A folder such as unlabeled/ is no class, unless it is one of only two."""
    names = tuple(name for name in folders.names if not UNKNOWN.fullmatch(name)) if folders else ()
    if folders is None or len(names) < 2:
        return folders
    return replace(folders, names=names, of={case: own for case, own in folders.of.items() if own[0] in names})


def _classification(layout: str, root: Path, sheet: Sheet, classes: Classes) -> Cohort:
    images = sheet.index.images
    cases = [Case(name, name, (images[name],), classes=classes.of[name]) for name in images if name in classes.of]
    left_out = {str(source.path): "no class" for name, source in images.items() if name not in classes.of}
    report_left_out(root, cases, left_out | sheet.absent, "")
    kind = "any number of" if classes.multi_label else "one of"
    logger.info("Each case has %s the classes %s, from %s.", kind, ", ".join(classes.names), classes.origin)
    info = DatasetInfo(classes=classes.names, multi_label=classes.multi_label)
    return Cohort(layout, "classification", (root,), tuple(cases), info)
