"""ISIC's downloads and DeepHealth's dataset files."""

import pytest

from layout_files import CLASSIFYING, PREDICTING, TRAINING, column, make, masks
from tachyvox.case import Query
from tachyvox.errors import UserError
from tachyvox.layouts import find_cases


def download(root, folder, names="", **texts):
    (root / folder).mkdir(parents=True, exist_ok=True)
    return make(root / folder, names, **texts)


def test_isic_2017(tmp_path, caplog):
    for number, name in enumerate(["Training", "Validation", "Test_v2"]):
        image, data = f"ISIC_{number}", f"ISIC-2017_{name}_Data"
        facts = {f"{data}_metadata_csv": f"image_id,age_approximate,sex / {image},55,female"}
        download(tmp_path, f"{data}/{data}", f"{image}.jpg {image}_superpixels", **facts)
        download(tmp_path, f"ISIC-2017_{name}_Part1_GroundTruth", f"{image}_segmentation")
        table = f"image_id,melanoma,seborrheic_keratosis / {image},{float(number == 0)},{float(number == 1)}"
        make(tmp_path, "", **{f"ISIC-2017_{name}_Part3_GroundTruth_csv": table})
    assert masks(tmp_path) == {f"ISIC_{n}": f"ISIC_{n}_segmentation.png" for n in range(3)}
    for query in (TRAINING, CLASSIFYING):
        assert list(column(tmp_path, "set", query).values()) == ["train", "validation", "test"]
        assert list(column(tmp_path, "class", query).values()) == ["melanoma", "seborrheic_keratosis", "other"]
        assert set(column(tmp_path, "sex", query).values()) == {"female"}
    assert not caplog.text
    assert list(column(tmp_path, query=PREDICTING)) == ["ISIC_0", "ISIC_1", "ISIC_2"]
    assert list(column(tmp_path / "ISIC-2017_Test_v2_Data", query=PREDICTING)) == ["ISIC_2"]
    assert column(tmp_path / "ISIC-2017_Training_Part3_GroundTruth.csv") == {"ISIC_0": "melanoma"}
    with pytest.raises(UserError, match="give the folder that holds both"):
        find_cases([tmp_path / "ISIC-2017_Training_Data"], TRAINING)


def test_isic_2016_has_tables_without_a_header(tmp_path):
    download(tmp_path, "ISBI2016_ISIC_Part3_Training_Data", "ISIC_0.jpg ISIC_1.jpg")
    download(tmp_path, "ISBI2016_ISIC_Part3B_Training_Data", "ISIC_0.jpg ISIC_0_Segmentation")
    download(tmp_path, "ISBI2016_ISIC_Part3_Test_Data", "ISIC_2.jpg ISIC_3.jpg")
    make(
        tmp_path,
        "",
        ISBI2016_ISIC_Part3_Training_GroundTruth_csv="ISIC_0,benign / ISIC_1,malignant",
        ISBI2016_ISIC_Part3_Test_GroundTruth_csv="ISIC_2,1.0 / ISIC_3,0.0",
    )
    assert masks(tmp_path) == {"ISIC_0": "ISIC_0_Segmentation.png"}
    assert list(column(tmp_path, query=CLASSIFYING).values()) == ["benign", "malignant", "malignant", "benign"]


def test_isic_2018_and_2019(tmp_path):
    download(tmp_path, "ISIC2018_Task1-2_Training_Input", "ISIC_0.jpg LICENSE.txt ATTRIBUTION.txt")
    download(tmp_path, "ISIC2018_Task1_Training_GroundTruth", "ISIC_0_segmentation LICENSE.txt")
    download(tmp_path, "ISIC2018_Task2_Training_GroundTruth_v3", "ISIC_0_attribute_streaks")
    download(tmp_path, "ISIC_2019_Training_Input", "ISIC_1_downsampled.jpg ISIC_2.jpg")
    table = "image,MEL,NV,UNK,score_weight,validation_weight / ISIC_1_downsampled,1,0,0,1,0 / ISIC_2,0,1,0,1,1"
    download(tmp_path, "ISIC_2019_Training_GroundTruth", ISIC_2019_Training_GroundTruth_csv=table)
    make(tmp_path, "", ISIC_2019_Training_Metadata_csv="image,lesion_id / ISIC_1_downsampled,L1 / ISIC_2,L1")
    assert masks(tmp_path) == {"ISIC_0": "ISIC_0_segmentation.png"}
    found = find_cases([tmp_path], CLASSIFYING)
    assert found.info.classes == ("MEL", "NV")
    assert [(case.name, case.subject) for case in found.cases] == [("ISIC_1_downsampled", "L1"), ("ISIC_2", "L1")]
    assert list(column(tmp_path, query=PREDICTING)) == ["ISIC_0", "ISIC_1_downsampled", "ISIC_2"]


