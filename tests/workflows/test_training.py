import json

import numpy as np
import pytest
import torch
import yaml
from monai.bundle import ConfigWorkflow

import faults
from commands import (
    SHORT,
    Process,
    arguments,
    column,
    largest_difference,
    last_weights,
    predict,
    refusal,
    rows,
    train,
    weights,
)
from phantoms import voxels, write_dataset
from tachyvox.bundle_files import CONFIG_FILES
from tachyvox.settings import settings_of

STOCK_UNET = {
    "_target_": "UNet",
    "spatial_dims": 3,
    "in_channels": 1,
    "out_channels": 3,
    "channels": [4, 8, 8, 8, 8],
    "strides": [2, 2, 2, 2],
    "norm": "batch",
}


def plan_of(run):
    return yaml.safe_load((run / "plan.yaml").read_text())


def test_a_run_learns_and_leaves_its_files(model):
    history = rows(model / "history.csv")
    assert [(row["epoch"], row["step"]) for row in history] == [("1", "60"), ("2", "120")]
    assert float(history[-1]["val_dice"]) > 0.8
    assert float(history[1]["train_loss"]) < float(history[0]["train_loss"])
    assert all(0 < float(row["data_wait"]) < 1 and float(row["samples_per_second"]) > 0 for row in history)
    split = json.loads((model / "split.json").read_text())
    assert sorted(split["train"] + split["validation"]) == [f"case_{index}" for index in range(6)]
    best = max(history, key=lambda row: float(row["val_dice"]))
    assert (
        f"dice {float(best['val_dice']):.4f} at epoch {best['epoch']}"
        in (model / "train.log").read_text().splitlines()[-1]
    )
    assert all(tensor.is_contiguous() and "module" not in name for name, tensor in weights(model).items())


@pytest.mark.parametrize("workflow", CONFIG_FILES)
def test_the_yaml_lists_each_setting_with_its_default(workflow):
    config = yaml.safe_load(CONFIG_FILES[workflow].read_text())
    assert {entry.name: config[entry.name] for entry in settings_of(workflow)} == {
        entry.name: entry.default for entry in settings_of(workflow)
    }


@pytest.mark.parametrize(("workflow", "kind"), [("training", "train"), ("inference", "infer"), ("evaluation", "infer")])
def test_monai_finds_every_property_and_can_then_run(workflow, kind, data, model, tmp_path):
    settings = SHORT if kind == "train" else {"model": str(model)}
    bundle = ConfigWorkflow(
        str(CONFIG_FILES[workflow]),
        workflow_type=kind,
        dataset_dir=str(data),
        output_dir=str(tmp_path / "out"),
        **settings,
    )
    bundle.initialize()
    assert bundle.check_properties() == []
    (result,) = bundle.run()
    assert {
        "training": result.get("steps"),
        "inference": result.get("predicted"),
        "evaluation": result.get("with_cases_in_training", {}).get("cases"),
    }[workflow] == 6


def test_monais_command_line_runs_from_any_folder_with_spawned_workers(data, short_run, tmp_path):
    script = "import multiprocessing, runpy; multiprocessing.set_start_method('spawn'); "
    script += "runpy.run_module('monai.bundle', run_name='__main__')"
    flags = arguments(
        "training",
        config_file=CONFIG_FILES["training"],
        dataset_dir=data,
        output_dir="run",
        num_workers=1,
        **{**SHORT, "amp": "false"},
    )
    Process("-c", script, "run", *flags, cwd=tmp_path).succeed()
    assert largest_difference(weights(tmp_path / "run"), weights(short_run)) == 0


@pytest.mark.parametrize(
    "override",
    [
        {"train#dataset#data": "$@setup::items.train[:1]"},
        {"train#sampler#shuffle": "false"},
        {
            "train#sampler": {
                "_target_": "monai.data.DistributedSampler",
                "dataset": "@train::dataset",
                "num_replicas": 1,
                "rank": 0,
            }
        },
        {"loss": {"_target_": "DiceLoss", "to_onehot_y": True, "softmax": True}},
        {"optimizer#_target_": "torch.optim.SGD"},
        {"optimizer#lr": "1e-4"},
        {"seed": 1},
        {"augmentation": 0},
        {"accumulation": 2},
        {"loss_name": "tversky"},
    ],
    ids=lambda override: next(iter(override)),
)
def test_overriding_a_node_or_a_setting_changes_the_run(override, data, short_run, tmp_path):
    assert largest_difference(last_weights(train(data, tmp_path, **override)), last_weights(short_run)) > 1e-3


def test_a_stock_dataset_can_take_the_place_of_ours(data, short_run, tmp_path):
    train(data, tmp_path / "run", cache_dir=tmp_path / "cache", **{"train#dataset#_target_": "CacheDataset"})
    validated = json.loads((tmp_path / "run" / "split.json").read_text())["validation"]
    assert len(list((tmp_path / "cache" / "prepared").rglob("*.tachyvox"))) == len(validated)
    assert largest_difference(weights(tmp_path / "run"), weights(short_run)) == 0


