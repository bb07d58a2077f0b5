"""Finds the cases in a dataset's folders. A layout is a module with `recognises` and `read`, and a line in LAYOUTS."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Protocol, TypeVar

from tachyvox.case import Case, Cohort, DatasetInfo, Query
from tachyvox.errors import UserError, listing
from tachyvox.layouts import bids, decathlon, deephealth, fastmri, folders, isic, loose
from tachyvox.layouts.sources import with_reading
from tachyvox.layouts.structures import with_classes
from tachyvox.layouts.subjects import with_subjects
from tachyvox.left_out import OWN_RESULTS, gathering_left_out
from tachyvox.outputs import own_results

Value = TypeVar("Value")


class Layout(Protocol):
    """A module that reads one way of arranging a dataset's files."""

    def recognises(self, root: Path) -> bool:
        """Returns whether the folder or file looks like this layout."""

    def read(self, root: Path, query: Query) -> Cohort | None:
        """Returns the dataset's cases; None if labels are asked for and it finds none."""


# The first that recognises a folder reads it. The text tells the user what was looked for.
LAYOUTS: tuple[tuple[Layout, str], ...] = (
    (decathlon, "imagesTr/ with labelsTr/ (Decathlon or nnU-Net)"),
    (deephealth, "a YAML file that lists images (DeepHealth)"),
    (isic, "ISIC's downloads, such as ISIC-2017_Training_Data/ with its GroundTruth"),
    (folders, "images/ with labels/ or masks/"),
    (bids, "sub-*/ with labels under derivatives/ (BIDS)"),
    (fastmri, ".h5 files of k-space (fastMRI)"),
    (
        loose,
        "DICOM series with their RTSTRUCT or SEG, masks beside their images or in a folder per case, a CSV of files "
        "and classes, or a folder per class (try --task classification)",
    ),
)


def find_cases(roots: Sequence[Path], query: Query) -> Cohort:
    """Returns the cases of one or several datasets, as one cohort. No image's voxels are read."""
    if not roots:
        raise UserError("dataset_dir names no folder.")
    distinct = {root.resolve(): root for root in roots}
    with gathering_left_out() as left_out:
        try:
            parts = [with_subjects(_read(root, query), query) for root in distinct.values()]
            cohort = with_reading(merge(with_classes(parts, query)), query)
        except UserError as error:
            ours = (f"Left out of {folder}: {why}." for folder, why in left_out.items() if why == OWN_RESULTS)
            raise UserError("\n".join([str(error), *islice(ours, 1)])) from error
    passed_over = {_below_its_root(name, roots): why for name, why in left_out.items() if why != OWN_RESULTS}
    cohort = replace(cohort, left_out=passed_over)
    if not query.labelled and (cohort.task, query.task) == ("segmentation", "classification"):
        return replace(cohort, task=query.task)  # images without labels serve either
    return cohort


def _below_its_root(name: str, roots: Sequence[Path]) -> str:
    """Returns a path relative to its dataset. Results are passed on, so they name no folder above that."""
    path = Path(name)
    root = next((root for root in roots if root in path.parents), path.parent if path.is_absolute() else None)
    return name if root is None else path.relative_to(root.parent if len(roots) > 1 else root).as_posix()


def _read(root: Path, query: Query) -> Cohort:
    try:
        if not root.exists() and not root.is_symlink():
            raise UserError(f"dataset_dir {root} does not exist.")
        if root.is_file() and own_results(root.parent)(root.name):
            raise UserError(f"{root} is a result of tachyvox, and no scan or label. To use it as one, copy it alone.")
        layout = next(layout for layout, _ in LAYOUTS if layout.recognises(root))
        if cohort := layout.read(root, query):
            return cohort
        state = "is empty" if root.is_dir() and not any(root.iterdir()) else "is not a labelled dataset"
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or root}: {error.strerror or error}.") from error
    raise UserError(listing(f"dataset_dir {root} {state}. Looked for:", (text for _, text in LAYOUTS)))


def merge(parts: Sequence[Cohort]) -> Cohort:
    """Joins the cohorts of several roots. If two use one case name, every name starts with its root's folder."""
    task = _agreed(parts, "tasks", [part.task for part in parts])
    cases = [case for part in parts for case in part.cases]
    if len(parts) > 1 and len({case.name for case in cases}) < len(cases):
        prefixes = _distinct_tails([Path(os.path.normpath(part.roots[0].absolute())) for part in parts])
        pairs = zip(prefixes, parts, strict=True)
        cases = [_with_prefix(prefix, case) for prefix, part in pairs for case in part.cases]
    return Cohort(
        layout="+".join(dict.fromkeys(part.layout for part in parts)),
        task=task,
        roots=tuple(root for part in parts for root in part.roots),
        cases=tuple(sorted(cases, key=lambda case: case.name)),
        info=_merged_info(parts),
        subjects_from="; ".join(dict.fromkeys(part.subjects_from for part in parts if part.subjects_from)),
    )


def _distinct_tails(roots: Sequence[Path]) -> list[str]:
    """Returns the last folders of each root: as few as tell them apart."""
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
        class_colours=each[0].class_colours,
        structures=each[0].structures,
        is_numbered=each[0].is_numbered,
    )


def _agreed(parts: Sequence[Cohort], what: str, values: Sequence[Value]) -> Value:
    """Returns the one value that the roots state. A root that states none agrees with any."""
    stated = [(part.roots[0], value) for part, value in zip(parts, values, strict=True) if value]
    if any(value != stated[0][1] for _, value in stated):
        lines = (f"{root}: {value}" for root, value in stated)
        raise UserError(listing(f"The folders of dataset_dir have different {what}:", lines))
    return stated[0][1] if stated else values[0]
