"""Layouts read names only, so the images here are empty files."""

import json

import pytest

from dicom_series import save_series
from tachyvox.case import DatasetInfo, Query
from tachyvox.errors import UserError
from tachyvox.layouts import find_cases

TRAINING = Query(labelled=True)


def make(root, description=None, **folders):
    root.mkdir(parents=True, exist_ok=True)
    for folder, names in folders.items():
        for name in names.split():
            path = root / folder / (name if "." in name else f"{name}.nii.gz")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    if description is not None:
        (root / "dataset.json").write_text(json.dumps(description))
    return root


def files(root, query=TRAINING):
    """Case name -> its images' names, then its label's."""
    return {
        case.name: " ".join(s.path.name.removesuffix(".nii.gz") for s in case.images + sum(case.labels, ()))
        for case in find_cases([root], query).cases
    }


def test_decathlon(tmp_path, caplog):
    description = {
        "modality": {"1": "ADC", "0": "T2"},
        "labels": {"2": "tz", "0": "background", "1": "pz"},
        "training": [{"image": f"./imagesTr/{n}.nii.gz", "label": f"./labelsTr/{n}.nii.gz"} for n in "abc"],
    }
    make(tmp_path, description, imagesTr="b a d ._a.nii.gz _a", labelsTr="a b d", imagesTs="t a")
    found = find_cases([tmp_path], TRAINING)
    assert (found.layout, found.task) == ("decathlon", "segmentation")
    assert found.info == DatasetInfo(("T2", "ADC"), {"pz": (1,), "tz": (2,)})
    assert list(found.info.labels) == ["pz", "tz"]
    assert [case.name for case in found.cases] == ["a", "b"]
    assert len(caplog.records) == 1 and "c.nii.gz: listed" in caplog.text and "d.nii.gz: not in" in caplog.text
    assert files(tmp_path, Query(False)) == {"a": "a", "b": "b", "d": "d", "imagesTs/a": "a", "t": "t"}


def test_nnunet_channels_regions_and_ignore(tmp_path):
    description = {
        "channel_names": {"0": "CT", "1": "PET"},
        "labels": {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3},
        "regions_class_order": [1, 2],
    }
    make(tmp_path, description, imagesTr="c_0007_0001 c_0007_0000", labelsTr="c_0007")
    assert files(tmp_path) == {"c_0007": "c_0007_0000 c_0007_0001 c_0007"}
    info = find_cases([tmp_path], TRAINING).info
    assert info == DatasetInfo(("CT", "PET"), {"whole": (1, 2), "core": (2,)}, (1, 2), 3)


def test_lists_of_cases(tmp_path):
    listed = {"dataset": {"one": {"images": ["x/t2.nii.gz", "x/t1.nii.gz"], "label": "x/gt.nii.gz"}}}
    assert files(make(tmp_path / "v2", listed, x="t1 t2 gt")) == {"one": "t2 t1 gt"}
    assert files(tmp_path / "v2", Query(False)) == {"one": "t2 t1"}
    with pytest.raises(UserError, match=r"missing:\n.*t1.nii.gz"):
        files(make(tmp_path / "short", listed, x="t2 gt"))
    without_numbers = {"training": [{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz"}]}
    assert files(make(tmp_path / "v1", without_numbers, imagesTr="a_0000", labelsTr="a")) == {"a": "a_0000 a"}


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ([], "expected an object"),
        ({"labels": {"a": [1, 2]}}, "regions_class_order"),
        ({"labels": {"core": 2, "whole": [1, 2]}, "regions_class_order": [1, 2]}, "larger one first"),
        ({"labels": {"a": 1, "ignore": 1}}, "'ignore'"),
        ({"labels": {"a": 1, "b": 1}}, "same value"),
        ({"labels": {"background": 1}}, "must be 0"),
        ({"labels": {"a": 0.5}}, "whole number"),
        ({"channel_names": {"1": "CT"}}, "from 0"),
        ({"training": ["a.nii.gz"]}, "needs paths"),
        ({"dataset": {"../a": {"images": ["a.nii.gz"]}}}, "case name"),
        ({"channel_names": {"0": "T1", "1": "T2"}}, "a_0001 is missing"),
    ],
)
def test_bad_descriptions_are_refused(tmp_path, description, message):
    with pytest.raises(UserError, match=message):
        files(make(tmp_path, description, imagesTr="a_0000", labelsTr="a"))


@pytest.mark.parametrize(
    ("images", "labels", "expected"),
    [
        ("c_0000 c_0001", "c_0000 c_0001", {"c_0000": "c_0000 c_0000", "c_0001": "c_0001 c_0001"}),
        ("c_0000 c_0001", "c_0001_seg c_0002_seg", {"c_0001": "c_0001 c_0001_seg"}),
        ("c_0000 c_0001", "c_seg", {"c": "c_0000 c_0001 c_seg"}),
        ("c_1 c_2", "c_10 c_1_2 c_1_2_seg c_2", {"c_2": "c_2 c_2"}),
        ("c_1 c_1_b", "c_1_b_seg", {"c_1_b": "c_1_b c_1_b_seg"}),
        ("c_1 c_2", "c_1_later c_2", {"c_2": "c_2 c_2"}),
        ("a b", "a_liver b_liver", {"a": "a a_liver", "b": "b b_liver"}),
        ("x/a y/a", "x/a y/a-mask", {"x/a": "a a", "y/a": "a a-mask"}),
        ("é.1.JPG", "é.1_Segmentation.png", {"é.1": "é.1.JPG é.1_Segmentation.png"}),
    ],
)
@pytest.mark.parametrize("folders", [("Images", "MASKS"), ("imagesTs", "labelsTs")])
def test_pairing(tmp_path, folders, images, labels, expected):
    assert files(make(tmp_path, **dict(zip(folders, (images, labels), strict=True)))) == expected


def test_unpaired_files_share_one_warning(tmp_path, caplog):
    assert list(files(make(tmp_path, images="a b Thumbs.db", labels="a c"))) == ["a"]
    assert len(caplog.records) == 1 and "b.nii.gz: no label" in caplog.text and "c.nii.gz: no image" in caplog.text


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ({}, "is empty. Looked for:\n.*imagesTr"),
        ({"scans": "a"}, "not a labelled dataset"),
        ({"images": "a"}, "no label files"),
        ({"imagesTr": "a"}, "labelsTr"),
        ({"images": "a", "labels": "b"}, "no usable case"),
        ({"images": "a", "labels": "a_liver a_tumour"}, "a: a_liver, a_tumour"),
        ({"images": "a", "labels": "a", "masks": "a"}, "both labels/ and masks/"),
        ({"images": "a_0000 a_0001 b_0001", "labels": "a b"}, "b_0000 is missing"),
        ({"images": "a_0000 a_0001", "labels": "a a_0001"}, "label of their own"),
    ],
)
def test_unusable_folders_are_refused(tmp_path, folders, message):
    with pytest.raises(UserError, match=message):
        files(make(tmp_path, **folders))


