"""Lists the image files of a BIDS dataset, parses their names, and reads their sidecars and tables.

This walks the tree itself. On 10,000 subjects (benchmarks/bids_index.py) pybids needs over a minute, ancpbids twice
as long to list the files as this layout to pair them, and bids2table drops labels such as `_T2w_seg-manual`.
"""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.formats.images import image_extension
from tachyvox.formats.refusal import reading
from tachyvox.formats.tables import read_rows
from tachyvox.formats.volume import mm_per
from tachyvox.layouts.dataset_json import foreground_names, label_value
from tachyvox.left_out import OWN_RESULTS, leave_out
from tachyvox.outputs import own_results

ENTITY_ORDER = (
    *("sub", "tpl", "ses", "cohort", "sample", "task", "tracksys", "acq", "nuc", "voi", "ce", "trc", "stain", "rec"),
    *("dir", "run", "mod", "echo", "flip", "inv", "mt", "part", "proc", "hemi", "space", "split", "recording"),
    *("chunk", "atlas", "seg", "scale", "res", "den", "label", "desc"),
)
LABEL_SUFFIXES = ("dseg", "mask", "probseg", "seg")
DESC_JOINER = "+"  # the one character that an entity's value may hold besides letters and digits

SUBJECT_DEPTH = 2  # folders below a subject's: session, datatype
PIPELINE_DEPTH = 3  # folders between derivatives/ and a subject's
NEVER_INPUT = frozenset({"derivatives", "sourcedata"})

PIXEL_SIZE_EXAMPLE = '{"PixelSize": [0.1, 0.1], "PixelSizeUnits": "um"}'

Table = dict[tuple[str, ...], dict[str, str]]  # a row by its ids


@dataclass(frozen=True)
class Name:
    """A BIDS file name without its extension: key-value entities, then a suffix, joined by underscores."""

    entities: Mapping[str, str]
    suffix: str  # all that follows the entities: "T2w" for an image, "T2w_seg-manual" for an ivadomed label

    @property
    def is_scan(self) -> bool:
        return self.suffix.isalnum() and self.suffix not in LABEL_SUFFIXES and "label" not in self.entities

    @property
    def derived_desc(self) -> str:
        """The `desc-` that ties a derivative to this image. Without the contrast, T1w and T2w would share a name."""
        return DESC_JOINER.join(filter(None, [self.entities.get("desc"), self.suffix]))


def parse(stem: str) -> Name:
    """Splits a file's stem into its entities and its suffix."""
    words = stem.split("_")
    count = next((index for index, word in enumerate(words) if "-" not in word), len(words))
    entities = {key: value for key, _, value in (word.partition("-") for word in words[:count])}
    return Name(entities, "_".join(words[count:]))


def compose(entities: Mapping[str, str], suffix: str) -> str:
    """Returns a stem with the entities in the standard's order. Unknown ones come before `label-` and `desc-`."""
    unknown = ENTITY_ORDER.index("label") - 0.5
    keys = sorted(entities, key=lambda key: ENTITY_ORDER.index(key) if key in ENTITY_ORDER else unknown)
    return "_".join([*(f"{key}-{entities[key]}" for key in keys), suffix])


@dataclass(frozen=True, eq=False)
class File:
    """An image or a label in a subject's folder."""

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
    """Returns the folder above the subject that `path` is, or lies in. For any other path, the path itself."""
    absolute = Path(os.path.normpath(path.absolute()))  # not resolved: DataLad's files are links into .git
    nearby = [absolute, *absolute.parents][: SUBJECT_DEPTH + 2]
    if path.is_dir() and any(folder.is_dir() for folder in path.glob("sub-*")):
        return path
    subject = next((folder for folder in nearby if folder.name.startswith("sub-") and folder.is_dir()), None)
    return subject.parent if subject else path


def raw_files(path: Path) -> Iterator[File]:
    """Yields the images in the subjects' folders, at or below `path`."""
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
    """Yields the images of every pipeline below a derivatives/ folder."""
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
    """Yields the images in a subject's folder, and in its sessions' and datatypes' folders."""
    folders, files = _entries(f"{root}/{folder}")
    yield from filter(None, (_file(root, folder, name) for name in files))
    if folder.count("/") < SUBJECT_DEPTH:
        for name in folders:
            if name not in NEVER_INPUT:
                yield from walk(root, f"{folder}/{name}")


def _entries(folder: Path | str) -> tuple[list[str], list[str]]:
    """Returns the names of the visible folders and files."""
    with os.scandir(folder) as scan:
        entries = sorted((entry.name, entry.is_dir()) for entry in scan if not entry.name.startswith("."))
    return [name for name, is_dir in entries if is_dir], [name for name, is_dir in entries if not is_dir]


def _file(root: Path, folder: str, file_name: str) -> File | None:
    extension = image_extension(file_name)
    if not extension:
        return None
    stem = file_name[: -len(extension)].removesuffix(".ome")
    return File(root, folder, file_name, stem, parse(stem))


