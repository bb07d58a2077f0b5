"""Named structures become classes: from Slicer's files, a mask each, or the dataset.json of several datasets."""

import json
import logging
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from clinic_files import assert_same, box, read_masks, save_slicer
from commands import evaluate, run
from layout_files import make
from phantoms import save
from tachyvox.case import DatasetInfo, Query
from tachyvox.errors import UserError
from tachyvox.layouts import find_cases
from tachyvox.layouts.names import ClassIndex, grouped
from tachyvox.meanings import near_misses
from tachyvox.scans.reading import read_scan

SHAPE = (14, 12, 6)
IMAGE = np.random.default_rng(0).integers(0, 99, SHAPE).astype(np.int16)
LIVER, TUMOUR, SPLEEN = box(SHAPE, 2, 8, range(1, 5)), box(SHAPE, 6, 9, [2]), box(SHAPE, 10, 12, [3, 4])
NOTHING = np.zeros(SHAPE, bool)


def save_cases(root, cases, image="{}/ct", mask="{}/segmentations/{}"):
    for case, masks in cases.items():
        save(root / f"{image.format(case)}.nii.gz", IMAGE)
        for name, voxels in masks.items():
            save(root / f"{mask.format(case, name)}.nii.gz", voxels.astype(np.uint8))
    return root


def save_maps(root, labels, voxels):
    save_cases(root, {"a": {"": voxels}}, "imagesTr/{}", "labelsTr/{}{}")
    (root / "dataset.json").write_text(json.dumps({"labels": labels}))
    return root


@pytest.mark.parametrize(
    "image, mask",
    [
        ("{}/ct", "{}/segmentations/{}"),
        ("{}/image", "{}/{}"),
        ("{0}/{0}_t2", "{}/masks/{}"),
        ("images/{}", "labels/{}/{}"),
        ("imagesTr/{}_0000", "labelsTr/{}/{}"),
        ("images/{}/ct", "masks/{}/{}"),
    ],
)
def test_a_mask_for_each_structure_is_a_label_and_a_missing_one_is_unknown(image, mask, tmp_path):
    cases = {
        "s1": {"liver": LIVER, "liver_tumour": TUMOUR, "spleen": SPLEEN},
        "s2": {"Liver": LIVER, "Liver Tumour": NOTHING},
        "s3": {"liver": LIVER, "liver_tumour": TUMOUR},
    }
    first, second, _ = read_masks(save_cases(tmp_path, cases, image, mask)).values()
    assert_same(first, cases["s1"])
    assert_same(second, {"liver": LIVER, "liver_tumour": NOTHING, "spleen": None})
    assert not list(read_masks(tmp_path, partial_labels=False).values())[1]["spleen"].any()


def test_the_label_of_a_patients_absent_scan_is_not_given_to_another(tmp_path):
    for name in ("images/p1/visit1", "labels/p1/visit2", "images/p2/visit2", "labels/p2/visit2", "labels/p2/visit3"):
        save(tmp_path / f"{name}.nii.gz", LIVER.astype(np.uint8))
    (case,) = find_cases([tmp_path], Query(True)).cases
    assert case.labels[0][0].path == tmp_path / "labels/p2/visit2.nii.gz"


def test_a_label_map_among_the_masks_is_refused(tmp_path):
    save_cases(tmp_path, {"s1": {"liver": LIVER, "all": LIVER + 2 * SPLEEN}})
    with pytest.raises(UserError, match=r"all\.nii\.gz should be the mask of one structure"):
        read_masks(tmp_path)


def test_suffixes_are_structures_once_classes_names_them(tmp_path):
    save_cases(tmp_path, {"a": {"liver": LIVER, "spleen": SPLEEN}, "b": {"liver": LIVER}}, "images/{}", "labels/{}_{}")
    with pytest.raises(UserError, match="--classes"):
        read_masks(tmp_path)
    assert_same(read_masks(tmp_path, classes={"liver": (), "spleen": ()})["b"], {"liver": LIVER, "spleen": None})


def test_slicers_layers_and_cropped_extents_give_their_voxels_by_name(tmp_path):
    for case, masks in {"a": {"liver": LIVER, "tumour": TUMOUR}, "b": {"Tumour": TUMOUR, "spleen": SPLEEN}}.items():
        save(tmp_path / case / "Chest CT.nii.gz", IMAGE)
        save_slicer(tmp_path / case / "Segmentation.seg.nrrd", masks)
    first, second = read_masks(tmp_path, classes={"liver": (), "tumour": (), "spleen": ()}).values()
    assert_same(first, {"liver": LIVER, "tumour": TUMOUR, "spleen": None})
    assert_same(second, {"liver": None, "tumour": TUMOUR, "spleen": SPLEEN})
    assert [case.name for case in find_cases([tmp_path], Query(False)).cases] == ["a/Chest CT", "b/Chest CT"]


