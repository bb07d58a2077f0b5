"""Runs store only the leaves of a config that the user changed, and reduce the whole nodes of version 1 likewise."""

import json
import zipfile
from pathlib import Path

import pytest
import yaml

from commands import train
from tachyvox.launching.invocation import Invocation
from tachyvox.runs.overrides import comparable, from_version_1
from tachyvox.workflows.request import apply_override

BUNDLE = Path(__file__).parents[1] / "stored" / "0.1.0" / "segmentation" / "bundle.zip"
SGD = {"_target_": "torch.optim.SGD", "params": "$@network.parameters()", "lr": 0.01}
STATS = {"_target_": "StatsHandler", "tag_name": "loss"}


def first_config():
    return yaml.safe_load(zipfile.ZipFile(BUNDLE).read("bundle/configs/train.yaml"))


def stored_by_version_1(overrides):
    """Each changed component of that release's own YAML, whole."""
    config, shipped = first_config(), first_config()
    for id, node in overrides.items():
        apply_override(config, id, node)
    groups = {"": (config, shipped), **{f"{name}::": (config[name], shipped[name]) for name in ("train", "validate")}}
    return {
        prefix + id: node
        for prefix, (own, usual) in groups.items()
        for id, node in own.items()
        if node != usual.get(id) and f"{id}::" not in groups
    }


def stored_now(overrides):
    return Invocation.of("training", overrides).request.overrides


@pytest.mark.parametrize(
    ("then", "now"),
    [
        ({"optimizer#lr": 0.002}, None),
        ({"optimizer#_target_": "torch.optim.SGD"}, None),
        ({"optimizer": SGD}, None),
        ({"optimizer": {**SGD, "weight_decay": 0.1}}, None),
        ({"network_def#depth": 2, "val_interval": 3}, None),
        ({"network_def": {"_target_": "UNet", "channels": [4, 8]}}, None),
        ({"loss": {"_target_": "DiceLoss", "softmax": True}}, None),
        ({"train#dataset#_target_": "CacheDataset", "validate#dataset#_target_": "CacheDataset"}, None),
        ({"train#sampler#shuffle": False}, None),
        ({"train#sampler": {"_target_": "torch.utils.data.RandomSampler", "data_source": "@train::dataset"}}, None),
        ({"train#trainer#max_gradient_norm": 3.0}, None),
        ({"train#handlers": [STATS]}, None),
        ({"train#handlers#3#minutes": 2}, {"train#own_handlers#3#minutes": 2}),
        ({"train#handlers": [*first_config()["train"]["handlers"], STATS]}, {"train#handlers": [STATS]}),
    ],
    ids=lambda overrides: overrides and next(iter(overrides)),
)
def test_the_same_command_agrees_with_what_version_1_stored(then, now):
    reduced = from_version_1(stored_by_version_1(then))
    assert comparable(reduced) == comparable(stored_now(now or then)) != {}


def test_a_run_stores_only_the_changed_leaves_and_repeats_them_in_its_command(data, tmp_path):
    run = train(data, tmp_path, **{"optimizer#lr": "1e-3", "train#own_handlers#0#decay": 0.5})
    record = json.loads((run / "run.json").read_text())
    assert record["overrides"] == {"optimizer::lr": 0.001, "train::own_handlers::0::decay": 0.5}
    assert record["sittings"][0]["command"].endswith("--optimizer::lr 0.001 --train::own_handlers::0::decay 0.5")
