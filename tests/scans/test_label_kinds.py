"""BIDS, slices, soft and overlapping labels and microscopy, each through training, inference and evaluation."""

import json

import nibabel as nib
import numpy as np
import pytest
import yaml
from PIL import Image
from scipy import ndimage

from commands import evaluate, predict, refusal, rows, train
from dicom_series import AFFINE, STORED, save_series
from phantoms import SHAPE, save, voxels, write_dataset
from tachyvox.metrics.overlap import dice
from tachyvox.phantom import make_phantom

LEARN = {"epochs": 1, "steps_per_epoch": 120}
THICK = np.diag([-1, 1, 4, 1])


def recipe_of(run):
    return yaml.safe_load((run / "plan.yaml").read_text())["recipe"]


@pytest.fixture(scope="module")
def bids(tmp_path_factory):
    """Four subjects at two sites, with two sessions and two contrasts; the lesion lies inside the cord."""
    root = tmp_path_factory.mktemp("bids")
    (root / "dataset_description.json").write_text('{"Name": "phantoms", "BIDSVersion": "1.9.0"}')
    (root / "participants.tsv").write_text(
        "participant_id\tsite\n" + "".join(f"sub-{n}\t{'AAAB'[n]}\n" for n in range(4))
    )
    for index in range(8):
        stem = "sub-{0}/ses-{1}/anat/sub-{0}_ses-{1}".format(*divmod(index, 2))
        image, labels = make_phantom(index, (24, 24, 8))
        for contrast, shown in (("T1w", image), ("T2w", image * 2 + 50)):
            save(root / f"{stem}_{contrast}.nii.gz", shown, THICK)
            for suffix, mask in (("seg-manual", labels > 0), ("lesion-manual", labels == 2)):
                save(root / "derivatives" / "labels" / f"{stem}_{contrast}_{suffix}.nii.gz", np.uint8(mask), THICK)
    return root


def test_overlapping_classes_on_slices_give_derivatives_and_scores_by_group(bids, tmp_path):
    suffixes = "_seg-manual,_lesion-manual"
    run = train(
        bids, tmp_path / "run", label_suffix=suffixes, spatial_dims=2, hold_out="site=B", balance_by="contrast", **LEARN
    )
    assert (recipe_of(run)["slice_axis"], recipe_of(run)["labels"]["activation"]) == (2, "sigmoid")
    subjects = {
        part: {name[:5] for name in names} for part, names in json.loads((run / "split.json").read_text()).items()
    }
    assert subjects["test"] == {"sub-3"}
    assert sum(map(len, subjects.values())) == 4

    out = predict(bids, tmp_path / "out", model=run)
    assert json.loads((out / "dataset_description.json").read_text())["DatasetType"] == "derivative"
    cord, lesion = (
        nib.load(out / f"sub-3/ses-0/anat/sub-3_ses-0_label-{name}_desc-T2w_mask.nii.gz") for name in ("seg", "lesion")
    )
    assert cord.get_data_dtype() == np.uint8
    assert np.array_equal(cord.affine, THICK)
    assert np.asarray(cord.dataobj)[np.asarray(lesion.dataobj) > 0].mean() > 0.9

    summary = evaluate(bids, tmp_path / "scores", model=run, subset="test", group_by="site")
    assert summary["labels"]["seg"]["metrics"]["dice"]["mean"] > 0.85
    assert {name: list(groups) for name, groups in summary["groups"].items()} == {
        "contrast": ["T1w", "T2w"],
        "site": ["B"],
    }
    assert evaluate(bids, tmp_path / "files", model=run, predictions=out, subset="test", group_by="site") == summary


