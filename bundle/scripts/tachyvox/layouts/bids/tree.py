"""Lists the image files of a BIDS dataset and of its derivatives.

This walks the tree itself. On 10,000 subjects (benchmarks/bids_index.py) pybids needs over a minute, ancpbids twice
as long to list the files as this layout to pair them, and bids2table drops labels such as `_T2w_seg-manual`.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tachyvox.formats.images import image_extension
from tachyvox.layouts.bids.names import Name, parse
from tachyvox.left_out import OWN_RESULTS, leave_out
from tachyvox.outputs import own_results

SUBJECT_DEPTH = 2  # folders below a subject's: session, datatype
PIPELINE_DEPTH = 3  # folders between derivatives/ and a subject's
NEVER_INPUT = frozenset({"derivatives", "sourcedata"})


@dataclass(frozen=True, eq=False)
class File:
    root: Path  # the folder that holds the subjects: the dataset, or a pipeline
    folder: str  # below the root, such as sub-01/ses-a/anat
    file_name: str
    stem: str
    name: Name

    @property
    def path(self) -> Path:
        return self.root.joinpath(self.folder, self.file_name)

    @property
    def subject(self) -> str:
        return self.folder.partition("/")[0]

    @property
    def is_scan(self) -> bool:
        return self.stem.startswith(f"{self.subject}_") and self.name.is_scan


def dataset_root(path: Path) -> Path:
    """The folder above the subject that `path` is, or lies in. For any other path, the path itself."""
    absolute = Path(os.path.normpath(path.absolute()))  # not resolved: DataLad's files are links into .git
    nearby = [absolute, *absolute.parents][: SUBJECT_DEPTH + 2]
    if path.is_dir() and any(folder.is_dir() for folder in path.glob("sub-*")):
        return path
    subject = next((folder for folder in nearby if folder.name.startswith("sub-") and folder.is_dir()), None)
    return subject.parent if subject else path


def raw_files(path: Path) -> Iterator[File]:
    """The images in the subjects' folders, at or below `path`."""
    root = dataset_root(path)
    if root == path:
        for subject in _entries(root)[0] if root.is_dir() else []:
            if subject.startswith("sub-"):
                yield from walk(root, subject)
        return
    below = Path(os.path.relpath(path, root))
    if path.is_dir():
        yield from walk(root, below.as_posix())
    elif file := _file(root, below.parent.as_posix(), below.name):
        yield file


def derived_files(folder: Path, depth: int = PIPELINE_DEPTH) -> Iterator[File]:
    """The images of every pipeline below a derivatives/ folder."""
    is_result = own_results(folder)
    for name in _entries(folder)[0] if folder.is_dir() else []:
        if name.startswith("sub-"):
            for file in walk(folder, name):
                if is_result(f"{file.folder}/{file.file_name}"):
                    leave_out({str(folder): OWN_RESULTS})
                else:
                    yield file
        elif depth and name != "sourcedata":
            yield from derived_files(folder / name, depth - 1)


def walk(root: Path, folder: str) -> Iterator[File]:
    folders, files = _entries(f"{root}/{folder}")
    yield from filter(None, (_file(root, folder, name) for name in files))
    if folder.count("/") < SUBJECT_DEPTH:
        for name in folders:
            if name not in NEVER_INPUT:
                yield from walk(root, f"{folder}/{name}")


def _entries(folder: Path | str) -> tuple[list[str], list[str]]:
    """The names of the visible folders and files."""
    with os.scandir(folder) as scan:
        entries = sorted((entry.name, entry.is_dir()) for entry in scan if not entry.name.startswith("."))
    return [name for name, is_dir in entries if is_dir], [name for name, is_dir in entries if not is_dir]


def _file(root: Path, folder: str, file_name: str) -> File | None:
    extension = image_extension(file_name)
    if not extension:
        return None
    stem = file_name[: -len(extension)].removesuffix(".ome")
    return File(root, folder, file_name, stem, parse(stem))
