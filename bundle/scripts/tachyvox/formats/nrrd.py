"""NRRD, with its voxels attached (.nrrd) or in a file beside it (.nhdr)."""

import re
from pathlib import Path

import numpy as np

from tachyvox.case import Source
from tachyvox.formats import itk_files
from tachyvox.formats.detached import data_file, header_bytes
from tachyvox.formats.volume import Volume


def read(source: Source) -> Volume:
    return itk_files.read("Nrrd", source.path)


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    itk_files.write("Nrrd", path, voxels, like.path)


def data_files(path: Path) -> tuple[Path, ...]:
    header = re.split(rb"\n\r?\n", header_bytes(path), maxsplit=1)[0]
    field = re.search(rb"^data ?file: (.+)", header, re.MULTILINE | re.IGNORECASE)
    return (data_file(path, field[1]),) if field else ()