class Metadata:
    """Reads the sidecars and tables that apply to a file. It lists each folder and reads each table once."""

    def __init__(self) -> None:
        self._sidecars: dict[str, list[str]] = {}
        self._tables: dict[str, Table | None] = {}
        self.absent_rows: set[str] = set()  # rows that were looked for in tables that exist

    def pixel_size_mm(self, file: File) -> tuple[float, float] | None:
        """Returns a pixel's (width, height); None unless the sidecars give both a valid size and its unit."""
        merged = self._merged(file)
        with reading(file.path):
            size, unit = merged.get("PixelSize"), mm_per(str(merged.get("PixelSizeUnits")))
        sizes: list[Any] = size[:2] if isinstance(size, list) else [size, size]  # early datasets give one number
        if unit is None or len(sizes) < 2 or not all(type(s) in (int, float) and 0 < s < math.inf for s in sizes):
            return None
        return sizes[0] * unit, sizes[1] * unit

    def required_of_results(self, image: File, is_picture: bool) -> dict[str, Any]:
        """Returns the fields that BIDS requires of a file with the image's entities, as its sidecars give them."""
        name = f"{image.folder}/{image.file_name}"
        own = {"res": ("Resolution", f"That of {name}"), "den": ("Density", f"That of {name}")}
        fields: dict[str, Any] = dict(own[key] for key in own if key in image.name.entities)
        fields |= {"SpatialReference": name} if "space" in image.name.entities else {}
        fields |= dict.fromkeys(("PixelSize", "PixelSizeUnits") if is_picture else ())
        merged = self._merged(image) if fields else {}
        return {field: merged.get(field, usual) for field, usual in fields.items()}

    def _merged(self, file: File) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for path in self._applicable(file, ".json"):
            content = read_json(path)
            if not isinstance(content, dict):
                raise UserError(f"{path} is not a sidecar: expected an object such as {PIXEL_SIZE_EXAMPLE}.")
            merged.update(content)
        return merged

    def label_names(self, labels: Iterable[File]) -> dict[str, tuple[int, ...]]:
        """Returns the names in the labels' dseg.tsv files. Tables may each name a part, but must not disagree."""
        names: dict[int, tuple[str, Path]] = {}
        for path in sorted({path for label in labels for path in self._applicable(label, ".tsv")[-1:]}):
            for value, name in _named_values(path):
                other_name, other_path = names.setdefault(value, (name, path))
                if name != other_name:
                    raise UserError(f"Label {value} is '{other_name}' in {other_path}, but '{name}' in {path}.")
        return foreground_names((name, value) for value, (name, _) in names.items())

    def columns(self, image: File) -> dict[str, str]:
        """Returns the image's rows in participants.tsv, sessions.tsv and samples.tsv, and its name's entities."""
        entities, subject, root = image.name.entities, image.subject, image.root
        columns = self._row(f"{root}/participants.tsv", {"participant_id": subject})
        if "ses" in entities:
            session = {"session_id": f"ses-{entities['ses']}"}
            columns |= self._row(f"{root}/sessions.tsv", {"participant_id": subject, **session})
            columns |= self._row(f"{root}/{subject}/{subject}_sessions.tsv", session)
        if "sample" in entities:
            ids = {"participant_id": subject, "sample_id": f"sample-{entities['sample']}"}
            columns |= self._row(f"{root}/samples.tsv", ids)
        return columns | dict(entities)

    def _row(self, path: str, ids: Mapping[str, str]) -> dict[str, str]:
        if path not in self._tables:
            self._tables[path] = _read_table(Path(path), ids) if os.path.lexists(path) else None
        table, key = self._tables[path], tuple(ids.values())
        if table is not None and key not in table:
            self.absent_rows.add(f"{path}: {' '.join(key)}")
        return {**(table or {}).get(key, {}), **ids}

    def _applicable(self, file: File, extension: str) -> list[Path]:
        """Returns the sidecars at or above the file with its suffix and no other entity; the most specific last."""
        words, folder, found = file.stem.split("_"), str(file.root), []
        for part in ["", *file.folder.split("/")]:
            folder = f"{folder}/{part}"
            if folder not in self._sidecars:
                with os.scandir(folder) as scan:
                    names = [entry.name for entry in scan if entry.name.endswith((".json", ".tsv"))]
                self._sidecars[folder] = sorted(names, key=lambda name: (name.count("_"), name))
            for name in self._sidecars[folder]:
                own = name.removesuffix(extension).split("_")
                if own[-1] == words[-1] and set(own) <= set(words):
                    found.append(Path(folder, name))
        return found


def _read_table(path: Path, ids: Mapping[str, str]) -> Table:
    """Reads a table's rows by their ids. `ids` has an example for each id column, whose prefix tables may omit."""
    prefixes = {column: example.partition("-")[0] + "-" for column, example in ids.items()}
    table: Table = {}
    for row in read_rows(path):
        if absent := [column for column in ids if column not in row]:
            raise UserError(listing(f"{path} needs the column '{absent[0]}' in its first line, which has:", row))
        if not all(row[column] for column in ids):
            raise UserError(f"{path} has a row with no {' or '.join(ids)}. Fill it in, or remove the row.")
        key = tuple(prefix + row[column].removeprefix(prefix) for column, prefix in prefixes.items())
        if table.setdefault(key, row) != row:
            raise UserError(f"{path} has different rows for {' '.join(key)}. Keep one.")
    return table


def _named_values(path: Path) -> list[tuple[int, str]]:
    try:
        return [(label_value(row["index"]), row["name"]) for row in read_rows(path)]
    except KeyError as error:
        raise UserError(f"{path} needs the columns 'index' and 'name'.") from error
    except ValueError as error:
        raise UserError(f"{path}: {error}.") from error
