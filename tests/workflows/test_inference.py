import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from nibabel.orientations import axcodes2ornt, ornt_transform
from scipy.spatial.transform import Rotation

import faults
from commands import evaluate, predict, refusal, rows, train
from phantoms import save, voxels, write_dataset
from tachyvox.metrics.overlap import dice
from tachyvox.phantom import make_phantom


@pytest.fixture(scope="module")
def predicted(data, model, tmp_path_factory):
    return predict(data, tmp_path_factory.mktemp("predicted"), model=model)


def test_a_dataset_gives_a_good_prediction_for_each_image_and_none_for_labels(data, predicted):
    assert sorted(path.name for path in predicted.glob("[!.]*")) == [
        *(f"case_{index}_seg.nii.gz" for index in range(6)),
        "quality.csv",
        "volumes.csv",
    ]
    truth, found = voxels(data / "labels" / "case_0.nii.gz"), voxels(predicted / "case_0_seg.nii.gz")
    assert found.dtype == np.uint8
    assert dice(found == 1, truth == 1) > 0.8


@pytest.mark.parametrize("axes", ["LPS", "SAR", "PIL"])
def test_a_scan_stored_with_other_axes_gets_the_same_prediction(axes, model, tmp_path):
    scan = nib.Nifti1Image(make_phantom(9, (31, 14, 22))[0], np.diag([0.7, 1.3, 0.8, 1]))
    nib.save(scan, tmp_path / "straight.nii.gz")
    nib.save(scan.as_reoriented(ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(axes))), tmp_path / "turned.nii.gz")
    predict(tmp_path, tmp_path / "out", model=model)
    turned, straight = (
        nib.load(tmp_path / "out" / "turned_seg.nii.gz"),
        voxels(tmp_path / "out" / "straight_seg.nii.gz"),
    )
    assert np.array_equal(turned.affine, nib.load(tmp_path / "turned.nii.gz").affine)
    assert np.array_equal(nib.as_closest_canonical(turned).dataobj, straight)
    assert dice(straight > 0, make_phantom(9, (31, 14, 22))[1] > 0) > 0.8


def test_an_oblique_scan_in_a_border_of_zeros_is_predicted_on_its_own_grid(model, tmp_path):
    image, truth = (np.pad(array, [(9, 2), (0, 5), (3, 3)]) for array in make_phantom(3, (40, 36, 8)))
    affine = np.eye(4)
    affine[:3] = np.c_[Rotation.from_euler("xz", [12, 20], degrees=True).as_matrix() * [0.5, 0.5, 2], [5, -7, 30]]
    predict(save(tmp_path / "in" / "a" / "scan.v2.NII.GZ", image, affine).parents[1], tmp_path / "out", model=model)
    output = nib.load(tmp_path / "out" / "a" / "scan.v2_seg.nii.gz")
    assert np.allclose(output.affine, affine, atol=1e-5)
    assert dice(np.asarray(output.dataobj) > 0, truth > 0) > 0.8


def test_predictions_carry_the_users_own_values(tmp_path):
    data = write_dataset(
        tmp_path / "data", cases=2, relabel=lambda labels: np.array([0, 2, 410], np.float32)[labels] * 0.99999
    )
    run = train(data, tmp_path / "run", steps_per_epoch=30, epochs=1)
    predict(data, tmp_path / "out", model=run)
    assert np.unique(voxels(tmp_path / "out" / "case_0_seg.nii.gz")).tolist() == [0, 2, 410]


def test_probabilities_agree_with_the_labels_and_entropy_lies_at_the_edges(data, model, tmp_path):
    predict(data / "images" / "case_0.nii.gz", tmp_path, model=model, probabilities=True, uncertainty=True, mirror=True)
    maps = np.stack([voxels(tmp_path / f"case_0_label-{value}_probseg.nii.gz") for value in (1, 2)])
    maps, labels = np.concatenate([1 - maps.sum(0, keepdims=True), maps]), voxels(tmp_path / "case_0_seg.nii.gz")
    assert (maps.argmax(0) == labels).mean() > 0.999
    assert dice(labels > 0, voxels(data / "labels" / "case_0.nii.gz") > 0) > 0.85
    entropy, edges = voxels(tmp_path / "case_0_uncertainty.nii.gz"), labels != np.roll(labels, 1, 0)
    assert entropy.min() >= 0
    assert 1 >= entropy[edges].mean() > 3 * np.median(entropy)


