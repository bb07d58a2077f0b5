"""Makes a collection for one task from images that have masks, classes, or both."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tachyvox.case import Case, Collection, Declared, Query
from tachyvox.data.layouts.class_columns import read_classes
from tachyvox.data.layouts.classes import Classes
from tachyvox.data.layouts.pairing import report_left_out
from tachyvox.data.layouts.sheet import Sheet
from tachyvox.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Labels:
    """Where a layout found labels. Only those of the chosen task have to be in order."""

    sheet: Sheet
    with_masks: Callable[[], list[Case]] | None = None
    folder_classes: Classes | None = None
    declared: Declared = field(default_factory=Declared)  # of the masks


def choose_task(layout: str, root: Path, query: Query, labels: Labels) -> Collection | None:
    """Segmentation where there are masks, unless classification is asked for. None if there are no labels."""
    sheet = labels.sheet
    if labels.with_masks is None or query.task == "classification":
        classes = (None if sheet.problems else read_classes(sheet, query)) or labels.folder_classes
        if classes is not None:
            return _classification(layout, root, sheet, classes)
        if sheet.problems:
            raise sheet.problems[0]
    if labels.with_masks is None:
        return None
    cases = labels.with_masks()
    try:
        classes = read_classes(sheet, query) or labels.folder_classes
        origin = classes and classes.origin
    except UserError:  # they are there, but class_column would have to say where
        classes, origin = None, sheet.title
    if origin and not query.task:
        note_both_tasks(root, origin)
    return Collection(layout, "segmentation", (root,), _described(cases, sheet, classes), labels.declared)


def note_both_tasks(root: Path, origin: str) -> None:
    logger.info(
        "%s has masks, and also classes (%s). task auto takes segmentation; for the classes, add --task classification.",
        root,
        origin,
    )


def _classification(layout: str, root: Path, sheet: Sheet, classes: Classes) -> Collection:
    images = sheet.index.images
    cases = [Case(name, name, (images[name],), classes=classes.of[name]) for name in images if name in classes.of]
    left_out = [f"{source.path}: no class" for name, source in images.items() if name not in classes.of]
    report_left_out(root, cases, [*left_out, *sheet.absent], "")
    kind = "any number of" if classes.multi_label else "one of"
    logger.info("Each case has %s the classes %s, from %s.", kind, ", ".join(classes.names), classes.origin)
    declared = Declared(classes=classes.names, multi_label=classes.multi_label)
    return Collection(layout, "classification", (root,), _described(cases, sheet, classes), declared)


def _described(cases: Sequence[Case], sheet: Sheet, classes: Classes | None) -> tuple[Case, ...]:
    """The cases with the sheet's columns, and its subjects."""
    for problem in sheet.problems:
        logger.warning("A table is not used, so no patient column in it governs the split. %s", problem)
    columns = [column for column in sheet.subject_columns() if not classes or column not in classes.columns]
    subjects: dict[str, str] = {}
    for column in reversed(columns):  # a patient's id replaces a lesion's
        prefix = "" if column == columns[0] else f"{column} "
        subjects.update((name, prefix + value) for name, value in sheet.column(column).items())
    if columns:
        logger.info("Cases with the same %s stay on one side of the split.", columns[0])
    sheet.column("set")  # refuses an image that is in two sets
    described = []
    for case in cases:
        cells = {column: cell for row in reversed(sheet.rows.get(case.name, [])) for column, cell in row.items()}
        own = {column: cells[column] for column in sheet.columns if column in cells}
        case = replace(case, subject=subjects.get(case.name, case.subject), columns={**own, **case.columns})
        described.append(classes.described(case) if classes else case)
    return tuple(described)