@pytest.mark.parametrize(
    ("override", "name", "parameter"),
    [
        ({"network_def": STOCK_UNET}, "UNet", "model.0.conv.weight"),
        ({"network_def": {"_target_": "faults.TinyNetwork", "width": "$2 + 3"}}, "faults.TinyNetwork", "2.bias"),
        ({"network_def#depth": 2}, "unet", "encoder.0.refine.1.0.weight"),
        ({"architecture": "segresnet"}, "segresnet", "convInit.conv.weight"),
        ({"architecture": "attention_unet"}, "attention_unet", "model.1.attention.psi.0.conv.weight"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_network_is_trained_and_inference_rebuilds_it_from_the_plan(override, name, parameter, data, tmp_path):
    run = train(data, tmp_path / "run", epochs=1, **override)
    assert plan_of(run)["network"]["name"] == name
    assert parameter in weights(run)
    predict(data / "images" / "case_0.nii.gz", tmp_path / "out", model=run)
    assert voxels(tmp_path / "out" / "case_0_seg.nii.gz").shape == (20, 18, 16)


def test_swin_unetr_gets_a_patch_that_it_can_take(data, tmp_path):
    run = train(data, tmp_path, architecture="swin_unetr", spatial_dims=2, epochs=1, steps_per_epoch=1, fold="all")
    assert all(size % 32 == 0 for size in plan_of(run)["recipe"]["patch"])


def test_recomputation_changes_nothing_not_even_running_statistics(data, short_run, tmp_path):
    assert largest_difference(last_weights(train(data, tmp_path, recompute=True)), last_weights(short_run)) == 0


def test_without_batch_norm_accumulation_changes_only_rounding(data, tmp_path):
    settings = {"batch_size": 3, "network_def#norm": "instance"}
    whole, parts = (train(data, tmp_path / str(passes), accumulation=passes, **settings) for passes in (1, 2))
    assert largest_difference(last_weights(whole), last_weights(parts)) < 2e-4


def test_an_edited_plan_is_trained_as_written(data, short_run, tmp_path):
    plan = plan_of(short_run)
    plan["recipe"]["patch"], plan["network"]["arguments"]["features"][0] = [16, 16, 8], 4
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan).replace("0.006", "6e-3"))
    run = train(data, tmp_path / "run", plan=tmp_path / "plan.yaml")
    assert plan_of(run) == plan
    assert len(weights(run)["encoder.0.enter.0.weight"]) == 4


def test_a_loss_that_is_not_finite_stops_the_run(data, tmp_path):
    assert "not finite" in refusal(train, data, tmp_path, loss={"_target_": "faults.NanLoss"})
    assert not (tmp_path / "models" / "model.pt").exists()


def test_the_clock_ends_a_run_in_mid_epoch_and_that_epoch_is_validated(data, tmp_path):
    run = train(data, tmp_path, epochs="null", steps_per_epoch=100_000, max_minutes=0.02)
    (row,) = rows(run / "history.csv")
    assert float(row["seconds"]) >= 1.2
    assert 0 < int(row["step"]) < 100_000
    assert row["val_dice"]


def test_early_stopping_keeps_the_best_epoch(data, tmp_path):
    run = train(data, tmp_path, epochs=20, steps_per_epoch=1, patience=2, min_improvement=0.9)
    scores = column(run / "history.csv", "val_dice")
    assert len(scores) == 3
    assert json.loads((run / "run.json").read_text())["result"]["best_epoch"] == 1 + np.argmax(scores)


def test_model_pt_holds_the_best_weights_and_not_the_last(data, tmp_path):
    run = train(data, tmp_path, **faults.WORSENING)
    assert json.loads((run / "run.json").read_text())["result"]["best_epoch"] == 1
    assert weights(run)["encoder.0.enter.1.num_batches_tracked"] == 3
    assert last_weights(run)["encoder.0.enter.1.num_batches_tracked"] == 6


def test_one_subject_trains_without_validation(tmp_path):
    run = train(write_dataset(tmp_path / "data", cases=1), tmp_path / "run")
    assert "val_dice" not in rows(run / "history.csv")[0]
    assert largest_difference(weights(run), last_weights(run)) == 0


def test_nnunets_split_beside_the_data_is_used(tmp_path):
    data = write_dataset(tmp_path / "data", cases=3)
    folds = [{"train": ["case_0", "case_1"], "val": ["case_2"]}, {"train": ["case_1", "case_2"], "val": ["case_0"]}]
    (data / "splits_final.json").write_text(json.dumps(folds))
    run = train(data, tmp_path / "run", fold=1, epochs=1)
    assert json.loads((run / "split.json").read_text()) == {"train": ["case_1", "case_2"], "validation": ["case_0"]}


@pytest.mark.parametrize("same_classes", [True, False])
def test_fine_tuning_keeps_the_weights_and_replaces_the_last_layer_for_other_classes(same_classes, model, tmp_path):
    data = write_dataset(
        tmp_path / "data", cases=2, relabel=lambda labels: labels if same_classes else np.uint8(labels > 0)
    )
    tuned = weights(train(data, tmp_path / "run", model=model, epochs=1, steps_per_epoch=1, learning_rate=1e-9))
    base = weights(model)
    assert torch.allclose(tuned["encoder.1.enter.0.weight"], base["encoder.1.enter.0.weight"], atol=1e-6)
    assert len(tuned["head.bias"]) == (3 if same_classes else 2)
    assert not same_classes or torch.allclose(tuned["head.weight"], base["head.weight"], atol=1e-6)


def test_bf16_autocast_trains_where_the_processor_reports_it(data, short_run, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True}, raising=False)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)  # else torch emulates it
    run = train(data, tmp_path, amp=True)
    assert "Precision: bf16" in (run / "train.log").read_text()
    assert column(run / "history.csv", "train_loss") == pytest.approx(
        column(short_run / "history.csv", "train_loss"), abs=0.05
    )
    assert largest_difference(last_weights(run), last_weights(short_run)) > 0


def test_the_log_and_the_report_name_the_classes_that_were_not_learned(data, model, tmp_path):
    run = train(data, tmp_path, epochs=1, steps_per_epoch=1, learning_rate=1e-9)
    for file in ("train.log", "report.html"):
        assert "has not learned 2 of 2 classes" in (run / file).read_text()
        assert "not learned" not in (model / file).read_text()
