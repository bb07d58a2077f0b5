"""Finds the images' classes, in folder names or a table's columns, and chooses between them and any masks."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tachyvox.case import Case, Cohort, DatasetInfo, Query, Source
from tachyvox.errors import UserError, listing, suggestion
from tachyvox.layouts.columns import SET_WORDS, is_number, plain_value, value_order
from tachyvox.layouts.pairing import is_named_as_mask, report_left_out
from tachyvox.layouts.sheet import SET_COLUMNS, UNKNOWN, Sheet
from tachyvox.layouts.subjects import with_sheet
from tachyvox.system.atomic import as_written

logger = logging.getLogger(__name__)

IMAGE_FOLDER = re.compile(r"(images?|imgs?|scans|volumes|inputs?|data|raw)(tr|ts)?", re.IGNORECASE)
OTHER_FOLDER = re.compile(
    r"(.*[\W_])?(images|imgs|masks?|labels?|segs?|segmentations?|annotations?|gt|groundtruth)"
    r"|(sub|subj|subject|pat|patient|participant|case|scan|study|series|site|cent(er|re)|fold|batch)[\W_]?\d+"
    r"|sub-.*|.*part[\W_]?\d+",
    re.IGNORECASE,
)

CLASS_COLUMN = re.compile(r"(class(es)?|labels?|finding labels?|diagnos[ie]s|dx|category|target)([\W_]?names?)?")
NOT_CLASSES = re.compile(
    r"(.*[\W_])?(id|uid|index|weight|width|height|age|sex|gender|male|female|site|cent(er|re)|hospital|scanner|date"
    r"|fold|notes?|comments?)|(age|anatom)[\W_].*|unnamed.*"
)
FLAGS: dict[float | str, bool] = {0: False, 1: True, "false": False, "true": True, "no": False, "yes": True}
LETTERS_FOR_UNKNOWN = ("none", "u", "x")  # among numbered classes
NUMBERS_FOR_UNKNOWN = {-1, -9, -99, -999, 99, 999, 9999}
FRACTION = re.compile(r"-?\d*[.]\d+")


@dataclass(frozen=True)
class Classes:
    """The classes of a dataset's images, and where they are stated."""

    origin: str  # for the log
    of: Mapping[str, tuple[str, ...]]  # by case name; a case whose class is not stated is absent
    names: tuple[str, ...]
    multi_label: bool = False
    columns: tuple[str, ...] = ()  # those of a table that they were read from
    sets: Mapping[str, str] = field(default_factory=dict)  # by case name, where the same place states these too
    is_doubtful: bool = False  # nothing but the lack of anything better says that these are the classes

    def with_class_column(self, case: Case) -> Case:
        """Returns the case with its classes as a column, by which it can be split, drawn and grouped."""
        if case.name not in self.of:
            return case
        own = {"set": self.sets[case.name]} if case.name in self.sets else {}
        return replace(case, columns={**own, **case.columns, "class": "+".join(self.of[case.name]) or "none"})


