"""Compares results with the first: reads their metrics.csv, and gives the differences as text, table and page."""

import math
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from markupsafe import Markup

from tachyvox.errors import UserError, counted, listing
from tachyvox.formats.tables import read_rows, write_rows
from tachyvox.outputs import Outputs
from tachyvox.report.blocks import OPEN_ROWS, interval_chart, table
from tachyvox.report.page import Section, score_name, shown, write_page
from tachyvox.report.scores import Difference, Row, Scoreboard, ScoreTable, unseen
from tachyvox.tasks import TASKS, task_class

UNDEFINED = re.compile(r"|[-–—]|#?n/?a|nan|null|none|#num!|#div/0!|[-+]?inf(inity)?", re.IGNORECASE)
TOTAL = re.compile(r"(total|sum|mean|average|median):?", re.IGNORECASE)

FEW_SUBJECTS = 10
ROUNDING = 0.01  # a spreadsheet saves as few digits as it shows

TABLE, PAGE = "comparison.csv", "comparison.html"
HALF_PLOT = 10  # characters on each side of zero


def read_score_table(result: Path) -> ScoreTable:
    """Reads a result's scores. They are of the task whose metrics fit its columns best."""
    path, boards = _find(result), {name: task_class(name).scoreboard() for name in TASKS}
    metrics = {metric for board in boards.values() for metric in board.metrics}
    rows = [{_column(name, metrics): cell for name, cell in row.items()} for row in unseen(read_rows(path))]
    if not rows or "case" not in rows[0]:
        raise UserError(f"{path} is not an evaluation's metrics.csv: it has no rows with a column 'case'.")
    task, board = max(boards.items(), key=lambda named: named[1].fit(rows[0]))
    if not any(board.fit(rows[0])):
        raise UserError(f"{path} is not an evaluation's metrics.csv: it has no column such as dice, ssim or predicted.")
    cases = _by_case(path, _with_numbers(path, rows, board.numeric_columns(rows[0])))
    return ScoreTable(path, task, board.labels(cases), cases)


def _find(result: Path) -> Path:
    if not result.exists():
        raise UserError(f"{result} does not exist. Give the output_dir of evaluate or crossval, or a metrics.csv.")
    if not result.is_dir():
        return result
    if (result / "metrics.csv").is_file():
        return result / "metrics.csv"
    if (result / "crossval.json").exists():
        raise UserError(f"The cross-validation in {result} is not finished. Repeat its command to continue it.")
    if (result / "plan.yaml").exists() or (result / "models").is_dir():
        raise UserError(
            f"{result} holds a model, not scores. Score it first, and compare the SCORES folders:\n"
            "  tachyvox evaluate TEST --model RUN --output_dir SCORES\n"
            "  tachyvox evaluate DATA --model RUN --subset validation --output_dir SCORES"
        )
    raise UserError(f"{result} has no metrics.csv. Give the output_dir of evaluate or crossval.")


def _column(name: str, metrics: Container[str]) -> str:
    """Returns a metric's name even if it was retitled in words, such as `surface dice`. Other names stay."""
    joined = re.sub("[ -]", "_", name)
    return joined if joined in metrics else name


def _with_numbers(path: Path, rows: list[dict[str, str]], columns: list[str]) -> list[Row]:
    """Converts these columns to numbers. Where no number has a decimal point, a comma is one."""
    has_points = any("." in row[name] for row in rows for name in columns)

    def number(row: Row, name: str) -> float:
        text = row[name].replace("−", "-")
        if UNDEFINED.fullmatch(text):
            return math.nan
        try:
            value = float((text if has_points else text.replace(",", ".")).removesuffix("%"))
        except ValueError:
            raise UserError(f"{path}: the {name} of {row['case']} is '{row[name][:40]}', which is no number.") from None
        return value / 100 if text.endswith("%") else value

    return [{**row, **{name: number(row, name) for name in columns}} for row in rows]


