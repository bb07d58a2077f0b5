"""The exchange between one machine's processes, with threads in their place. test_processes.py has real ones."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tachyvox.distributed import shared_memory


def together(size, work):
    barrier, offered = threading.Barrier(size, timeout=30), [None] * size

    def member(rank):
        def gather(value):
            offered[rank] = value
            barrier.wait()
            values = list(offered)
            barrier.wait()
            return values

        return work(rank, shared_memory.SharedMemory(rank, size, gather))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(member, range(size), timeout=60))


@pytest.mark.parametrize("size", [2, 5])
def test_arrays_of_any_length_add_up_to_the_same_bits_and_leave_no_file(size, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shared_memory, "SLOT_BYTES", 256)
    rng = np.random.default_rng(0)
    rounds = [rng.normal(size=(size, length)).astype(rng.choice(["f4", "f8"])) for length in rng.integers(0, 300, 60)]

    def add_all(rank, memory):
        arrays = [values[rank].copy() for values in rounds]
        for array in arrays:
            memory.reduce(array, np.add)
        return np.concatenate(arrays)

    for result in together(size, add_all):
        assert np.array_equal(result, np.concatenate([sum(values) for values in rounds]))
    assert not list(tmp_path.iterdir())


def test_arrays_that_do_not_match_are_never_added():
    with pytest.raises(ConnectionError, match="other data"):
        together(2, lambda rank, memory: memory.reduce(np.ones(3 + rank), np.add))
