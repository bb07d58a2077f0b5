"""Runs tachyvox as a user does, and measures it from outside."""

import csv
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_private_mb: float  # of the largest process: memory that no file backs, so not the page cache
    peak_resident_mb: float


def command(*arguments: object, **settings: object) -> list[str]:
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return [sys.executable, "-m", "tachyvox", *map(str, arguments), *flags]


def tachyvox(*arguments: object, threads: int | None = None, watch: bool = False, **settings: object) -> Measured:
    """`watch` samples the memory twenty times a second."""
    environment = {**os.environ, **({"OMP_NUM_THREADS": str(threads)} if threads else {})}
    started, private, resident = time.perf_counter(), 0, 0
    process = psutil.Popen(command(*arguments, **settings), env=environment)
    while watch and process.poll() is None:
        try:
            for memory in [member.memory_info() for member in (process, *process.children(recursive=True))]:
                private, resident = max(private, memory.rss - memory.shared), max(resident, memory.rss)
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.05)
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Measured(time.perf_counter() - started, private / 1e6, resident / 1e6)


def workspace(folder: str | None) -> Path:
    """Where a benchmark leaves its runs, with a cache of its own that starts cold."""
    path = Path(folder or tempfile.mkdtemp(prefix="tachyvox-benchmark-")).absolute()
    path.mkdir(parents=True, exist_ok=True)
    os.environ["XDG_CACHE_HOME"] = str(path / "cache")
    print(f"{platform.processor() or platform.machine()}, {os.cpu_count()} cores; working in {path}", flush=True)
    return path


def history(run: Path, name: str) -> list[float]:
    with (run / "history.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]


def summary(scores: Path) -> dict:
    return json.loads((scores / "summary.json").read_text())


def interval(scores: dict, metric: str) -> str:
    return "{mean:.4f} ({low:.4f} to {high:.4f})".format(**scores["metrics"][metric])
