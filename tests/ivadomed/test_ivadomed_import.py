import json
import re
import shlex

import numpy as np
import pytest
import yaml
from scipy import ndimage

from commands import Process, largest_difference, last_weights, refusal, run
from ivadomed_configs import SOFTSEG
from phantoms import save
from tachyvox.bundle_files import CONFIG_FILES
from tachyvox.cli import main
from tachyvox.phantom import make_phantom

KEY = "0123456789abcdef" * 2


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def imported(tmp_path):
    def convert(config, name="config"):
        (tmp_path / f"{name}.json").write_text(config if isinstance(config, str) else json.dumps(config))
        run("import", f"{name}.json")
        return yaml.safe_load((tmp_path / f"{name}.yaml").read_text(encoding="utf-8"))

    return lambda config, *name: convert({"default_model": {}, **config} if isinstance(config, dict) else config, *name)


def leaves(node, prefix=""):
    for key, value in node.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [prefix + key]


def words(text):
    return set(re.split(r"[\s,]+", text))


def test_each_key_is_translated_or_listed(imported, tmp_path, capsys):
    assert imported(SOFTSEG) == {
        "dataset_dir": [str(tmp_path / "bids")],
        "output_dir": str(tmp_path / "results"),
        "contrasts": ["T2w"],
        "multichannel": False,
        "label_suffix": [["_lesion-soft"]],
        "soft_labels": True,
        "spatial_dims": 3,
        "patch_size": [16, 16, 8],
        "spacing": [1, 1.25, 2],
        "seed": 7,
        "stratify_by": "pathology",
        "hold_out": {"site": ["north"]},
        "folds": 3,
        "batch_size": 3,
        "epochs": 2,
        "patience": 9,
        "min_improvement": 0.01,
        "learning_rate": 5e-4,
        "balance_by": "label",
        "loss_name": "adaptive_wing",
        "threshold": 0.4,
        "fill_holes": True,
    }
    screen, file = capsys.readouterr().out, (tmp_path / "config.yaml").read_text(encoding="utf-8")
    keys, listed = set(leaves(SOFTSEG)), words(screen.partition("Differs:")[0])
    assert keys & listed == keys - words(file.partition("Translated:")[2])
    assert {"gpu_ids", "postprocessing.remove_small.thr", "something_new.deep.deeper"} <= listed <= words(file) | {""}
    assert "--gpu_ids 3" in screen


def test_omitted_keys_have_ivadomeds_defaults(imported, capsys):
    settings = imported({})
    expected = {"spatial_dims": 2, "slice_axis": "axial", "slice_filter": "empty_input", "loss_name": "dice"}
    expected |= {"batch_size": 18, "epochs": 100, "seed": 6, "folds": 4, "soft_labels": False}
    assert settings.items() >= expected.items()
    assert "tachyvox train DATA --output_dir RUN --args_file" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("axis", "in_plane", "in_3d"),
    [("sagittal", [2, 1], [3, 2, 1]), ("coronal", [2, 1], [2, 3, 1]), ("axial", [1, 2], [1, 2, 3])],
)
def test_height_width_and_depth_become_ras(imported, axis, in_plane, in_3d):
    config = {
        "loader_parameters": {"slice_axis": axis, "slice_filter_params": {"filter_empty_mask": True}},
        "default_model": {"length_2D": [1, 2]},
        "transformation": {"Resample": {"hspace": 1, "wspace": 2, "dspace": 3}},
    }
    flat = imported(config, "flat")
    assert (flat["spacing"], flat["patch_size"], flat["slice_filter"]) == (in_plane, in_plane, "empty_mask")
    solid = imported({**config, "UNet3D": {"applied": True, "length_3D": [1, 2, 3], "attention": True}}, "solid")
    assert (solid["spacing"], solid["patch_size"], solid["architecture"]) == (in_3d, in_3d, "attention_unet")
    assert "slice_axis" not in solid


def test_raters_sizes_and_earlier_models(imported, tmp_path):
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier" / "plan.yaml").touch()
    config = {
        "loader_parameters": {"target_suffix": [["_a1", "_a2"], "_b"]},
        "postprocessing": {"remove_small": {"unit": "mm3", "thr": [5, 5]}, "binarize_prediction": {"thr": -1}},
    }
    for name, model in (("earlier", str(tmp_path / "earlier")), ("best_model.pt", None)):
        settings = imported({**config, "training_parameters": {"transfer_learning": {"retrain_model": name}}}, name)
        assert (settings["label_suffix"], settings["remove_small_mm3"]) == ([["_a1", "_a2"], ["_b"]], 5)
        assert (settings.get("model"), settings.get("threshold")) == (model, None)


