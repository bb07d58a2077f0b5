"""Makes random numbers from a counter, so that workers, processes and restarts cannot change a sample; and hashes."""

import hashlib
import json
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class Purpose(IntEnum):
    """What a random stream is for. The numbers decide what a stored run draws next, so they never change."""

    ORDER = 1
    BALANCE = 2
    SAMPLE = 3
    WINDOW = 4
    NETWORK = 5


def generator(seed: int, purpose: Purpose, *counter: int) -> np.random.Generator:
    """Returns a random generator that depends only on the seed, the purpose and the counter."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *counter)))


def digest(*parts: Any) -> str:
    """Returns a short hash of arrays and plain values, the same on every machine."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hashed.update(f"{part.dtype.str}{part.shape}".encode())
            hashed.update(np.ascontiguousarray(part).data)
        else:
            hashed.update(json.dumps(part, sort_keys=True).encode())
    return hashed.hexdigest()[:32]


def file_digest(path: Path) -> str:
    """Returns the file's SHA-256."""
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            hashed.update(block)
    return hashed.hexdigest()


def spread(things: Sequence[T], count: int | None) -> list[T]:
    """Returns so many of the things, evenly spaced; all for None."""
    count = min(count or len(things), len(things))
    return [things[index * len(things) // count] for index in range(count)]
