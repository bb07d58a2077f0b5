"""Finds and reads a result's metrics.csv, also as a spreadsheet has saved it again."""

import math
import re
from collections import Counter
from collections.abc import Container
from pathlib import Path

from tachyvox.errors import UserError
from tachyvox.formats.tables import read_rows
from tachyvox.report.scoreboard import ScoreTable
from tachyvox.report.scores import Row, unseen
from tachyvox.tasks import TASKS, task_class

UNDEFINED = re.compile(r"|[-–—]|#?n/?a|nan|null|none|#num!|#div/0!|[-+]?inf(inity)?", re.IGNORECASE)
TOTAL = re.compile(r"(total|sum|mean|average|median):?", re.IGNORECASE)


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
    """Where no number has a decimal point, a comma is one."""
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
    """A spreadsheet saves the case 007 as 7."""
    short = {name: name.lstrip("0") or "0" if name.isdecimal() else name for name in names}
    uses = Counter(short.values())
    return {name: key if uses[key] == 1 else name for name, key in short.items()}
