"""Which scans a segmentation model holds back, what it expects of the others, and which labels it doubts."""

import gzip
import json
import re
import shutil
import zipfile
from unittest.mock import Mock

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

import tachyvox
from bodies import AFFINE, SHAPE, body, ellipsoid, sponge, write_bodies
from commands import evaluate, launch, predict, refusal, rows, run, start, train, weights
from manual import examples
from phantoms import save, voxels
from tachyvox.cli import main
from tachyvox.workflows import calibrating

WRONG = {
    "sponge": "does not look like the training scans",
    "ct": "has the values of a CT",
    "huge": "by its header it measures 560 × 480 × 480 mm",
    "tiny": "by its header it measures 14 × 12 × 12 mm",
}
RIGHT = {"plain", "cut", "padded", "noisy", "finer", "brighter"}


@pytest.fixture(scope="module")
def bodies(tmp_path_factory):
    return write_bodies(tmp_path_factory.mktemp("bodies"), range(20), noise=lambda seed: 10 + 3 * seed)


@pytest.fixture(scope="module")
def judge(bodies, tmp_path_factory):
    return train(bodies, tmp_path_factory.mktemp("judge") / "run", epochs=1, steps_per_epoch=200)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, (image, _) = tmp_path_factory.mktemp("scans"), body(100)
    for name, (own, scale) in {
        "plain": (image, 1),
        "cut": (image[:20], 1),
        "padded": (np.pad(image, 6), 1),
        "noisy": (body(100, noise=60)[0], 1),
        "finer": (np.kron(image, np.ones((2, 2, 2), np.float32)), 0.5),
        "brighter": (7 * image**0.9, 1),
        "sponge": (sponge(0), 1),
        "ct": (5 * image.clip(30) - 1150, 1),
        "huge": (image, 10),
        "tiny": (image, 0.25),
    }.items():
        save(folder / f"{name}.nii.gz", own, AFFINE @ np.diag([scale, scale, scale, 1]))
    return folder


def masks_in(folder):
    return {path.name.removesuffix("_seg.nii.gz") for path in folder.glob("*_seg.nii.gz")}


def table(folder):
    return {row["case"]: row for row in rows(folder / "quality.csv")}


def test_scans_of_the_wrong_kind_are_named_and_get_no_mask_until_they_are_accepted(judge, scans, tmp_path):
    message = refusal(predict, scans, tmp_path, model=judge)
    assert "Held back 4 scans" in message and "--accept_unusual true" in message
    assert masks_in(tmp_path) == RIGHT == {row["case"] for row in rows(tmp_path / "volumes.csv")}
    first = table(tmp_path)
    assert list(first)[:4] == sorted(WRONG)
    for name, reason in WRONG.items():
        assert re.search(f"{name}: .*{reason}", message)
        assert (first[name]["held_back"], first[name]["expected_dice"]) == ("1", "") and reason in first[name]["reason"]
    assert first["plain"]["reason"] == "" and float(first["plain"]["expected_dice"]) > 0.85

    written = (tmp_path / "plain_seg.nii.gz").stat().st_mtime_ns
    assert refusal(predict, scans, tmp_path, model=judge) == message and table(tmp_path) == first
    for settings in ({"accept_unusual": True}, {}):  # what was accepted once stays
        accepted = table(predict(scans, tmp_path, model=judge, **settings))
        assert masks_in(tmp_path) == {*RIGHT, *WRONG} and set(list(accepted)[:4]) == set(WRONG)
        assert all(reason in accepted[name]["reason"] for name, reason in WRONG.items())
        assert {row["held_back"] for row in accepted.values()} == {"0"}
    assert (tmp_path / "plain_seg.nii.gz").stat().st_mtime_ns == written


def test_a_scan_that_turns_into_the_wrong_kind_loses_its_earlier_mask(judge, scans, tmp_path):
    scan = shutil.copy(scans / "plain.nii.gz", tmp_path / "scan.nii.gz")
    assert masks_in(predict(scan, tmp_path / "out", model=judge)) == {"scan"}
    shutil.copy(scans / "sponge.nii.gz", scan)
    refusal(predict, scan, tmp_path / "out", model=judge)
    assert not masks_in(tmp_path / "out") and table(tmp_path / "out")["scan"]["held_back"] == "1"


