"""Compares results with the first of them, on the cases that all have."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tachyvox.errors import UserError, counted, listing
from tachyvox.report.scoreboard import Difference, Scoreboard, ScoreTable
from tachyvox.studies.score_table import read_score_table
from tachyvox.tasks import task_class

FEW_SUBJECTS = 10
ROUNDING = 0.01  # a spreadsheet saves as few digits as it shows


@dataclass(frozen=True)
class Comparison:
    """How some results differ from the first of them."""

    task: str
    baseline: str  # the first result's name
    cases: int
    subjects: int
    rows: list[dict[str, Any]]  # for each other result, metric and label
    notes: list[str]


def compare_results(results: Sequence[Path]) -> Comparison:
    """Returns each result's paired differences from the first."""
    if len(results) < 2:
        raise UserError("compare needs two results or more: output_dirs of evaluate or crossval, or their metrics.csv.")
    tables = dict(zip(_names(results), map(read_score_table, results), strict=True))
    (baseline, first), *others = tables.items()
    for _, other in others:
        _require_alike(first, other)
    cases = _shared_cases(list(tables.values()))
    subjects, board = len(set(first.subjects(cases))), task_class(first.task).scoreboard()
    rows = [
        {"result": name, "baseline": baseline, **asdict(one), "verdict": _verdict(one, board, subjects)}
        for name, other in others
        for one in board.differences(first, other, cases)
    ]
    if not rows:
        raise UserError(listing("These have no score in common:", map(str, results)))
    notes = [*_notes_on_cases(tables, cases, board), *_notes_on_scores(rows, subjects)]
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


def _verdict(one: Difference, board: Scoreboard, subjects: int) -> str:
    """Empty unless the whole interval lies on one side of zero."""
    if one.low is None or one.high is None or one.low <= 0 <= one.high or min(subjects, one.cases) < 2:
        return ""
    direction = board.metrics[one.metric]
    if not direction:
        return "higher" if one.low > 0 else "lower"
    return "better" if one.low * direction > 0 else "worse"


def _notes_on_cases(tables: dict[str, ScoreTable], cases: Sequence[str], board: Scoreboard) -> Iterator[str]:
    (baseline, first), columns = next(iter(tables.items())), board.reference_columns
    for name, table in tables.items():
        if left_out := len(table.cases) - len(cases):
            yield f"Left out {left_out} of the {len(table.cases)} cases of {name}, as not every result has them."
        if unlike := [case for case in cases if _references_differ(first, table, case, columns)]:
            yield (
                f"{columns[0]} differs between {baseline} and {name} in {counted(len(unlike), 'case')}, "
                f"such as {table.row(unlike[0])['case']}: the data, labels or undersampling were not the same."
            )


def _references_differ(first: ScoreTable, other: ScoreTable, case: str, columns: Sequence[str]) -> bool:
    def size(row: Mapping[str, Any]) -> float:
        return next((row[column] for column in columns if column in row), math.nan)

    pairs = ((size(row), size(other.cases[case].get(label, {}))) for label, row in first.cases[case].items())
    return any(abs(one - another) > ROUNDING * max(one, another) for one, another in pairs)


def _notes_on_scores(rows: Sequence[dict[str, Any]], subjects: int) -> Iterator[str]:
    for name in dict.fromkeys(row["result"] for row in rows):
        own = (row for row in rows if row["result"] == name and not row["label"] and row["one_sided"])
        if counts := ", ".join(f"{row['one_sided']} of {row['metric']}" for row in own):
            yield f"Left out scores that are defined for only one of {name} and the baseline: {counts}."
    if subjects < FEW_SUBJECTS:
        yield f"With only {counted(subjects, 'subject')} the intervals are too narrow to rely on."
