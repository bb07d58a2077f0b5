"""Adds up the seconds of a sweep's stages, which run in several threads at once."""

import time
from collections import defaultdict
from collections.abc import Callable
from threading import Lock
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._lock = Lock()

    def timing(self, stage: str, work: Callable[P, R]) -> Callable[P, R]:
        def timed(*arguments: P.args, **keywords: P.kwargs) -> R:
            start = time.perf_counter()
            try:
                return work(*arguments, **keywords)
            finally:
                with self._lock:
                    self.seconds[stage] += time.perf_counter() - start

        return timed
