import os
import shutil
import signal
import threading

import pytest

import faults
from caches import ROOM_FOR_THREE_CASES_GB
from commands import SHORT, column, largest_difference, last_weights, refusal, rows, start, train, weights
from phantoms import save, voxels
from stopping import assert_same_run, stop
from tachyvox import outputs
from tachyvox.engine import checkpointer
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.runs.folder import RunFolder


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("where", "fault", "status"),
    [
        (faults.in_training, "SIGTERM:0:1", 75),
        (faults.in_training, "SIGUSR1:0:2", 75),
        (faults.in_training, "SIGINT:0:3", 75),
        (faults.in_training, "raise:0:5", 1),
        (faults.in_training, "raise:0:2", 1),
        (faults.in_validation, "SIGTERM:0:1", 75),
        (faults.in_validation, "SIGTERM:0:3", 75),
    ],
)
def test_a_stopped_run_ends_as_one_that_was_never_stopped(where, fault, status, data, short_run, tmp_path, monkeypatch):
    stop(fault, monkeypatch, data, tmp_path, status=status, **where())
    assert_same_run(train(data, tmp_path, **where()), short_run)


def test_a_signal_saves_at_the_next_step_and_a_smart_window_is_found_again(data, tmp_path, monkeypatch):
    settings = {"cache_gb": ROOM_FOR_THREE_CASES_GB, "epochs": 4, **faults.in_training()}
    stop("SIGTERM:0:7", monkeypatch, data, tmp_path / "run", cache="smart", **settings)
    assert last_weights(tmp_path / "run")["encoder.0.enter.1.num_batches_tracked"] == 8
    assert_same_run(
        train(data, tmp_path / "run", **settings), train(data, tmp_path / "whole", cache="smart", **settings)
    )


def test_a_long_epoch_is_saved_by_the_clock(data, short_run, tmp_path, monkeypatch):
    settings = {"train#own_handlers#3#minutes": 0, **faults.in_training()}
    stop("raise:0:2", monkeypatch, data, tmp_path, status=1, **settings)
    assert last_weights(tmp_path)["encoder.0.enter.1.num_batches_tracked"] == 2
    assert_same_run(train(data, tmp_path, **settings), short_run)


def test_a_kill_between_the_last_checkpoint_and_model_pt_loses_nothing(data, short_run, tmp_path, monkeypatch):
    publish = checkpointer.publish_weights
    with monkeypatch.context() as patch:
        patch.setattr(
            checkpointer,
            "publish_weights",
            lambda saved, folder: publish(saved, folder) if saved.progress.epochs < 2 else 1 / 0,
        )
        stop("none:0:0", monkeypatch, data, tmp_path, status=1)
    assert len(rows(tmp_path / "history.csv")) == 1
    assert_same_run(train(data, tmp_path), short_run)


@pytest.mark.skipif(os.name == "nt", reason="limits the size of files")
def test_a_write_that_fails_halfway_leaves_the_previous_checkpoint_whole(data, short_run, tmp_path, monkeypatch):
    import resource

    stop("SIGTERM:0:1", monkeypatch, data, tmp_path, **faults.in_training())
    before, limits = (tmp_path / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        message = refusal(train, data, tmp_path, **faults.in_training())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"Cannot write {tmp_path / 'checkpoint.pt'}" in message
    assert (tmp_path / "checkpoint.pt").read_bytes() == before
    assert_same_run(train(data, tmp_path, **faults.in_training()), short_run)


def test_max_minutes_counts_the_time_already_spent(data, tmp_path, monkeypatch):
    import torch

    settings = {"epochs": "null", "max_minutes": 10, **faults.in_training()}
    stop("SIGTERM:0:1", monkeypatch, data, tmp_path, **settings)
    saved = torch.load(tmp_path / "checkpoint.pt")
    saved["progress"]["seconds"] = 600 - 1e-6
    torch.save(saved, tmp_path / "checkpoint.pt")
    assert column(train(data, tmp_path, **settings) / "history.csv", "step") == [3]


def test_a_finished_run_is_left_as_it_is_until_epochs_is_raised(data, short_run, tmp_path, capsys):
    run = shutil.copytree(short_run, tmp_path / "run")
    before = snapshot(run)
    train(shutil.copytree(data, tmp_path / "moved"), run, num_workers=1)
    assert "already finished" in capsys.readouterr().out
    assert snapshot(run) == before
    train(data, run, epochs=3)
    assert column(run / "history.csv", "step") == [3, 6, 9]
    assert rows(run / "history.csv")[:2] == rows(short_run / "history.csv")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed: was unset, is now 1"),
        ({"batch_size": 4}, "batch_size: was 2, is now 4"),
        ({"epochs": 1}, "epochs: was 2, is now 1"),
        ({"cache": "smart"}, "cache: was persistent, is now smart"),
        ({"optimizer#lr": 0.1}, "optimizer::lr: was unset"),
    ],
)
def test_changed_settings_are_refused_by_name(change, message, data, short_run):
    before = snapshot(short_run)
    assert message in refusal(train, data, short_run, **change)
    assert snapshot(short_run) == before