@pytest.mark.parametrize(
    ("channels", "images", "expected"),
    [
        (1, "a_0000 b_0000", {"a": "a_0000", "b": "b_0000"}),
        (1, "a_0000 a_0001", {"a_0000": "a_0000", "a_0001": "a_0001"}),
        (1, "a_0000 b", {"a_0000": "a_0000", "b": "b"}),
        (2, "a_0000 a_0001 b_0001 whole", {"a": "a_0000 a_0001", "b": "b_0001", "whole": "whole"}),
        (2, "a_0000 a_0002", {"a_0000": "a_0000", "a_0002": "a_0002"}),
        (3, "i_0001.jpg i_0002.jpg", {"i_0001": "i_0001.jpg", "i_0002": "i_0002.jpg"}),
        (3, "rgb_0000.png", {"rgb": "rgb_0000.png"}),
        (2, "a_0000.png a_0001.png b_0001.png", {"a": "a_0000.png a_0001.png", "b": "b_0000.png b_0001.png"}),
    ],
)
def test_channels_in_inference(tmp_path, channels, images, expected):
    assert files(make(tmp_path, scans=images) / "scans", Query(False, channels=channels)) == expected


def test_inference_takes_images_only(tmp_path):
    make(tmp_path / "paired", images="a b", masks="a")
    assert files(tmp_path / "paired", Query(False)) == {"a": "a", "b": "b"}
    assert files(tmp_path / "paired/images/b.nii.gz", Query(False)) == {"b": "b"}
    assert files(make(tmp_path / "any", x="a derivatives/b", images="c"), Query(False)) == {"images/c": "c", "x/a": "a"}
    with pytest.raises(UserError, match="does not exist"):
        files(tmp_path / "absent", Query(False))
    with pytest.raises(UserError, match="no images"):
        files(make(tmp_path / "empty"), Query(False))


def test_several_roots(tmp_path):
    first = make(tmp_path / "x/data", {"labels": {"liver": 1}, "modality": {"0": "CT"}}, imagesTr="a", labelsTr="a")
    second = make(tmp_path / "y/data", images="a", labels="a")
    found = find_cases([second, first, first], TRAINING)
    assert [(case.name, case.subject) for case in found.cases] == [("x/data/a",) * 2, ("y/data/a",) * 2]
    assert found.info == DatasetInfo(labels={"liver": (1,)})
    third = make(tmp_path / "z", {"labels": {"spleen": 1}}, images="b", labels="b")
    assert [case.name for case in find_cases([third, second], TRAINING).cases] == ["a", "b"]
    assert find_cases([first, third], TRAINING).info.labels == {"liver": (1,), "spleen": (2,)}
    fourth = make(tmp_path / "w", {"labels": {"label 1": 1}}, images="c", labels="c")
    with pytest.raises(UserError, match="different labels"):
        find_cases([first, fourth], TRAINING)


def test_dicom_series_are_paired_with_label_files(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("one", "two"):
        save_series(tmp_path / "images" / name)
    assert files(make(tmp_path, labels="one two_seg")) == {"one": "one one", "two": "two two_seg"}
    assert [len(case.images[0].series) for case in find_cases([tmp_path], TRAINING).cases] == [5, 5]
