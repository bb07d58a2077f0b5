"""Finds and reads a result's metrics.csv, also as a spreadsheet has saved it again."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tachyvox.errors import UserError
from tachyvox.formats.tables import read_rows
from tachyvox.metrics import classification
from tachyvox.report.scores import unseen
from tachyvox.settings import CLASSIFICATION, RECONSTRUCTION, SEGMENTATION

HIGHER, LOWER, NEITHER = 1, -1, 0
# What is compared, the headline first, and which way is better.
METRICS: dict[str, dict[str, int]] = {
    SEGMENTATION: {
        **dict.fromkeys(("dice", "jaccard", "thresholded_jaccard", "precision", "recall"), HIGHER),
        "volume_difference": NEITHER,
        "hd95": LOWER,
        "surface_dice": HIGHER,
        "lesion_detection_rate": HIGHER,
        "lesion_false_discovery_rate": LOWER,
    },
    RECONSTRUCTION: {"ssim": HIGHER, "psnr": HIGHER, "nmse": LOWER},
    CLASSIFICATION: dict.fromkeys(classification.METRICS, HIGHER),
}
# Of the case itself, whichever model is scored.
REFERENCE = {SEGMENTATION: "reference_mm3", RECONSTRUCTION: "zero_filled_ssim"}
UNDEFINED = re.compile(r"|[-–—]|#?n/?a|nan|null|none|#num!|#div/0!|[-+]?inf(inity)?", re.IGNORECASE)
TOTAL = re.compile(r"(total|sum|mean|average|median):?", re.IGNORECASE)
Row = Mapping[str, Any]


@dataclass(frozen=True)
class ScoreTable:
    path: Path
    task: str
    labels: tuple[str, ...]  # of segmentation's rows, or classification's classes
    cases: dict[str, dict[str, Row]]  # by case, then by label, which is empty where a case has one row

    @property
    def first_row(self) -> Row:
        return self.row(next(iter(self.cases)))

    def row(self, case: str) -> Row:
        return next(iter(self.cases[case].values()))


def read_score_table(result: Path) -> ScoreTable:
    path = _find(result)
    rows = [{_column(name): cell for name, cell in row.items()} for row in unseen(read_rows(path))]
    if not rows or "case" not in rows[0]:
        raise UserError(f"{path} is not an evaluation's metrics.csv: it has no rows with a column 'case'.")
    classes = [name.removeprefix(classification.PROBABILITY) for name in rows[0] if _is_probability(name)]
    task = CLASSIFICATION if classes and {"true", "predicted"} <= rows[0].keys() else _task_of(path, rows[0])
    numeric = [*METRICS[task], REFERENCE[task]] if task in REFERENCE else _class_columns(classes)
    cases = _by_case(path, _with_numbers(path, rows, [name for name in numeric if name in rows[0]]))
    labels = classes if task == CLASSIFICATION else dict.fromkeys(label for own in cases.values() for label in own)
    return ScoreTable(path, task, tuple(labels), cases)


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


def _column(name: str) -> str:
    """A metric may have been retitled in words, such as `surface dice`. A class's name stays as it is."""
    joined = re.sub("[ -]", "_", name)
    if name == "reference_voxels":
        return REFERENCE[SEGMENTATION]
    return joined if any(joined in metrics for metrics in METRICS.values()) else name


def _is_probability(column: str) -> bool:
    return column.startswith(classification.PROBABILITY)


def _class_columns(classes: list[str]) -> list[str]:
    return [prefix + name for prefix in (classification.PROBABILITY, "true_", "predicted_") for name in classes]


def _task_of(path: Path, row: Row) -> str:
    for task in REFERENCE:
        if METRICS[task].keys() & row.keys():
            return task
    raise UserError(f"{path} is not an evaluation's metrics.csv: it has no column such as dice, ssim or predicted.")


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
