"""NRRD, with its voxels attached (.nrrd) or in a file beside it (.nhdr), and 3D Slicer's segmentations."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from tachyvox.case import Source
from tachyvox.formats import itk_files
from tachyvox.formats.detached import data_file, header_bytes
from tachyvox.formats.units import mm_per
from tachyvox.formats.volume import Volume

logger = logging.getLogger(__name__)


def read(source: Source) -> Volume:
    volume = itk_files.read("Nrrd", source.path)
    scale = [*map(mm_per, _units(source.path)), 1, 1, 1][:3]  # ITK takes every unit for a millimetre
    return replace(volume, affine=np.diag([*scale, 1]) @ volume.affine)


def read_labels(source: Source) -> Volume:
    """Slicer keeps segments that may overlap in layers. They become one map, the later segment on top."""
    volume, segments = read(source), _segments(source.path)
    if len(volume.voxels) == 1 or not segments:
        return volume
    values = [value for _, value in segments]
    if len(set(values)) < len(values):  # each layer counts from 1
        values = list(range(1, len(values) + 1))
    labels, covered = np.zeros_like(volume.voxels[0], np.min_scalar_type(max(values))), 0
    for (layer, stored), value in zip(segments, values, strict=True):
        inside = volume.voxels[layer] == stored
        covered += int(np.count_nonzero(labels[inside]))
        labels[inside] = value
    if covered:
        logger.warning("%s: its segments overlap in %d voxels, which go to the later one.", source.path, covered)
    return replace(volume, voxels=labels[None])


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    """In the input's own unit, so that it overlays whether or not a viewer converts units."""
    units = _units(like.path)
    line = "space units:" + "".join(f' "{unit}"' for unit in units) if set(map(mm_per, units)) - {1} else ""
    itk_files.write("Nrrd", path, voxels, like.path, lambda written: _add_field(written, line))


def data_files(path: Path) -> tuple[Path, ...]:
    field = re.search(rb"^data ?file: (.+)", _header(path), re.MULTILINE | re.IGNORECASE)
    return (data_file(path, field[1]),) if field else ()


def _header(path: Path) -> bytes:
    return re.split(rb"\n\r?\n", header_bytes(path), maxsplit=1)[0]


def _units(path: Path) -> list[str]:
    field = re.search(r"^(?:space ?)?units: (.+)", _header(path).decode(errors="replace"), re.MULTILINE | re.IGNORECASE)
    return re.findall(r'"([^"]*)"', field[1].replace('""', ""))[:3] if field else []


def _segments(path: Path) -> list[tuple[int, int]]:
    """Each one's layer, and its value there. Before Slicer 4.11 each had a layer of its own, and the value 1."""
    fields = {
        (int(number), key): value
        for number, key, value in re.findall(rb"^Segment(\d+)_(\w+):=(.*)", _header(path), re.MULTILINE)
    }
    numbers = sorted({number for number, _ in fields})
    return [(int(fields.get((n, b"Layer"), n)), int(fields.get((n, b"LabelValue"), 1))) for n in numbers]


def _add_field(path: Path, line: str) -> None:
    if line:
        path.write_bytes(path.read_bytes().replace(b"\nkinds:", f"\n{line}\nkinds:".encode(), 1))
