"""Past a stated limit a file is refused at once, and without the memory that it asks for."""

import gzip
import resource
import time
from contextlib import contextmanager

import h5py
import nibabel as nib
import numpy as np
import psutil
import pytest

import dicom_series as dicom
import volume_files as volumes
from picture_files import MASK, png, saved
from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats import fastmri
from tachyvox.formats.documents import read_json, read_yaml
from tachyvox.formats.images import read_image
from tachyvox.formats.tables import read_rows
from tachyvox.records import convert
from yaml_aliases import DOUBLING

HUGE = (30000, 30000, 30)
ROOM_MB = 300


@contextmanager
def refused_cheaply(cause="limit"):
    limits, started = resource.getrlimit(resource.RLIMIT_AS), time.process_time()
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + ROOM_MB * 2**20, limits[1]))
    try:
        with pytest.raises(UserError, match=f": .*{cause}"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert time.process_time() - started < 2


def huge_header(kind):
    header = kind()
    header.set_data_shape(HUGE)
    return header.binaryblock.ljust(600, b"\0")


def patched(path, at, content):
    original = saved(MASK, path).path.read_bytes()
    path.write_bytes(original[:at] + content + original[at + len(content) :])


def huge_jpeg(path):
    start = saved(MASK, path).path.read_bytes().index(b"\xff\xc0")
    patched(path, start + 5, b"\xf0\0\xf0\0")


def huge_pair(path):
    path.write_bytes(huge_header(nib.AnalyzeHeader))
    path.with_suffix(".img").write_bytes(b"voxels")


IMAGES = {
    "a.nii.gz": lambda path: path.write_bytes(gzip.compress(huge_header(nib.Nifti1Header))),
    "a.nii": lambda path: path.write_bytes(huge_header(nib.Nifti2Header)),
    "a.mgh": lambda path: path.write_bytes(huge_header(nib.freesurfer.mghformat.MGHHeader)),
    "a.hdr": huge_pair,
    "a.nrrd": lambda path: path.write_text(volumes.NRRD.replace("9 10 11", "30000 30000 30") + "\nxx"),
    "a.mha": lambda path: path.write_text(
        volumes.META.format(compressed=False).replace("9 10 11", "30000 30000 30") + "ElementDataFile = LOCAL\nxx"
    ),
    "picture.dcm": lambda path: dicom.save(path, dicom.STORED[0], Rows=65535, Columns=65535),
    "frames.dcm": lambda path: dicom.save(path, dicom.STORED, NumberOfFrames=10**9),
    "a.png": lambda path: png(path, MASK, 0, size=(10**6, 10**6)),
    "a.jpg": huge_jpeg,
    "a.gif": lambda path: patched(path, 6, b"\xff" * 4),
    "a.bmp": lambda path: patched(path, 18, b"\0\0\1\0" * 2),
    "a.pgm": lambda path: path.write_text("P5 99999 99999 255 xx"),
    "a.tif": lambda path: saved(MASK, path, description="ImageJ=1.54f\nimages=1000000000\n"),
}


@pytest.mark.parametrize("name", IMAGES)
def test_a_header_that_claims_too_much(tmp_path, name):
    if name in ("a.nrrd", "a.mha"):
        read_image(volumes.save(tmp_path / name))  # ITK's libraries need room of their own
    IMAGES[name](tmp_path / name)
    with refused_cheaply():
        read_image(Source(tmp_path / name))


@pytest.mark.parametrize("shape", [(10**6, 4, 8, 8), (2, 10**3, 10**3, 10**3)])
def test_kspace_that_claims_too_much(tmp_path, shape):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("kspace", shape, np.complex64, chunks=(1, 1, 8, 8))
    with refused_cheaply():
        fastmri.read_header(tmp_path / "a.h5")


TEXTS = {
    "nested JSON": (read_json, lambda: '{"a":' * 10**6),
    "nested YAML": (read_yaml, lambda: "- " * 10**6),
    "aliases": (read_yaml, lambda: DOUBLING),
    "rows": (read_rows, lambda: "a\n" * 21 * 10**6),
    "columns": (read_rows, lambda: ",".join(map(str, range(10**4))) + "\n" + "1,2\n" * 10**4),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_text_that_stands_for_too_much(tmp_path, kind):
    read, text = TEXTS[kind]
    (tmp_path / "a").write_text(text())
    with refused_cheaply():
        read(tmp_path / "a")


@pytest.mark.parametrize("read", [read_json, read_yaml, read_rows])
def test_a_text_file_that_is_too_large(tmp_path, read):
    with (tmp_path / "a").open("wb") as file:
        file.truncate(2**30)
    with refused_cheaply():
        read(tmp_path / "a")


@pytest.mark.parametrize(
    "text",
    ["[" * 10**4, "[&a0 [x], " + ", ".join(f"&a{n + 1} [*a{n}, *a{n}]" for n in range(50)) + "]"],
    ids=["nested", "aliases"],
)
def test_a_setting_that_stands_for_too_much(text):
    with refused_cheaply("must be"):
        convert(text, tuple[str | tuple[str, ...] | None, ...], "file: setting")
