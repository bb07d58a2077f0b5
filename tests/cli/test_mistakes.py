import json
import shutil

import numpy as np
import pytest

from commands import (
    SHORT,
    Process,
    arguments,
    evaluate,
    largest_difference,
    last_weights,
    predict,
    refusal,
    rows,
    run,
    train,
)
from phantoms import save, voxels, write_dataset
from tachyvox.bundle_files import CONFIG_FILES
from tachyvox.settings import parse_settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'?"),
        ({"mirror": True}, "belongs to inference and evaluation"),
        ({"cache": "disk"}, "auto, persistent, smart, memory, none"),
        ({"epochs": 2.5}, "epochs must be a whole number from 1"),
        ({"amp": "maybe"}, "true or false"),
        ({"fold": 7}, "Choose from 0 to 4"),
        ({"gpu_ids": 99, "device": "cuda"}, "there is no GPU 99"),
        ({"accelerations": 4}, "does not apply to segmentation"),
        ({"task": "reconstruction"}, "the data is for segmentation"),
        ({"architecture": "segresnett"}, "Did you mean 'segresnet'?"),
        ({"loss_name": "dise"}, "Did you mean 'dice'?"),
        ({"balance_by": "site"}, "no column 'site'"),
        ({"patch_size": "16,16"}, "one value or 3"),
        ({"cache": "memory", "cache_gb": 1e-5}, "Raise cache_gb"),
        ({"accumulation": 9}, "cannot exceed batch_size"),
        ({"train#samplr": 1}, "Did you mean 'train::sampler'?"),
        ({"trian#sampler#shuffle": False}, "Did you mean 'train'?"),
        ({"train#sampler#shufle": False}, "Did you mean 'shuffle'?"),
        ({"loss": {"_target_": "DiseLoss"}}, "no class or function 'DiseLoss'"),
        ({"loss": {"_target_": "DiceLoss", "sigmoid": True, "softmax": True}}, "The override of loss cannot be built"),
        (
            {"network_def": {"_target_": "faults.TinyNetwork", "width": 2, "out_channels": 5}},
            "where the labels need (3,",
        ),
        ({"plan": "nowhere.yaml"}, "nowhere.yaml"),
        ({"model": "nowhere"}, "does not exist"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_setting_is_refused_and_leaves_nothing(settings, message, data, tmp_path):
    assert message in refusal(train, data, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_values_are_taken_as_they_were_meant():
    typed = {
        "amp": "false",
        "fold": "0",
        "gpu_ids": "0,1",
        "learning_rate": "1e-4",
        "plan": "~/p.yaml",
        "epochs": "null",
    }
    settings = parse_settings({**typed, "label_suffix": "[[_a, _b], _007]", "hold_out": "site=007,B"}, "training")
    assert (settings.amp, settings.fold, settings.gpu_ids, settings.learning_rate, settings.epochs) == (
        False,
        0,
        (0, 1),
        1e-4,
        None,
    )
    assert (settings.label_suffix, settings.hold_out) == ((("_a", "_b"), ("_007",)), {"site": ("007", "B")})
    assert "~" not in str(settings.plan)


def test_monais_command_line_refuses_a_typo_in_an_args_file_without_a_traceback(data, tmp_path):
    (tmp_path / "args.json").write_text(json.dumps({"max_minute": 1}))
    flags = arguments(
        "training",
        config_file=CONFIG_FILES["training"],
        args_file="args.json",
        dataset_dir=data,
        output_dir="run",
        **SHORT,
    )
    process = Process("-m", "monai.bundle", "run", *flags, cwd=tmp_path).finish()
    assert process.status == 2
    assert "Did you mean 'max_minutes'?" in process.output
    assert "Traceback" not in process.output


def test_help_describes_the_settings_without_importing_torch():
    script = "import sys, tachyvox.cli; tachyvox.cli.main(['train', 'DATA', '-h']); assert 'torch' not in sys.modules"
    assert "--max_minutes" in Process("-c", script).succeed().output


def test_help_appended_to_monais_command_does_not_train(data, tmp_path, capsys):
    import monai.bundle

    with pytest.raises(SystemExit, match="0"):
        monai.bundle.run(
            "training",
            config_file=str(CONFIG_FILES["training"]),
            dataset_dir=str(data),
            output_dir=str(tmp_path / "run"),
            help=True,
        )
    assert "--max_minutes" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_missing_things_are_named(data, tmp_path):
    assert "is empty" in refusal(train, tmp_path, tmp_path.parent / "run")
    assert "output_dir is not set" in refusal(run, "train", data)
    assert "Did you mean 'train'?" in refusal(run, "trian")
    assert "does not exist" in refusal(predict, data, tmp_path / "out", model=tmp_path / "none")
    assert "no trained model" in refusal(evaluate, data, tmp_path / "out", model=tmp_path)


def test_weights_that_do_not_fit_the_plan_are_refused(data, short_run, tmp_path):
    edited = shutil.copytree(short_run, tmp_path / "run")
    (edited / "plan.yaml").write_text((edited / "plan.yaml").read_text().replace("depth: 1", "depth: 2"))
    assert "does not fit the plan's network" in refusal(predict, data, tmp_path / "out", model=edited)
    (edited / "plan.yaml").write_text(
        (edited / "plan.yaml").read_text().replace("format_version: 2", "format_version: 9")
    )
    assert "Upgrade" in refusal(predict, data, tmp_path / "out", model=edited)


def test_every_bad_scan_is_named_before_training(tmp_path):
    data = write_dataset(tmp_path / "data")
    (data / "images" / "case_1.nii.gz").write_bytes((data / "images" / "case_1.nii.gz").read_bytes()[:2000])
    (data / "labels" / "case_2.nii.gz").write_bytes(b"")
    elsewhere = np.eye(4)
    elsewhere[:3, 3] = 500
    save(data / "labels" / "case_3.nii.gz", voxels(data / "labels" / "case_3.nii.gz"), elsewhere)
    lines = refusal(train, data, tmp_path / "run").splitlines()[1:]
    assert [
        next(index for index in range(6) if f"case_{index}" in line)
        for line in sorted(lines, key=lambda line: line.split("case_")[1])
    ] == [1, 2, 3]
    assert not (tmp_path / "run").exists()


def test_fractions_and_undeclared_values_are_refused(tmp_path):
    data = write_dataset(tmp_path / "data", cases=2)
    (data / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "organ": 1}}))
    assert "case_0: 2" in refusal(train, data, tmp_path / "run")
    save(data / "labels" / "case_1.nii.gz", voxels(data / "labels" / "case_1.nii.gz") / np.float32(2))
    assert "soft_labels" in refusal(train, data, tmp_path / "run")


