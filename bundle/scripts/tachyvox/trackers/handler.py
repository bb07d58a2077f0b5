"""Sends a run's settings, plan and history to the trackers that the user chose, each in a process of its own."""

import json
import logging
import os
import queue
import re
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ignite.engine import Events

import tachyvox
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.errors import Interrupted, UserError
from tachyvox.formats.documents import read_json
from tachyvox.plan import Plan, require_format
from tachyvox.records import to_plain
from tachyvox.settings import Settings, settings_of
from tachyvox.system.atomic import write_json
from tachyvox.system.signals import stop_requested
from tachyvox.trackers.services import Ending, require_installed

logger = logging.getLogger(__name__)

ID_FILE = "tracking.json"
FORMAT_VERSION = 1
LAST_WAIT_SECONDS = 30.0
HURRIED_WAIT_SECONDS = 3.0


class Relay:
    """Starts one tracker's process, and feeds it messages from a thread."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._process: subprocess.Popen[str] | None = None
        self._only_note = threading.Lock()
        self._thread = threading.Thread(target=self._run, name=f"tracker {name}", daemon=True)
        self._thread.start()

    @property
    def busy(self) -> bool:
        return self._thread.is_alive()

    def send(self, **message: Any) -> None:
        """Queues a message for the tracker. One with an `ending` is the last."""
        self._messages.put(message)

    def abandon(self) -> None:
        """Kills the tracker's process, with a warning, if it has not finished."""
        if self.busy:
            self._note("it did not answer in time")
            if self._process is not None:
                self._process.kill()

    def _run(self) -> None:
        try:
            self._process = self._start()
        except OSError as error:
            self._note(f"its process did not start: {error.strerror}")
            return
        with suppress(OSError), self._process:
            if cause := self._converse(self._process):
                self._note(cause)

    def _start(self) -> "subprocess.Popen[str]":
        paths = [os.environ.get("PYTHONPATH"), str(Path(tachyvox.__file__).parents[1])]  # a bundle is not installed
        return subprocess.Popen(
            [sys.executable, "-m", __package__, self._name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
            start_new_session=True,  # Ctrl-C is for training, which then tells the tracker
        )

    def _converse(self, process: "subprocess.Popen[str]") -> str | None:
        """Sends the messages up to the last, and returns the cause of a failure, if there is one."""
        assert process.stdout is not None
        while True:
            message = self._messages.get()
            with suppress(OSError):  # a process that has gone gives no answer either
                print(json.dumps(message), file=process.stdin, flush=True)
            answer = process.stdout.readline()
            cause: str | None = json.loads(answer) if answer else "its process ended"
            if cause or "ending" in message:
                return cause

    def _note(self, cause: str) -> None:
        if self._only_note.acquire(blocking=False):
            logger.warning(
                f"The tracker {self._name} has stopped ({cause}). Training is not affected: history.csv has every "
                "epoch, and the tracker catches up if the run is continued."
            )


class Trackers:
    """The handler that sends each epoch's scores to the chosen trackers, from rank zero."""

    def __init__(self, settings: Settings, plan: Plan) -> None:
        self._names = list(dict.fromkeys(settings.trackers or ()))
        self._folder = settings.output
        values = {entry.name: to_plain(getattr(settings, entry.name)) for entry in settings_of("training")}
        self._parameters = dict(_flattened({"settings": values, "plan": plan.to_plain()}))
        self._relays: list[Relay] = []
        self._epochs_sent = 0

    def attach(self, trainer: SupervisedTrainer) -> None:
        """Hooks into the trainer. Call it after the checkpointer's, so no tracker holds an epoch that a kill undoes."""
        for name in self._names:
            trainer.group.on_rank_zero(lambda: require_installed(name))  # noqa: B023 (called at once)
        if self._names and trainer.group.is_rank_zero:
            trainer.add_event_handler(Events.STARTED, self._open)
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self._send_new_epochs)
            # No event would reach us after a failure: the checkpointer's handler raises it.
            trainer.run = self._closing()(trainer.run)  # type: ignore[method-assign]

    def _open(self, trainer: SupervisedTrainer) -> None:
        id = _run_id(self._folder / ID_FILE, continues=trainer.progress.steps > 0)
        self._relays = [Relay(name) for name in self._names]
        self._send(id=id, folder=str(self._folder), parameters=self._parameters)
        self._send_new_epochs(trainer)

    def _send_new_epochs(self, trainer: SupervisedTrainer) -> None:
        for row in trainer.progress.history[self._epochs_sent :]:
            metrics = {_plain_name(name): value for name, value in row.items() if value is not None}
            self._send(epoch=metrics.pop("epoch"), metrics=metrics)
            self._epochs_sent += 1

    def _send(self, **message: Any) -> None:
        for relay in self._relays:
            relay.send(**message)

    @contextmanager
    def _closing(self) -> Iterator[None]:
        ending: Ending = "FAILED"
        try:
            yield
            ending = "FINISHED"
        except (Interrupted, KeyboardInterrupt):
            ending = "KILLED"
            raise
        finally:
            self._close(ending)

    def _close(self, ending: Ending) -> None:
        self._send(ending=ending)
        started = time.monotonic()
        try:
            while any(relay.busy for relay in self._relays):
                hurried = ending != "FINISHED" or stop_requested.is_set()
                if time.monotonic() - started > (HURRIED_WAIT_SECONDS if hurried else LAST_WAIT_SECONDS):
                    break
                time.sleep(0.05)
        finally:
            for relay in self._relays:
                relay.abandon()


def _run_id(path: Path, continues: bool) -> str:
    """Returns the run's one id for all trackers, which is saved before any of them hears of it."""
    if not (continues and path.exists()):
        write_json(path, {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]})
    content = read_json(path)
    require_format(content, FORMAT_VERSION, str(path))
    if not isinstance(content.get("id"), str) or not content["id"].isalnum():
        raise UserError(f"{path} holds no valid id. Remove it to start a new tracked run.")
    return str(content["id"])


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = prefix + _plain_name(key)
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{name}.")
        elif value is not None:
            yield name, json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value


def _plain_name(name: str) -> str:
    """Returns a name without the punctuation that MLflow refuses. Names of classes and columns come from the data."""
    return re.sub(r"[^\w -]", "_", str(name))
