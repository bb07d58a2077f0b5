"""Finds the cases in a dataset's folder. A layout is a module with `recognises` and `read`, and a line in LAYOUTS."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from tachyvox.case import Collection, Query
from tachyvox.data.layouts import bids, decathlon, deephealth, fastmri, folders, isic, loose
from tachyvox.data.layouts.merging import merge
from tachyvox.errors import UserError, listing


class Layout(Protocol):
    def recognises(self, root: Path) -> bool: ...

    def read(self, root: Path, query: Query) -> Collection | None:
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


def find_cases(roots: Sequence[Path], query: Query) -> Collection:
    """The cases of one or several datasets, as one collection. No image's voxels are read."""
    if not roots:
        raise UserError("dataset_dir names no folder.")
    distinct = {root.resolve(): root for root in roots}
    collection = merge([_read(root, query) for root in distinct.values()])
    if not query.labelled and (collection.task, query.task) == ("segmentation", "classification"):
        return replace(collection, task=query.task)  # images without labels serve either
    return collection


def _read(root: Path, query: Query) -> Collection:
    try:
        if not root.exists() and not root.is_symlink():
            raise UserError(f"dataset_dir {root} does not exist.")
        layout = next(layout for layout, _ in LAYOUTS if layout.recognises(root))
        if collection := layout.read(root, query):
            return collection
        state = "is empty" if root.is_dir() and not any(root.iterdir()) else "is not a labelled dataset"
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or root}: {error.strerror or error}.") from error
    raise UserError(listing(f"dataset_dir {root} {state}. Looked for:", (text for _, text in LAYOUTS)))
