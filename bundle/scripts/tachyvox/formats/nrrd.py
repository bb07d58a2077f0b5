"""NRRD, with its voxels attached (.nrrd) or in a file beside it (.nhdr), and 3D Slicer's segmentations."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tachyvox.case import Source
from tachyvox.formats import itk_files
from tachyvox.formats.detached import data_file, header_bytes
from tachyvox.formats.volume import Volume, mm_per


class Segment(NamedTuple):
    name: str
    layer: int
    stored: int  # its value in that layer
    value: int  # in the one map


def read(source: Source) -> Volume:
    volume, header = itk_files.read("Nrrd", source.path), _header(source.path).lower()
    scale = [*(mm_per(unit) or 1 for unit in _units(source.path)), 1, 1, 1][:3]  # ITK takes each for a millimetre
    placed = bool(re.search(rb"^space ?directions:", header, re.MULTILINE))
    sized = placed or bool(re.search(rb"^spacings:", header, re.MULTILINE))
    return replace(volume, affine=np.diag([*scale, 1]) @ volume.affine, placed=placed, sized=sized)


def read_labels(source: Source) -> Volume:
    """Slicer keeps segments that may overlap in layers. They become one map, the smaller segment on top."""
    volume, segments = read(source), _segments(source.path)
    if len(volume.voxels) == 1 or not segments:
        return volume
    labels, covered = np.zeros_like(volume.voxels[0], np.min_scalar_type(max(one.value for one in segments))), 0
    for one in sorted(segments, key=lambda one: -np.count_nonzero(volume.voxels[one.layer] == one.stored)):
        inside = volume.voxels[one.layer] == one.stored
        covered += int(np.count_nonzero(labels[inside]))
        labels[inside] = one.value
    notes = (f"{source.path}: its segments overlap in {covered} voxels, which go to the smaller one.",)
    return replace(volume, voxels=labels[None], notes=notes if covered else ())


def segment_names(path: Path) -> dict[int, str]:
    """Returns the name of each value that `read_labels` gives."""
    return {one.value: one.name for one in _segments(path) if one.name}


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    """In the input's own unit, so that it overlays whether or not a viewer converts units."""
    units = _units(like.path)
    line = "space units:" + "".join(f' "{unit}"' for unit in units) if set(map(mm_per, units)) - {1, None} else ""
    itk_files.write("Nrrd", path, voxels, like.path, lambda written: _add_field(written, line))


def data_files(path: Path) -> tuple[Path, ...]:
    field = re.search(rb"^data ?file: (.+)", _header(path), re.MULTILINE | re.IGNORECASE)
    return (data_file(path, field[1]),) if field else ()


def _header(path: Path) -> bytes:
    return re.split(rb"\n\r?\n", header_bytes(path), maxsplit=1)[0]


def _units(path: Path) -> list[str]:
    field = re.search(r"^(?:space ?)?units: (.+)", _header(path).decode(errors="replace"), re.MULTILINE | re.IGNORECASE)
    return re.findall(r'"([^"]*)"', field[1].replace('""', ""))[:3] if field else []


def _segments(path: Path) -> list[Segment]:
    """Before Slicer 4.11 each had a layer of its own, and the value 1."""
    fields = {
        (int(number), key): value
        for number, key, value in re.findall(rb"^Segment(\d+)_(\w+):=(.*)", _header(path), re.MULTILINE)
    }
    numbers = sorted({number for number, _ in fields})
    stored = [int(fields.get((n, b"LabelValue"), 1)) for n in numbers]
    values = stored if len(set(stored)) == len(stored) else range(1, len(stored) + 1)  # each layer counts from 1
    return [
        Segment(fields.get((n, b"Name"), b"").decode(errors="replace").strip(), int(fields.get((n, b"Layer"), n)), *own)
        for n, *own in zip(numbers, stored, values, strict=True)
    ]


def _add_field(path: Path, line: str) -> None:
    if line:
        path.write_bytes(path.read_bytes().replace(b"\nkinds:", f"\n{line}\nkinds:".encode(), 1))
