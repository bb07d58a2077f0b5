"""Compares results with the first of them, on the cases that all have."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tachyvox.errors import UserError, counted, listing
from tachyvox.studies.differences import Difference, differences, subjects_of
from tachyvox.studies.score_table import METRICS, REFERENCE, ScoreTable, read_score_table

FEW_SUBJECTS = 10
ROUNDING = 0.01  # a spreadsheet saves as few digits as it shows


@dataclass(frozen=True)
class Comparison:
    task: str
    baseline: str  # the first result's name
    cases: int
    subjects: int
    rows: list[dict[str, Any]]  # for each other result, metric and label
    notes: list[str]


def compare_results(results: Sequence[Path]) -> Comparison:
    if len(results) < 2:
        raise UserError("compare needs two results or more: output_dirs of evaluate or crossval, or their metrics.csv.")
    tables = dict(zip(_names(results), map(read_score_table, results), strict=True))
    (baseline, first), *others = tables.items()
    for _, other in others:
        _require_alike(first, other)
    cases = _shared_cases(list(tables.values()))
    subjects = len(set(subjects_of(first, cases)))
    rows = [
        {"result": name, "baseline": baseline, **asdict(one), "verdict": _verdict(one, first.task, subjects)}
        for name, other in others
        for one in differences(first, other, cases)
    ]
    if not rows:
        raise UserError(listing("These have no score in common:", map(str, results)))
    notes = [*_notes_on_cases(tables, cases), *_notes_on_scores(rows, subjects)]
    return Comparison(first.task, baseline, len(cases), subjects, rows, notes)


def _names(results: Sequence[Path]) -> list[str]:
    """As few of the last parts of their paths as tell them apart."""
    parts = [(path.parent if path.name == "metrics.csv" else path).resolve().parts for path in results]
    for length in range(1, max(map(len, parts)) + 1):
        names = [str(Path(*own[-length:])) for own in parts]
        if len(set(names)) == len(set(parts)):
            break
    return [f"{name} ({index + 1})" if name in names[:index] else name for index, name in enumerate(names)]


def _require_alike(first: ScoreTable, other: ScoreTable) -> None:
    if first.task != other.task:
        raise UserError(
            f"{first.path} is of {first.task} and {other.path} of {other.task}, so they cannot be compared."
        )
    if set(first.labels) != set(other.labels):
        lines = (f"{table.path}: {', '.join(table.labels) or 'none'}" for table in (first, other))
        raise UserError(listing("The results have different labels, so they cannot be compared:", lines))


def _shared_cases(tables: Sequence[ScoreTable]) -> list[str]:
    shared = set.intersection(*(set(table.cases) for table in tables))
    if not shared:
        lines = (
            f"{table.path}: {counted(len(table.cases), 'case')}, such as {table.first_row['case']}" for table in tables
        )
        raise UserError(listing("The results share no case. Evaluate them on the same data:", lines))
    return sorted(shared)


def _verdict(one: Difference, task: str, subjects: int) -> str:
    """Empty unless the whole interval lies on one side of zero."""
    if one.low is None or one.high is None or one.low <= 0 <= one.high or min(subjects, one.cases) < 2:
        return ""
    direction = METRICS[task][one.metric]
    if not direction:
        return "higher" if one.low > 0 else "lower"
    return "better" if one.low * direction > 0 else "worse"


def _notes_on_cases(tables: dict[str, ScoreTable], cases: Sequence[str]) -> Iterator[str]:
    baseline, first = next(iter(tables.items()))
    for name, table in tables.items():
        if left_out := len(table.cases) - len(cases):
            yield f"Left out {left_out} of the {len(table.cases)} cases of {name}, as not every result has them."
        if unlike := [case for case in cases if _references_differ(first, table, case)]:
            yield (
                f"{REFERENCE[table.task]} differs between {baseline} and {name} in {counted(len(unlike), 'case')}, "
                f"such as {table.row(unlike[0])['case']}: the data, labels or undersampling were not the same."
            )


def _references_differ(first: ScoreTable, other: ScoreTable, case: str) -> bool:
    column = REFERENCE.get(first.task, "")
    pairs = (
        (row.get(column, math.nan), other.cases[case].get(label, {}).get(column, math.nan))
        for label, row in first.cases[case].items()
    )
    return any(abs(one - another) > ROUNDING * max(one, another) for one, another in pairs)


def _notes_on_scores(rows: Sequence[dict[str, Any]], subjects: int) -> Iterator[str]:
    for name in dict.fromkeys(row["result"] for row in rows):
        own = (row for row in rows if row["result"] == name and not row["label"] and row["one_sided"])
        if counts := ", ".join(f"{row['one_sided']} of {row['metric']}" for row in own):
            yield f"Left out scores that are defined for only one of {name} and the baseline: {counts}."
    if subjects < FEW_SUBJECTS:
        yield f"With only {counted(subjects, 'subject')} the intervals are too narrow to rely on."