def test_contrasts_as_channels_keep_their_order_in_inference(bids, tmp_path):
    assert "_lesion-manual" in refusal(train, bids, tmp_path / "run")
    run = train(bids, tmp_path / "run", label_suffix="_seg-manual", contrasts="T2w,T1w", multichannel=True)
    assert [channel["name"] for channel in recipe_of(run)["channels"]] == ["T2w", "T1w"]
    out = predict(bids, tmp_path / "out", model=run)
    assert len(list(out.rglob("*_dseg.nii.gz"))) == 8
    assert (out / "dseg.tsv").read_text() == "index\tname\n1\tseg\n"


@pytest.mark.parametrize("spatial_dims", [2, 3])
def test_soft_labels_are_learnt_as_fractions(spatial_dims, tmp_path):
    data = write_dataset(
        tmp_path / "data", cases=4, relabel=lambda labels: 1.1 * ndimage.gaussian_filter(np.float32(labels > 0), 0.8)
    )
    run = train(data, tmp_path / "run", soft_labels=True, spatial_dims=spatial_dims, spacing=0.9, fold="all", **LEARN)
    assert "are clipped" in (run / "train.log").read_text()
    out = predict(data, tmp_path / "out", model=run)
    truth, soft = voxels(data / "labels" / "case_0.nii.gz").clip(0, 1), voxels(out / "case_0_label-1_probseg.nii.gz")
    edge = (truth > 0.2) & (truth < 0.8)
    assert np.abs(soft - truth)[edge].mean() < 0.2
    assert ((soft >= 0.5) == voxels(out / "case_0_seg.nii.gz")).mean() > 0.999
    assert evaluate(data, tmp_path / "scores", model=run)["metrics"]["dice"]["mean"] > 0.85


def test_nnunets_regions_are_painted_in_order_and_ignored_voxels_count_for_nothing(tmp_path):
    description = {"channel_names": {"0": "CT", "1": "MR"}, "file_ending": ".nii.gz", "regions_class_order": [1, 2]}
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    for seed in range(4):
        image, truth = make_phantom(seed, SHAPE)
        truth[:8] = 3
        for channel in range(2):
            save(tmp_path / "data" / "imagesTr" / f"p{seed}_000{channel}.nii.gz", image)
        save(tmp_path / "data" / "labelsTr" / f"p{seed}.nii.gz", truth)
    (tmp_path / "data" / "dataset.json").write_text(json.dumps({**description, "labels": labels}))
    run = train(tmp_path / "data", tmp_path / "run", fold="all", **LEARN)
    assert [channel["normalization"] for channel in recipe_of(run)["channels"]] == ["ct", "zscore"]
    found = voxels(predict(tmp_path / "data", tmp_path / "out", model=run) / "p0_seg.nii.gz")
    assert np.unique(found).tolist() == [0, 1, 2]
    whole = make_phantom(0, SHAPE)[1] > 0
    assert found[:8][whole[:8]].astype(bool).mean() > 0.5  # it was not taught that they are background
    evaluate(tmp_path / "data", tmp_path / "scores", model=run)
    row = rows(tmp_path / "scores" / "metrics.csv")[0]
    assert (row["label"], float(row["dice"])) == ("whole", pytest.approx(dice(found[8:] > 0, whole[8:])))


