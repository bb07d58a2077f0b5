import logging
import os
import re
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import h5py
import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import tachyvox
from commands import SHORT, Process, column, largest_difference, predict, refusal, weights
from phantoms import save, voxels
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.formats.fastmri import read_reconstruction
from tachyvox.networks import from_python
from tachyvox.phantom import write_classes, write_pictures
from tachyvox.simulate import simulate

PLAIN = {"amp": False, "device": "cpu"}
BRIEF = {**SHORT, "epochs": 1}


class Importable(nn.Conv3d):
    def __init__(self, in_channels, out_channels, size=1):
        super().__init__(in_channels, out_channels, size, padding="same")


def cross_entropy(prediction, target):
    return nn.functional.cross_entropy(prediction, target[:, 0].long())


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "tachyvox", "ignite", "monai.bundle.scripts", "users_own")]
    return (
        [(one.level, one.disabled, one.propagate, list(one.handlers)) for one in loggers],
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        (dict(os.environ), list(sys.path), torch.get_rng_state().tolist()),
    )


def test_importing_it_is_instant():
    Process("-c", "import sys, tachyvox; assert not {'torch', 'numpy'} & set(sys.modules)").succeed()


def test_an_interrupted_call_continues_to_the_commands_result_and_leaves_no_state(
    data, short_run, tmp_path, monkeypatch
):
    def interrupting(trainer, loss):
        os.kill(os.getpid(), signal.SIGINT)
        count_step(trainer, loss)

    count_step, folder, before = SupervisedTrainer._count_step, tmp_path / "<b>run", process_state()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SupervisedTrainer, "_count_step", interrupting)
        tachyvox.train(data, folder, **SHORT)
    assert (folder / "checkpoint.pt").exists()
    run = tachyvox.train(str(data), str(folder), **{**SHORT, "epochs": np.int64(2)})
    assert largest_difference(weights(run.path), weights(short_run)) == 0
    assert [row["train_loss"] for row in run.history] == column(folder / "history.csv", "train_loss")
    assert run.scores["dice"] == run.history[run.best_epoch - 1]["val_dice"]
    scores = tachyvox.evaluate(data, tmp_path / "scores", model=run, subset="validation", **PLAIN)
    assert scores.scores["dice"] == pytest.approx(np.mean([row["dice"] for row in scores.rows]))
    assert process_state() == before
    assert "&lt;b&gt;run" in run._repr_html_() and "<b>run" not in run._repr_html_()


def test_errors_are_raised_and_not_printed(data, tmp_path, capsys):
    def broken(prediction, target):
        raise ZeroDivisionError("my own")

    lock = threading.Lock()

    with pytest.raises(tachyvox.UserError, match="Did you mean 'epochs'"):
        tachyvox.train(data, tmp_path, epoch=1)
    with pytest.raises(tachyvox.UserError, match="does not exist"):
        tachyvox.predict(data, tmp_path, model=tmp_path / "none")
    with pytest.raises(tachyvox.UserError, match="does not exist"):
        tachyvox.load(tmp_path / "none")
    with pytest.raises(tachyvox.UserError, match="cannot be sent to other processes"):
        tachyvox.train(data, tmp_path / "run", loss=lambda *_: lock, processes=2)
    with pytest.raises(ZeroDivisionError, match="my own"):
        tachyvox.train(data, tmp_path / "run", loss=broken, **BRIEF)
    assert "Error" not in capsys.readouterr().err