def test_another_models_masks_do_not_stay_beside_the_rows_that_say_held_back(judge, scans, tmp_path):
    predict(scans / "plain.nii.gz", tmp_path, model=judge)
    refusal(predict, scans / "plain.nii.gz", tmp_path, model="included")
    assert not masks_in(tmp_path) and not (tmp_path / "volumes.csv").exists()


def test_a_threshold_that_was_not_calibrated_leaves_the_number_blank_and_the_verdicts_alone(judge, scans, tmp_path):
    for threshold in (0.05, 0.95):
        refusal(predict, scans, tmp_path / str(threshold), model=judge, threshold=threshold)
        said = table(tmp_path / str(threshold))
        assert masks_in(tmp_path / str(threshold)) == RIGHT and not said["plain"]["reason"]
        assert {row["expected_dice"] for row in said.values()} == {""}


def test_a_healthy_scan_gets_its_empty_mask_from_a_model_that_saw_only_lesions(tmp_path):
    for seed in range(14):
        rng = np.random.default_rng(seed)
        lesion = ellipsoid(rng.uniform(0.25, 0.75, 3), (0.13, 0.15, 0.2)) & (seed < 12)
        image = 200 * ellipsoid((0.5, 0.5, 0.5), (0.5, 0.48, 2)) + 220 * lesion + rng.normal(0, 15, SHAPE)
        save(tmp_path / ("data/images" if seed < 12 else "healthy") / f"{seed}.nii.gz", np.abs(image), AFFINE)
        save(tmp_path / ("data/labels" if seed < 12 else "none") / f"{seed}.nii.gz", lesion.astype(np.uint8), AFFINE)
    model = train(tmp_path / "data", tmp_path / "run", epochs=1, steps_per_epoch=80)
    said = table(predict(tmp_path / "healthy", tmp_path / "out", model=model))
    assert [row["reason"] for row in said.values()] == ["the prediction is empty"] * 2


@pytest.mark.parametrize(("name", "lowest"), [("CT", 0), ("image", -100)])
def test_a_model_of_ct_crops_takes_a_ct_with_air(tmp_path, name, lowest):
    data = write_bodies(tmp_path / "data", range(4))
    (data / "dataset.json").write_text((data / "dataset.json").read_text().replace("T2", name))
    for file in (data / "imagesTr").iterdir():
        save(file, image := voxels(file) / 2 + lowest, AFFINE)
    image[:2] = -1000
    predict(save(tmp_path / "air.nii.gz", image, AFFINE), tmp_path / "out", model=train(data, tmp_path / "run"))
    assert masks_in(tmp_path / "out") == {"air"}


@pytest.mark.parametrize("part", ["degraded", "common_modality"])
def test_a_fault_in_calibrating_does_not_cost_the_run(bodies, tmp_path, monkeypatch, capsys, part):
    monkeypatch.setattr(calibrating, part, Mock(side_effect=MemoryError))
    model = train(bodies, tmp_path / "run", epochs=1, steps_per_epoch=calibrating.FREE_FROM_STEPS)
    assert "calibration" in capsys.readouterr().err and json.loads((model / "run.json").read_text())["result"]
    assert (model / "models" / "calibration.json").exists() == (part == "degraded")


def test_the_header_decides_before_the_network_runs(judge, scans):
    model, passes = tachyvox.load(judge, device="cpu"), []
    model.network.register_forward_hook(lambda *_: passes.append(1))
    for name, reason in reversed(WRONG.items()):
        with pytest.raises(tachyvox.UserError, match=f"{reason}.*accept_unusual=True"):
            model(scans / f"{name}.nii.gz")
        assert bool(passes) == (name == "sponge")
    _, said = tachyvox.load(judge, device="cpu", accept_unusual=True)(sponge(0), affine=AFFINE, quality=True)
    assert said["expected_dice"] < 0.1 and WRONG["sponge"] in said["reason"]


