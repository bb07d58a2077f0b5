"""What was asked for is done, or refused."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import faults
import tachyvox
from commands import column, evaluate, predict, refusal, run, train
from tachyvox.cli import main


@pytest.mark.parametrize(
    "words",
    [
        *(["predict", "D", "--output_dir", "O", "--model", value] for value in ("", " ", ",", "[]")),
        ["predict", "D", "--output_dir", "O", "--model", "M", "--checksum", ""],
        ["evaluate", "D", "--output_dir", "O", "--model", "M", "--predictions="],
        *(["train", "D", "--output_dir", "O", flag, ""] for flag in ("--split", "--hold_out", "--plan", "--args_file")),
        ["train", "D", "--output_dir", "O", "--hold_out", "site="],
        ["train", "D", "--output_dir"],
        ["train", "D", "--output_dir", "--epochs", "1"],
        ["train", "", "--output_dir", "O"],
        ["cache", "clear", ""],
        ["pack", "M", "--output", "a.zip", "--licence"],
    ],
    ids=" ".join,
)
def test_an_empty_value_is_refused(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "has no value" in refusal(main, words)
    assert not list(tmp_path.iterdir())


def test_a_forgotten_model_is_asked_for_and_the_included_one_has_a_name(data, tmp_path):
    scan = data / "images" / "case_0.nii.gz"
    for action in (predict, evaluate):
        assert "--model included" in refusal(action, data, tmp_path)
    for call in (tachyvox.load, lambda: tachyvox.predict(scan, tmp_path), lambda: tachyvox.load("")):
        with pytest.raises(tachyvox.UserError, match="model"):
            call()
    assert tachyvox.load("included").plan.recipe["labels"]["classes"][0]["name"] == "Anterior"


def test_augmentation_applies_to_a_given_plan_once(data, short_run, tmp_path):
    def rotation(folder):
        return yaml.safe_load((folder / "plan.yaml").read_text())["recipe"]["augmentation"]["rotation_probability"]

    for epochs in (1, 2):
        train(data, tmp_path, plan=short_run / "plan.yaml", augmentation=0.5, epochs=epochs)
        assert rotation(tmp_path) == rotation(short_run) / 2 > 0


@pytest.mark.parametrize("id", ["train#preprocessing", "validate#preprocessing", "train#dataset#transform"])
def test_preprocessing_that_inference_would_not_get_is_refused(id, data, tmp_path):
    own = {"_target_": "Compose", "transforms": [faults.PREPROCESS, {"_target_": "Identity"}]}
    assert "would not reach inference" in refusal(train, data, tmp_path / "run", **{id: own})


def test_settings_that_can_have_no_effect_are_refused(data, short_run, tmp_path):
    split, out = short_run / "split.json", tmp_path / "run"
    assert "not BIDS" in refusal(train, data, out, contrasts="T2w")
    assert "patience can have no effect" in refusal(train, data, out, fold="all", patience=1)
    assert "device has no value" in refusal(train, data, out, device="")
    assert "--model is given twice" in refusal(main, ["predict", "D", "--model", "A", "--model=B"])
    assert "holds a single split" in refusal(train, data, out, split=split, fold=2)
    assert "stratify_by can have no effect" in refusal(train, data, out, split=split, stratify_by="case")
    assert "mirror can have no effect" in refusal(evaluate, data, out, predictions=data / "labels", mirror=True)
    assert "only the dataset's own scans and labels" in refusal(evaluate, data, out, predictions=data)
    (tmp_path / "folds.json").write_text(json.dumps([json.loads(split.read_text())] * 2))
    assert "lists 2" in refusal(run, "crossval", data, output_dir=out, split=tmp_path / "folds.json", folds=3)


def test_a_stored_run_with_a_changed_optimizer_continues(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "0.1.0" / "segmentation"
    folder = shutil.copytree(stored / "stopped", tmp_path / "run")
    record = json.loads((folder / "run.json").read_text())
    wiring = {"params": "$@network.parameters()", "weight_decay": "$@job.plan.training.weight_decay"}
    record["overrides"]["optimizer"] = {"_target_": "tachyvox.engine.optimizer.AdamW", **wiring, "lr": 0.002}
    (folder / "run.json").write_text(json.dumps(record))
    settings = {"cache": "none", "network_def#features": [4, 8]}
    assert "optimizer::lr: was 0.002" in refusal(train, stored / "data", folder, **settings, **{"optimizer#lr": 0.1})
    train(stored / "data", folder, **settings, **{"optimizer#lr": 0.002})
    assert column(folder / "history.csv", "step") == [3, 6]