def test_a_loaded_model_gives_what_predict_writes(data, model, tmp_path):
    affine = np.array([[0, -1.2, 0, 5], [0.9, 0, 0, 1], [0, 0, 1.1, 2], [0, 0, 0, 1]])
    array = voxels(data / "images" / "case_0.nii.gz")
    path = save(tmp_path / "scans" / "turned.nii.gz", array, affine)
    save(tmp_path / "scans" / "usual.nii.gz", array)
    turned, usual = map(voxels, tachyvox.predict(path.parent, tmp_path / "out", model=model, **PLAIN).files)
    assert set(np.unique(turned)) == {0, 1, 2} and (turned != usual).any()
    loaded = tachyvox.load(model, **PLAIN)
    for image in map(loaded, (path, nib.load(path))):
        assert np.array_equal(image.dataobj, turned) and np.allclose(image.affine, affine)
    assert np.array_equal(loaded(array, affine=affine), turned)
    assert np.array_equal(loaded(array), usual)
    for wrong, message in ((array[None], "channels first"), (tmp_path / "none.nii", "none.nii does not exist")):
        with pytest.raises(tachyvox.UserError, match=message):
            loaded(wrong)
    assert largest_difference(loaded.network.state_dict(), weights(model)) == 0
    for wrong, message in ((array[0], "for volumes"), (array * 1j, "real numbers"), (data, "not one scan")):
        with pytest.raises(tachyvox.UserError, match=message):
            loaded(wrong)


def test_a_loaded_model_takes_pictures(tmp_path):
    write_pictures(tmp_path / "data", range(3), (24, 32))
    run = tachyvox.train(tmp_path / "data", tmp_path / "run", **{**BRIEF, "steps_per_epoch": 15})
    path, loaded = tmp_path / "data" / "images" / "spot_000.jpg", tachyvox.load(run, **PLAIN)
    (written,) = tachyvox.predict(path, tmp_path / "out", model=run, **PLAIN).files
    picture, expected = (np.asarray(Image.open(file)) for file in (path, written))
    assert np.ptp(expected) > 0
    assert np.array_equal(loaded(picture), expected) and np.array_equal(loaded(path), expected)
    with pytest.raises(tachyvox.UserError, match="0 to 255"):
        loaded(picture / 255)


def test_a_loaded_model_takes_kspace(data, tmp_path):
    (path,) = simulate(save(tmp_path / "image.nii", voxels(data / "images/case_0.nii.gz")), tmp_path / "k", slices=2)
    (written,) = tachyvox.predict(path, tmp_path / "out", model="zero_filled", **PLAIN).files
    with h5py.File(path) as file:
        assert np.array_equal(tachyvox.load("zero_filled", **PLAIN)(file["kspace"][()]), read_reconstruction(written))


def test_classification_is_cross_validated_and_its_ensemble_loaded(tmp_path):
    write_classes(tmp_path / "data", range(12), (16, 16))
    (tmp_path / "data" / "ring").rename(tmp_path / "data" / "Ring")
    study = tachyvox.crossval(tmp_path / "data", tmp_path / "cv", folds=2, **BRIEF)
    assert len(study.folds) == 2 and len({row["case"] for row in study.rows}) == len(study.rows) == 12
    assert study.scores["accuracy"] == pytest.approx(np.mean([row["true"] == row["predicted"] for row in study.rows]))
    path = tmp_path / "data" / "cross" / "figure_000.png"
    (row,) = tachyvox.predict(path, tmp_path / "out", model=study, **PLAIN).rows
    expected = {name: row[f"probability_{name}"] for name in ("cross", "Ring", "round")}
    assert tachyvox.load(study, **PLAIN)(np.asarray(Image.open(path))) == expected
    assert {row["difference"] for row in tachyvox.compare(study, study.path / "metrics.csv").rows} == {0}


def test_an_own_network_and_loss_serve_this_session_and_tell_others_what_they_need(data, tmp_path, monkeypatch):
    network, scan = nn.Sequential(nn.Conv3d(1, 3, 3, padding=1)), data / "images" / "case_0.nii.gz"
    untrained = network[0].weight.clone()
    run = tachyvox.train(data, tmp_path / "run", network=network, loss=cross_entropy, **BRIEF)
    assert torch.equal(network[0].weight, untrained)
    assert 0 < (weights(run.path)["0.weight"] - untrained).abs().max() < 0.02
    fresh = nn.Sequential(nn.Conv3d(1, 3, 3, padding=1))
    assert len(tachyvox.train(data, run, network=fresh, loss=cross_entropy, **SHORT).history) == 2
    with pytest.raises(tachyvox.UserError, match="was cross_entropy"):
        tachyvox.train(data, run, network=fresh, loss=lambda prediction, target: prediction.mean(), **SHORT)
    expected = tachyvox.load(run, **PLAIN)(scan).dataobj

    monkeypatch.setattr(from_python, "objects", {})
    assert "network=" in refusal(predict, scan, tmp_path / "out", model=run.path)
    assert np.array_equal(tachyvox.load(run, network=fresh, **PLAIN)(scan).dataobj, expected)


