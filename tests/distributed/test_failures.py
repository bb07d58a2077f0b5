"""When one process fails, all end soon, say why, and leave a run that continues."""

import signal
import time

import psutil
import pytest

import faults
from commands import SHORT, start, train
from nodes import ROUNDING, two_nodes
from stopping import assert_same_run, stop

MINUTE = 60


def last_lines(process, count=4):
    return "\n".join(process.output.strip().splitlines()[-count:])


def test_a_process_killed_in_mid_validation_ends_all_and_the_run_continues(data, short_run, tmp_path, monkeypatch):
    settings = {**SHORT, **faults.in_validation()}
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "SIGKILL:1:2")  # in the second epoch's validation
        process = start("train", data, output_dir=tmp_path, processes=2, num_workers=1, **settings)
    process.wait_for((tmp_path / "checkpoint.pt").exists)
    family = process.family()
    assert process.finish(timeout=MINUTE).status == 1
    assert "Process 1 of 2" in last_lines(process)
    assert "killed" in last_lines(process)
    assert "Process 1 of 2 stopped answering" in (tmp_path / "train.log").read_text().splitlines()[-1]
    assert all(member.status() == psutil.STATUS_ZOMBIE for member in psutil.wait_procs(family, timeout=1)[1])
    assert_same_run(train(data, tmp_path, **settings), short_run, ROUNDING)


def test_an_exception_on_one_node_ends_the_other_which_names_it(data, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "raise:1:2")
    nodes = two_nodes(data, tmp_path, **SHORT, **faults.in_training())
    nodes[0].wait_for((tmp_path / "train.log").exists)
    for node in nodes:
        assert node.finish(timeout=MINUTE).status == 1
        assert "Process 1 of 2 failed: ZeroDivisionError: a bug in one process" in last_lines(node)
    assert 'raise ZeroDivisionError("a bug' in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGUSR1, 75), (signal.SIGKILL, -9)])
def test_a_signal_to_the_launcher_reaches_every_process(number, status, data, tmp_path):
    process = start("train", data, output_dir=tmp_path, processes=2, **{**SHORT, "steps_per_epoch": 100_000})
    process.wait_for((tmp_path / "train.log").exists)
    time.sleep(0.5)
    process.popen.send_signal(number)
    assert process.finish(timeout=MINUTE).status == status, process.output
    assert (tmp_path / "checkpoint.pt").exists() == (status == 75)


def test_running_out_of_memory_names_the_settings_that_help(data, tmp_path, monkeypatch, capsys):
    stop("memory:0:1", monkeypatch, data, tmp_path, status=1, **faults.in_training())
    message = capsys.readouterr().err
    assert all(name in message for name in ("Out of memory", "--recompute", "--accumulation", "--parallel model"))


def test_a_process_that_hangs_within_a_step_ends_all_with_advice(data, tmp_path):
    hanging = {"loss": {"_target_": "faults.HangingLoss", "rank": "$@group.rank"}}
    process = start("train", data, output_dir=tmp_path, processes=2, **SHORT, **hanging)
    assert process.finish(timeout=MINUTE).status == 1
    assert "the run is stuck" in last_lines(process) and "NCCL_DEBUG" in last_lines(process)