def test_text_stays_text_and_the_key_stays_behind(imported, tmp_path, capsys):
    config = {
        "path_output": "$HOME: a #b",
        "loader_parameters": {"path_data": "data"},
        "wandb": {"wandb_api_key": KEY, "run_name": "two\nwords: 1"},
        "split_dataset": {"data_testing": {"data_type": "site", "data_value": ["007", "no", "1e3", "a, b"]}},
        "odd\nfold: 3\u2028cache: none": 1,
    }
    settings, screen = imported(config, "it's a; name"), capsys.readouterr().out
    assert settings["output_dir"] == str(tmp_path / "$HOME: a #b")
    assert settings["hold_out"] == {"site": ["007", "no", "1e3", "a, b"]}
    assert settings["trackers"] == ["wandb"]
    assert not settings.keys() & {"fold", "cache", "words"}
    file = tmp_path / "it's a; name.yaml"
    assert shlex.split(screen.splitlines()[-1]) == ["tachyvox", "train", "--args_file", str(file)]
    assert KEY not in screen + file.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('{"default_model": ', "line 1"),
        ("[]", "not an ivadomed configuration"),
        ({"wandb": KEY}, "wandb must be an object"),
        ({"training_parameters": {"batch_size": "many"}}, "training_parameters.batch_size must be a whole number"),
        ({"loader_parameters": {"slice_axis": "oblique"}}, "one of sagittal, coronal, axial"),
        ({"loader_parameters": {"target_suffix": {"a": 1}}}, "target_suffix must be text"),
        ({"default_model": {"length_2D": [8, 8, 8]}}, "length_2D"),
        ({"transformation": {"Resample": {"hspace": 1}}}, "needs hspace and wspace"),
        ({"split_dataset": {"balance": "$1 + 1"}}, "as code"),
    ],
)
def test_bad_configurations_are_refused(imported, tmp_path, config, cause):
    message = refusal(imported, config)
    assert cause in message and "config.json" in message and KEY not in message
    assert not (tmp_path / "config.yaml").exists()


def test_nothing_is_overwritten(imported, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "exists" in refusal(imported, {})
    run("import", "config.json", output="other/new.yaml")
    assert (tmp_path / "config.yaml").read_text() == "mine"
    assert (tmp_path / "other" / "new.yaml").exists()


def write_unbalanced_bids(root):
    """Ten subjects, of whom three have a lesion."""
    table = ["participant_id\tsite\tpathology"]
    for index in range(10):
        subject, sick = f"sub-{index:02}", index < 3
        image, labels = make_phantom(index, (20, 18, 16))
        soft = ndimage.gaussian_filter(((labels > 0) & sick).astype(np.float32), 1)
        save(root / subject / "anat" / f"{subject}_T2w.nii.gz", image)
        save(root / "derivatives" / "labels" / subject / "anat" / f"{subject}_T2w_lesion-soft.nii.gz", soft)
        table.append(f"{subject}\t{'north' if index == 9 else 'south'}\t{'ms' if sick else 'none'}")
    (root / "participants.tsv").write_text("\n".join(table) + "\n")
    (root / "dataset_description.json").write_text('{"Name": "phantoms", "BIDSVersion": "1.9.0"}')


def test_an_unbalanced_3d_softseg_trains_alike_on_one_process_and_two(imported, tmp_path, capsys):
    write_unbalanced_bids(tmp_path / "bids")
    imported(SOFTSEG)
    _, *command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    short = ["--steps_per_epoch=3", "--amp=false", "--device=cpu", "--num_workers=0", f"--cache_dir={tmp_path}/cache"]
    main([*command, *short])
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2"]
    monai = ["-m", "monai.bundle", "run", "training", "--config_file", CONFIG_FILES["training"], *command[1:]]
    Process(*torchrun, *monai, *short, "--output_dir=two").succeed()

    plan = yaml.safe_load((tmp_path / "two" / "plan.yaml").read_text())["recipe"]
    assert (plan["loss"], plan["labels"]["activation"], plan["patch"]) == ("adaptive_wing", "relu", [16, 16, 8])
    assert json.loads((tmp_path / "two" / "split.json").read_text())["test"] == ["sub-09/anat/sub-09_T2w"]
    difference = largest_difference(last_weights(tmp_path / "results"), last_weights(tmp_path / "two"))
    assert difference < 1e-4
