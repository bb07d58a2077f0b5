"""Joins the collections of several roots into one."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from tachyvox.case import Case, Cohort, DatasetInfo
from tachyvox.errors import UserError, listing

Value = TypeVar("Value")


def merge(parts: Sequence[Cohort]) -> Cohort:
    """When two roots use one case name, every name starts with its root's folder."""
    task = _agreed(parts, "tasks", [part.task for part in parts])
    cases = [case for part in parts for case in part.cases]
    if len(parts) > 1 and len({case.name for case in cases}) < len(cases):
        prefixes = _distinct_tails([Path(os.path.normpath(part.roots[0].absolute())) for part in parts])
        cases = [
            _with_prefix(prefix, case) for prefix, part in zip(prefixes, parts, strict=True) for case in part.cases
        ]
    return Cohort(
        layout="+".join(dict.fromkeys(part.layout for part in parts)),
        task=task,
        roots=tuple(root for part in parts for root in part.roots),
        cases=tuple(sorted(cases, key=lambda case: case.name)),
        info=_merged_info(parts),
        subjects_from="; ".join(dict.fromkeys(part.subjects_from for part in parts if part.subjects_from)),
    )


def _distinct_tails(roots: Sequence[Path]) -> list[str]:
    """The last folders of each root: as few as tell them apart."""
    for depth in range(1, max(len(root.parts) for root in roots)):
        tails = ["/".join(root.parts[1:][-depth:]) for root in roots]
        if len(set(tails)) == len(roots):
            return tails
    return [str(number) for number in range(1, len(roots) + 1)]  # they differ only in their drive


def _with_prefix(prefix: str, case: Case) -> Case:
    name = f"{prefix}/{case.name}"
    # A real subject id means the same person in every root; a subject that is only the case's name does not.
    return replace(case, name=name, subject=name if case.subject == case.name else case.subject)


def _merged_info(parts: Sequence[Cohort]) -> DatasetInfo:
    each = [part.info for part in parts]
    channels = [tuple(name.lower() for name in info.channels) for info in each]
    if any(len(names) > 1 for names in channels):
        _agreed(parts, "channels", channels)
    _agreed(parts, "numbers of label files per case", [max(len(c.labels) for c in part.cases) for part in parts])
    return DatasetInfo(
        channels=each[0].channels if len(set(channels)) == 1 else (),
        labels=_agreed(parts, "labels", [info.labels for info in each]),
        region_order=_agreed(parts, "regions_class_order", [info.region_order for info in each]),
        ignore=_agreed(parts, "ignore labels", [info.ignore for info in each]),
        suffixes=_agreed(parts, "label suffixes (set label_suffix)", [info.suffixes for info in each]),
        classes=tuple(dict.fromkeys(name for info in each for name in info.classes)),
        multi_label=any(info.multi_label for info in each),
    )


def _agreed(parts: Sequence[Cohort], what: str, values: Sequence[Value]) -> Value:
    """The one value that the roots state. A root that states none agrees with any."""
    stated = [(part.roots[0], value) for part, value in zip(parts, values, strict=True) if value]
    if any(value != stated[0][1] for _, value in stated):
        lines = (f"{root}: {value}" for root, value in stated)
        raise UserError(listing(f"The folders of dataset_dir have different {what}:", lines))
    return stated[0][1] if stated else values[0]
