"""Proves a GPU, unattended and in under nine minutes: its tests, training beside MONAI's, and prediction.

sh benchmarks/gpu.sh RESULTS [--parts tests,default] [--device cpu]     on a machine without internet
python benchmarks/gpu.py RESULTS                                        where tachyvox is installed

Each part's figures go to RESULTS/results.jsonl as it ends, and its output to RESULTS/log.txt. A part that fails or
runs out of time is noted, and the next one starts. `--device cpu` rehearses the same parts on small scans.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

import fire

TESTS = Path(__file__).parents[1] / "tests"
TOTAL_SECONDS = 530
MOST_SECONDS = {  # for each part, in their order
    "machine": 60,
    "scans": 60,
    "default": 120,
    "compiled": 150,
    "monai": 80,
    "fp32": 60,
    "predict": 60,
    "monai_predict": 60,
    "ensemble": 60,
    "tests": 200,
}
RATIOS = [  # the first part's figure over the second's
    ("Training against fp32 with loading in the main process", "default", "fp32", "samples_per_second"),
    ("Training with torch.compile against without", "compiled", "default", "samples_per_second"),
    ("Training against tuned MONAI", "default", "monai", "samples_per_second"),
    ("Prediction against tuned MONAI", "monai_predict", "predict", "seconds_per_scan"),
]


def main(results: str, parts: str | tuple[str, ...] = tuple(MOST_SECONDS), device: str = "cuda") -> None:
    folder, deadline = Path(results), time.monotonic() + TOTAL_SECONDS
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    with tempfile.TemporaryDirectory(prefix="tachyvox-gpu-") as work, (folder / "log.txt").open("a") as log:
        # All import their libraries now, side by side, and then wait for their turn.
        waiting = {name: _start(name, work, device, log) for name in ([parts] if isinstance(parts, str) else parts)}
        for name, process in waiting.items():
            print(f"\n===== {name} =====", file=log, flush=True)
            outcomes[name] = _finish(
                process, Path(work, f"{name}.json"), min(MOST_SECONDS[name], deadline - time.monotonic())
            )
            with (folder / "results.jsonl").open("a") as file:
                print(json.dumps({"part": name, **outcomes[name]}), file=file)
            print(f"{name}: {_in_words(outcomes[name])}", flush=True)
    for title, first, second, figure in RATIOS:
        with suppress(KeyError):
            print(f"{title}: {outcomes[first][figure] / outcomes[second][figure]:.2f}×")
    if failed := [name for name, outcome in outcomes.items() if outcome.get("failed")]:
        sys.exit(f"Failed: {', '.join(failed)}. See {folder / 'log.txt'}.")


def _start(name: str, work: str, device: str, log: IO[str]) -> subprocess.Popen:
    caches = dict.fromkeys(("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), f"{work}/cache")
    command = [sys.executable, "-u", "-c", "import gpu, sys; gpu.run_part(*sys.argv[1:])", name, work, device]
    path = os.pathsep.join(filter(None, [str(Path(__file__).absolute().parent), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **caches, "PYTHONPATH": path}
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
    )


def _finish(process: subprocess.Popen, figures: Path, seconds: float) -> dict:
    started, failure = time.monotonic(), None
    try:
        process.communicate(b"go\n", timeout=max(0, seconds))
    except subprocess.TimeoutExpired:
        failure = f"not done after {max(0, seconds):.0f} s"
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    outcome = (
        json.loads(figures.read_text()) if figures.exists() else {"failed": failure or f"status {process.returncode}"}
    )
    return {**outcome, "part_seconds": time.monotonic() - started}


def _in_words(figures: dict) -> str:
    return ", ".join(
        f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}" for name, value in figures.items()
    )


def run_part(name: str, work: str, device: str) -> None:
    """What each part's process does."""
    from card import job, monai_guide, prediction, training

    task = job.Job(Path(work), device)
    few = {"steps_per_epoch": 15}
    many = {"steps_per_epoch": 60} if task.on_gpu else few
    parts: dict[str, Callable[[], dict]] = {
        "machine": lambda: _machine(device),
        "scans": lambda: job.write_scans(task),
        "default": lambda: training.train(task, "default", **many),
        "compiled": lambda: training.train(task, "compiled", compile=True, **many),
        "monai": lambda: monai_guide.train(task),
        "fp32": lambda: training.train(task, "fp32", amp=False, num_workers=0, fold="all", **few),
        "predict": lambda: prediction.predict(task),
        "monai_predict": lambda: monai_guide.predict(task),
        "ensemble": lambda: prediction.ensemble(task),
        "tests": lambda: _tests(task.folder, device),
    }
    if sys.stdin.readline():  # empty if the benchmark was killed
        Path(work, f"{name}.json").write_text(json.dumps(parts[name]()))


def _machine(device: str) -> dict:
    import monai
    import torch

    from tachyvox.distributed.devices import describe_device
    from tachyvox.system.machine import usable_cores

    versions = {"python": sys.version.split()[0], "torch": torch.__version__, "monai": monai.__version__}
    return {"device": describe_device(torch.device(device)), "cores": usable_cores(), **versions}


def _tests(work: Path, device: str) -> dict:
    from tachyvox.system.machine import usable_cores

    files = [path for path in TESTS.rglob("test_*.py") if "mark.gpu" in path.read_text()]
    options = ["-m", "gpu", "-q", "--tb=short", "--durations=8", "-p", "no:cacheprovider", "-p", "xdist.plugin"]
    options += [
        f"--numprocesses={max(1, usable_cores() // 2)}",
        f"--junitxml={work}/tests.xml",
        f"--basetemp={work}/tests",
    ]
    subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files], env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    )
    counts = {
        name: int(count)
        for name, count in ElementTree.parse(work / "tests.xml").getroot()[0].items()
        if count.isdigit()
    }
    failed = counts["failures"] + counts["errors"]
    return {"passed": counts["tests"] - failed - counts["skipped"], "skipped": counts["skipped"], "failed": failed}


if __name__ == "__main__":
    fire.Fire(main)
