"""Which scores an evaluation's report begins with."""

import json

import numpy as np
import pytest
from PIL import Image

from commands import evaluate
from phantoms import write_dataset
from tachyvox.phantom import write_pictures

USUAL, RATES = ["dice", "hd95", "surface_dice"], ["lesion_detection_rate", "lesion_false_discovery_rate"]


def scattered(labels):
    specks = np.zeros_like(labels)
    specks[2::6, 2::6, 8] = 1
    return specks


@pytest.mark.parametrize(
    ("names", "relabel", "headline"),
    [
        (None, np.copy, USUAL),
        (["liver", "spleen"], np.copy, USUAL),
        (["liver", "Liver_Tumour"], np.copy, USUAL + RATES),
        (None, scattered, USUAL + RATES),
        (["ribs"], scattered, USUAL),
    ],
)
def test_lesions_are_known_by_their_name_or_their_number(names, relabel, headline, tmp_path):
    data = write_dataset(tmp_path / "data", 2, relabel=relabel)
    if names:
        labels = {"background": 0, **{name: value for value, name in enumerate(names, 1)}}
        (data / "dataset.json").write_text(json.dumps({"labels": labels}))
    summary = evaluate(data, tmp_path / "scores", predictions=data / "labels", tolerance_mm=2)
    assert summary["headline"] == headline
    assert "Surface Dice (2 mm)" in (tmp_path / "scores" / "report.html").read_text()


@pytest.mark.parametrize(("mode", "headline"), [("RGB", [*USUAL, "thresholded_jaccard"]), ("L", USUAL)])
def test_only_photographs_get_isics_score(mode, headline, tmp_path):
    write_pictures(data := tmp_path / "data", range(2))
    for path in (data / "images").iterdir():
        Image.open(path).convert(mode).save(path)
    assert evaluate(data, tmp_path / "scores", predictions=data / "masks")["headline"] == headline