def test_changed_data_is_refused_by_name(data, short_run, tmp_path):
    changed = shutil.copytree(data, tmp_path / "data")
    save(changed / "labels" / "case_4.nii.gz", voxels(changed / "labels" / "case_4.nii.gz").clip(0, 1))
    assert "the case case_4 has changed" in refusal(train, changed, short_run)


def test_another_tools_run_is_not_overwritten(data, tmp_path):
    (tmp_path / "history.csv").write_text("theirs")
    assert "holds another run" in refusal(train, data, tmp_path)
    assert (tmp_path / "history.csv").read_text() == "theirs"


def test_a_running_run_keeps_others_out_and_answers_ctrl_c_with_its_workers(data, short_run, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "LOCK_SECONDS", 0.1)
    run, mark, settings = tmp_path / "run", tmp_path / "mark", {**SHORT, **faults.in_training()}
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "wait:0:1")
        patch.setenv("FAULT_MARK", str(mark))
        process = start("train", data, output_dir=run, num_workers=2, **settings)
    process.wait_for(mark.exists)
    assert "Another run is using" in refusal(train, data, run, **settings)
    os.killpg(process.popen.pid, signal.SIGINT)  # as a terminal does
    assert process.finish().status == 75, process.output
    assert "Traceback" not in process.output
    assert_same_run(train(data, run, **settings), short_run)


@pytest.mark.parametrize(("fault", "status"), [("none:0:0", None), ("SIGTERM:0:4", 75), ("raise:0:5", 1)])
def test_a_best_epoch_too_short_for_a_checkpoint_still_gives_the_model(fault, status, data, tmp_path, monkeypatch):
    settings = {**faults.WORSENING, **faults.in_training()}
    saved_often = train(data, tmp_path / "often", **settings)
    written, write = [], RunFolder.write_checkpoint
    monkeypatch.setattr(RunFolder, "write_checkpoint", lambda *both: written.append(write(*both)))
    monkeypatch.setattr(checkpointer, "FREE_SECONDS", -1000)
    stop(fault, monkeypatch, data, tmp_path / "run", status=status, **settings) if status else train(
        data, tmp_path / "run", **settings
    )
    assert len(written) == (status != 1)
    assert largest_difference(weights(tmp_path / "run"), weights(saved_often)) == 0
    assert largest_difference(weights(tmp_path / "run"), last_weights(saved_often)) > 0


def test_training_goes_on_while_a_slow_disk_writes_and_ends_with_everything_saved(
    data, short_run, tmp_path, monkeypatch
):
    last_step_taken, write = threading.Event(), RunFolder.write_checkpoint
    count_step = SupervisedTrainer._count_step

    def counted(trainer, loss):
        count_step(trainer, loss)
        if trainer.progress.steps == 6:
            last_step_taken.set()

    monkeypatch.setattr(SupervisedTrainer, "_count_step", counted)
    monkeypatch.setattr(
        RunFolder, "write_checkpoint", lambda *both: write(*both) if last_step_taken.wait(30) else 1 / 0
    )
    assert_same_run(train(data, tmp_path), short_run)


def test_an_epoch_without_a_checkpoint_has_its_row_at_once_and_only_once(data, tmp_path, monkeypatch):
    run, settings = tmp_path / "run", {"epochs": 3, **faults.in_training()}
    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "FREE_SECONDS", 0)
        patch.setattr(checkpointer, "SAVING_SHARE", 0)
        stop("raise:0:8", monkeypatch, data, run, status=1, **settings)
    assert (len(rows(run / "history.csv")), RunFolder(run).read_checkpoint().progress.epochs) == (2, 1)
    assert_same_run(train(data, run, **settings), train(data, tmp_path / "whole", **settings))