def test_a_class_from_a_module_gets_the_plans_channels_and_serves_the_command(data, tmp_path):
    run = tachyvox.train(data, tmp_path / "run", network=Importable, **BRIEF)
    assert run.plan["network"] == {"name": "test_api.Importable", "arguments": {"in_channels": 1, "out_channels": 3}}
    assert list(predict(data / "images" / "case_0.nii.gz", tmp_path / "out", model=run.path).glob("*_seg.nii.gz"))
    wider = tachyvox.train(data, tmp_path / "wider", network=partial(Importable, size=3), **BRIEF)
    assert weights(wider.path)["weight"].shape == (3, 1, 3, 3, 3)


def test_an_edited_network_gets_another_name():
    def made(factor):
        namespace = {"nn": nn}
        exec(
            f"class Net(nn.Module):\n def forward(self, x): return {factor} * x",
            {"__name__": "cell", **namespace},
            namespace,
        )
        return from_python.name_of(namespace["Net"]())

    assert made(2) == made(2) != made(3)


def test_the_preview_is_the_batch_that_training_takes(data, tmp_path, monkeypatch):
    def noting(prediction, target):
        seen.append(target)
        return cross_entropy(prediction, target)

    seen = []
    monkeypatch.chdir(tmp_path)
    batch = tachyvox.preview(data, step=4, **SHORT)
    assert not list(tmp_path.iterdir())
    tachyvox.train(data, "run", loss=noting, **SHORT)
    assert torch.equal(torch.stack(batch.targets), seen[4]) and not torch.equal(seen[3], seen[4])
    assert batch._repr_html_().count("<img") == 3 * len(batch.inputs)


@pytest.mark.parametrize("task", ["segmentation", "classification", "reconstruction"])
def test_a_loaded_model_touches_no_file(task):
    stored = Path(__file__).parents[1] / "stored" / "0.1.0" / task
    first = min(path for path in (stored / "data").rglob("*.*") if "labels" not in path.parts)
    readers = {
        ".gz": voxels,
        ".png": lambda path: np.asarray(Image.open(path)),
        ".h5": lambda path: h5py.File(path)["kspace"][()],
    }
    array, model, events = readers[first.suffix](first), tachyvox.load(stored / "finished", **PLAIN), []
    before = array.copy()

    def note(event, arguments):  # a hook cannot be removed, so it listens only while the list is open
        if events[:1] == ["open list"] and re.match(r"open|os\.|tempfile|shutil|mmap", event):
            events.append((event, arguments[0]))

    sys.addaudithook(note)
    events.append("open list")
    first.open().close()
    results = [model(array), model(array)]
    del events[0]
    assert events == [("open", str(first))]
    np.testing.assert_equal(*results)
    assert np.array_equal(array, before)


def test_a_network_and_a_loss_from_a_script_serve_two_processes(data, tmp_path):
    script = f"""
import torch, tachyvox
class Mine(torch.nn.Conv3d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 3, padding=1)
loss = lambda logits, target: torch.nn.functional.cross_entropy(logits, target[:, 0].long())
for count in (1, 2):
    run = tachyvox.train({str(data)!r}, f"{tmp_path}/{{count}}", network=Mine, loss=loss, processes=count, **{BRIEF})
tachyvox.predict({str(data)!r}, "{tmp_path}/out", model=run, network=Mine, processes=2, **{PLAIN})
"""
    Process("-c", script).succeed()
    assert largest_difference(weights(tmp_path / "1"), weights(tmp_path / "2")) < 1e-4
    assert len(list((tmp_path / "out").glob("*_seg.nii.gz"))) == 6
