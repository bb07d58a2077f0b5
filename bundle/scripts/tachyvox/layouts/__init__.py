"""Finds the cases in a dataset's folder. A layout is a module with `recognises` and `read`, and a line in LAYOUTS."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Protocol

from tachyvox.case import Cohort, Query
from tachyvox.errors import UserError, listing
from tachyvox.layouts import bids, decathlon, deephealth, fastmri, folders, isic, loose
from tachyvox.layouts.merging import merge
from tachyvox.layouts.sources import with_reading
from tachyvox.layouts.subjects import with_subjects
from tachyvox.left_out import OWN_RESULTS, gathering_left_out
from tachyvox.outputs import own_results


class Layout(Protocol):
    def recognises(self, root: Path) -> bool: ...

    def read(self, root: Path, query: Query) -> Cohort | None:
        """None if labels are asked for and it finds none."""


# The first that recognises a folder reads it. The text tells the user what was looked for.
LAYOUTS: tuple[tuple[Layout, str], ...] = (
    (decathlon, "imagesTr/ with labelsTr/ (Decathlon or nnU-Net)"),
    (deephealth, "a YAML file that lists images (DeepHealth)"),
    (isic, "ISIC's downloads, such as ISIC-2017_Training_Data/ with its GroundTruth"),
    (folders, "images/ with labels/ or masks/"),
    (bids, "sub-*/ with labels under derivatives/ (BIDS)"),
    (fastmri, ".h5 files of k-space (fastMRI)"),
    (loose, "masks beside their images, a CSV of files and classes, or a folder per class (try --task classification)"),
)


def find_cases(roots: Sequence[Path], query: Query) -> Cohort:
    """The cases of one or several datasets, as one collection. No image's voxels are read."""
    if not roots:
        raise UserError("dataset_dir names no folder.")
    distinct = {root.resolve(): root for root in roots}
    with gathering_left_out() as left_out:
        try:
            cohort = with_reading(
                merge([with_subjects(_read(root, query), query) for root in distinct.values()]), query
            )
        except UserError as error:
            ours = (f"Left out of {folder}: {why}." for folder, why in left_out.items() if why == OWN_RESULTS)
            raise UserError("\n".join([str(error), *islice(ours, 1)])) from error
    passed_over = {_below_its_root(name, roots): why for name, why in left_out.items() if why != OWN_RESULTS}
    cohort = replace(cohort, left_out=passed_over)
    if not query.labelled and (cohort.task, query.task) == ("segmentation", "classification"):
        return replace(cohort, task=query.task)  # images without labels serve either
    return cohort


def _below_its_root(name: str, roots: Sequence[Path]) -> str:
    """Results are passed on, so they name no folder above the dataset."""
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
