"""Finds whose each scan is, where no table says so: by a pattern, by the files' headers, or by their names."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from tachyvox.case import EACH_CASE, Case, Cohort, Query
from tachyvox.errors import UserError, listing
from tachyvox.formats.dicom import patient_id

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


def with_subjects(cohort: Cohort, query: Query) -> Cohort:
    """Returns the collection with a subject for each case, and `subjects_from`."""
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
        ids = _by_patient_ids(others, named) if query.labelled else {}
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
    """One id for many cases, or for several names' patients, is an anonymizer's."""
    ids = {case.name: id for case in cases if not PLACEHOLDER_ID.fullmatch(id := patient_id(case.images[0]))}
    return {} if _is_one_for_many(ids) or len(set(ids.values())) == 1 < len(set(named.values())) else ids


def _is_one_for_many(subjects: dict[str, str]) -> bool:
    return len(set(subjects.values())) == 1 and len(subjects) > MOST_CASES_OF_A_LONE_SUBJECT


def _by_pattern(cases: Sequence[Case], query: Query) -> dict[str, str]:
    """A pattern that comes from a model's plan is passed over where the names are of another kind."""
    if not query.subject_pattern:
        return {}
    try:
        pattern = re.compile(query.subject_pattern)
    except re.error as error:
        raise UserError(f"subject_pattern is no regular expression: {error}.") from None
    found = {
        case.name: match and match[min(1, pattern.groups)] for case in cases for match in [pattern.search(case.name)]
    }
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
    above = max(
        (index + 1 for index, one in enumerate(folders) if one in case.classes or NO_SUBJECT.search(one)), default=0
    )
    prefix = "".join(f"{folder}/" for folder in folders[:above])
    found = rule(case.name.removeprefix(prefix))
    return prefix + found[1] if found and not NO_SUBJECT.search(found[1]) else ""