def _by_case(path: Path, rows: list[Row]) -> dict[str, dict[str, Row]]:
    names = _without_leading_zeros({row["case"] for row in rows})
    cases: dict[str, dict[str, Row]] = {}
    for row in rows:
        label = re.sub(r"^(\d+)[.,]0+$", r"\1", row.get("label", ""))
        is_total = TOTAL.fullmatch(row["case"]) and not row.get("subject")
        if is_total or not row["case"] or ("label" in row and not label):
            raise UserError(f"{path} has a row that is a total, or lacks its case or label. Delete that row.")
        own = cases.setdefault(names[row["case"]], {})
        if label in own:
            raise UserError(f"{path} lists the case {row['case']} twice{f' for {label}' if label else ''}.")
        own[label] = row
    return cases


def _without_leading_zeros(names: set[str]) -> dict[str, str]:
    """Maps each name to its form without leading zeros, where that is unique: a spreadsheet saves 007 as 7."""
    short = {name: name.lstrip("0") or "0" if name.isdecimal() else name for name in names}
    uses = Counter(short.values())
    return {name: key if uses[key] == 1 else name for name, key in short.items()}


@dataclass(frozen=True)
class ComparedResults:
    """How some results differ from the first of them."""

    task: str
    baseline: str  # the first result's name
    cases: int
    subjects: int
    rows: list[dict[str, Any]]  # for each other result, metric and label
    notes: list[str]
    unit: str = ""  # of lengths


def compare_results(results: Sequence[Path]) -> ComparedResults:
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
    return ComparedResults(first.task, baseline, len(cases), subjects, rows, notes, first.first_row.get("unit", ""))


def _names(results: Sequence[Path]) -> list[str]:
    """Returns as few of the last parts of their paths as tell them apart."""
    parts = [(path.parent if path.name == "metrics.csv" else path).resolve().parts for path in results]
    for length in range(1, max(map(len, parts)) + 1):
        names = [str(Path(*own[-length:])) for own in parts]
        if len(set(names)) == len(set(parts)):
            break
    return [f"{name} ({index + 1})" if name in names[:index] else name for index, name in enumerate(names)]


def _require_alike(first: ScoreTable, other: ScoreTable) -> None:
    if first.task != other.task:
        tasks = f"{first.path} is of {first.task} and {other.path} of {other.task}"
        raise UserError(f"{tasks}, so they cannot be compared.")
    if set(first.labels) != set(other.labels):
        lines = (f"{table.path}: {', '.join(table.labels) or 'none'}" for table in (first, other))
        raise UserError(listing("The results have different labels, so they cannot be compared:", lines))


def _shared_cases(tables: Sequence[ScoreTable]) -> list[str]:
    shared = set.intersection(*(set(table.cases) for table in tables))
    if not shared:
        lines = (f"{one.path}: {counted(len(one.cases), 'case')}, such as {one.first_row['case']}" for one in tables)
        raise UserError(listing("The results share no case. Evaluate them on the same data:", lines))
    return sorted(shared)


def _verdict(one: Difference, board: Scoreboard, subjects: int) -> str:
    """Returns better, worse, higher or lower; nothing unless the whole interval lies on one side of zero."""
    if one.low is None or one.high is None or one.low <= 0 <= one.high or min(subjects, one.cases) < 2:
        return ""
    direction = board.metrics[one.metric]
    if not direction:
        return "higher" if one.low > 0 else "lower"
    return "better" if one.low * direction > 0 else "worse"