def test_untidy_files_train_the_same_weights_as_tidy_ones(data, short_run, tmp_path):
    untidy = shutil.copytree(data, tmp_path / "data")
    for index in range(6):
        image, label = (untidy / kind / f"case_{index}.nii.gz" for kind in ("images", "labels"))
        save(image, voxels(image)[..., None].astype(">f4") * 1024)  # beyond half precision
        flipped = np.diag([-1.0, 1, 1, 1])
        flipped[0, 3] = 19
        if index % 2:
            save(label, voxels(label)[::-1], flipped)
        else:
            save(label, voxels(label) * np.float32(0.99999), np.eye(4) + np.diag([1e-4, 0, 0, 0]))
    (untidy / "images" / "._case_0.nii.gz").write_bytes(b"\0\5")
    assert largest_difference(last_weights(train(untidy, tmp_path / "run")), last_weights(short_run)) == 0


def test_nan_voxels_constant_scans_and_twins_are_noted_and_trained_on(tmp_path):
    data = write_dataset(tmp_path / "data", cases=4)
    image = voxels(data / "images" / "case_0.nii.gz").astype(np.float32)
    image[0, 0, :2] = np.nan, np.inf
    save(data / "images" / "case_0.nii.gz", image)
    save(data / "images" / "case_1.nii.gz", np.full_like(image, 7))
    shutil.copy(data / "images" / "case_2.nii.gz", data / "images" / "case_3.nii.gz")
    log = (train(data, tmp_path / "run", fold="all") / "train.log").read_text()
    assert all(note in log for note in ("case_0.nii.gz has 2 NaN", "case_1.nii.gz is constant", "case_2 = case_3"))


def test_signs_that_monai_or_fire_would_interpret_stay_text_in_paths(data, short_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data, "Study #3, é")
    train("Study #3, é", "@1e3#x")
    assert largest_difference(last_weights(tmp_path / "@1e3#x"), last_weights(short_run)) == 0


def test_a_dataset_that_numbers_the_models_classes_otherwise_is_refused(tmp_path):
    data = write_dataset(tmp_path / "data", cases=2)
    (data / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "organ": 1, "lesion": 2}}))
    model = train(data, tmp_path / "run", epochs=1)
    (data / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "organ": 2, "lesion": 1}}))
    assert "'organ' is [1] to the model" in refusal(evaluate, data, tmp_path / "scores", model=model)
    evaluate(data, tmp_path / "scores", model=model, classes="organ,lesion")
    organ = rows(tmp_path / "scores" / "metrics.csv")[0]
    assert float(organ["reference_mm3"]) == (voxels(data / "labels" / "case_0.nii.gz") == 2).sum()