def test_the_expected_dice_follows_the_true_one_in_the_table_the_sheet_and_a_loaded_model(judge, tmp_path):
    data = write_bodies(tmp_path / "data", range(30, 42), noise=lambda seed: 10 + 9 * (seed - 30))
    out = predict(data / "imagesTr", tmp_path / "out", model=judge, contact_sheet=True)
    evaluate(data, tmp_path / "scores", model=judge)
    said, scores = table(out), rows(tmp_path / "scores" / "metrics.csv")
    expected = [float(row["expected_dice"]) for row in said.values()]
    true = [np.mean([float(row["dice"]) for row in scores if row["case"] == name]) for name in said]
    assert expected == sorted(expected) and np.ptp(true) > 0.08
    assert spearmanr(expected, true).statistic > 0.7 and np.abs(np.subtract(expected, true)).mean() < 0.05
    assert re.findall("<b>(.*?)</b>", (out / "contact_sheet.html").read_text()) == list(said)
    worst, *_, best = said.values()
    assert worst["reason"] and not best["reason"]

    model = tachyvox.load(judge, device="cpu", amp=False)
    labels, own = model(data / "imagesTr" / f"{worst['case']}_0000.nii.gz", quality=True)
    assert own == {"expected_dice": expected[0], "reason": worst["reason"]}
    assert np.array_equal(labels.dataobj, voxels(out / f"{worst['case']}_seg.nii.gz"))


@pytest.mark.parametrize("signs", [(-1, 1, 1), (-1, -1, 1), (1, -1, -1)], ids=["mirrored", "LPS", "upside down"])
def test_a_wrong_orientation_comes_first(judge, tmp_path, signs):
    folder = write_bodies(tmp_path / "data", range(30, 34)) / "imagesTr"
    save(folder / "turned_0000.nii.gz", body(30)[0], np.diag([*signs, 1]) @ AFFINE)
    first, *others = table(predict(folder, tmp_path / "out", model=judge, accept_unusual=True)).values()
    assert first["case"] == "turned" and first["reason"] and not any(row["reason"] for row in others)


def test_a_packed_model_says_the_same_on_two_processes_and_names_no_case(judge, scans, tmp_path):
    run("pack", judge, output=tmp_path / "shared.zip")
    with zipfile.ZipFile(tmp_path / "shared.zip") as archive:
        assert b"patient" not in archive.read("shared/models/calibration.json")
    refusal(predict, scans, tmp_path / "one", model=judge)
    settings = {"output_dir": tmp_path / "two", "model": tmp_path / "shared.zip", "amp": False, "device": "cpu"}
    process = start("predict", scans, processes=2, **settings).finish()
    assert process.status == 2 and "Held back 4 scans" in process.output, process.output
    assert table(tmp_path / "two") == table(tmp_path / "one")


def test_two_processes_calibrate_as_one_does(bodies, tmp_path):
    settings = {"epochs": 1, "steps_per_epoch": 60, "amp": False, "device": "cpu", "learning_rate": 1e-9}
    train(bodies, tmp_path / "one", **settings)
    launch("train", bodies, output_dir=tmp_path / "two", processes=2, **settings)
    one, two = (json.loads((tmp_path / name / "models" / "calibration.json").read_text()) for name in ("one", "two"))
    (one,), (two,) = one["members"], two["members"]
    assert two["appearance"]["mean"] == pytest.approx(one["appearance"]["mean"], abs=1e-3)
    assert two["own"]["anatomy"]["layouts"] == one["own"]["anatomy"]["layouts"] != []


def test_an_ensemble_holds_back_the_same_scans(judge, bodies, scans, tmp_path):
    other = train(bodies, tmp_path / "other", model=judge, epochs=1, steps_per_epoch=10)  # too short to be studied
    refusal(predict, scans, tmp_path / "out", model=f"{other},{judge}")
    assert masks_in(tmp_path / "out") == RIGHT and float(table(tmp_path / "out")["plain"]["expected_dice"]) > 0.85


