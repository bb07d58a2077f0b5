"""A change to any file of a case is noticed, in every format and layout."""

import os

import numpy as np
import pytest
from PIL import Image

from commands import predict
from dicom_files import save_slices
from kspace_files import write_kspace_file
from tachyvox.case import Case, Query, Source
from tachyvox.data.disk_cache import file_signature
from tachyvox.formats import fastmri
from tachyvox.formats.images import FORMATS
from tachyvox.layouts import LAYOUTS, find_cases

EXTENSIONS = sorted(
    {extension for one in (*FORMATS, fastmri) for extension in getattr(one, "extensions", fastmri.EXTENSIONS)}
)
DETACHED = {".hdr": b"", ".hdr.gz": b"", ".nhdr": b"NRRD0004\ndata file: a.img\n", ".mhd": b"ElementDataFile = a.img\n"}
FILES = {  # by layout
    "decathlon": ["imagesTr/a_0000.png", "imagesTr/a_0001.png", "labelsTr/a.png"],
    "deephealth": ["a.png", "m.png"],
    "isic": ["ISIC-2017_Training_Data/ISIC_1.png", "ISIC-2017_Training_Part1_GroundTruth/ISIC_1_segmentation.png"],
    "folders": ["images/a.png", "labels/a.png"],
    "bids": ["sub-1/anat/sub-1_T1w.nii", "derivatives/labels/sub-1/anat/sub-1_T1w_seg-manual.nii"],
    "fastmri": ["a.h5"],
    "loose": ["a.png", "a_mask.png"],
}


def change(path):
    """Keeps the size and the time, as a copying tool may."""
    status, content = path.stat(), path.read_bytes()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the clock of a file system is coarse
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_in_every_format(tmp_path, extension):
    files = [tmp_path / f"a{extension}", *([tmp_path / "a.img"] if extension in DETACHED else [])]
    for path in files:
        path.write_bytes(DETACHED.get(extension, b"") + b"content")
    case = Case("a", "a", (Source(files[0]),))
    for path in files:
        before = file_signature(case)
        assert file_signature(case) == before
        change(path)
        assert file_signature(case) != before


@pytest.mark.parametrize("layout", [module.__name__.rpartition(".")[2] for module, _ in LAYOUTS])
def test_in_every_layout(tmp_path, layout):
    files = [tmp_path / name for name in FILES[layout]]
    for path in files:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_kspace_file(path, slices=1) if layout == "fastmri" else Image.new("L", (4, 4)).save(path, "PNG")
    if layout == "deephealth":
        (tmp_path / "d.yml").write_text("images:\n- {location: a.png, label: m.png}\n")
    (case,) = find_cases([tmp_path], Query(True)).cases
    for path in files:
        before = file_signature(case)
        change(path)
        assert file_signature(case) != before


def test_in_every_slice_of_a_series(tmp_path):
    (case,) = find_cases([save_slices(tmp_path, np.ones((4, 4, 3)))], Query(False)).cases
    before = file_signature(case)
    change(case.images[0].series[1])
    assert file_signature(case) != before


def test_changed_k_space_is_reconstructed_anew(tmp_path):
    found = []
    for seed in range(2):
        write_kspace_file(tmp_path / "data" / "a.h5", slices=1, seed=seed)
        found.append(
            fastmri.read_reconstruction(predict(tmp_path / "data", tmp_path / "out", model="zero_filled") / "a.h5")
        )
    assert not np.array_equal(*found)
