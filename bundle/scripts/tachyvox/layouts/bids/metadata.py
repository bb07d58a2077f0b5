"""What a BIDS dataset says about its files: sidecars, by the inheritance principle, and tables."""

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tachyvox.errors import UserError, listing
from tachyvox.formats.documents import read_json
from tachyvox.formats.refusal import reading
from tachyvox.formats.tables import read_rows
from tachyvox.formats.volume import mm_per
from tachyvox.layouts.bids.tree import File
from tachyvox.layouts.dataset_json import foreground_names, label_value

PIXEL_SIZE_EXAMPLE = '{"PixelSize": [0.1, 0.1], "PixelSizeUnits": "um"}'

Table = dict[tuple[str, ...], dict[str, str]]  # a row by its ids


class Metadata:
    """Lists each folder and reads each table once."""

    def __init__(self) -> None:
        self._sidecars: dict[str, list[str]] = {}
        self._tables: dict[str, Table | None] = {}
        self.absent_rows: set[str] = set()  # rows that were looked for in tables that exist

    def pixel_size_mm(self, file: File) -> tuple[float, float] | None:
        """(width, height), or None when the sidecars do not give both a valid size and its unit."""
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
        """The names that the labels' dseg.tsv files give. Tables may each name a part, but must not disagree."""
        names: dict[int, tuple[str, Path]] = {}
        for path in sorted({path for label in labels for path in self._applicable(label, ".tsv")[-1:]}):
            for value, name in _named_values(path):
                other_name, other_path = names.setdefault(value, (name, path))
                if name != other_name:
                    raise UserError(f"Label {value} is '{other_name}' in {other_path}, but '{name}' in {path}.")
        return foreground_names((name, value) for value, (name, _) in names.items())

    def columns(self, image: File) -> dict[str, str]:
        """The image's rows in participants.tsv, sessions.tsv and samples.tsv, and the parts of its name."""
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
        """Sidecars at or above the file with its suffix and no entity that it lacks; the most specific is last."""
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
    """`ids` gives the columns that identify a row, each with an example of its prefix, which tables may omit."""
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