def class_names(classes: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Returns every class that occurs, sorted: numbers by their value, then text."""
    return tuple(sorted({name for names in classes for name in names}, key=value_order))


@dataclass(frozen=True)
class LabelSources:
    """The places where a layout found labels. Only those of the chosen task have to be valid."""

    sheet: Sheet
    with_masks: Callable[[], list[Case]] | None = None
    folder_classes: Classes | None = None
    info: DatasetInfo = field(default_factory=DatasetInfo)  # of the masks


def choose_task(layout: str, root: Path, query: Query, labels: LabelSources) -> Cohort | None:
    """Returns a cohort to segment if it has masks and no classes are asked for, else to classify; None if no labels."""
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
    """Logs that the dataset has classes as well as masks, and how to choose them."""
    advice = "task auto takes segmentation; for the classes, add --task classification."
    logger.info("%s has masks, and also classes (%s). %s", root, origin, advice)


def _with_columns(cohort: Cohort, sheet: Sheet, query: Query, classes: Classes | None) -> Cohort:
    cohort = with_sheet(cohort, sheet, query, classes.columns if classes else ())
    return replace(cohort, cases=tuple(map(classes.with_class_column, cohort.cases))) if classes else cohort


def _classes(labels: LabelSources, query: Query) -> Classes | None:
    """Returns a table's classes, or the folders' if the table leaves doubt. Doubtful folders must be asked for."""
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
    """Drops the classes of folders such as unlabeled/, unless fewer than two would remain."""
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


def classes_from_folders(folder: Path, images: Mapping[str, Source], doubtful: bool) -> Classes | None:
    """Returns each image's folder as its class, also below train/ or test/; None if no image is in one."""
    of, sets = {}, {}
    for name, source in images.items():
        folders = list((source.series or (source.path,))[0].parent.relative_to(folder).parts)
        if folders and folders[0].lower() in SET_WORDS:
            sets[name] = SET_WORDS[folders.pop(0).lower()]
        if folders and not IMAGE_FOLDER.fullmatch(folders[0]):
            of[name] = (as_written(folders[0]),)
    names = class_names(of.values())
    # Images outside the class folders are expected of a test set, and of little else.
    strays = sum(name not in of and sets.get(name) != "test" for name in images)
    doubtful = doubtful or strays >= len(of) or not _look_like_classes(names, of)
    return Classes(f"the folders in {folder}", of, names, sets=sets, is_doubtful=doubtful) if of else None


def _look_like_classes(names: tuple[str, ...], of: Mapping[str, tuple[str, ...]]) -> bool:
    """Returns whether folders look like classes, and not like patients or half a segmentation dataset."""
    with_masks = sum(map(is_named_as_mask, of)) >= len(names)
    return 1 < len(names) < len(of) and not with_masks and not any(map(OTHER_FOLDER.fullmatch, names))


def classes_from_columns(sheet: Sheet, query: Query) -> Classes | None:
    """Returns the classes in the sheet's columns; None if it has no column that could hold them."""
    if not sheet.tables:
        return None
    columns = _chosen(sheet, query.class_column) if query.class_column else _guessed(sheet)
    if not columns:
        return None
    origin = f"{', '.join(columns)} in {sheet.title}"
    classes = _named(sheet, columns[0], origin, query) if len(columns) == 1 else _flagged(sheet, columns, origin, query)
    is_one_hot = len(columns) > 1 and not classes.multi_label
    return replace(classes, is_doubtful=not (query.class_column or is_one_hot or CLASS_COLUMN.fullmatch(columns[0])))


def _chosen(sheet: Sheet, wanted: Sequence[str]) -> list[str]:
    columns = list(dict.fromkeys(column.strip().lower() for column in wanted))
    for column in columns:
        if column not in sheet.columns:
            hint = suggestion(column, sheet.columns)
            raise UserError(f"class_column: {sheet.title} has no column '{column}'. {hint}")
    return columns


def _guessed(sheet: Sheet) -> list[str]:
    columns = [column for column in sheet.columns if column not in SET_COLUMNS and sheet.values(column)]
    candidates = [column for column in columns if CLASS_COLUMN.fullmatch(column)]
    if not candidates:
        subjects = sheet.subject_columns()
        columns = [column for column in columns if column not in subjects and not NOT_CLASSES.fullmatch(column)]
        # A column with a few faulty cells is one of them all the same, so that those cells are refused.
        flags = [c for c in columns if 2 * sum(_flag(v) is not None for v in sheet.values(c)) > len(sheet.values(c))]
        candidates = [column for column in columns if column in flags or _could_be_classes(sheet.values(column))]
        if len(flags) > 1 and (flags == candidates or _most_flags_in_a_row(sheet, flags) == 1):
            return flags
    if len(candidates) > 1:
        raise UserError(
            f"In {sheet.title}, the classes could be in any of {', '.join(candidates)}. "
            "Set class_column to the one that holds them, or to several columns of 0 and 1."
        )
    return candidates


def _could_be_classes(values: Sequence[str]) -> bool:
    """Returns whether a column's values could be classes: they repeat, and are no measurements."""
    return (len(set(values)) < len(values) or len(values) <= 2) and not any(map(FRACTION.fullmatch, values))


def _flag(cell: str) -> bool | None:
    return FLAGS.get(float(cell) if is_number(cell) else cell.lower())


def _most_flags_in_a_row(sheet: Sheet, columns: Sequence[str]) -> int:
    counts = Counter(name for c in columns for name, value in sheet.column(c).items() if _flag(value))
    return max(counts.values(), default=0)


def _named(sheet: Sheet, column: str, origin: str, query: Query) -> Classes:
    cells = sheet.column(column) if query.is_continued else _without_unknown_cells(sheet.column(column))
    separators = "[;|,]" if _commas_separate(set(cells.values())) else "[;|]"
    of = {name: class_names([_parts(cell, separators)]) for name, cell in cells.items()}
    multi_label = query.multi_label or any(len(classes) != 1 for classes in of.values())
    if multi_label:
        of = {name: tuple(c for c in classes if c.lower() != "none") for name, classes in of.items()}
    names = class_names(of.values())
    spellings = Counter(name.lower() for name in names)
    if alike := [name for name in names if len(name) > 1 and spellings[name.lower()] > 1]:
        raise UserError(listing(f"These classes of {origin} differ only in capitals. Spell each one way:", alike))
    return Classes(origin, of, names, multi_label, (column,))


def _without_unknown_cells(cells: dict[str, str]) -> dict[str, str]:
    """Drops the marks for missing and uncertain, such as NA, or -1 beside 0 and 1. Beside 1 alone, -1 is a class."""
    cells = {name: cell for name, cell in cells.items() if not UNKNOWN.fullmatch(cell)}
    numbers = {cell: float(cell) for cell in set(cells.values()) if is_number(cell)}
    marks = {cell for cell, number in numbers.items() if number in NUMBERS_FOR_UNKNOWN}
    if len(numbers) > 1 and all(cell in numbers or cell.lower() in LETTERS_FOR_UNKNOWN for cell in cells.values()):
        marks |= set(cells.values()) - numbers.keys()
    others = [number for cell, number in numbers.items() if cell not in marks]
    are_marks = len(set(cells.values()) - marks) > 1 and all(0 <= number < 50 for number in others)
    return {name: cell for name, cell in cells.items() if not (are_marks and cell in marks)}


def _parts(cell: str, separators: str) -> tuple[str, ...]:
    if cell.startswith("[") and cell.endswith("]"):  # a list, as pandas writes one
        cell, separators = re.sub("['\"]", "", cell[1:-1]), ","
    return tuple(filter(None, map(plain_value, re.split(separators, cell))))


def _commas_separate(cells: set[str]) -> bool:
    """Returns whether commas separate classes, and are not part of a name as in "carcinoma, in situ"."""
    uses = Counter(part for cell in cells for part in set(_parts(cell, "[;|,]")))
    are_shared = any("," in cell and all(uses[part] > 1 for part in _parts(cell, "[;|,]")) for cell in cells)
    return are_shared or any(re.search(r"\D,\S", cell) for cell in cells)


def _flagged(sheet: Sheet, columns: Sequence[str], origin: str, query: Query) -> Classes:
    cells = {column: sheet.column(column) for column in columns}
    faults = [f"{name}: {c} is {v}" for c in columns for name, v in cells[c].items() if _flag(v) is None]
    if faults:
        raise UserError(listing(f"In {sheet.title}, these must be 0 or 1, or class_column must name others:", faults))
    flags = {column: {name: _flag(value) for name, value in cells[column].items()} for column in columns}
    # ISIC's UNK is kept for its test set. A blank means 0 only in a table that has no zeros.
    names = tuple(column for column in columns if column != "unk" or any(flags[column].values()))
    is_stated = any if all(all(values.values()) for values in flags.values()) else all
    stated = [name for name in sheet.rows if is_stated(name in flags[column] for column in names)]
    of = {name: tuple(column for column in names if flags[column].get(name)) for name in stated}
    multi_label = query.multi_label or any(len(classes) > 1 for classes in of.values())
    if not multi_label and not all(of.values()):
        rest = "other" if "other" not in names else "none"
        of, names = {name: classes or (rest,) for name, classes in of.items()}, (*names, rest)
    spelt = {name: sheet.spellings.get(name, name) if name in columns else name for name in names}
    of = {name: tuple(spelt[one] for one in classes) for name, classes in of.items()}
    return Classes(origin, of, tuple(spelt.values()), multi_label, tuple(columns))
