"""Slices are drawn as radiologists read them, however a file stores them."""

import base64
import io
import re

import nibabel as nib
import numpy as np
import pytest
from nibabel.orientations import axcodes2ornt, ornt_transform
from PIL import Image, ImageColor

from commands import evaluate, run
from phantoms import save
from tachyvox.report.page import ORANGE
from tachyvox.report.pictures import picture_panel, scan_panels

ORIENTATIONS = ["RAS", "LPS", "LAS", "PIR", "SLA"]
# From the left and from the top, in the axial, coronal and sagittal plane.
MARKER = [(0.8, 0.3), (0.8, 0.25), (0.3, 0.25)]


def write_marked(root, orientation, cases=1):
    """A bright, labelled block on the patient's left, in front and on top."""
    labels = np.zeros((30, 40, 16), np.uint8)
    labels[3:9, 24:32, 10:14] = 1
    turn = ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(orientation))
    for case in range(cases):
        image = 100.0 * labels + np.random.default_rng(case).uniform(1, 2, labels.shape)
        for folder, array in (("images", image), ("labels", labels)):
            stored = nib.Nifti1Image(array, np.diag([1.0, 1, 2, 1])).as_reoriented(turn)
            assert "".join(nib.aff2axcodes(stored.affine)) == orientation
            save(root / folder / f"case_{case}.nii.gz", np.asarray(stored.dataobj), stored.affine)
    return root


def centre(mask):
    return ((np.argwhere(mask).mean(axis=0) + 0.5) / mask.shape)[::-1]


def assert_marker_in_place(page):
    views = re.findall(r'<img src="data:image/jpeg;base64,(.*?)".*?>(.*?)</div>', page.read_text(), re.DOTALL)[:3]
    assert ["".join(re.findall("<i>(.)</i>", letters)) for _, letters in views] == ["RLAP", "RLSI", "APSI"]
    for (encoded, _), place in zip(views, MARKER, strict=True):
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))), int)
        assert centre(pixels.min(axis=2) > 200) == pytest.approx(place, abs=0.03)
        outline = np.abs(pixels - ImageColor.getrgb(ORANGE)).max(axis=2) < 40
        assert centre(outline) == pytest.approx(place, abs=0.03)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_an_evaluation_draws_the_patients_left_on_the_right(tmp_path, orientation):
    data = write_marked(tmp_path / "data", orientation)
    evaluate(data, tmp_path / "scores", predictions=data / "labels")
    assert_marker_in_place(tmp_path / "scores" / "report.html")


@pytest.mark.parametrize(
    ("orientation", "settings"), [("LPS", {}), ("PIR", {}), ("SLA", {"spatial_dims": 2, "slice_axis": 1})]
)
def test_prepared_scans_are_drawn_the_same_way(tmp_path, orientation, settings):
    run("check", write_marked(tmp_path / "data", orientation, 2), output_dir=tmp_path / "out", device="cpu", **settings)
    assert_marker_in_place(tmp_path / "out" / "labels.html")


def test_a_picture_is_not_turned():
    image = np.arange(3 * 4 * 6, dtype=np.uint8).reshape(3, 4, 6)
    for panel in (picture_panel(image), *scan_panels(image[..., None], (1, 1, 1), picture=True)):
        assert np.array_equal(panel.pixels, image) and not panel.edges
