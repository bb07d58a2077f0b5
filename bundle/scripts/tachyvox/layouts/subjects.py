"""Finds whose each scan is: from a table, by a pattern, by the files' headers, or by their names.

A table that is read for its subjects gives the cases its other columns too.
"""

import re
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tachyvox.case import EACH_CASE, Case, Cohort, Query
from tachyvox.errors import UserError, listing
from tachyvox.formats.dicom import patient_id
from tachyvox.layouts.sheet import PATIENT_COLUMN, UNKNOWN, FileIndex, Sheet, tables_in

PLACEHOLDER_ID = re.compile(
    r"anon(ym[a-z]*)?\^*|de-?identified|unknown|none|null|n/?a|removed|patient[ _]?(id)?|id|[0x*_ -]*", re.IGNORECASE
)
# These name a subject wherever they stand: patient001_frame01, train/patient00000/study1.
PERSON = re.compile(
    r"(?<![a-z])(patient|pat|pt|pid|mrn|subject|subj|sub|participant|person|volunteer|animal|mouse|rat)"
    r"[-_ ]?(?:id[-_ ]?)?(?P<id>(?:19|20)\d\d[-_]\d+|(?:(?<=[-_ ])[a-z]{1,4}|[a-z]?)\d+)",
    re.IGNORECASE,
)
# These do so with what comes before them, since each folder may count from 1: P01_a, case12_3, la_003_slice12, 10_left.
NUMBERED = re.compile(r"(.*?(?<![a-z\d])(?:case|id|p)[-_ ]?\d+)[-_/ .]", re.IGNORECASE)
PART = re.compile(
    r"(.*?\d+[a-z]?)(?:[-_/ .]+(?:"
    r"(?:frame|slice|phase|time(?:point)?|tp|visit|ses(?:sion)?|study|exam|series|scan|view|day|week|month|run|echo"
    r"|patch|tile|crop|aug|z|t)[-_ ]?\d+"
    r"|left|right|l|r|od|os|ed|es|pre|post|baseline|follow-?up|frontal|lateral|ap|pa|cc|mlo|[24]ch"
    r"|bl|m\d\d|(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?!\d)"
    r"|(?:t[12](?:w|c|ce)?|flair|dwi|adc|ct|pet|mri?)(?![-_ ]\d)"  # a number after it counts the cases: LiTS17_CT_4
    r")(?![a-z]))",
    re.IGNORECASE,
)
# Initials, any numbered folder, or the first of two numbers: only where that still leaves several subjects.
NAMED_PART = re.compile(r"(.+?)[-_/ .]+(?:frame|slice|phase|visit|ses(?:sion)?|study|view)[-_ ]?\d", re.IGNORECASE)
FOLDER = re.compile(r"((?:[^/]*/)*?[^/]*\d[^/]*)/")
TWO_NUMBERS = re.compile(r"(.*\d)[-_]\d+$")
LEAST_GUESSED_SUBJECTS = 5
MOST_CASES_OF_A_LONE_SUBJECT = 8  # what more have in common names their dataset, as in COVID19_CT_001
STATED_BY = {"bids": "their sub- folders", "fastmri": "their files' patient_id"}
NO_SUBJECT = re.compile(
    r"(?<![a-z])(site|cent(er|re)|hospital|scanner|vendor|batch|fold|split|part|set|dataset|task|class|label|grade"
    r"|stage|type|group|t|v)[-_ ]?\d+[a-z]?$",
    re.IGNORECASE,
)

SUBJECT_WORDS = re.compile(rb"patient|subject|participant|(?<![a-z])(pat|pid|mrn|subj)(?![a-z])", re.IGNORECASE)
STRINGS = "xl/sharedStrings.xml"  # the text of all cells of a workbook
GLANCED_BYTES, WORKBOOK_BYTES = 2**10, 2**22


def with_subjects(cohort: Cohort, query: Query) -> Cohort:
    """Returns the cohort with a subject for each case, and with `subjects_from` saying how they were found."""
    cases = cohort.cases
    found = _by_pattern(cases, query)
    if cohort.subjects_from and query.subject_pattern != EACH_CASE:
        return cohort
    stated = {case.name: case.subject for case in cases if case.subject != case.name}
    origin = STATED_BY.get(cohort.layout)
    if found:
        origins = ["subject_pattern"]
        stated = {} if origin or query.subject_pattern == EACH_CASE else stated
    else:
        others = [case for case in cases if not (origin and case.name in stated)]
        named = _by_names(others)
        ids = _by_patient_ids(others, named)
        found = named | ids
        origins = ["DICOM's PatientID"] * bool(ids) + ["their names"] * any(found[n] != n for n in named.keys() - ids)
    # What is left of `stated` in other layouts is a table's lesions, each of which belongs to a patient.
    patients = {stated[name]: subject for name, subject in found.items() if name in stated and subject != name}
    found |= {name: patients.get(own, own) for name, own in stated.items()}
    origins += [origin or "the table's lesions"] * bool(stated)
    cases = tuple(replace(case, subject=found.get(case.name, case.name)) for case in cases)
    return replace(cohort, cases=cases, subjects_from=" and ".join(origins))