def test_threshold_and_clean_up_reach_the_files(data, model, predicted, tmp_path):
    scan = data / "images" / "case_0.nii.gz"
    usual = voxels(predicted / "case_0_seg.nii.gz")
    strict = voxels(predict(scan, tmp_path / "strict", model=model, threshold=0.9) / "case_0_seg.nii.gz")
    assert 0 < np.count_nonzero(strict) < np.count_nonzero(usual)
    cleaned = voxels(
        predict(scan, tmp_path / "clean", model=model, remove_small_mm3=(usual == 2).sum().item() + 1)
        / "case_0_seg.nii.gz"
    )
    assert np.unique(cleaned).tolist() == [0, 1]


def test_one_unreadable_file_costs_only_itself(data, model, tmp_path):
    scans = shutil.copytree(data / "images", tmp_path / "scans")
    (scans / "case_2.nii.gz").write_bytes((scans / "case_2.nii.gz").read_bytes()[:3000])
    save(scans / "case_4.nii.gz", np.ones((8, 8, 8, 2), np.int16))
    message = refusal(predict, scans, tmp_path / "out", model=model)
    assert "case_2.nii.gz" in message
    assert "case_4 has 2 channels" in message
    assert sorted(path.name[5] for path in (tmp_path / "out").glob("*_seg*")) == list("0135")


def test_interrupted_inference_continues_with_what_is_missing(data, model, predicted, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "SIGTERM:0:2")
    with pytest.raises(SystemExit, match="75"):
        predict(data, tmp_path, model=model, **faults.in_inference())
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*_seg*")}
    assert len(done) == 2
    monkeypatch.delenv("FAULT")
    predict(data, tmp_path, model=model, **faults.in_inference())
    assert {path: path.stat().st_mtime_ns for path in done} == done
    assert all(np.array_equal(voxels(path), voxels(tmp_path / path.name)) for path in predicted.glob("*_seg*"))


def test_a_changed_scan_or_another_model_is_never_answered_with_the_old_file(
    data, model, short_run, predicted, tmp_path
):
    scan, output = tmp_path / "scan.nii.gz", tmp_path / "out" / "scan_seg.nii.gz"
    for index in (0, 1):
        predict(shutil.copy(data / "images" / f"case_{index}.nii.gz", scan), tmp_path / "out", model=model)
        assert np.array_equal(voxels(output), voxels(predicted / f"case_{index}_seg.nii.gz"))
    predict(scan, tmp_path / "out", model=short_run)
    assert not np.array_equal(voxels(output), voxels(predicted / "case_1_seg.nii.gz"))


def test_a_file_of_the_users_is_never_overwritten(data, model, tmp_path):
    (tmp_path / "case_0_seg.nii.gz").write_text("drawn by hand")
    assert "case_0_seg.nii.gz" in refusal(predict, data, tmp_path, model=model)
    assert (tmp_path / "case_0_seg.nii.gz").read_text() == "drawn by hand"


def test_monais_own_inferer_can_take_the_place_of_ours(data, model, tmp_path):
    ours = {
        "_target_": "tachyvox.tasks.segmentation.windows.SlidingWindowInferer",
        "roi_size": "$@trained.task.recipe.patch",
    }
    predicted = predict(data / "images" / "case_0.nii.gz", tmp_path / "ours", model=model, inferer=ours)
    inferer = {
        "_target_": "SlidingWindowInferer",
        "roi_size": "$@trained.task.recipe.patch",
        "overlap": 0.5,
        "mode": "gaussian",
    }
    predict(data / "images" / "case_0.nii.gz", tmp_path, model=model, inferer=inferer)
    assert (voxels(tmp_path / "case_0_seg.nii.gz") == voxels(predicted / "case_0_seg.nii.gz")).mean() > 0.995


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_opening_a_model_never_runs_code(data, model, tmp_path):
    shared = shutil.copytree(model, tmp_path / "shared")
    plan = (shared / "plan.yaml").read_text()
    (shared / "plan.yaml").write_text(plan.replace("name: unet", "name: os.system"))
    assert "not a subclass of torch.nn.Module" in refusal(predict, data, tmp_path / "out", model=shared)
    (shared / "plan.yaml").write_text(plan)
    torch.save({"weight": Planted(tmp_path / "planted")}, shared / "models" / "model.pt")
    assert "more than tensors" in refusal(predict, data, tmp_path / "out", model=shared)
    assert not (tmp_path / "planted").exists()