def test_beside_a_segment_of_background_the_unmarked_voxels_are_ignored(tmp_path):
    save(tmp_path / "a.nii.gz", IMAGE)
    save_slicer(tmp_path / "a.seg.nrrd", {"liver": LIVER, "Background": SPLEEN})
    cohort = find_cases([tmp_path], Query(True))
    assert (cohort.info.labels, cohort.info.ignore) == ({"liver": (1,)}, 2)
    assert np.array_equal(read_scan(cohort.cases[0]).labels[0][0], np.where(LIVER, 1, np.where(SPLEEN, 0, 2)))


def test_classes_pick_and_merge_and_near_misses_are_named(tmp_path, caplog):
    cases = {
        "s1": {"Parotid_L": LIVER, "Parotid_R": SPLEEN, "Body": ~NOTHING},
        "s2": {"parotid l": LIVER, "Body": ~NOTHING},
        "s3": {"Lt Parotid": TUMOUR},
        "s4": {"Body": ~NOTHING},
    }
    with caplog.at_level(logging.INFO):
        rows = find_cases([save_cases(tmp_path, cases)], Query(True)).info.structures
    assert "Parotid_L, parotid l: 2 cases" in caplog.text and "Body: 3 cases" in caplog.text
    assert {row["name"]: row["near miss"] for row in rows if row["near miss"]} == {
        "Lt Parotid": "Parotid_L",
        "Parotid_L, parotid l": "Lt Parotid",
    }
    masks = read_masks(tmp_path, classes={"left": ("PAROTID_L", "Lt Parotid"), "both": ("Parotid_L", "Parotid_R")})
    assert list(masks) == ["s1/ct", "s2/ct", "s3/ct"]
    assert_same(masks["s1/ct"], {"left": LIVER, "both": LIVER | SPLEEN})
    assert_same(masks["s3/ct"], {"left": TUMOUR, "both": None})
    with pytest.raises(UserError, match=r"(?s)No label has a structure for mandible.*Lt Parotid"):
        read_masks(tmp_path, classes={"body": (), "mandible": ()})


def test_names_that_one_case_has_both_of_stay_apart(tmp_path):
    masks = {"lung": LIVER, "lungs": LIVER | SPLEEN, "GTV-PTV": TUMOUR, "PTV-GTV": SPLEEN}
    assert_same(read_masks(save_cases(tmp_path, {"s1": masks}))["s1/ct"], masks)


@pytest.mark.parametrize(
    "one, other, is_near",
    [
        ("Parotid_L", "Left parotid gland", True),
        ("Brainstem", "Brainsten", True),
        ("GTV_Mass_CT", "GTV_Mass_PET", True),
        ("Parotid_L", "Parotid_R", False),
        ("rib_3", "rib_4", False),
        ("liver", "spleen", False),
    ],
)
def test_near_misses_agree_in_side_and_number(one, other, is_near):
    assert bool(list(near_misses([one, other]))) == is_near


def test_classes_pick_and_merge_the_values_that_dataset_json_names(tmp_path):
    save_maps(tmp_path, {"liver": 3, "tumour": 5, "spleen": 7}, np.select([TUMOUR, LIVER, SPLEEN], [5, 3, 7]))
    assert_same(read_masks(tmp_path, classes={"organ": ("Liver", "Tumour")})["a"], {"organ": LIVER | TUMOUR})
    (tmp_path / "dataset.json").unlink()
    with pytest.raises(UserError, match="classes can have no effect"):
        read_masks(tmp_path, classes={"liver": ()})


def test_datasets_of_different_organs_share_one_set_of_classes(tmp_path):
    roots = save_maps(tmp_path / "one", {"liver": 1}, LIVER), save_maps(tmp_path / "two", {"spleen": 1}, SPLEEN)
    masks = read_masks(*roots)
    assert_same(masks["one/a"], {"liver": LIVER, "spleen": None})
    assert_same(masks["two/a"], {"liver": None, "spleen": SPLEEN})
    save_maps(tmp_path / "two", {"spleen": 1}, SPLEEN + 2 * LIVER)
    with pytest.raises(UserError, match=r"the value 2, which its dataset\.json does not declare"):
        read_masks(*roots)


def test_several_masks_of_a_picture_are_one_class_unless_they_repeat_an_object(tmp_path):
    first, second = LIVER[..., 3], SPLEEN[..., 3]
    files = {"a (1)": IMAGE[..., 0], "a (1)_mask": 255 * first, "a (1)_mask_1": 255 * second}
    for name, pixels in {**files, "a (2)": IMAGE[..., 1], "a (2)_mask": 255 * first}.items():
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{name}.png")
    both, one = find_cases([tmp_path], Query(True)).cases
    assert np.array_equal(read_scan(both).labels[0][0][..., 0], 255 * (first | second))
    assert np.array_equal(read_scan(one).labels[0][0][..., 0], 255 * first)
    Image.fromarray(first).save(tmp_path / "a (1)_mask_1.png")
    with pytest.raises(UserError, match="outlines the same object"):
        read_scan(both)


