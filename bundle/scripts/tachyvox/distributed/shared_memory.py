"""Combines arrays across the processes of one machine, through shared memory and in the caller's own thread.

gloo hands each message through two more threads. On cores that are busy training, that takes over a millisecond,
and batch norm alone makes the processes meet dozens of times a step.
"""

import itertools
import mmap
import os
import select
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tachyvox.system.machine import SHARED_MEMORY, free_disk_bytes

SLOT_BYTES = 2**19  # a larger array goes in pieces, which stay in the cores' caches
POLLING_SECONDS = 0.005  # a core that has gone to sleep is slow to wake


class SharedMemory:
    """Combines arrays: each process writes its own slot, tells the others through pipes, and reads all slots.

    Two sets of slots take turns, since a quick process may write its next array while a slow one still reads.
    """

    def __init__(self, rank: int, size: int, gather: Callable[[Any], list[Any]]) -> None:
        """Connects to the others. Every process must make one at the same time."""
        self._rank, self._turn = rank, 0
        others = [other for other in range(size) if other != rank]
        folder = gather(None if rank else _make_files(size))[0]
        with (folder / "slots").open("r+b") as file:
            self._slots = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8).reshape(2, size, SLOT_BYTES)
        self._incoming = [os.open(folder / f"{other}-{rank}", os.O_RDONLY | os.O_NONBLOCK) for other in others]
        self._outgoing = [os.open(folder / f"{rank}-{other}", os.O_WRONLY) for other in others]
        gather(None)
        if rank == 0:
            shutil.rmtree(folder)  # what is open lives on, and no kill can leave it behind

    def reduce(self, values: np.ndarray, operation: np.ufunc) -> None:
        """Replaces a flat array by its sum, or maximum, over the processes. All get the same bits."""
        length = SLOT_BYTES // values.itemsize
        for start in range(0, len(values), length):
            piece, self._turn = values[start : start + length], 1 - self._turn
            slots = self._slots[self._turn, :, : piece.nbytes].view(piece.dtype)
            slots[self._rank] = piece
            self._meet(piece.nbytes.to_bytes(4, "little"))
            operation(slots[0], slots[1], out=piece)
            for slot in slots[2:]:
                operation(piece, slot, out=piece)

    def _meet(self, message: bytes) -> None:
        for pipe in self._outgoing:
            os.write(pipe, message)
        for pipe in self._incoming:
            if (answer := _receive(pipe, len(message))) != message:
                raise ConnectionError(
                    "Another process exchanges other data." if answer else "Another process has ended."
                )


def _make_files(size: int) -> Path:
    nbytes = 2 * size * SLOT_BYTES
    has_room = os.access(SHARED_MEMORY, os.W_OK) and free_disk_bytes(SHARED_MEMORY) > 2 * nbytes
    folder = Path(tempfile.mkdtemp(prefix="tachyvox-", dir=SHARED_MEMORY if has_room else None))
    (folder / "slots").write_bytes(bytes(nbytes))
    for sender, receiver in itertools.permutations(range(size), 2):
        os.mkfifo(folder / f"{sender}-{receiver}")
    return folder


def _receive(pipe: int, count: int) -> bytes:
    deadline = time.perf_counter() + POLLING_SECONDS
    while True:
        try:
            return os.read(pipe, count)
        except BlockingIOError:
            if time.perf_counter() < deadline:
                os.sched_yield()
            else:
                waiting = select.poll()
                waiting.register(pipe, select.POLLIN)
                waiting.poll()
