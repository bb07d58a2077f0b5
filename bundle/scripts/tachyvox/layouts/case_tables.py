"""Gives a dataset's cases the subjects and the further columns of the tables beside them."""

import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tachyvox.case import EACH_CASE, Cohort, Query
from tachyvox.errors import UserError, listing
from tachyvox.layouts.file_index import FileIndex
from tachyvox.layouts.sheet import PATIENT_COLUMN, UNKNOWN, Sheet, tables_in

SUBJECT_WORDS = re.compile(rb"patient|subject|participant|(?<![a-z])(pat|pid|mrn|subj)(?![a-z])", re.IGNORECASE)
STRINGS = "xl/sharedStrings.xml"  # the text of all cells of a workbook
GLANCED_BYTES, WORKBOOK_BYTES = 2**10, 2**22


def with_tables_beside(cohort: Cohort, folder: Path, query: Query) -> Cohort:
    """For a layout that takes no labels from tables."""
    if not (query.labelled and folder.is_dir()):
        return cohort
    index = FileIndex(folder, {case.name: case.images[0] for case in cohort.cases})
    return with_sheet(cohort, Sheet(tables_in(folder), index), query)


def with_sheet(cohort: Cohort, sheet: Sheet, query: Query, class_columns: Sequence[str] = ()) -> Cohort:
    """Returns the collection with the sheet's columns, and its subjects."""
    columns = [column for column in sheet.subject_columns() if column not in class_columns]
    subjects: dict[str, str] = {}
    for column in reversed(columns):  # a patient's id replaces a lesion's
        prefix = "" if column == columns[0] else f"{column} "
        subjects.update((name, prefix + id) for name, id in sheet.column(column).items() if not UNKNOWN.fullmatch(id))
    spellings = {id.casefold(): id for id in sorted(subjects.values(), reverse=True)}
    subjects = {name: spellings[id.casefold()] for name, id in subjects.items()}
    patients = next(filter(PATIENT_COLUMN.fullmatch, columns), None)
    if not (query.is_continued or query.subject_pattern == EACH_CASE):
        _require_every_patient(cohort, sheet, subjects, patients)
    sheet.column("set")  # refuses an image that is in two sets
    cases = []
    for case in cohort.cases:
        cells = {column: cell for row in reversed(sheet.rows.get(case.name, [])) for column, cell in row.items()}
        own = {column: cells[column] for column in sheet.columns if column in cells}
        cases.append(replace(case, subject=subjects.get(case.name, case.subject), columns={**own, **case.columns}))
    origin = f"the column {patients} of {' and '.join(path.name for path in sheet.tables)}" if patients else ""
    return replace(cohort, cases=tuple(cases), subjects_from=origin or cohort.subjects_from)


def _require_every_patient(cohort: Cohort, sheet: Sheet, subjects: dict[str, str], column: str | None) -> None:
    """Refuses a table of patients that would not keep each on one side of a split."""
    for path, problem in sheet.problems.items():
        if _speaks_of_patients(path):
            raise UserError(f"{problem} It seems to say whose each scan is, so mend it, or move it away.")
    if column and (unknown := [case.name for case in cohort.cases if case.name not in subjects]):
        heading = f"{sheet.title} gives no {column} for these cases, so they could leak across the split. Add it:"
        raise UserError(listing(heading, unknown))
    if column:
        return
    example = cohort.cases[0].name
    for path in sheet.strangers:
        raise UserError(f"{path} lists cases and their patients, but none of these cases. Name them as {example}.")
    for path in sorted(sheet.index.folder.glob("[!.~]*.[xX][lL][sS][xX]")):
        text = _text_of_workbook(path)
        if SUBJECT_WORDS.search(text) and example.rpartition("/")[2].encode(errors="replace") in text:
            raise UserError(f"{path} seems to say whose each scan is. Save it as CSV beside it, or move it away.")


def _speaks_of_patients(path: Path) -> bool:
    start = b""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(GLANCED_BYTES).replace(b"\0", b"")  # which UTF-16 has between the letters
    return bool(SUBJECT_WORDS.search(path.name.encode(errors="replace") + b" " + start))


def _text_of_workbook(path: Path) -> bytes:
    with suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(path) as book, book.open(STRINGS) as strings:
        return strings.read(WORKBOOK_BYTES)
    return b""
