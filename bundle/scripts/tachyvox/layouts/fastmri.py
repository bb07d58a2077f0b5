"""Reads a folder of fastMRI files, perhaps divided into `*_train`, `*_val` and `*_test` folders, or one such file."""

import re
from pathlib import Path, PurePosixPath

from tachyvox.case import Case, Cohort, Query, Source
from tachyvox.errors import UserError, listing
from tachyvox.formats.fastmri import EXTENSIONS, KspaceLabels, read_labels
from tachyvox.formats.listing import find_images, walk
from tachyvox.layouts.subjects import with_tables_beside
from tachyvox.left_out import leave_out

SETS = {"train": "train", "val": "validation", "validation": "validation", "test": "test", "challenge": "test"}
SET_FOLDER = re.compile(rf"(?:.*[_-])?({'|'.join(SETS)})(?:_v2|_full)?", re.IGNORECASE)
COIL_KINDS = ("singlecoil", "multicoil")


def recognises(root: Path) -> bool:
    """Returns whether an HDF5 file holds k-space, or there are such files and no images: all may be damaged."""
    files = _files(root)
    return bool(files) and (any(map(_labels, files.values())) or not find_images(root))


def read(root: Path, query: Query) -> Cohort:
    """Returns a case for each file. When labels are asked for, test folders are left out."""
    files = _files(root)
    if query.labelled:
        files = _without_test_folders(root, files)
        _refuse_mixed_coils(root, files)
    cases = tuple(_case(name, path) for name, path in sorted(files.items()))
    return with_tables_beside(Cohort("fastmri", "reconstruction", (root,), cases), root, query)


def _files(root: Path) -> dict[str, Path]:
    folders = walk(root, "", frozenset(), results=False) if root.is_dir() else [(root.parent, "", [root.name])]
    files: dict[str, Path] = {}
    for folder, prefix, names in folders:
        for path in (folder / name for name in names if name.lower().endswith(EXTENSIONS)):
            if files.setdefault(prefix + path.stem, path) != path:
                raise UserError(f"{files[prefix + path.stem]} and {path} differ only in extension. Rename one.")
    return files


def _labels(path: Path) -> KspaceLabels | None:
    try:
        return read_labels(path)
    except UserError:  # it stays a case, and is refused by name when it is read
        return None


def _case(name: str, path: Path) -> Case:
    labels = _labels(path)
    columns = {"acquisition": labels.acquisition if labels else "", "set": _set_of(name)}
    subject = labels.patient_id if labels and labels.patient_id else name
    return Case(name, subject, (Source(path),), columns={column: value for column, value in columns.items() if value})


def _set_of(name: str) -> str:
    """Returns the set of the innermost folder that names one. The root's own name is not a choice between sets."""
    matches = (SET_FOLDER.fullmatch(folder) for folder in reversed(PurePosixPath(name).parent.parts))
    return next((SETS[match[1].lower()] for match in matches if match), "")


def _without_test_folders(root: Path, files: dict[str, Path]) -> dict[str, Path]:
    folders = sorted({str(path.parent) for name, path in files.items() if _set_of(name) == "test"})
    kept = {name: path for name, path in files.items() if _set_of(name) != "test"}
    if not kept:
        raise UserError(listing(f"{root} has only test folders. To use one, give it as dataset_dir:", folders))
    leave_out(dict.fromkeys(folders, "a test folder; to score it, give it as dataset_dir"))
    return kept


def _refuse_mixed_coils(root: Path, files: dict[str, Path]) -> None:
    folders = sorted({str(PurePosixPath(name).parent) for name in files})
    if all(any(kind in folder.lower() for folder in folders) for kind in COIL_KINDS):
        heading = (
            f"{root} mixes single-coil and multi-coil folders, which hold the same scans with different targets. "
            "Give as dataset_dir a folder that holds, or links to, those of one kind:"
        )
        raise UserError(listing(heading, folders))