def person_in(name: str) -> str:
    """Returns the part of a name that plainly says whose it is, such as patient001; nothing if none does."""
    return found[0] if (found := PERSON.search(name)) else ""


def _by_patient_ids(cases: Sequence[Case], named: dict[str, str]) -> dict[str, str]:
    """Returns each case's DICOM PatientID. One id for many cases or patients is an anonymizer's, and is dropped."""
    ids = {case.name: id for case in cases if not PLACEHOLDER_ID.fullmatch(id := patient_id(case.images[0]))}
    return {} if _is_one_for_many(ids) or len(set(ids.values())) == 1 < len(set(named.values())) else ids


def _is_one_for_many(subjects: dict[str, str]) -> bool:
    return len(set(subjects.values())) == 1 and len(subjects) > MOST_CASES_OF_A_LONE_SUBJECT


def _by_pattern(cases: Sequence[Case], query: Query) -> dict[str, str]:
    """Returns each case's subject by subject_pattern. A plan's pattern is passed over if it misses a name."""
    if not query.subject_pattern:
        return {}
    try:
        pattern = re.compile(query.subject_pattern)
    except re.error as error:
        raise UserError(f"subject_pattern is no regular expression: {error}.") from None
    found = {case.name: (match := pattern.search(case.name)) and match[min(1, pattern.groups)] for case in cases}
    unmatched = [name for name, subject in found.items() if not subject]
    if unmatched and "subject_pattern" in query.told:
        raise UserError(listing(f"subject_pattern {pattern.pattern} finds no subject in these names:", unmatched))
    return {} if unmatched else {name: str(subject) for name, subject in found.items()}


def _by_names(cases: Sequence[Case]) -> dict[str, str]:
    subjects: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for case in cases:
        if person := PERSON.search("/".join(part for part in case.name.split("/") if part not in case.classes)):
            key = re.sub(r"(?<!\d)0+(?=\d)", "", person[1].lower() + person["id"].lower())  # Patient_1 is patient001
            subjects[case.name] = spellings.setdefault(key, person[0])
    rules: Sequence[tuple[Callable, int]] = (
        *((NUMBERED.match, 1), (PART.match, 1)),
        *((one.match, LEAST_GUESSED_SUBJECTS) for one in (NAMED_PART, FOLDER, TWO_NUMBERS)),
    )
    for rule, least in rules:
        found = {case.name: own for case in cases if case.name not in subjects and (own := _start(case, rule))}
        subjects |= found if len(set(found.values())) >= least and not _is_one_for_many(found) else {}
    return subjects


def _start(case: Case, rule: Callable) -> str:
    """Returns the start of the case's name that the rule takes for a subject. A class's folder is none."""
    folders = case.name.split("/")[:-1]
    shared = [index for index, one in enumerate(folders, 1) if one in case.classes or NO_SUBJECT.search(one)]
    above = max(shared, default=0)
    prefix = "".join(f"{folder}/" for folder in folders[:above])
    found = rule(case.name.removeprefix(prefix))
    return prefix + found[1] if found and not NO_SUBJECT.search(found[1]) else ""


def with_tables_beside(cohort: Cohort, folder: Path, query: Query) -> Cohort:
    """Returns the cohort with the subjects and columns of the folder's tables, which give it no labels."""
    if not folder.is_dir():
        return cohort
    index = FileIndex(folder, {case.name: case.images[0] for case in cohort.cases})
    return with_sheet(cohort, Sheet(tables_in(folder), index), query)


def with_sheet(cohort: Cohort, sheet: Sheet, query: Query, class_columns: Sequence[str] = ()) -> Cohort:
    """Returns the cohort with the sheet's columns and subjects. `class_columns` are never taken for subjects."""
    columns = [column for column in sheet.subject_columns() if column not in class_columns]
    subjects: dict[str, str] = {}
    for column in reversed(columns):  # a patient's id replaces a lesion's
        prefix = "" if column == columns[0] else f"{column} "
        subjects.update((name, prefix + id) for name, id in sheet.column(column).items() if not UNKNOWN.fullmatch(id))
    spellings = {id.casefold(): id for id in sorted(subjects.values(), reverse=True)}
    subjects = {name: spellings[id.casefold()] for name, id in subjects.items()}
    patients = next(filter(PATIENT_COLUMN.fullmatch, columns), None)
    if query.labelled and not (query.is_continued or query.subject_pattern == EACH_CASE):
        _require_every_patient(cohort, sheet, subjects, patients)
    if query.labelled:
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
