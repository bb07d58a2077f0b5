"""An evaluation's rows, their summary and the confusion matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tachyvox.case import Case
from tachyvox.metrics.classification import Outcomes, scores_with_intervals
from tachyvox.report.scores import Rows, ScoreSheet, group_columns, score_rows
from tachyvox.tasks.classification.review import confusion, worst_cases

UNDECIDED = "(tie)"


def sheet_of_outcomes(cases: Sequence[Case], outcomes: Outcomes, group_by: Sequence[str] | None) -> ScoreSheet:
    columns = group_columns(cases, group_by)
    return sheet_of_rows(case_rows(cases, outcomes, columns), columns)


def sheet_of_rows(rows: Rows, columns: Sequence[str]) -> ScoreSheet:
    return ScoreSheet(rows, lambda own: summarise(own, columns), worst_cases, lambda summary: [confusion(summary)])


def case_rows(cases: Sequence[Case], outcomes: Outcomes, columns: Sequence[str] = ()) -> list[dict[str, Any]]:
    """As in metrics.csv."""
    return score_rows([(case, [row]) for case, row in zip(cases, outcomes.rows(), strict=True)], columns)


def summarise(rows: Rows, columns: Sequence[str] = ()) -> dict[str, Any]:
    """What summary.json holds, from rows of one metrics.csv or several: in all, by class, and by each of `columns`."""
    outcomes, subjects = Outcomes.of_rows(rows), [row["subject"] for row in rows]
    whole, each = scores_with_intervals(outcomes, subjects)
    counts = outcomes.true.sum(axis=0).tolist()
    summary = {
        "cases": len(subjects),
        "metrics": whole,
        **({} if outcomes.positive is None else {"positive_class": outcomes.classes[outcomes.positive]}),
        "labels": {
            name: {"cases": count, "metrics": metrics}
            for name, count, metrics in zip(outcomes.classes, counts, each, strict=True)
        },
        "confusion_matrix": confusion_matrix(outcomes),
    }
    if columns:
        summary["groups"] = {name: _by_value(outcomes, subjects, [row[name] for row in rows]) for name in columns}
    return summary


def confusion_matrix(outcomes: Outcomes) -> dict[str, Any]:
    """`counts` has a row for each of `true` and a column for each of `predicted`.

    Where a case may have several classes, each class has two rows: the cases that have it, and those that do not.
    """
    classes, true, predicted = list(outcomes.classes), outcomes.true, outcomes.predicted
    if outcomes.multi_label:
        halves = [(has, predicted[:, index]) for index, column in enumerate(true.T) for has in (column, ~column)]
        return {
            "true": [row for name in classes for row in (name, f"not {name}")],
            "predicted": ["present", "absent"],
            "counts": [[int((has & found).sum()), int((has & ~found).sum())] for has, found in halves],
        }
    tied = ~predicted.any(axis=1, keepdims=True)
    counts = true.T.astype(float) @ (np.hstack([predicted, tied]) if tied.any() else predicted)
    return {
        "true": classes,
        "predicted": [*classes, UNDECIDED][: counts.shape[1]],
        "counts": counts.astype(int).tolist(),
    }


def _by_value(outcomes: Outcomes, subjects: Sequence[str], cells: list[str]) -> dict[str, Any]:
    groups: dict[str, list[int]] = {}
    for index, value in enumerate(cells):
        groups.setdefault(value, []).append(index)
    return {
        value: {"cases": len(own), "metrics": scores_with_intervals(outcomes.among(own), [subjects[i] for i in own])[0]}
        for value, own in sorted(groups.items())
    }
