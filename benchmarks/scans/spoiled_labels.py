"""Where ten spoiled labels come in a cross-validation's list of doubtful ones.

PYTHONPATH=benchmarks python -m scans.spoiled_labels DATA --only heart,head_neck [--minutes 0.5] [--seeds 0,1,2]

Only the cases that have every class are used, since a label that lacks one is spoiled already. The four mistakes take
turns. Each cross-validation has one core, and `--minutes` for each of its five folds.
"""

import itertools
import json
from functools import partial
from pathlib import Path

import fire
import nibabel
import numpy as np
from scipy import ndimage

from harness import Call, command, on_each_core, rows, workspace
from scans import sets

SPOILED, LISTED, SHIFT_MM = 10, 15, 10
MISTAKES = ("swapped", "forgotten", "shifted", "another scan's")


def voxels(source: Path, name: str) -> np.ndarray:
    return np.rint(nibabel.load(sets.label_file(source, name)).get_fdata()).astype(np.uint8)


def spoiled(source: Path, name: str, mistake: str, other: str, rng: np.random.Generator) -> np.ndarray:
    """Returns the case's label with one mistake. `other` is another patient's case."""
    label, classes = voxels(source, name), sets.classes(source)
    if mistake == "swapped":
        left, right = (next(value for title, value in classes.items() if side in title) for side in ("left", "right"))
        return np.select([label == left, label == right], np.uint8([right, left]), label)
    if mistake == "forgotten":
        return label * (label != rng.choice(list(classes.values())))
    if mistake == "shifted":
        angle, spacing = rng.uniform(0, 2 * np.pi), nibabel.load(sets.label_file(source, name)).header.get_zooms()
        return ndimage.shift(label, SHIFT_MM * np.array([np.cos(angle), np.sin(angle), 0]) / spacing, order=0)
    theirs = voxels(source, other)
    return ndimage.zoom(theirs, np.divide(label.shape, theirs.shape), order=0)


def write_spoiled(source: Path, target: Path, seed: int) -> dict[str, str]:
    """Writes the dataset, and returns the mistake of each spoiled case."""
    count, rng = len(sets.classes(source)), np.random.default_rng(seed)
    names = [name for name in sets.case_names(source) if len(np.unique(voxels(source, name))) > count]
    mistakes = dict(zip(rng.permutation(names)[:SPOILED].tolist(), itertools.cycle(MISTAKES)))
    for kind in ("imagesTr", "labelsTr"):
        (target / kind).mkdir(parents=True)
    for name in names:
        for file in sets.image_files(source, name):
            (target / "imagesTr" / file.name).symlink_to(file.absolute())
        other = rng.choice([one for one in names if sets.PATIENT.match(one)[0] != sets.PATIENT.match(name)[0]])
        label = spoiled(source, name, mistakes[name], other, rng) if name in mistakes else voxels(source, name)
        affine = nibabel.load(sets.label_file(source, name)).affine
        nibabel.save(nibabel.Nifti1Image(label, affine), sets.label_file(target, name))
    about = json.loads((source / "dataset.json").read_text())
    (target / "dataset.json").write_text(json.dumps({**about, "numTraining": len(names)}))
    return mistakes


def trial(source: Path, folder: Path, seed: int, minutes: float, call: Call) -> None:
    mistakes = write_spoiled(source, folder / "data", seed)
    settings = {"max_minutes": minutes, "seed": seed, "partial_labels": False}
    call(*command("crossval", folder / "data", output_dir=folder / "crossval", **settings))
    listed = rows(folder / "crossval" / "doubtful_labels.csv")
    places = {row["case"]: f"{place}. {row['reason']}" for place, row in enumerate(listed, 1)}
    found = len(mistakes.keys() & list(places)[:LISTED])
    lines = [f"  {name}, {mistake}: {places.get(name, 'not listed')}" for name, mistake in mistakes.items()]
    cases = len(sets.case_names(folder / "data"))
    heading = f"{folder.name}: {found} of {SPOILED} among the first {LISTED}; {len(listed)} of {cases} labels listed"
    print(heading, *lines, sep="\n", flush=True)


def main(
    data: str, only: str | tuple = (), folder: str | None = None, minutes: float = 0.5, seeds: int | tuple = (0, 1, 2)
) -> None:
    work, found = workspace(folder), sets.find(Path(data), only)
    trials = itertools.product(np.atleast_1d(seeds).tolist(), found)
    on_each_core((partial(trial, found[name], work / f"{name}-{seed}", seed, minutes) for seed, name in trials), work)


if __name__ == "__main__":
    fire.Fire(main)