CLASSES = """
classes: [x, y, 9]
features: [Patient, age]
images:
  - {location: images/a.png, label: 1, values: [p1, 30, surplus]}
  - {location: [images/b.png, images/b2.png], label: [9, x], values: {age: 41, 0: p2}}
  - {location: images/c.png, label: [], values: [p3]}
  - images/d.png
  - {location: images/gone.png, label: x}
split: {training: [0, 3], validation: [1], test: [2]}
"""


def test_deephealth_classes(tmp_path, caplog):
    make(tmp_path, "images/a images/b images/b2 images/c images/d", set_yml=CLASSES, other_yaml="images: elsewhere")
    for root in (tmp_path, tmp_path / "set.yml"):
        found = find_cases([root], TRAINING)
        assert (found.task, found.info.classes, found.info.multi_label) == (
            "classification",
            ("x", "y", "9"),
            True,
        )
        assert [(c.name, c.subject, len(c.images), c.classes, c.columns) for c in found.cases] == [
            ("a", "p1", 1, ("y",), {"patient": "p1", "age": "30", "set": "train", "class": "y"}),
            ("b", "p2", 2, ("9", "x"), {"patient": "p2", "age": "41", "set": "validation", "class": "9+x"}),
            ("c", "p3", 1, (), {"patient": "p3", "set": "test", "class": "none"}),
        ]
        assert list(column(root, query=PREDICTING)) == ["a", "b", "c", "d"]
    assert "d.png: no label" in caplog.text and "gone.png: listed, but absent" in caplog.text


@pytest.mark.parametrize(("labels", "expected"), [("012", "123"), ("123", "123")])
def test_deephealth_numbers_are_indices_where_they_can_be(tmp_path, labels, expected):
    entries = ", ".join(f"{{location: {name}.png, label: {label}}}" for name, label in zip("abc", labels, strict=True))
    make(tmp_path, "a b c", set_yml=f"classes: [1, 2, 3] / images: [{entries}]")
    assert "".join(column(tmp_path).values()) == expected


def test_deephealth_masks_and_names_that_stay_below_the_output(tmp_path):
    make(tmp_path, "far/a one/far/a set/m1 set/m2 set/m3 set/far/a")
    entries = zip(["../far/a.png", tmp_path / "one/far/a.png", "x/../far/a.png"], ["m1", "m2", "m3"], strict=True)
    text = "images:\n" + "".join(f"- {{location: {image}, label: {mask}.png}}\n" for image, mask in entries)
    root = make(
        tmp_path / "set", "", masks_yml=text, classes_yml="classes: [x] / images: [{location: m1.png, label: x}]"
    )
    assert masks(root) == {"far/a": "m1.png", "one/far/a": "m2.png", "far/a_png": "m3.png"}
    assert set(column(root, query=Query(False, task="segmentation"))) == set(masks(root))
    assert column(root, query=CLASSIFYING) == {"m1": "x"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("images: [a.png", "line 1|line 2"),
        ("images: []", "expected a list under 'images'"),
        ("images: [{locaton: a.png}]", "Did you mean 'location'"),
        ("images: [a.png] / split: {training: [1]}", "numbered from 0 to 0"),
        ("images: [a.png] / split: {traning: [0]}", "not 'traning'"),
        ("images: [a.png]", "no usable case"),
        ("images: [[a.png, gone.png]]", "plane gone.png"),
        ("classes: [x] / images: [{location: a.png, label: 1}]", "label '1' of a.png"),
        ("classes: [x, x] / images: [a.png]", "declared twice"),
        (
            "classes: [x, y] / images: [{location: a.png, label: x}, {location: a.png, label: y}]",
            "twice, with different",
        ),
        ("classes: [x] / images: [{location: a.png, label: x}, {location: a.png, label: a.png}]", "one kind"),
    ],
)
def test_bad_deephealth_files_are_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        find_cases([make(tmp_path, "a", set_yml=text)], TRAINING)
