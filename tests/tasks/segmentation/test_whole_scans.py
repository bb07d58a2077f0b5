"""Runs on scans that are larger than a patch, and finer than the plan's spacing."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from ignite.engine import Events
from scipy import ndimage

from commands import evaluate, predict, run, train
from phantoms import save, voxels
from tachyvox.case import Preprocessed
from tachyvox.phantom import make_phantom
from tachyvox.runs.folder import read_plan
from tachyvox.scans.normalization import Channel, normalized
from tachyvox.sharing.exporting import RUNTIMES
from tachyvox.sharing.metadata import scores_of
from tachyvox.tasks.segmentation.sample import PatchSampler
from tachyvox.tasks.segmentation.task import Segmentation
from tachyvox.workflows.trained import open_models

SHAPE = (48, 48, 32)


class PatchRecorder:
    shapes = []  # noqa: RUF012

    def attach(self, trainer):
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: self.shapes.append(trainer.state.output[0]["image"].shape[1])
        )


@pytest.fixture(scope="module")
def organs(tmp_path_factory):
    """One bright organ in each scan. The last cases also have a far smaller spot like it, which is not labelled."""
    root, grid = tmp_path_factory.mktemp("organs"), np.indices(SHAPE)
    for index in range(12):
        rng = np.random.default_rng(index)
        organ = np.linalg.norm(grid - rng.integers(12, 20, (3, 1, 1, 1)), axis=0) < 10
        spot = (np.linalg.norm(grid - np.reshape((39, 39, 16), (3, 1, 1, 1)), axis=0) < 7) & (index >= 9)
        save(
            root / "images" / f"case_{index}.nii.gz",
            (100 * (organ | spot) + rng.normal(50, 10, SHAPE)).astype(np.int16),
        )
        save(root / "labels" / f"case_{index}.nii.gz", organ.astype(np.uint8))
    names = [f"case_{index}" for index in range(12)]
    (root.parent / "organs.json").write_text(json.dumps([{"train": names[:9], "val": names[9:]}]))
    return root


def train_coarsely(organs, folder, **settings):
    return train(
        organs, folder, **{"split": organs.parent / "organs.json", "spacing": 2, "steps_per_epoch": 30, **settings}
    )


@pytest.fixture(scope="module")
def tuned(organs, tmp_path_factory):
    return train_coarsely(organs, tmp_path_factory.mktemp("tuned") / "run")


def objects(organs, model, folder, **settings):
    predict(organs / "images" / "case_11.nii.gz", folder, model=model, **settings)
    return ndimage.label(voxels(folder / "case_11_seg.nii.gz"), np.ones((3, 3, 3)))[1]


def test_the_cleanup_that_helps_is_stored_and_used_unless_it_is_turned_off(organs, tuned, tmp_path):
    ((_, chosen),) = yaml.safe_load((tuned / "plan.yaml").read_text())["tuned"]["cleanup"].items()
    assert chosen["keep_largest"] and "keep_largest for" in (tuned / "train.log").read_text()
    assert (
        objects(organs, tuned, tmp_path / "default") == 1 < objects(organs, tuned, tmp_path / "raw", keep_largest=False)
    )


def test_the_final_score_is_that_of_an_evaluation_on_the_scans_own_grid(organs, tuned, tmp_path):
    score = json.loads((tuned / "run.json").read_text())["result"]["best_score"]
    assert evaluate(organs, tmp_path, model=tuned, subset="validation")["metrics"]["dice"]["mean"] == pytest.approx(
        score
    )


def test_a_plan_that_is_reused_leaves_its_cleanup_behind(organs, tuned, tmp_path):
    reused = train_coarsely(organs, tmp_path / "run", plan=tuned / "plan.yaml", steps_per_epoch=1, remove_small_mm3=0)
    assert not yaml.safe_load((reused / "plan.yaml").read_text())["tuned"]


def test_a_cross_validation_is_scored_without_what_was_tuned_on_the_scored_cases(organs, tmp_path):
    (tmp_path / "folds.json").write_text(json.dumps([
        {"train": [f"case_{i}" for i in range(12) if i not in val], "val": [f"case_{i}" for i in val]}
        for val in ((9, 10, 11), (0, 1, 2))
    ]))  # fmt: skip
    how = {"epochs": 2, "steps_per_epoch": 30, "spacing": 2, "amp": False, "device": "cpu"}
    run("crossval", organs, output_dir=tmp_path / "study", split=tmp_path / "folds.json", fold=0, **how)
    (record,), (summary,) = (list((tmp_path / "study").rglob(name)) for name in ("run.json", "summary.json"))
    scored = json.loads(summary.read_text())["metrics"]["dice"]["mean"]
    assert scored < json.loads(record.read_text())["result"]["best_score"] - 0.01


def test_patches_grow_after_two_thirds_of_the_steps_however_they_are_loaded(organs, tuned, tmp_path):
    plan = yaml.safe_load((tuned / "plan.yaml").read_text())
    plan["recipe"]["early_patch"] = [16, 16, 16]
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan))
    weights, recorder = [], {"train#trainer#train_handlers": "$@train::handlers + [@recorder]"}
    recorder["recorder"] = {"_target_": "test_whole_scans.PatchRecorder"}
    for workers in (0, 1, "auto"):
        PatchRecorder.shapes.clear()
        how = {"plan": tmp_path / "plan.yaml", "steps_per_epoch": 6, "num_workers": workers, **recorder}
        folder = train_coarsely(organs, tmp_path / f"run {workers}", **how)
        assert PatchRecorder.shapes == [16] * 8 + [24] * 4
        weights.append(torch.load(folder / "checkpoint.pt")["network"])
    assert all(torch.equal(one[name], weights[0][name]) for one in weights[1:] for name in one)


def test_check_draws_a_patch_only_where_it_is_smaller_than_the_scan(organs, tmp_path):
    for patch, drawn in ((16, True), (48, False)):
        run("check", organs, output_dir=tmp_path / str(patch), patch_size=patch, device="cpu")
        assert ("one patch" in (tmp_path / str(patch) / "labels.html").read_text()) == drawn


def test_air_around_a_ct_changes_no_prediction(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(5):
        image, labels = make_phantom(index, (20, 20, 16))
        body = np.interp(image, (image.min(), image.max()), (-100, 300))
        for folder, margin in (("data", 2), ("padded", 11)):
            ct = np.pad(body, margin, constant_values=-1000)
            ct[ct == -1000] += rng.normal(0, 10, np.count_nonzero(ct == -1000))
            save(tmp_path / folder / "images" / f"{index}.nii.gz", ct.astype(np.int16))
            save(tmp_path / folder / "labels" / f"{index}.nii.gz", np.pad(labels, margin))
    model = train(tmp_path / "data", tmp_path / "run", steps_per_epoch=20)
    plain, padded = (
        voxels(predict(tmp_path / name / "images", tmp_path / f"{name} out", model=model) / "0_seg.nii.gz")
        for name in ("data", "padded")
    )
    assert plain.any() and np.array_equal(np.pad(plain, 9), padded)


def test_a_magnitude_is_scaled_alike_whatever_the_air_around_it_its_units_and_a_few_wild_voxels():
    rng, channel = np.random.default_rng(0), Channel("T2", "magnitude")
    body = np.pad(rng.gamma(4, 100, (40, 40, 20)), 4)
    wild = body.copy()
    wild[0, 0, :2] = 1e9, -1e9
    for other, inner in ((np.pad(body, 20), slice(20, -20)), (body * 7 - 300, slice(None)), (wild, slice(None))):
        found = normalized(other + np.abs(rng.normal(0, 3, other.shape)), channel)[inner, inner, inner]
        assert np.abs(found - normalized(body, channel))[1:].max() < 0.1
    assert not normalized(np.full((4, 4, 4), 7.0), channel).any()


def test_a_truncated_patch_loses_its_labels_with_its_image(tuned):
    recipe = Segmentation(read_plan(tuned / "plan.yaml")).recipe
    cutter = PatchSampler(replace(recipe, augmentation=replace(recipe.augmentation, truncation_probability=0.5)))
    image, label = np.ones((1, 400, 90, 90), np.float16), np.ones((1, 1, 400, 90, 90), np.uint8)
    entry = Preprocessed(
        {"image": image, "label": label, "foreground": np.array([[200, 45, 45]])},
        {"foreground_counts": [1], "unknown": [False], "is_scribbled": False},
    )
    cutter = replace(cutter, labelled_share=1.0)
    samples = [cutter(entry, np.random.default_rng(seed)) for seed in range(40)]
    assert all(np.array_equal(one["image"], one["label"]) and one["label"].mean() >= 0.5 for one in samples)
    assert 10 < sum(not one["label"].all() for one in samples) < 30 and image.all() and label.all()


def test_one_case_does_not_choose_the_epoch_and_the_score_is_that_of_all(organs, tuned, tmp_path):
    data = shutil.copytree(organs, tmp_path / "data")
    save(data / "labels" / "case_9.nii.gz", np.zeros(SHAPE, np.uint8))  # each epoch's Dice is then 0 or undefined
    plan = yaml.safe_load((tuned / "plan.yaml").read_text())
    plan["training"]["validation_cases"] = 1
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan))
    folder = train_coarsely(data, tmp_path / "run", plan=tmp_path / "plan.yaml", split=organs.parent / "organs.json")
    result = json.loads((folder / "run.json").read_text())["result"]
    assert (result["best_epoch"], result["scored_cases"]) == (2, 3) and result["best_score"] > 0.3
    assert "validation on 3 cases" in scores_of(open_models([str(folder)]))[1]


@pytest.mark.parametrize("file", ["net.ts", "net.onnx"])
@pytest.mark.filterwarnings("ignore:.*torch.jit.load")
def test_an_export_takes_a_whole_scan_and_gives_the_runs_mask(file, organs, optional_packages, tmp_path):
    model = train_coarsely(organs, tmp_path / "run", spacing=1, patch_size=24, epochs=1, keep_largest=False)
    run("export", model, output=tmp_path / file)
    assert "to multiples of" in json.loads((tmp_path / f"{file}.json").read_text())["preprocessing"][-1]
    scan = organs / "images" / "case_11.nii.gz"
    image = torch.from_numpy(normalized(voxels(scan), Channel("image", "zscore"))).half().float()
    found = RUNTIMES[file[3:]].load(tmp_path / file)({"image": image[None, None]})[0].argmax(0).numpy()
    own = voxels(predict(scan, tmp_path / "out", model=model) / "case_11_seg.nii.gz")
    assert own.any() and np.count_nonzero(found != own) < 3
