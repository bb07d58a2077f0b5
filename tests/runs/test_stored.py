"""Runs and bundles as releases stored them, which must open, continue and predict for ever. See stored/make.py."""

import shutil
import sys
from pathlib import Path

import h5py
import monai.bundle
import numpy as np
import pytest

from commands import column, largest_difference, last_weights, predict, rows, train, weights
from phantoms import voxels
from stored_runs import SETTINGS
from tachyvox.networks.unet import ResidualUNet

RELEASES = sorted(path.parent for path in Path(__file__).parents[1].glob("stored/*/segmentation"))
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def values(path):
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file["reconstruction"][()] / file["reconstruction"][()].max()
    if path.suffix == ".csv":
        return np.array([[float(cell) for cell in list(row.values())[2:]] for row in rows(path)])
    return voxels(path).astype(float)


def assert_same_predictions(stored, made):
    files = [path.relative_to(stored) for path in stored.rglob("*.*") if path.name != "flags.csv"]
    assert files
    for file in files:
        assert np.ptp(values(stored / file)) > 0
        assert np.abs(values(stored / file) - values(made / file)).mean() < 1e-3


def test_there_is_a_release():
    assert RELEASES


@every_release
@pytest.mark.parametrize("task", SETTINGS)
def test_a_stored_run_predicts_the_same(release, task, tmp_path):
    made = predict(release / task / "data", tmp_path, model=release / task / "finished")
    assert_same_predictions(release / task / "predictions", made)


@every_release
@pytest.mark.parametrize("task", SETTINGS)
def test_a_stopped_run_continues_to_the_same_weights_and_can_be_extended(release, task, tmp_path):
    run, settings = shutil.copytree(release / task / "stopped", tmp_path / "run"), SETTINGS[task]
    train(release / task / "data", run, **settings)
    assert "Continuing the run from step 4" in (run / "train.log").read_text()
    assert largest_difference(last_weights(run), last_weights(release / task / "finished")) < 1e-3
    train(release / task / "data", run, epochs=3, **settings)
    assert column(run / "history.csv", "step") == [3, 6, 9]


@every_release
def test_a_stored_bundle_predicts_the_same(release, tmp_path):
    stored = release / "segmentation"
    assert_same_predictions(stored / "predictions", predict(stored / "data", tmp_path, model=stored / "bundle.zip"))


@every_release
@pytest.mark.filterwarnings("ignore:parsing config_file")
@pytest.mark.parametrize("workflow", ["inference", "train"])
def test_monai_loads_a_stored_bundle_with_todays_package(release, workflow, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.unpack_archive(release / "segmentation" / "bundle.zip", tmp_path)
    network = monai.bundle.load("bundle", bundle_dir=tmp_path, workflow_type=workflow, device="cpu")
    assert type(network) is ResidualUNet
    assert largest_difference(network.state_dict(), weights(release / "segmentation" / "finished")) == 0
