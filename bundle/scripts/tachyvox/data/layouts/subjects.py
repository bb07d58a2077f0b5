"""Finds whose each scan is, where no table says so: by a pattern, by the files' headers, or by their names."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from tachyvox.case import Case, Collection, Query
from tachyvox.errors import UserError, listing
from tachyvox.formats.dicom_series import patient_id

PLACEHOLDER_ID = re.compile(
    r"anon(ym[a-z]*)?|unknown|none|null|n/?a|removed|patient[ _]?(id)?|id|[0x*_ -]*", re.IGNORECASE
)
# These name a subject wherever they stand: patient001_frame01, train/patient00000/study1.
PERSON = re.compile(
    r"(?<![a-z])(patient|pat|pt|pid|mrn|subject|subj|sub|participant|person|volunteer|animal|mouse|rat)"
    r"[-_ ]?(?:id[-_ ]?)?(?P<id>(?:(?<=[-_ ])[a-z]{1,4}|[a-z]?)\d+)",
    re.IGNORECASE,
)
# These do so with what comes before them, since each folder may count from 1: P01_a, case12_3, la_003_slice12, 10_left.
NUMBERED = re.compile(r"(.*?(?<![a-z\d])(?:case|id|p)[-_ ]?\d+)[-_/ .]", re.IGNORECASE)
PART = re.compile(
    r"(.*?\d+[a-z]?)(?:[-_/ .]+(?:"
    r"(?:frame|slice|phase|time(?:point)?|tp|visit|ses(?:sion)?|study|exam|series|scan|view|day|week|month|run|echo"
    r"|patch|tile|crop|aug|z|t)[-_ ]?\d+"
    r"|left|right|l|r|od|os|ed|es|pre|post|baseline|follow-?up|frontal|lateral|ap|pa|cc|mlo|[24]ch"
    r"|t[12](?:w|c|ce)?|flair|dwi|adc|ct|pet|mri?"
    r")(?![a-z]))",
    re.IGNORECASE,
)
# Any numbered folder, or the first of two numbers: only where that still leaves several subjects.
FOLDER = re.compile(r"((?:[^/]*/)*?[^/]*\d[^/]*)/")
TWO_NUMBERS = re.compile(r"(.*\d)[-_]\d+$")
LEAST_GUESSED_SUBJECTS = 5
NO_SUBJECT = re.compile(
    r"(?<![a-z])(site|cent(er|re)|hospital|scanner|vendor|batch|fold|split|part|set|dataset|task|class|label|grade"
    r"|stage|type|group|t|v)[-_ ]?\d+[a-z]?$",
    re.IGNORECASE,
)


def with_subjects(collection: Collection, query: Query) -> Collection:
    """Returns the collection with a subject for each case, and `subjects_from`."""
    cases = collection.cases
    if collection.subjects_from:
        return collection
    if matched := _by_pattern(cases, query):
        return _with(collection, matched, "subject_pattern")
    stated = {case.name: case.subject for case in cases if case.subject != case.name}
    ids = {case.name: patient_id(case.images[0]) for case in cases if query.labelled and case.name not in stated}
    ids = {name: id for name, id in ids.items() if not PLACEHOLDER_ID.fullmatch(id)}
    named = _by_names([case for case in cases if case.name not in stated])
    if len(set(ids.values())) == 1 < len(set(named.values())):  # an anonymizer gave everyone one id
        ids = {}
    own = "their sub- folders" if collection.layout == "bids" else "their files' patient_id"
    origins = [origin for origin, found in ((own, stated), ("DICOM's PatientID", ids)) if found]
    origins += ["their names"] if any(name not in ids and named[name] != name for name in named) else []
    return _with(collection, named | ids | stated, " and ".join(origins))


def person_in(name: str) -> str:
    """Returns the part of a name that plainly says whose it is, such as patient001; nothing if none does."""
    return found[0] if (found := PERSON.search(name)) else ""


def _with(collection: Collection, subjects: dict[str, str], origin: str) -> Collection:
    cases = tuple(replace(case, subject=subjects.get(case.name, case.name)) for case in collection.cases)
    return replace(collection, cases=cases, subjects_from=origin)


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
        if person := PERSON.search(case.name):
            key = re.sub(r"(?<!\d)0+(?=\d)", "", person[1].lower() + person["id"].lower())  # Patient_1 is patient001
            subjects[case.name] = spellings.setdefault(key, person[0])
    rules: Sequence[tuple[Callable, int]] = (
        *((NUMBERED.match, 1), (PART.match, 1)),
        *((FOLDER.match, LEAST_GUESSED_SUBJECTS), (TWO_NUMBERS.match, LEAST_GUESSED_SUBJECTS)),
    )
    for rule, least in rules:
        found = {case.name: own for case in cases if case.name not in subjects and (own := _start(case, rule))}
        subjects |= found if len(set(found.values())) >= least else {}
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
