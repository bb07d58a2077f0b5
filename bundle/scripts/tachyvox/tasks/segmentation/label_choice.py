"""Chooses the classes from what a dataset declares and what its label files hold, and refuses what fits neither."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tachyvox.case import DatasetInfo
from tachyvox.errors import UserError, counted, listing, require_all
from tachyvox.formats.pictures import COLOUR
from tachyvox.layouts.sources import LEAST_SHADE
from tachyvox.meanings import are_alike, says_nothing
from tachyvox.scans.labels import MOST_PICTURE_CLASSES
from tachyvox.tasks.segmentation.fingerprint import SegmentationStats
from tachyvox.tasks.segmentation.plan import MASK_VALUES, LabelClass, LabelScheme

logger = logging.getLogger(__name__)

Values = Sequence[Collection[int]]  # of one case: for each class's file

OVERLAP_SHARE = 0.02  # below this, two classes only share a sloppy border
GREY_ROUNDING = 2
FRACTION_MARGIN = 0.25
MOST_UNDECLARED_CLASSES = 250


def choose_labels(info: DatasetInfo, stats: Mapping[str, SegmentationStats], soft: bool) -> LabelScheme:
    """Returns the classes to learn, and whether they are exclusive, overlapping or soft."""
    values: list[Values] = [scan.values for scan in stats.values()]
    if soft:
        values = [[_soft_values(stats.values(), file) for file in range(len(values[0]))]]
    else:
        _refuse_fractions(info, stats)
    labels = classes_of(info, values)
    if soft:
        return replace(labels, activation="relu", soft=True)
    shares = [scan.overlap_share for scan in stats.values()]
    # Of many contours, two overlap somewhere by a slip. That goes to the smaller one.
    overlapping = (max(shares) if labels.file_per_class else np.mean(shares)) > OVERLAP_SHARE
    return replace(labels, activation="sigmoid" if overlapping or info.region_order else "softmax")


def classes_of(info: DatasetInfo, values: Sequence[Values]) -> LabelScheme:
    """Returns the classes that these label values make. That is enough to score with, as they may overlap."""
    names = _suffix_names(info.suffixes)
    if len(names) > 1:
        tops = [max((value for case in values for value in case[file]), default=1) for file in range(len(names))]
        classes = [LabelClass(name, (top,), index) for index, (name, top) in enumerate(zip(names, tops), 1)]  # noqa: B905
        return LabelScheme(tuple(classes), "sigmoid", file_per_class=True)
    if info.labels:
        written = info.region_order or [own[0] for own in info.labels.values()]
        classes = [LabelClass(name, own, value) for (name, own), value in zip(info.labels.items(), written)]  # noqa: B905
        return LabelScheme(tuple(classes), "sigmoid" if info.region_order else "softmax", ignore=info.ignore)
    present = sorted({value for case in values for value in case[0]})
    if not present:
        raise UserError("Every label is empty, so there is no class to learn or to score.")
    if set(present) == MASK_VALUES and all(len(case[0]) < 2 for case in values):
        logger.warning("Some masks were saved with 1 and some with 255; they are taken as one class.")
        return LabelScheme((LabelClass(names[0] if names else "1", (1, 255), 1),))
    groups = _alike_greys(present, [case[0] for case in values])
    single = names if names and len(groups) == 1 else None
    return LabelScheme(tuple(LabelClass(single[0] if single else _value_name(own[0]), own, own[0]) for own in groups))


def _alike_greys(present: Sequence[int], files: Sequence[Collection[int]]) -> list[tuple[int, ...]]:
    """Groups the values. One tool saves half grey as 127 and another as 128, but no file has both."""
    are_greys = present[0] >= LEAST_SHADE and present[-1] == 255
    groups: list[tuple[int, ...]] = []
    for value in present:
        is_near = are_greys and groups and value - groups[-1][0] <= GREY_ROUNDING
        if is_near and not any(value in own and not {*groups[-1]}.isdisjoint(own) for own in files):
            logger.warning(f"Some masks have the grey {groups[-1][0]} and some {value}; they are taken as one class.")
            groups[-1] += (value,)
        else:
            groups.append((value,))
    return groups


def check_labels(labels: LabelScheme, info: DatasetInfo, stats: Mapping[str, SegmentationStats]) -> None:
    """Refuses the label files that do not fit these classes."""
    check_names(labels, info)
    files = len(labels.classes) if labels.file_per_class else 1
    if any(len(scan.values) != files for scan in stats.values()):
        raise UserError(f"The plan expects {counted(files, 'label file')} for each case; check label_suffix.")
    require_all(
        lambda: _check_fractions(labels, stats) if labels.soft else _refuse_fractions(info, stats),
        lambda: _refuse_unknown_values(labels, info, stats),
    )
    if not any(scan.marks_background for scan in stats.values()):
        raise UserError("No label marks any background, so a model could not learn where the structures end.")


def check_hard_labels(info: DatasetInfo, stats: Mapping[str, SegmentationStats]) -> None:
    """Refuses the labels that can be told to be wrong before there is a plan."""
    if info.labels:
        check_labels(classes_of(info, [scan.values for scan in stats.values()]), info, stats)
    else:
        _refuse_fractions(info, stats)


def _refuse_unknown_values(labels: LabelScheme, info: DatasetInfo, stats: Mapping[str, SegmentationStats]) -> None:
    known = {value for own in info.labels.values() for value in own} | {info.ignore}
    problems = []
    for name, scan in stats.items():
        strict = info.labels and not labels.soft and not labels.file_per_class
        if unknown := (strict and sorted(set(scan.values[0]) - known)) or labels.unknown(scan.values[0]):
            problems.append(f"{name}: {', '.join(map(str, unknown[:10]))}")
    if problems:
        heading = (
            "These labels hold values that dataset.json, or the plan, does not declare. Add or relabel them; a value "
            "that means not labelled, as between scribbles, is the label 'ignore':"
        )
        raise UserError(listing(heading, problems))


def check_names(labels: LabelScheme, info: DatasetInfo, where: str = "the dataset", whose: str = "the model") -> None:
    """Refuses a dataset that numbers one of the model's classes otherwise, or has another class under its number."""
    if labels.file_per_class:
        own, theirs = [one.name for one in labels.classes], _suffix_names(info.suffixes)
        if own != theirs and sorted(own) == sorted(theirs):
            raise UserError(f"The model's classes are {', '.join(own)}. Give label_suffix in that order.")
        return
    if hidden := [name for name, own in info.labels.items() if labels.ignore in own]:
        raise UserError(
            f"The value {labels.ignore} means not labelled to {whose}, but is '{hidden[0]}' in {where}. List the "
            "classes to use in --classes."
        )
    for one in labels.classes:
        same = next((set(values) for name, values in info.labels.items() if are_alike(name, one.name)), None)
        if same and same != set(one.values) and not (labels.are_masks and len(info.labels) == 1):
            advice = " If both are right, list the names in --classes." * (where == "the dataset")
            raise UserError(f"'{one.name}' is {list(one.values)} to {whose}, but {sorted(same)} in {where}.{advice}")
        lone = labels.are_masks and len(info.labels) == 1  # a mask is a mask, whether it has 1 or 255
        others = [name for name, own in info.labels.items() if lone or set(own) == set(one.values)]
        if not same and others and not (says_nothing(one.name) or says_nothing(others[0])):
            raise UserError(
                f"The value {one.values[0]} is '{one.name}' to {whose}, but '{others[0]}' in {where}. If they are "
                "one structure, give them one name, in dataset.json or in the model's plan.yaml."
            )