def test_a_run_without_validation_ranks_but_gives_no_number(judge, bodies, tmp_path):
    model = train(bodies, tmp_path / "run", model=judge, fold="all", epochs=1, steps_per_epoch=60)
    data = write_bodies(tmp_path / "data", range(30, 33), noise=lambda seed: (50, 100, 10)[seed - 30])
    said = table(predict(data / "imagesTr", tmp_path / "out", model=model))
    assert list(said) == ["patient31", "patient30", "patient32"]
    assert {row["expected_dice"] for row in said.values()} == {""}


@pytest.mark.parametrize("change", ["no calibration", "other weights"])
def test_a_model_without_its_own_calibration_predicts_every_scan(judge, scans, tmp_path, change):
    model = shutil.copytree(judge, tmp_path / "run")
    if change == "no calibration":
        (model / "models" / "calibration.json").unlink()
    else:
        torch.save(
            {name: (1.001 * own).to(own.dtype) for name, own in weights(judge).items()}, model / "models/model.pt"
        )
    (folder := tmp_path / "scans").mkdir()
    for name in ("plain", "sponge", "ct"):
        shutil.copy(scans / f"{name}.nii.gz", folder)
    said = table(predict(folder, tmp_path / "out", model=model))
    assert masks_in(tmp_path / "out") == {"plain", "sponge", "ct"} and next(iter(said)) == "sponge"
    assert {row["expected_dice"] for row in said.values()} == {""} and "low intensity" in said["ct"]["reason"]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda text: text[:100], "calibration.json"),
        (lambda text: text.replace('"format_version":1', '"format_version":99'), "format"),
        (lambda text: text.replace('"scale":[', '"scale":[1,'), "different lengths"),
        (
            lambda text: re.sub(r'"directions":.*?"usual"', '"directions":[],"variances":[],"usual"', text, count=1),
            "lengths",
        ),
        (lambda text: text.replace('"levels":[', '"levels":["high",'), "levels"),
        (lambda text: text.replace('"placed":[', '"placed":[7,'), "layouts do not fit"),
    ],
    ids=["cut", "newer", "lengths", "empty", "type", "classes"],
)
def test_a_damaged_calibration_is_refused(judge, scans, tmp_path, damage, complaint):
    file = shutil.copytree(judge, tmp_path / "run") / "models" / "calibration.json"
    file.write_text(damage(file.read_text()))
    assert complaint in refusal(predict, scans / "plain.nii.gz", tmp_path / "out", model=tmp_path / "run")


def test_an_evaluation_scores_a_scan_of_the_wrong_kind_and_warns(judge, tmp_path):
    data = write_bodies(tmp_path / "data", range(30, 33))
    save(data / "imagesTr" / "patient31_0000.nii.gz", sponge(1), AFFINE)
    summary = evaluate(data, tmp_path / "scores", model=judge)
    assert summary["cases"] == 3 and f"patient31: it {WRONG['sponge']}" in summary["warnings"][0]
    assert not (tmp_path / "scores" / "doubtful_labels.csv").exists()


SPOILERS = {
    3: (lambda labels: np.array([0, 1, 3, 2], np.uint8)[labels], "_kidney seem to be swapped"),
    7: (lambda labels: labels * (labels != 1), "it lacks liver"),
    12: (lambda labels: np.roll(labels, 3, 0), "shifted, by about 6 mm"),
    18: (lambda labels: np.roll(labels[::-1], 7, 1), "may belong to another scan"),
}


def test_a_cross_validation_lists_the_spoiled_labels_with_reasons_and_pictures(tmp_path):
    data = write_bodies(
        tmp_path / "data", range(24), relabel=lambda n, own: SPOILERS[n][0](own) if n in SPOILERS else own
    )
    settings = {"folds": 2, "epochs": 1, "steps_per_epoch": 150, "amp": False, "device": "cpu", "partial_labels": False}
    study = tachyvox.crossval(data, tmp_path / "study", **settings)
    listed = {row["case"]: row["reason"] for row in rows(study.path / "doubtful_labels.csv")}
    assert set(listed) == {f"patient{number}" for number in SPOILERS}
    assert all(reason in listed[f"patient{number}"] for number, (_, reason) in SPOILERS.items()), listed
    assert [row["case"] for row in study.doubtful_labels] == list(listed)
    section = (study.path / "report.html").read_text().split("Doubtful labels")[1].split("</section>")[0]
    assert re.findall("<b>(.*?)</b>", section) == list(listed) and section.count("<img") >= len(listed)


