"""PYTHONPATH=benchmarks python -m scans DATA --folder FOLDER [--minutes 2,10] [--script FILE] [--SETTING VALUE]

Each trial starts from a cold cache on one core, and as many run at once as there are cores. Trials are kept in
FOLDER/trials.jsonl, and only the missing ones are run.
Further settings go to `tachyvox train`; `--name` tells such a variant from the default.
`--script` is run as `FILE TRAIN UNSEEN SECONDS`, and must print "Dice MEAN", and then perhaps "[EACH CLASS'S]".
"""

import itertools
import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import fire

from harness import Call, command, history, on_each_core, workspace
from scans import results, sets
from scans.results import MONAI, SCRIPT


@dataclass(frozen=True)
class Trial:
    set: str
    contender: str
    minutes: float
    seed: int
    amp: bool


@dataclass(frozen=True)
class Runner:
    work: Path
    script: str | None
    settings: dict

    def run(self, trial: Trial, pinned: Call) -> None:
        log = self._folder(trial).with_suffix(".log")
        shutil.rmtree(self._folder(trial), ignore_errors=True)
        log.parent.mkdir(exist_ok=True)
        log.write_text("")
        call = partial(pinned, log=log)
        try:
            figures = {MONAI: self._monai, SCRIPT: self._script}.get(trial.contender, self._tachyvox)(trial, call)
            with (self.work / "trials.jsonl").open("a") as file:
                print(json.dumps({**asdict(trial), **figures}), file=file)
            print(f"{trial.set}, {trial.contender}, {trial.minutes:g} min: {figures['dice']:.3f}", flush=True)
        except subprocess.CalledProcessError:
            print(f"{trial.set}, {trial.contender} failed: see {log}", flush=True)

    def _folder(self, trial: Trial) -> Path:
        return self.work / "trials" / re.sub(r"\W+", "-", " ".join(map(str, asdict(trial).values())))

    def _sides(self, trial: Trial) -> tuple[Path, Path]:
        return self.work / "sets" / trial.set / "train", self.work / "sets" / trial.set / "unseen"

    def _train(self, trial: Trial, run: Path, **more: object) -> list[str]:
        settings = {"fold": "all", "max_minutes": trial.minutes, "seed": trial.seed, "amp": trial.amp, "device": "cpu"}
        more = {"partial_labels": False, **more}  # as the other contenders take a missing organ
        return command("train", self._sides(trial)[0], output_dir=run, **settings, **more)

    def _tachyvox(self, trial: Trial, call: Callable) -> dict:
        folder, (_, unseen), started = self._folder(trial), self._sides(trial), time.perf_counter()
        call(*self._train(trial, folder / "run", cache_dir=folder / "cache", **self.settings))
        figures = {"seconds": time.perf_counter() - started, "steps": history(folder / "run", "step")[-1]}
        how = {"model": folder / "run", "output_dir": folder / "found", "amp": trial.amp, "device": "cpu"}
        call(*command("predict", unseen / "imagesTr", **how))
        return {**sets.score(folder / "found", unseen), **figures}

    def _monai(self, trial: Trial, call: Callable) -> dict:
        folder, (train, unseen) = self._folder(trial), self._sides(trial)
        call(*self._train(trial, folder / "run", epochs=1, steps_per_epoch=1))  # for its plan
        arguments = folder / "run" / "plan.yaml", 60 * trial.minutes, folder / "found", trial.amp, trial.seed
        printed = call(sys.executable, "-m", "scans.monai_tuned", train, unseen, *arguments)
        return {**sets.score(folder / "found", unseen), "seconds": float(re.findall(r"Trained in (\d+)", printed)[-1])}

    def _script(self, trial: Trial, call: Callable) -> dict:
        printed = call(sys.executable, self.script, *self._sides(trial), 60 * trial.minutes, f"--seed={trial.seed}")
        mean, rest = re.findall(r"Dice ([\d.]+)(.*)", printed)[-1]
        each = re.search(r"\[(.*)\]", rest)
        classes = [float(word) for word in each[1].split()] if each else []
        return {"dice": float(mean), "classes": classes, "seconds": 60 * trial.minutes}


def main(
    data: str,
    folder: str | None = None,
    minutes: float | tuple = 2,
    seeds: int | tuple = 0,
    amp: bool = False,
    only: str | tuple = (),
    script: str | None = None,
    peers: bool = True,
    name: str = "tachyvox",
    **settings: object,
) -> None:
    work = workspace(folder)
    found = sets.find(Path(data), only)
    if script and amp:
        raise SystemExit("A script is taken to run in fp32, so leave amp out: all must have the same precision.")
    for title, source in found.items():
        if not (work / "sets" / title).exists():
            sets.split(source, work / "sets" / title)
    contenders = [name, *[SCRIPT] * bool(script), *[MONAI] * peers]
    wanted = itertools.product(_several(seeds), _several(minutes), found, contenders)
    trials = [Trial(title, contender, length, seed, amp) for seed, length, title, contender in wanted]
    done = results.read(work)
    missing = [trial for trial in trials if not any(asdict(trial).items() <= row.items() for row in done)]
    runner = Runner(work, script, settings)
    on_each_core((partial(runner.run, trial) for trial in missing), work)
    results.print_tables(
        [row for row in results.read(work) if row["amp"] == amp],
        {title: sets.classes(work / "sets" / title / "train") for title in found},
    )


def _several(value: object) -> tuple:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


fire.Fire(main)