def _soft_values(stats: Collection[SegmentationStats], file: int) -> Collection[int]:
    """Returns a file's class values. Whole values are classes, unless they are fractions saved in 8 bits."""
    values = {value for scan in stats for value in scan.values[file]}
    if values and max(values) <= 255 and (255 in values or len(values) > MOST_PICTURE_CLASSES):
        return (255,)
    return values or ((1,) if any(scan.fractions for scan in stats) else ())


def _refuse_fractions(info: DatasetInfo, stats: Mapping[str, SegmentationStats]) -> None:
    def has_grey_levels(scan: SegmentationStats) -> bool:
        most = MOST_PICTURE_CLASSES if scan.picture else MOST_UNDECLARED_CLASSES
        return not info.labels and any(len(values) > most for values in scan.values)

    if fractional := [name for name, scan in stats.items() if scan.fractions or has_grey_levels(scan)]:
        heading = "These labels hold fractions or grey levels. Add --soft_labels true, or threshold them:"
        raise UserError(listing(heading, fractional))


def _check_fractions(labels: LabelScheme, stats: Mapping[str, SegmentationStats]) -> None:
    ranges = {name: scan.fractions for name, scan in stats.items() if scan.fractions}
    if ranges and not labels.are_masks:
        raise UserError(listing("Soft labels need a file per class, but other labels hold several classes:", ranges))
    outside = {name: max(-low, high - 1) for name, (low, high) in ranges.items() if low < -1e-4 or high > 1 + 1e-4}
    lines = {name: f"{name}: {ranges[name][0]:.3g} to {ranges[name][1]:.3g}" for name in outside}
    if far := [lines[name] for name, excess in outside.items() if excess > FRACTION_MARGIN]:
        raise UserError(listing("Soft labels must lie between 0 and 1:", far))
    if outside:
        logger.warning(listing("These soft labels reach a little outside 0 to 1, and are clipped:", lines.values()))


def _value_name(value: int) -> str:
    return f"#{value - COLOUR:06x}" if COLOUR <= value < 2 * COLOUR else str(value)


def _suffix_names(suffixes: Sequence[Sequence[str]]) -> list[str]:
    """Returns the classes' names: `_seg-axon-manual` is axon and `_label-SC_seg` is SC, unless two would be equal."""
    whole = [raters[0].lstrip("_") for raters in suffixes]
    short = [
        match[1] if (match := re.search(r"label-([^_]+)", name)) else re.sub(r"^seg-(?=.+-)|-manual$", "", name)
        for name in whole
    ]
    return short if len(set(short)) == len(short) else whole
