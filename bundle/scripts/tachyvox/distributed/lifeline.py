"""Ends every process, on every machine, soon after one has failed, and says which and why.

Each process counts up a pulse in torchrun's store. A process that fails leaves its cause there. One that is killed
leaves nothing, but its pulse stops. One that is stuck in an exchange between devices still has a pulse,
and gives up itself.
"""

import itertools
import json
import logging
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from tachyvox.errors import INTERRUPTED_STATUS, MEMORY_ADVICE
from tachyvox.system.signals import stop_requested

logger = logging.getLogger(__name__)

PULSE_SECONDS = 0.5
MISSED_PULSES = 60  # counted, not timed, so that a job which the scheduler suspends as a whole survives
PULSES_TO_START = 1200  # importing torch from a busy network drive can take minutes
PULSES_IN_EXCHANGE = 2400  # twenty minutes
INQUEST_SECONDS = 3.0
OUTCOME_VARIABLE = "TACHYVOX_OUTCOME_FILE"


@dataclass(frozen=True)
class Failure:
    """The exit status and the message with which a run ends."""

    status: int
    message: str


INTERRUPTION = Failure(INTERRUPTED_STATUS, "Stopped by a signal. Nothing is lost: repeat the command to continue.")
STUCK_ADVICE = (
    "Repeat the command to continue. If it happens again, look for a failing GPU with nvidia-smi, and set "
    "NCCL_DEBUG=INFO; NCCL_P2P_DISABLE=1 often helps on one machine, and NCCL_SOCKET_IFNAME between machines."
)


class Lifeline:
    """A thread that gives this process's pulse, watches the next one's, and exits when any process has failed."""

    def __init__(self, prefix: str, rank: int, size: int, one_machine: bool) -> None:
        # A connection of its own: the group's is blocked while it waits for the others.
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.PrefixStore(prefix, dist.TCPStore(address, port, timeout=timedelta(seconds=20)))
        self._rank, self._size = rank, size
        # On one machine torchrun sees a death itself, so a library that holds the GIL for long need not look like one.
        self._most_missed = PULSES_TO_START if one_machine else MISSED_PULSES
        self._pulses_in_exchange: Iterator[int] | None = None
        self._released = threading.Event()
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="lifeline", daemon=True)
        self._thread.start()

    def release(self) -> None:
        """Stops the pulse and the watching, once the work is done."""
        self._released.set()
        self._thread.join()

    @contextmanager
    def watching_exchange(self) -> Iterator[None]:
        """Ends all processes if the block, which waits for the others, takes too long."""
        self._pulses_in_exchange = itertools.count(1)
        try:
            yield
        finally:
            self._pulses_in_exchange = None

    def fail(self, failure: Failure, traceback: str = "") -> NoReturn:
        """Ends all processes. An error with a `traceback` may be only a collective's report of a dead process."""
        own = Failure(failure.status, f"Process {self._rank} of {self._size} failed: {failure.message}")
        try:
            silent = self._silent_processes() if traceback else []
        except dist.DistError:
            silent = []
        if traceback and not silent:
            logger.error("%s", traceback.rstrip())
        self._end(self._death_of(silent[0]) if silent else own)

    def _watch(self) -> None:
        # Each watches the next, so the store's load grows in step with the group.
        neighbour, last_pulse, missed = (self._rank + 1) % self._size, 0, 0
        try:
            while not self._released.wait(PULSE_SECONDS):
                self._store.add(f"pulse/{self._rank}", 1)
                if self._store.add("stop", int(stop_requested.is_set())):
                    stop_requested.set()
                if self._store.check(["failure"]):
                    self._end(Failure(**json.loads(self._store.get("failure"))))
                pulse = self._pulse(neighbour)
                last_pulse, missed = pulse, missed + 1 if pulse == last_pulse else 0
                if missed >= (self._most_missed if pulse else PULSES_TO_START):
                    self._end(self._death_of(neighbour))
                self._end_if_stuck()
        except dist.DistError:
            cause = "torchrun, or the machine of process 0, has gone: it was killed or the network failed."
            self._end(Failure(1, f"Process {self._rank} of {self._size} stops because {cause}"))

    def _end_if_stuck(self) -> None:
        if (pulses := self._pulses_in_exchange) and (waited := next(pulses)) >= PULSES_IN_EXCHANGE:
            how = f"waited {waited * PULSE_SECONDS / 60:.2g} minutes for the others in one training step"
            self._end(Failure(1, f"Process {self._rank} of {self._size} {how}, so the run is stuck. {STUCK_ADVICE}"))

    def _pulse(self, rank: int) -> int:
        return self._store.add(f"pulse/{rank}", 0)

    def _silent_processes(self) -> list[int]:
        before = {rank: self._pulse(rank) for rank in range(self._size)}
        time.sleep(INQUEST_SECONDS)
        return [rank for rank, pulse in before.items() if self._pulse(rank) == pulse]

    def _death_of(self, rank: int) -> Failure:
        return Failure(1, describe_death(rank, self._size, "stopped answering: it was killed, or its machine failed"))

    def _end(self, failure: Failure) -> NoReturn:
        """Reports the failure and exits. The first failure that reaches the store is the one that all report."""
        self._ending.acquire()
        proposal = json.dumps([self._rank, asdict(failure)])
        try:
            reporter, agreed = json.loads(self._store.compare_set("verdict", "", proposal))
            failure = Failure(**agreed)
            self._store.set("failure", json.dumps(agreed))
        except dist.DistError:
            reporter = self._rank
        logger.error("%s", failure.message if reporter == self._rank else failure.message.splitlines()[0])
        record_outcome(failure)
        for worker in multiprocessing.active_children():
            worker.kill()
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(2 * PULSE_SECONDS)  # lets the other machines read the cause before the store goes
        os._exit(failure.status)  # the main thread may be blocked in a collective for good


def describe_death(rank: int, size: int, how: str) -> str:
    """Returns the message for a process that died without giving a cause."""
    return f"Process {rank} of {size} {how}. Repeat the command to continue. If memory ran out: {MEMORY_ADVICE}"


def record_outcome(failure: Failure) -> None:
    """Writes the failure to files for the launcher and for torchrun's summary, as torchrun turns any status into 1."""
    summary = {
        "message": failure.message,
        "extraInfo": {"py_callstack": failure.message, "timestamp": int(time.time())},
    }
    for variable, content in ((OUTCOME_VARIABLE, asdict(failure)), ("TORCHELASTIC_ERROR_FILE", {"message": summary})):
        if os.environ.get(variable):
            partial = Path(f"{os.environ[variable]}.{os.getpid()}")
            with suppress(OSError):  # a full disk may be the very cause
                partial.write_text(json.dumps(content))
                partial.replace(os.environ[variable])
