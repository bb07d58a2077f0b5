"""Tiny runs of every kind, each trained once for all the tests of ensembles, bundles and exports."""

import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

from commands import run, train
from kspace_files import write_kspace_file

BRIEF = {"epochs": 1, "steps_per_epoch": 3}
SETTINGS = {
    "slices": {"spatial_dims": 2},
    "varnet": {"network_def#cascades": 1, "learning_rate": 0.05},
    "kspace_unet": {"architecture": "unet", "learning_rate": 0.05},
    "classes": {"patch_size": 32, "batch_size": 4},
    "own": {"network_def": {"_target_": "faults.TinyNetwork", "width": 2}},
}
CLASSES = ("%fat", "<b>lean")
_made = {}


def write_kspace(root):
    for seed in range(2):
        write_kspace_file(root / f"case_{seed}.h5", slices=1, coils=2, seed=seed)


def write_pictures(root):
    for index, name in enumerate(CLASSES):
        (root / name).mkdir()
        for seed in range(3 * index, 3 * index + 3):
            pixels = np.random.default_rng(seed).integers(0, 120 * (index + 1), (24, 32, 3), np.uint8)
            Image.fromarray(pixels).save(root / name / f"case_{seed}.png")


@pytest.fixture
def trained(data, short_run, tmp_path_factory):
    """Gives the data and the run of a kind. Both are shared, so only to be read."""

    def get(kind):
        if kind not in _made:
            write = {"varnet": write_kspace, "kspace_unet": write_kspace, "classes": write_pictures}.get(kind)
            root = tmp_path_factory.mktemp("data") if write else data
            if write:
                write(root)
            _made[kind] = root, train(root, tmp_path_factory.mktemp(kind) / "run", **BRIEF, **SETTINGS[kind])
        return _made[kind]

    _made["volumes"] = data, short_run
    return get


def pack(model, output, **settings):
    run("pack", model, output=output, **settings)
    return output


def edited(source, target, change):
    """A copy of a run, whose plan `change` has altered in place."""
    shutil.copytree(source, target)
    plan = yaml.safe_load((target / "plan.yaml").read_text())
    change(plan)
    (target / "plan.yaml").write_text(yaml.safe_dump(plan))
    return target
