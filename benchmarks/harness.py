"""Runs tachyvox as a user does, and measures it from outside."""

import csv
import json
import os
import platform
import queue
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

Call = Callable[..., str]  # runs a command, and returns all that its log holds


@dataclass(frozen=True)
class Measured:
    seconds: float
    private_mb: list[float]  # each process's peak, largest first: memory that no file backs, so not the page cache
    resident_mb: float  # the largest process's peak, mapped files included


def command(*arguments: object, **settings: object) -> list[str]:
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return [sys.executable, "-m", "tachyvox", *map(str, arguments), *flags]


def tachyvox(*arguments: object, threads: int | None = None, watch: bool = False, **settings: object) -> Measured:
    """`watch` samples the memory twenty times a second."""
    environment = {**os.environ, **({"OMP_NUM_THREADS": str(threads)} if threads else {})}
    started, private, resident = time.perf_counter(), {}, 0
    process = psutil.Popen(command(*arguments, **settings), env=environment)
    while watch and process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for member in (process, *process.children(recursive=True)):
                memory = member.memory_info()
                private[member.pid] = max(private.get(member.pid, 0), (memory.rss - memory.shared) / 1e6)
                resident = max(resident, memory.rss / 1e6)
        time.sleep(0.05)
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Measured(time.perf_counter() - started, sorted(private.values(), reverse=True), resident)


def on_each_core(jobs: Iterable[Callable[[Call], object]], logs: Path) -> None:
    """Runs as many jobs at once as there are cores. Each is given a function that runs commands on its core."""
    cores = queue.Queue()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def run(job: Callable[[Call], object]) -> None:
        core = cores.get()

        def call(*words: object, check: bool = True, log: Path = logs / f"core{core}.log") -> str:
            with log.open("a") as file:
                subprocess.run(["taskset", "-c", str(core), *map(str, words)], stdout=file, stderr=file, check=check)
            return log.read_text()

        try:
            job(call)
        finally:
            cores.put(core)

    with ThreadPoolExecutor(cores.qsize()) as pool:
        list(pool.map(run, jobs))


def workspace(folder: str | None) -> Path:
    """Where a benchmark leaves its runs, with a cache of its own that starts cold."""
    path = Path(folder or tempfile.mkdtemp(prefix="tachyvox-benchmark-")).absolute()
    path.mkdir(parents=True, exist_ok=True)
    os.environ["XDG_CACHE_HOME"] = str(path / "cache")
    print(f"{platform.processor() or platform.machine()}, {os.cpu_count()} cores; working in {path}", flush=True)
    return path


def rows(table: Path) -> list[dict[str, str]]:
    with table.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def history(run: Path, name: str) -> list[float]:
    return [float(row[name]) for row in rows(run / "history.csv")]


def summary(scores: Path) -> dict:
    return json.loads((scores / "summary.json").read_text())


def interval(scores: dict, metric: str) -> str:
    return "{mean:.4f} ({low:.4f} to {high:.4f})".format(**scores["metrics"][metric])
