"""Kills a run at seeded random moments, on changing numbers of processes, and compares it with one left in peace.

python benchmarks/kill_stress.py [--kills 20] [--seed 0] [--folder FOLDER]
"""

import os
import random
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import fire
import psutil
import torch

from harness import command, history, tachyvox, workspace
from tachyvox.phantom import write_phantoms

EPOCHS = 60
SETTINGS = {"epochs": EPOCHS, "steps_per_epoch": 5, "batch_size": 4, "amp": False, "device": "cpu"}
PATIENCE_SECONDS = 180


def log_lines(run: Path, text: str) -> int:
    return (run / "train.log").read_text().count(text) if (run / "train.log").exists() else 0


def sit_and_be_killed(data: Path, run: Path, epoch: int, rng: random.Random) -> str:
    """Some time after the run has passed `epoch`, SIGKILL hits one of its processes, or all."""
    processes, sittings = rng.randint(1, 3), log_lines(run, "Precision:")
    arguments = command("train", data, output_dir=run, processes=processes, **SETTINGS)
    launcher = psutil.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while log_lines(run, "Precision:") == sittings or not log_lines(run, f"Epoch {epoch}:"):
        if launcher.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"The run ended or stuck before it could be killed; see {run / 'train.log'}.")
        time.sleep(0.002)
    time.sleep(rng.choice([0.02, 0.2]) * rng.random())  # the shorter wait lands in the writing of the checkpoint
    family = [launcher, *launcher.children(recursive=True)]
    victims = family if rng.random() < 0.5 else [rng.choice(family)]
    for victim in victims:
        victim.kill()
    killed = time.monotonic()
    launcher.wait(60)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            while member.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < killed + 60, "a process was left behind"
                time.sleep(0.05)
    torn = " in mid-write" if list(run.rglob(".partial-*")) else ""
    seconds = time.monotonic() - killed
    return f"{processes} process(es), {len(victims)} killed after epoch {epoch}{torn}; all gone in {seconds:.1f} s"


def difference(first: Path, second: Path, statistics: bool) -> float:
    one, other = (torch.load(run / "checkpoint.pt", weights_only=True)["network"] for run in (first, second))
    return max((one[name] - other[name]).abs().max().item() for name in one if ("running_" in name) == statistics)


def compare(work: Path) -> None:
    assert history(work / "killed", "step") == history(work / "peaceful", "step"), "history.csv lost or doubled a row"
    for what, statistics in {"weight": False, "batch-norm statistic": True}.items():
        killed, reseeded = (difference(work / name, work / "peaceful", statistics) for name in ("killed", "other_seed"))
        print(f"Largest difference in a {what}: {killed:.2g} after the kills, {reseeded:.2g} by another seed.")
        assert killed < reseeded / 100, "the killed run strayed"


def main(kills: int = 20, seed: int = 0, folder: str | None = None) -> None:
    work, rng = workspace(folder), random.Random(seed)
    os.environ["OMP_NUM_THREADS"] = "1"
    write_phantoms(work / "data", range(10), (24, 24, 16))
    for epoch in sorted(rng.sample(range(1, EPOCHS - 10), kills)):
        print(sit_and_be_killed(work / "data", work / "killed", epoch, rng), flush=True)
    for name, own in {"killed": {}, "peaceful": {}, "other_seed": {"seed": 1}}.items():
        tachyvox("train", work / "data", output_dir=work / name, **SETTINGS, **own)
    compare(work)


if __name__ == "__main__":
    fire.Fire(main)