def test_microscopy_is_resampled_to_one_pixel_size_and_stitched_back(tmp_path):
    root = tmp_path / "data"
    for index, (rows_, columns, size, mode) in enumerate(
        [(60, 80, 0.1, "L"), (120, 160, 0.05, "LA"), (60, 80, 0.1, "RGB")]
    ):
        image, labels = (array[..., 2] for array in make_phantom(index, (rows_, columns, 5)))
        stem = f"sub-{index}/micr/sub-{index}_sample-1_SEM"
        for path, picture in {
            f"{stem}.{'tif' if index == 2 else 'png'}": Image.fromarray(np.uint8(image // 2)).convert(mode),
            f"derivatives/labels/{stem}_seg-axon-manual.png": Image.fromarray(np.uint8(labels == 2) * 255),
            f"derivatives/labels/{stem}_seg-myelin-manual.png": Image.fromarray(np.uint8(labels == 1) * 255),
        }.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            picture.save(root / path)
        (root / f"{stem}.json").write_text(json.dumps({"PixelSize": [size, size], "PixelSizeUnits": "um"}))
    run = train(
        root, tmp_path / "run", label_suffix="_seg-axon-manual,_seg-myelin-manual", fold="all", patch_size=32, **LEARN
    )
    assert (recipe_of(run)["spacing_mm"], recipe_of(run)["labels"]["activation"]) == ([1e-4, 1e-4], "softmax")
    out = predict(root, tmp_path / "out", model=run)
    myelin = np.asarray(Image.open(out / "sub-1/micr/sub-1_sample-1_label-myelin_desc-SEM_mask.png"))
    assert (myelin.shape, myelin.max()) == ((120, 160), 255)
    assert dice(myelin > 0, make_phantom(1, (120, 160, 5))[1][..., 2] == 1) > 0.85


@pytest.mark.parametrize("extension", [".nrrd", ".mha"])
def test_itks_formats_go_through_and_keep_their_format(extension, data, model, tmp_path):
    import itk

    scan = itk.imread(data / "images" / "case_0.nii.gz")
    itk.imwrite(scan, tmp_path / f"scan{extension}")
    found = itk.imread(predict(tmp_path, tmp_path / "out", model=model) / f"scan_seg{extension}")
    assert np.array_equal(itk.array_from_matrix(found.GetDirection()), itk.array_from_matrix(scan.GetDirection()))
    expected = voxels(predict(data / "images" / "case_0.nii.gz", tmp_path / "nifti", model=model) / "case_0_seg.nii.gz")
    assert np.array_equal(itk.array_from_image(found).T, expected)


def test_colour_masks_keep_one_class_per_colour_and_come_back_in_colour(tmp_path):
    for index, palette in enumerate(
        [[(0, 0, 0), (255, 255, 255), (0, 0, 255)], [(0, 0, 0), (255, 255, 255), (0, 0, 0)]]
    ):
        image, labels = (array[..., 2] for array in make_phantom(index, (40, 32, 5)))
        for kind, pixels in {"images": np.uint8(image // 2), "masks": np.uint8(palette)[labels]}.items():
            (tmp_path / "data" / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "data" / kind / f"{index}.png")
    run = train(tmp_path / "data", tmp_path / "run", fold="all", **LEARN)
    assert [one["name"] for one in recipe_of(run)["labels"]["classes"]] == ["255", "#0000ff"]
    picture = Image.open(predict(tmp_path / "data", tmp_path / "out", model=run) / "0_seg.png").convert("RGB")
    assert {colour for _, colour in picture.getcolors()} <= {(0, 0, 0), (255, 255, 255), (0, 0, 255)}


def test_soft_labels_saved_in_a_few_8_bit_levels_are_one_class(tmp_path):
    data = write_dataset(tmp_path / "data", cases=2, relabel=lambda labels: np.uint8([0, 64, 255])[labels])
    assert len(recipe_of(train(data, tmp_path / "run", soft_labels=True))["labels"]["classes"]) == 1


def test_dicom_series_are_trained_on_and_give_nifti(tmp_path):
    (tmp_path / "data" / "images").mkdir(parents=True)
    save_series(tmp_path / "data" / "images" / "patient")
    save(tmp_path / "data" / "labels" / "patient.nii.gz", np.uint8(STORED.T > 1000), np.array(AFFINE))
    run = train(tmp_path / "data", tmp_path / "run", **LEARN)
    assert recipe_of(run)["channels"][0]["normalization"] == "ct"
    found = nib.load(predict(tmp_path / "data", tmp_path / "out", model=run) / "patient_seg.nii.gz")
    assert np.allclose(found.affine, AFFINE)
    assert dice(np.asarray(found.dataobj) > 0, STORED.T > 1000) > 0.6
