"""The real libraries, offline or against a server on the loopback interface that the test starts."""

import json
import os
import shutil
import socket
import sqlite3
import struct
import sys
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from commands import SHORT, Process, column, launch, refusal, rows, train
from phantoms import write_dataset
from tachyvox.system.signals import stop_requested
from tachyvox.trackers import handler
from tachyvox.trackers.__main__ import without_credentials
from tachyvox.trackers.handler import Relay

ALL = "tensorboard,mlflow,wandb"
KEY = "0123456789abcdef" * 2 + "76543210"
PASSWORD = "opensesame"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), cases=5)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch, optional_packages):
    """The home and working directory, which must stay empty."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_", "XDG_"))]:
        monkeypatch.delenv(name)
    folder = tmp_path / "elsewhere"
    folder.mkdir()
    monkeypatch.chdir(folder)
    environment = {"HOME": folder, "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": KEY}
    for name, value in {**environment, "MLFLOW_DISABLE_TELEMETRY": "true", "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(handler, "LAST_WAIT_SECONDS", 150)  # for a busy machine
    return folder


def settings(tmp_path, **given):
    return {"cache_dir": tmp_path / "cache", "num_workers": 0, **given}


def tensorboard_losses(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (folder,) = (run / "tensorboard").iterdir()
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    assert b"plan.training.batch_size" in b"".join(events.PluginTagToContent("hparams").values())
    return [(event.step, event.value) for event in events.Scalars("train_loss")]


def query(run, statement):
    with closing(sqlite3.connect(run / "mlflow.db")) as database:
        return database.execute(statement).fetchall()


def wandb_records(run):
    """The log is in LevelDB's format: after 7 bytes, pieces with a checksum, a length and a kind, in 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = run.glob("wandb/offline-run-*/*.wandb")
    content, at, pieces = path.read_bytes(), 7, b""
    while at < len(content):
        if -at % 32768 < 7:
            at += -at % 32768
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def wandb_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def holding(run, *secrets):
    files = [path for path in run.rglob("*") if path.is_file()]
    return [path for path in files if any(secret.encode() in path.read_bytes() for secret in secrets)]


def tracker_processes():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):  # it ended just now
            found += [child] if child.status() != "zombie" and "tachyvox.trackers" in child.cmdline() else []
    return found


def test_a_continued_run_is_one_tracked_run_with_each_epoch_once(data, tmp_path, elsewhere, monkeypatch):
    run = train(data, tmp_path / "a run?", **settings(tmp_path, epochs=1))  # trackers are added later
    send = Relay.send
    with monkeypatch.context() as killed:  # as if between the third checkpoint and the trackers
        killed.setattr(Relay, "send", lambda self, **message: message.get("epoch") == 3 or send(self, **message))
        train(data, run, **settings(tmp_path, epochs=3, trackers=ALL))
    assert [epoch for epoch, _ in tensorboard_losses(run)] == [1, 2]
    train(data, run, **settings(tmp_path, epochs=4, trackers=ALL))

    assert "has stopped" not in (run / "train.log").read_text()
    losses = list(enumerate(column(run / "history.csv", "train_loss"), 1))
    assert len(losses) == 4
    assert tensorboard_losses(run) == [(epoch, pytest.approx(loss)) for epoch, loss in losses]

    assert query(run, "select name, status from runs") == [("a run?", "FINISHED")]
    assert query(run, "select step, value from metrics where key = 'train_loss' order by step") == losses
    names = {name for (name,) in query(run, "select key from metrics")}
    assert names == rows(run / "history.csv")[0].keys() - {"epoch"}
    assert query(run, "select value from params where key = 'plan.training.epochs'") == [("3",)]
    assert query(run, "select value from tags where key = 'plan.training.epochs'") == [("4",)]

    records = list(wandb_records(run))
    history = [wandb_values(record.history.item) for record in records if record.HasField("history")]
    assert [(row["_step"], row["train_loss"]) for row in history] == losses
    config = wandb_values(item for record in records for item in record.config.update)
    assert (config["settings.epochs"], config["plan.task"]) == (4, "segmentation")
    ids = {record.run.run_id for record in records if record.HasField("run")}
    assert ids == {json.loads((run / "tracking.json").read_text())["id"]}

    assert holding(run, KEY) == []
    assert list(elsewhere.rglob("*")) == []