def test_the_included_model_works_by_its_name(tmp_path):
    scan = save(tmp_path / "scan.nii.gz", make_phantom(0, (34, 50, 33))[0])
    predict(scan, tmp_path / "out", model="included", accept_unusual=True)
    assert voxels(tmp_path / "out" / "scan_seg.nii.gz").shape == (34, 50, 33)


def test_scoring_a_model_equals_scoring_its_files(data, model, predicted, tmp_path):
    direct = evaluate(data, tmp_path / "direct", model=model)
    assert evaluate(data, tmp_path / "files", predictions=predicted, model=model) == direct
    alone = evaluate(data, tmp_path / "alone", predictions=predicted)  # only a model knows what it was trained on
    assert alone["metrics"] == direct["with_cases_in_training"]["metrics"]
    assert rows(tmp_path / "direct" / "metrics.csv") == rows(tmp_path / "files" / "metrics.csv")
    dice_of = direct["metrics"]["dice"]
    assert 0.75 < dice_of["low"] < dice_of["mean"] < dice_of["high"]


def test_a_runs_own_validation_cases_score_as_they_did_in_training(data, model, tmp_path):
    summary = evaluate(data, tmp_path, model=model, subset="validation")
    assert summary["cases"] == len(json.loads((model / "split.json").read_text())["validation"])
    assert summary["metrics"]["dice"]["mean"] == pytest.approx(
        json.loads((model / "run.json").read_text())["result"]["best_score"]
    )


def test_scores_match_values_worked_out_by_hand(tmp_path):
    def box(*spans):
        mask = np.zeros((12, 12, 12), np.uint8)
        mask[tuple(slice(*span) for span in spans or [(0, 0)])] = 1
        return mask

    cube, affine = box((2, 6), (2, 6), (2, 6)), np.diag([2, 1, 1, 1])
    pairs = {
        "shifted": (cube, box((3, 7), (2, 6), (2, 6))),
        "missed": (cube, box()),
        "alarm": (box(), cube),
        "=empty": (box(), box()),
    }
    for name, (truth, prediction) in pairs.items():
        save(tmp_path / "data" / "images" / f"{name}.nii.gz", make_phantom(0, (12, 12, 12))[0], affine)
        save(tmp_path / "data" / "labels" / f"{name}.nii.gz", truth * 255, affine)
        save(tmp_path / "other" / f"{name}.nii", prediction, affine)
    summary = evaluate(tmp_path / "data", tmp_path / "scores", predictions=tmp_path / "other", tolerance_mm=2)
    table = {row["case"]: row for row in rows(tmp_path / "scores" / "metrics.csv")}
    expected = {
        "dice": 0.75,
        "jaccard": 0.6,
        "precision": 0.75,
        "recall": 0.75,
        "volume_difference": 0,
        "hd95": 2,
        "surface_dice": 1,
        "reference_mm3": 128,
    }
    assert {name: float(table["shifted"][name]) for name in expected} == pytest.approx(expected)
    assert [(table[name]["dice"], table[name]["empty"]) for name in ("missed", "alarm", "'=empty")] == [
        ("0.0", "prediction"),
        ("0.0", "reference"),
        ("", "both"),
    ]
    assert float(table["missed"]["hd95"]) > 24
    assert (summary["cases"], summary["metrics"]["dice"]["mean"]) == (4, 0.25)
    (tmp_path / "other" / "missed.nii").unlink()
    assert "missed" in refusal(evaluate, tmp_path / "data", tmp_path / "scores", predictions=tmp_path / "other")


def test_the_reference_never_stands_in_for_a_prediction(data, predicted, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    assert evaluate(copy, tmp_path / "itself", predictions=copy / "labels")["metrics"]["dice"]["mean"] == 1
    shutil.copytree(predicted, copy / "predicted")
    assert evaluate(copy, tmp_path / "scores", predictions=copy)["metrics"]["dice"]["mean"] < 1
    (copy / "predicted" / "case_3_seg.nii.gz").unlink()
    assert "case_3" in refusal(evaluate, copy, tmp_path / "scores", predictions=copy)


def test_an_output_that_is_not_finite_is_an_error_and_not_background(data, model, tmp_path):
    broken = shutil.copytree(model, tmp_path / "models")
    weights = torch.load(broken / "models" / "model.pt")
    weights["head.bias"][0] = torch.nan
    torch.save(weights, broken / "models" / "model.pt")
    assert "case_0: the network's output is not finite" in refusal(predict, data, tmp_path / "out", model=broken)
    assert not list((tmp_path / "out").glob("*_seg*"))
