"""Trains on each set as a user would: on all cores, from a cold cache, with validation and a report.

PYTHONPATH=benchmarks python -m scans.full_runs DATA --folder FOLDER [--minutes 10] [--only heart,abdomen]

The patients that `make bench-scans` keeps unseen are the validation cases. The run picks its weights and its clean-up
on them, so they are also scored with the last weights and no clean-up, which they have had no say in.
"""

import json
import shutil
from pathlib import Path

import fire
import torch

from harness import history, tachyvox, workspace
from scans import sets


def main(data: str, folder: str | None = None, minutes: float = 10, only: str | tuple = ()) -> None:
    work = workspace(folder)
    for title, source in sets.find(Path(data), only).items():
        own, run = work / title, work / title / "run"
        sets.split(source, own)
        sides = {"train": sets.case_names(own / "train"), "val": sets.case_names(own / "unseen")}
        (own / "split.json").write_text(json.dumps([sides]))
        seconds = tachyvox(
            "train", source, output_dir=run, max_minutes=minutes, split=own / "split.json", partial_labels=False
        ).seconds
        picked = json.loads((run / "run.json").read_text())["result"]["best_score"]
        last = shutil.copytree(run, own / "last")
        torch.save(torch.load(run / "checkpoint.pt")["network"], last / "models" / "model.pt")
        untidied = {"keep_largest": False, "remove_small_mm3": 0}
        tachyvox("predict", own / "unseen" / "imagesTr", model=last, output_dir=own / "found", **untidied)
        dice, steps = sets.score(own / "found", own / "unseen")["dice"], history(run, "step")[-1]
        print(f"{title}: Dice {dice:.3f}; the run's own {picked:.3f}; {steps:.0f} steps; {seconds:.0f} s.", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