def test_a_value_that_slicers_header_does_not_list_is_refused(tmp_path):
    save(tmp_path / "a.nii.gz", IMAGE)
    save_slicer(tmp_path / "a.seg.nrrd", {"liver": LIVER + 2 * SPLEEN})
    with pytest.raises(UserError, match="the value 2, for which its header lists no segment"):
        read_masks(tmp_path)


def test_a_model_without_names_is_not_matched_with_structures_by_the_alphabet(tmp_path):
    save_cases(tmp_path, {"s1": {"liver": LIVER, "spleen": SPLEEN}})
    model = DatasetInfo(labels={"4": (4,), "9": (9,)})
    with pytest.raises(UserError, match="--classes"):
        read_masks(tmp_path, model_labels=model)
    masks = read_masks(tmp_path, model_labels=model, classes={"9": ("liver",), "4": ("spleen",)})
    assert_same(masks["s1/ct"], {"4": SPLEEN, "9": LIVER})


def test_large_pictures_may_have_a_folder_of_masks(tmp_path):
    first, second = (np.kron(mask[..., 3], np.ones((50, 50), np.uint8)) for mask in (LIVER, SPLEEN))
    for name, pixels in {"images/a": first + 2 * second, "masks/a/disc": first, "masks/a/cup": second}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(100 * pixels).save(tmp_path / f"{name}.png")
    run("check", tmp_path)
    assert_same(read_masks(tmp_path)["a"], {"disc": first[..., None], "cup": second[..., None]})


def test_stored_predictions_are_merged_as_their_references_are(tmp_path):
    voxels = np.select([TUMOUR, LIVER, SPLEEN], [5, 3, 7])
    data = save_maps(tmp_path / "data", {"liver": 3, "tumour": 5, "spleen": 7}, voxels)
    found = save(tmp_path / "found" / "a.nii.gz", np.where(TUMOUR, 3, voxels).astype(np.uint8)).parent
    summary = evaluate(data, tmp_path / "scores", predictions=found, classes={"organ": ["liver", "tumour"]})
    assert list(summary["labels"]) == ["organ"] and summary["metrics"]["dice"]["mean"] == 1


def test_a_lone_mask_is_its_own_structure_and_a_cases_name_is_no_part_of_it(tmp_path):
    save_cases(tmp_path, {"s1": {"ctv": LIVER}, "s2": {"s2_bladder": SPLEEN, "s2_ctv": TUMOUR}})
    masks = read_masks(tmp_path)
    assert_same(masks["s1/ct"], {"bladder": None, "ctv": LIVER})
    assert_same(masks["s2/ct"], {"bladder": SPLEEN, "ctv": TUMOUR})


@pytest.mark.parametrize(
    "strays",
    ["images/r/001 labels/r/003", "images/r/a7 labels/r/a8 labels/r/a9", "images/r/first labels/r/x labels/r/y"],
)
def test_labels_without_a_scan_stay_so_where_the_others_pair_by_name(strays, tmp_path):
    cohort = find_cases([make(tmp_path, f"images/p/001 labels/p/001 {strays}")], Query(True))
    assert [case.name for case in cohort.cases] == ["p/001"] and len(cohort.left_out) == len(strays.split())


@pytest.mark.parametrize(
    "files",
    [
        "a/ct a/pet a/seg b/ct b/pet b/seg",
        "train/images/a train/images/b train/labels/a train/labels/b test/images/c test/labels/c",
        "benign/image benign/image(1) malignant/image malignant/image(1)",
    ],
)
def test_other_scans_and_other_layouts_are_not_taken_for_structures(files, tmp_path):
    make(tmp_path, " ".join(f"{name}.nii" for name in files.split()))
    with suppress(UserError):
        assert find_cases([tmp_path], Query(True)).task == "classification"


def test_masks_beside_a_scan_get_no_prediction_but_another_scan_does(tmp_path):
    save_cases(tmp_path, {"s1": {"liver": LIVER, "venous": IMAGE}}, "{}/ct", "{}/{}")
    assert [case.name for case in find_cases([tmp_path], Query(False)).cases] == ["s1/ct", "s1/venous"]


def test_masks_of_single_objects_are_refused(tmp_path):
    save_cases(tmp_path, {case: {f"{case * 3}{n}": LIVER for n in range(5)} for case in "ab"})
    with pytest.raises(UserError, match="No two cases have a mask of the same name"):
        read_masks(tmp_path)


@pytest.mark.parametrize(
    "one, other, is_same",
    [
        ("Parotid-L", "parotid_l", True),
        ("Left kidney", "kidney_left", True),
        ("PTV-5mm", "PTV_5mm", False),
        ("PTV-Rectum", "Rectum-PTV", False),
    ],
)
def test_a_hyphen_may_be_a_minus(one, other, is_same):
    assert len(grouped([[one], [other]])) == 2 - is_same
    assert bool(ClassIndex({"class": [one]})([other])[other]) == is_same
