"""Starts contenders, measures them from outside, and keeps each trial as soon as it ends."""

import json
import os
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event, Thread

import psutil

from harness import command
from peers.contenders.channel import RESULT, STARTED

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Outcome:
    result: dict
    seconds: float
    resident_mb: float  # the largest process's peak, mapped files included
    private_mb: float  # the largest process's peak of memory that no file backs, sampled


@dataclass
class Bench:
    work: Path
    data: Path | None
    peers_python: Path
    wanted: tuple[str, ...]  # only contenders whose names hold one of these
    again: bool
    failures: list[str] = field(default_factory=list)
    _warmed: set[str] = field(default_factory=set)

    def trials(self, part: str, contender: str | None = None) -> list[dict]:
        """A later trial replaces an earlier one of the same contender and repeat."""
        file = self.work / "trials.jsonl"
        rows = map(json.loads, file.read_text().splitlines() if file.exists() else [])
        latest = {(row["contender"], row["repeat"]): row for row in rows if row["part"] == part}
        return [row for row in latest.values() if contender in (None, row["contender"])]

    def trial(self, part: str, contender: str, repeat: int, measure: Callable[[], dict]) -> None:
        """A failure costs only its own trial."""
        done = any(row["repeat"] == repeat for row in self.trials(part, contender))
        if (done and not self.again) or not any(word.lower() in contender.lower() for word in self.wanted):
            return
        started, title = time.perf_counter(), f"{part}: {contender}, repeat {repeat + 1}"
        try:
            row = {"format_version": 1, "part": part, "contender": contender, "repeat": repeat, **measure()}
        except Exception:
            self.failures.append(title)
            print(f"{title} FAILED\n{traceback.format_exc(limit=-1)}", flush=True)
            return
        with (self.work / "trials.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")
        print(f"{title} took {time.perf_counter() - started:.0f} s", flush=True)

    def fresh(self, name: str) -> Path:
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name

    def once(self, name: str, make: Callable[[], object]) -> None:
        mark = self.work / f"{name}.done"
        if not mark.exists():
            make()
            mark.touch()

    def peer(self, target: str, environment: dict | None = None, extra_seconds: float = 0, **arguments) -> Outcome:
        return self._run(_call(self.peers_python, target, arguments), environment, extra_seconds)

    def own(self, target: str, **arguments: object) -> dict:
        """In tachyvox's environment. Never in this process, whose peak memory its children would inherit."""
        return self._run(_call(sys.executable, target, arguments)).result

    def tachyvox(self, *arguments: object, probe: dict | None = None, **settings: object) -> Outcome:
        """`probe` is a handler from tachyvox_probes, as a config node."""
        if probe:
            node = {**probe, "_target_": f"peers.contenders.tachyvox_probes.{probe['_target_']}"}
            settings["config_file"] = self.work / "probe.yaml"
            settings["config_file"].write_text(json.dumps({"+train::handlers": [node]}))
        return self._run(command(*arguments, **settings), extra_seconds=60 * settings.get("max_minutes", 0))

    def warm_up(self, target: str) -> None:
        """Before a whole command is timed, so that it finds its bytecode compiled and its libraries in memory."""
        module = target.partition(":")[0]
        if module not in self._warmed:
            self._warmed.add(module)
            self.peer(f"{module}:")

    def nnunet_folders(self, name: str) -> dict[str, str]:
        return {f"nnUNet_{kind}": str(self.work / name / kind) for kind in ("raw", "preprocessed", "results")}

    def _run(self, words: list[str], environment: dict | None = None, extra_seconds: float = 0) -> Outcome:
        result, log = self.work / "result.json", self.work / "last.log"
        result.unlink(missing_ok=True)
        path = os.pathsep.join([str(ROOT / "benchmarks"), str(ROOT / "bundle" / "scripts")])
        started = time.time()
        variables = {
            **os.environ,
            **(environment or {}),
            "PYTHONPATH": path,
            STARTED: str(started),
            RESULT: str(result),
        }
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        with log.open("w") as output:
            process = subprocess.Popen(words, env=variables, stdout=output, stderr=output, cwd=self.work)
        with _watched(psutil.Process(process.pid), started + PATIENCE_SECONDS + extra_seconds) as private:
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.time() - started, os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise RuntimeError(f"{' '.join(words)} ended with {process.returncode}:\n{log.read_text()[-2500:]}")
        found = json.loads(result.read_text()) if result.exists() else {}
        return Outcome(found, seconds, usage.ru_maxrss * 1024 / 1e6, max(private, default=0) / 1e6)


def _call(python: Path | str, target: str, arguments: dict) -> list[str]:
    return [str(python), "-m", "peers.contenders", target, json.dumps(arguments, default=str)]


@contextmanager
def _watched(process: psutil.Process, deadline: float) -> Iterator[list[int]]:
    """Samples private bytes, seldom enough not to disturb, and kills what hangs."""
    private, ended = [], Event()

    def watch() -> None:
        while not ended.wait(0.25):
            with suppress(psutil.NoSuchProcess):
                for member in (*process.children(recursive=True), process):
                    memory = member.memory_info()
                    private.append(memory.rss - memory.shared)
                    if time.time() > deadline:
                        member.kill()

    Thread(target=watch, daemon=True).start()
    try:
        yield private
    finally:
        ended.set()
