"""Real processes under torchrun, compared with one."""

import json

import numpy as np
import pytest

import faults
from caches import ROOM_FOR_THREE_CASES_GB, entries
from commands import SHORT, evaluate, launch, predict, rows, start, train
from nodes import ROUNDING, two_nodes
from phantoms import voxels, write_dataset
from stopping import assert_same_run, stop

UNEVEN = {**SHORT, "batch_size": 5}


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("alone"), **UNEVEN)


@pytest.fixture(scope="module")
def pair(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    settings = {**UNEVEN, **faults.noting_cases(folder / "noted")}
    return folder, launch("train", data, output_dir=folder / "run", cache_dir=folder / "cache", processes=2, **settings)


def test_two_processes_train_the_weights_and_statistics_of_one(pair, alone):
    assert_same_run(pair[0] / "run", alone, ROUNDING)


def test_processes_divide_the_preparation_of_a_shared_cache(pair):
    prepared = faults.noted_cases(pair[0] / "noted")
    assert sorted(case for _, case in prepared) == [f"case_{index}" for index in range(6)]
    assert {rank for rank, _ in prepared} == {"0", "1"}


def test_there_is_one_log_one_voice_and_the_best_score_comes_last(pair):
    log, screen = (pair[0] / "run" / "train.log").read_text(), pair[1].output
    assert all(f"[process {rank}] INFO Process {rank} has finished" in log for rank in (0, 1))
    assert "Process 1 of 2: cpu" in log
    assert screen.count("Epoch 2:") == 1
    best = json.loads((pair[0] / "run" / "run.json").read_text())["result"]["best_score"]
    assert f"Best validation dice {best:.4f}" in screen.splitlines()[-1]


def test_a_model_from_two_processes_predicts_in_one(data, pair, alone, tmp_path):
    first, second = (predict(data, tmp_path / run.name, model=run) for run in (pair[0] / "run", alone))
    assert (voxels(first / "case_0_seg.nii.gz") == voxels(second / "case_0_seg.nii.gz")).mean() > 0.999


def test_three_processes_match_one_with_fewer_samples_and_validation_cases_than_processes(data, tmp_path):
    settings = {**SHORT, "batch_size": 5, "accumulation": 2}  # passes of 3 and of 2 samples
    launch("train", data, output_dir=tmp_path / "three", processes=3, cache="memory", num_workers=1, **settings)
    assert_same_run(tmp_path / "three", train(data, tmp_path / "one", **settings), ROUNDING)


def test_a_sharded_run_matches_and_continues_unsharded_in_one_process(data, alone, tmp_path, monkeypatch):
    settings = {**UNEVEN, **faults.in_training()}
    stop("SIGTERM:0:1", monkeypatch, data, tmp_path, **settings)
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "SIGUSR1:1:2")
        sharded = start("train", data, output_dir=tmp_path, processes=2, parallel="model", recompute=True, **settings)
    assert sharded.finish().status == 75, sharded.output
    assert len(rows(tmp_path / "history.csv")) == 1
    assert_same_run(train(data, tmp_path, **settings), alone, ROUNDING)


def test_two_nodes_with_a_cold_cache_each_match_one_process(data, alone, tmp_path):
    settings = {**UNEVEN, "datasets#persistent#_target_": "faults.starting_cold"}
    for node in two_nodes(data, tmp_path / "run", lambda node: {"cache_dir": tmp_path / f"cache{node}"}, **settings):
        node.succeed()
    assert_same_run(tmp_path / "run", alone, ROUNDING)
    assert [len(entries(tmp_path / f"cache{node}")) for node in (0, 1)] == [5, 5]  # less what the other validates


def test_smart_windows_hold_different_cases_and_an_unset_batch_serves_every_process(data, tmp_path):
    settings = {**SHORT, "epochs": 3, "fold": "all", **faults.noting_cases(tmp_path / "noted")}
    room_for_two_each = 2 * ROOM_FOR_THREE_CASES_GB
    launch(
        "train", data, output_dir=tmp_path / "run", processes=3, cache="smart", cache_gb=room_for_two_each, **settings
    )
    held = [{case for rank, case in faults.noted_cases(tmp_path / "noted") if rank == own} for own in "012"]
    assert (list(map(len, held)), len(set.union(*held))) == ([2, 2, 2], 6)
    assert "batch_size: 3" in (tmp_path / "run" / "plan.yaml").read_text()


@pytest.fixture(scope="module")
def uneven_data(tmp_path_factory):
    """Padding repeats the first case, which is unlike the others."""
    root = write_dataset(tmp_path_factory.mktemp("uneven"), cases=1, shape=(60, 50, 40))
    return write_dataset(root, cases=3, first=1)


def test_scores_do_not_depend_on_the_number_of_processes(uneven_data, model, tmp_path):
    summary = evaluate(uneven_data, tmp_path / "one", model=model)
    launch("evaluate", uneven_data, output_dir=tmp_path / "three", model=model, processes=3, amp=False, device="cpu")
    assert json.loads((tmp_path / "three" / "summary.json").read_text()) == summary
    assert rows(tmp_path / "three" / "metrics.csv") == rows(tmp_path / "one" / "metrics.csv")


def test_each_file_is_written_once_and_a_bad_one_gives_status_two(model, tmp_path):
    scans = write_dataset(tmp_path / "scans", cases=3) / "images"
    (scans / "case_1.nii.gz").write_bytes(b"")
    process = start(
        "predict", scans, output_dir=tmp_path / "two", model=model, processes=2, amp=False, device="cpu"
    ).finish()
    assert process.status == 2, process.output
    assert "case_1.nii.gz" in process.output
    assert "Traceback" not in process.output
    assert (tmp_path / "two" / ".tachyvox-outputs").read_text().count("_seg") == 2
    for name in ("case_0", "case_2"):
        alone = predict(scans / f"{name}.nii.gz", tmp_path / name, model=model)
        assert np.array_equal(voxels(alone / f"{name}_seg.nii.gz"), voxels(tmp_path / "two" / f"{name}_seg.nii.gz"))