def test_the_included_model_holds_back_a_body_and_expects_a_dice(scans, tmp_path):
    save(tmp_path / "abdomen.nii.gz", body(0)[0], AFFINE @ np.diag([6, 6, 6, 1]))
    assert "by its header" in refusal(predict, tmp_path / "abdomen.nii.gz", tmp_path / "out", model="included")
    crop = np.kron(body(0)[0], np.ones((1, 2, 2), np.float32))
    model = tachyvox.load("included", device="cpu", accept_unusual=True)
    _, said = model(nib.Nifti1Image(crop, np.eye(4)), quality=True)
    assert said["expected_dice"] < 0.2 and WRONG["sponge"] in said["reason"]


def test_the_manuals_loop_learns_from_what_was_corrected_in_slicer(judge, bodies, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new = write_bodies(tmp_path / "new", range(30, 36), noise=lambda seed: 110 if seed % 2 else 10)
    for name, target in {"DATA": bodies, "RUN": judge, "SCANS": new / "imagesTr"}.items():
        (tmp_path / name).symlink_to(target)
    predicting, tuning, again = "".join(examples("how-to/correct.md", "sh")[:2]).splitlines()

    main(predicting.split()[1:])
    before = table(tmp_path / "OUT")
    worst = list(before)[:3]
    assert sorted(worst) == ["patient31", "patient33", "patient35"]
    for name in worst[:2]:
        header, _ = (tmp_path / "OUT" / f"{name}.seg.nrrd").read_bytes().split(b"\n\n", 1)
        corrected = gzip.compress(voxels(new / "labelsTr" / f"{name}.nii.gz").tobytes("F"))
        for kind in ("images", "labels"):
            (tmp_path / "CORRECTED" / kind).mkdir(parents=True, exist_ok=True)
        (tmp_path / "CORRECTED" / "labels" / f"{name}.seg.nrrd").write_bytes(header + b"\n\n" + corrected)
        shutil.copy(new / "imagesTr" / f"{name}_0000.nii.gz", tmp_path / "CORRECTED" / "images")

    main([*tuning.split()[1:], "--epochs=1", "--steps_per_epoch=80"])
    main(again.split()[1:])
    split = json.loads((tmp_path / "RUN2" / "split.json").read_text())
    assert len(split["train"] + split["validation"]) == 22
    assert float(table(tmp_path / "OUT2")[worst[2]]["expected_dice"]) > float(before[worst[2]]["expected_dice"])


def test_a_mirrored_file_of_symmetric_anatomy_comes_first_as_nothing_can_confirm_its_sides(judge, tmp_path):
    pair = sum(value * ellipsoid((x, 0.5, 0.5), (0.12, 0.2, 0.3)) for value, x in ((1, 0.36), (2, 0.64))).astype("u1")
    for seed in range(6):
        image = np.random.default_rng(seed).normal(200, 15, SHAPE) + 200 * (pair > 0)
        save(tmp_path / "data" / "images" / f"{seed}.nii.gz", image, AFFINE)
        save(tmp_path / "data" / "labels" / f"{seed}.nii.gz", pair, AFFINE)
    model = train(tmp_path / "data", tmp_path / "run", epochs=1, steps_per_epoch=80)
    for name, (own, asking) in {"pair": (image, model), "body": (body(30)[0], judge)}.items():
        for title, signs in {
            "a": (1, 1, 1),
            "b": (-1, -1, 1),
            "c": (-1, 1, 1),
        }.items():  # the same scan, rightly stored
            save(tmp_path / name / f"{title}.nii.gz", own[:: signs[0], :: signs[1]], np.diag([*signs, 1]) @ AFFINE)
        said = table(predict(tmp_path / name, tmp_path / f"{name}_out", model=asking))
        assert len({row["expected_dice"] for row in said.values()}) == 1
        assert list(said) == list("cab" if name == "pair" else "abc")
        assert ["left and right" in row["reason"] for row in said.values()] == [name == "pair", False, False]