def test_two_processes_make_one_tracked_run(data, tmp_path):
    run = tmp_path / "run"
    launch("train", data, output_dir=run, processes=2, **SHORT, **settings(tmp_path, trackers="tensorboard"))
    assert [epoch for epoch, _ in tensorboard_losses(run)] == [1, 2]
    assert len(list(run.glob("tensorboard/*/*"))) == 1

    shutil.rmtree(run / "tensorboard")  # a store that has lost everything gets it again
    train(data, run, **settings(tmp_path, epochs=3, trackers="tensorboard"))
    assert [epoch for epoch, _ in tensorboard_losses(run)] == [1, 2, 3]


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(401)
        self.end_headers()
        self.wfile.write(f"Unknown: {PASSWORD}".encode() if "mlflow" in self.path else b"Unknown key")

    do_POST = do_GET

    def log_message(self, *_):
        pass


def test_failing_trackers_cost_one_note_each_and_no_credential(data, tmp_path, monkeypatch):
    run = tmp_path / "run"
    run.mkdir()
    (run / "tensorboard").write_text("in the way")
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in ("MLFLOW_TRACKING_URI", "WANDB_BASE_URL"):
            monkeypatch.setenv(name, f"http://someone:{PASSWORD}@127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_MODE", "online")
        train(data, run, **settings(tmp_path, trackers=ALL))
        log = (run / "train.log").read_text()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        train(data, run, **settings(tmp_path, epochs=3, trackers="wandb"))
        server.shutdown()
    assert [log.count(f"The tracker {name} has stopped") for name in ALL.split(",")] == [1, 1, 1]
    assert "Unknown: [hidden]" in log and "the login in its server's address" in log
    assert "error 401" in (run / "train.log").read_text().removeprefix(log)
    assert len(rows(run / "history.csv")) == 3
    assert holding(run, KEY, PASSWORD) == []


@pytest.mark.parametrize("signalled", [False, True])
def test_a_hanging_tracker_delays_the_exit_only_by_the_limit(data, tmp_path, monkeypatch, signalled):
    monkeypatch.setattr(handler, "HURRIED_WAIT_SECONDS" if signalled else "LAST_WAIT_SECONDS", 0.5)
    send, moments = Relay.send, []

    def watch(self, **message):
        moments.append(time.monotonic())
        if signalled and "epoch" in message:
            stop_requested.set()
        send(self, **message)

    monkeypatch.setattr(Relay, "send", watch)
    run, status = tmp_path / "run", 0
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        try:
            train(data, run, **settings(tmp_path, trackers="mlflow"))
        except SystemExit as exit:
            status = exit.code
        assert time.monotonic() - moments[-1] < 10
        assert not psutil.wait_procs(tracker_processes(), timeout=10)[1]
    assert (status, len(rows(run / "history.csv"))) == ((75, 1) if signalled else (0, 2))
    assert (run / "train.log").read_text().count("The tracker mlflow has stopped (it did not answer in time)") == 1


def test_a_hanging_tracker_ends_when_training_is_killed():
    script = (
        "import time; from tachyvox.trackers.handler import Relay;"
        "Relay('mlflow').send(id='a', folder='.', parameters={}); time.sleep(100)"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(100)
        training = Process("-c", script, MLFLOW_TRACKING_URI=f"http://127.0.0.1:{silent.getsockname()[1]}")
        with silent.accept()[0] as connection:
            training.popen.kill()
            training.finish()
            connection.settimeout(10)
            while connection.recv(4096):  # until the tracker's end closes
                pass


def test_a_missing_package_names_the_extra_before_training(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    message = refusal(train, data, tmp_path / "run", **settings(tmp_path, trackers="wandb"))
    assert "pip install 'tachyvox[wandb]'" in message
    assert not (tmp_path / "run").exists()


def test_errors_lose_their_credentials(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://someone:p%40ss word@127.0.0.1/runs")
    text = f"Bad key {KEY}, or p@ss word, for url: /api?token=abc and http://a:b@127.0.0.1/x today"
    assert without_credentials(text) == "Bad key [hidden], or [hidden], for url: [address] and [address] today"
