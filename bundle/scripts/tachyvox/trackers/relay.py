"""Passes messages to a tracker's process without ever making the sender wait.

A thread alone would not do: it cannot be killed, wandb waits for its server when Python exits, and the libraries
prompt for keys, print addresses and are set up through the environment.
"""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import tachyvox

logger = logging.getLogger(__name__)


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
                "The tracker %s has stopped (%s). Training is not affected: history.csv has every epoch, "
                "and the tracker catches up if the run is continued.",
                self._name,
                cause,
            )