def _notes_on_cases(tables: dict[str, ScoreTable], cases: Sequence[str], board: Scoreboard) -> Iterator[str]:
    (baseline, first), columns = next(iter(tables.items())), board.reference_columns
    for name, other in tables.items():
        if left_out := len(other.cases) - len(cases):
            yield f"Left out {left_out} of the {len(other.cases)} cases of {name}, as not every result has them."
        if unlike := [case for case in cases if _references_differ(first, other, case, columns)]:
            yield (
                f"{columns[0]} differs between {baseline} and {name} in {counted(len(unlike), 'case')}, "
                f"such as {other.row(unlike[0])['case']}: the data, labels or undersampling were not the same."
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


def write_comparison(comparison: ComparedResults, folder: Path) -> None:
    """Writes comparison.csv and comparison.html into a folder."""
    with Outputs(folder, "compare").writing() as stage:
        write_rows(stage / TABLE, comparison.rows)
        write_comparison_page(comparison, stage / PAGE)


def write_comparison_page(comparison: ComparedResults, path: Path) -> None:
    """Writes the page with the differences' plots and tables."""
    headline, *others = dict.fromkeys(row["metric"] for row in comparison.rows)
    overall = [_cells(row, comparison.unit) for row in comparison.rows if not row["label"]]
    by_label = [_cells(row, comparison.unit) for row in comparison.rows if row["label"]]
    note = "Where an interval crosses the line at zero, these cases do not show a difference."
    sections = [
        Section("Paired differences", [_chart(comparison, headline), table(overall)], note),
        Section("By label", [table(by_label, OPEN_ROWS)]),
        Section("Other scores", [_chart(comparison, metric) for metric in others]),
    ]
    write_page(path, "Comparison", in_words(comparison), sections, comparison.notes)


def in_words(comparison: ComparedResults) -> str:
    """Says in a sentence what was compared."""
    return (
        f"Differences from {comparison.baseline} on {counted(comparison.cases, 'shared case')} of "
        f"{counted(comparison.subjects, 'subject')}, with 95% bootstrap intervals over subjects."
    )


def as_text(comparison: ComparedResults) -> str:
    """Returns every metric over all labels, and the headline for each."""
    headline, lines = comparison.rows[0]["metric"], [in_words(comparison)]
    rows = [row for row in comparison.rows if row["metric"] == headline or not row["label"]]
    scale = "0".center(2 * HALF_PLOT + 1)
    for name in dict.fromkeys(row["result"] for row in comparison.rows):
        own = [row for row in rows if row["result"] == name]
        header = ["", "cases", comparison.baseline, name, "difference", "low", "high", scale, ""]
        lines += ["", *_aligned([header, *(_line(row, own) for row in own)])]
    return "\n".join(lines)


def _chart(comparison: ComparedResults, metric: str) -> Markup:
    rows = (row for row in comparison.rows if row["metric"] == metric)
    intervals = {": ".join(filter(None, (row["result"], row["label"]))): _interval(row) for row in rows}
    title = f"{score_name(metric, {'unit': comparison.unit})}: difference from {comparison.baseline}"
    return interval_chart(title, intervals, 0)


def _interval(row: Row) -> dict[str, Any]:
    return {"mean": row["difference"], "low": row["low"], "high": row["high"]}


def _cells(row: Row, unit: str) -> dict[str, Any]:
    names = {name: row[name] for name in ("result", "metric", "label") if row[name]}
    names["metric"] = score_name(row["metric"], {"unit": unit})
    scores = {"baseline": row["baseline_score"], "score": row["score"], "difference": _interval(row)}
    return {**names, "cases": row["cases"], **scores, "verdict": row["verdict"]}


def _line(row: Row, among: Sequence[Row]) -> list[str]:
    numbers = (row[name] for name in ("cases", "baseline_score", "score", "difference", "low", "high"))
    figures = [shown(number).replace("−", "-") for number in numbers]
    return [f"  {row['label']}" if row["label"] else row["metric"], *figures, _plot(row, among), row["verdict"]]


def _plot(row: Row, among: Sequence[Row]) -> str:
    """Returns the interval in characters, on a scale that a metric's rows share."""
    marks = [" "] * (2 * HALF_PLOT + 1)
    marks[HALF_PLOT] = "|"
    if row["difference"] is not None:
        ends = (abs(end or 0) for one in among if one["metric"] == row["metric"] for end in _interval(one).values())
        reach = max(ends) or 1
        mean, low, high = (HALF_PLOT + round(HALF_PLOT * end / reach) for end in _interval(row).values())
        marks[low : high + 1] = ["+" if mark == "|" else "-" for mark in marks[low : high + 1]]
        marks[mean] = "o"
    return "".join(marks)


def _aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in lines]
