"""What reports show of classification: the confusion matrix, and cases as pictures."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tachyvox.engine.procedure import Review
from tachyvox.metrics.classification import Outcomes, joined
from tachyvox.report.blocks import confusion_section, table
from tachyvox.report.page import Section
from tachyvox.report.pictures import THUMBNAIL_SIDE, Panel, picture_panel, plane_panels, scan_panels
from tachyvox.report.scores import Rows
from tachyvox.scans.normalization import in_own_colours
from tachyvox.scans.reading import Scan
from tachyvox.tasks.classification.plan import ClassificationPlan

SHOWN_COLUMNS = ("case", "true", "predicted", "log_loss")


def review_of(rows: Rows, summary: Mapping[str, Any]) -> Review:
    """From the rows of metrics.csv, and their summary."""
    return Review(summary, worst_cases(rows), [confusion(summary)])


def worst_cases(rows: Rows) -> Rows:
    order = np.argsort(merits(Outcomes.of_rows(rows)), kind="stable")
    return [{name: rows[index][name] for name in SHOWN_COLUMNS} for index in order]


def merits(outcomes: Outcomes) -> np.ndarray:
    """Lowest for the most confident mistake, and lower for any mistake than for a right answer."""
    return outcomes.correct + np.nan_to_num(np.exp(-outcomes.log_loss))


def caption(outcome: Outcomes) -> str:
    """Of a single case."""
    said = answer(outcome.classes, outcome.predicted[0], outcome.probabilities[0])
    verdict = "Right" if outcome.correct[0] else "Wrong"
    return f"{verdict}: predicted {said}; true {joined(outcome.true, outcome.classes)[0] or 'none'}"


def answer(classes: Sequence[str], predicted: np.ndarray, probabilities: np.ndarray) -> str:
    chosen = [(classes[index], probabilities[index]) for index in np.flatnonzero(predicted).tolist()]
    return ", ".join(name if np.isnan(share) else f"{name} ({share:.0%})" for name, share in chosen) or "none"


def panels_of_scan(scan: Scan) -> list[Panel]:
    spacing_mm = np.multiply(scan.spacing_mm, scan.shape) / scan.image.shape[1:]
    return scan_panels(scan.image, spacing_mm.tolist(), scan.picture, THUMBNAIL_SIDE)


def panels_of_prepared(image: np.ndarray, recipe: ClassificationPlan) -> list[Panel]:
    """What the network saw, in the picture's own colours."""
    if recipe.spacing_mm:
        return plane_panels(image[0], np.multiply(recipe.frame, recipe.spacing_mm).tolist(), side=THUMBNAIL_SIDE)
    return [picture_panel(in_own_colours(image, recipe.channels), side=THUMBNAIL_SIDE)]


def confusion(summary: Mapping[str, Any]) -> Section:
    matrix = summary["confusion_matrix"]
    names, counts = matrix["predicted"], np.array(matrix["counts"])
    if matrix["true"] == names[: len(counts)]:
        positive = summary.get("positive_class")
        section = confusion_section(names, np.pad(counts, ((0, len(names) - len(counts)), (0, 0))))
        meaning = f" Sensitivity and specificity are those of finding {positive}." if positive else ""
        return Section(section.title, section.blocks, section.note + meaning)
    columns = ("found", "missed", "false alarms", "rightly absent")
    rows = [
        {"class": name, **dict(zip(columns, own, strict=True))}
        for name, own in zip(matrix["true"][::2], counts.reshape(-1, 4).tolist(), strict=True)
    ]
    return Section("Confusion matrix", [table(rows)], "A case may have several classes, so each is counted by itself.")
