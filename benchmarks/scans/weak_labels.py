"""Trains on labels that say less than everything, beside full labels, and scores both on unseen patients.

PYTHONPATH=benchmarks python -m scans.weak_labels DATASET --runs full,erased,erased_as_absent [--minutes 2] [--seeds 0]

The runs go two at a time, each on a core of its own. All are scored with their last weights and no clean-up, on the
unseen patients' own labels, without the classes that those lack.

full              the dataset's labels, where a missing class counts as absent
partial           the same, with --partial_labels true
erased            half of the classes are erased from each case, every choice of them in turn; --partial_labels true
erased_as_absent  the same, with --partial_labels false
slices            every fourth slice keeps its labels
scribbles         the dataset's folder scribbles/, whose highest value means not labelled
"""

import itertools
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import fire
import nibabel
import numpy as np

from harness import command, history, workspace
from scans import sets

LABELLED_EVERY = 4


def weakened(source: Path, train: Path, run: str) -> Path:
    """Returns a copy of the training set with the run's labels."""
    folder, values = shutil.copytree(train, train.with_name(run), symlinks=True), list(sets.classes(train).values())
    choices, ignore = itertools.cycle(itertools.combinations(values, len(values) // 2)), max(values) + 1
    for index, (name, erased) in enumerate(zip(sets.case_names(folder), choices, strict=False)):
        path = sets.label_file(folder, name)
        image = nibabel.load(source / "scribbles" / path.name if run == "scribbles" else path)
        labels = np.asanyarray(image.dataobj).astype(np.uint8)
        if run.startswith("erased"):
            labels[np.isin(labels, erased)] = 0
        if run == "slices":
            labels[..., (np.arange(labels.shape[2]) + index) % LABELLED_EVERY > 0] = ignore
        path.unlink()
        nibabel.save(nibabel.Nifti1Image(labels, image.affine), path)
    about = json.loads((folder / "dataset.json").read_text())
    about["labels"] |= {"ignore": ignore} if run in ("slices", "scribbles") else {}
    (folder / "dataset.json").write_text(json.dumps(about))
    return folder


def main(
    dataset: str, runs: str | tuple, minutes: float = 2, seeds: int | tuple = 0, folder: str | None = None
) -> None:
    work, cores = workspace(folder), SimpleQueue()
    sets.split(Path(dataset), work / "sets")
    data = {run: weakened(Path(dataset), work / "sets" / "train", run) for run in np.atleast_1d(runs).tolist()}
    for core in sorted(os.sched_getaffinity(0))[:2]:
        cores.put(core)

    def scored(seed: int, run: str) -> None:
        core, model, found = cores.get(), work / f"{run}_{seed}", work / f"{run}_{seed}_found"
        settings = {"max_minutes": minutes, "fold": "all", "seed": seed, "partial_labels": run in ("partial", "erased")}
        for arguments in (
            command("train", data[run], output_dir=model, **settings),
            command("predict", work / "sets" / "unseen" / "imagesTr", model=model, output_dir=found),
        ):
            subprocess.run(["taskset", "-c", str(core), *arguments], check=True, capture_output=True)
        cores.put(core)
        score, steps = sets.score(found, work / "sets" / "unseen"), history(model, "step")[-1]
        print(
            f"{run}, seed {seed}: Dice {score['dice']:.3f} {np.round(score['classes'], 3)}; {steps:.0f} steps.",
            flush=True,
        )

    with ThreadPoolExecutor(cores.qsize()) as pool:
        list(pool.map(lambda job: scored(*job), itertools.product(np.atleast_1d(seeds).tolist(), data)))


if __name__ == "__main__":
    fire.Fire(main)
