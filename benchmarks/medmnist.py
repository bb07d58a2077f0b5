"""A classifier's calibration on a MedMNIST test set, and how many of its mistakes quality.csv puts first.

python benchmarks/medmnist.py FILE.npz [--minutes 1] [--seeds 0,1,2] [--folder FOLDER]

The official split is kept. Each run has one core.
"""

import json
from functools import partial
from pathlib import Path

import fire
import numpy as np
from PIL import Image

from harness import Call, command, on_each_core, rows, summary, workspace


def write_pictures(file: str, work: Path) -> None:
    """Writes a folder per class, with the test set apart, and the split of the others."""
    arrays, split = np.load(file), {}
    for part, title in (("train", "train"), ("val", "validation"), ("test", "test")):
        split[title] = [f"class{label}/{part}{number}" for number, (label,) in enumerate(arrays[f"{part}_labels"])]
        for name, image in zip(split[title], arrays[f"{part}_images"], strict=True):
            path = work / ("test" if part == "test" else "data") / f"{name}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    (work / "split.json").write_text(json.dumps({title: split[title] for title in ("train", "validation")}))


def trial(work: Path, seed: int, minutes: float, call: Call) -> None:
    run, found, scores = (work / f"{name}-{seed}" for name in ("run", "found", "scores"))
    settings = {"split": work / "split.json", "max_minutes": minutes, "seed": seed, "positive_class": "class1"}
    call(*command("train", work / "data", output_dir=run, **settings))
    call(*command("predict", work / "test", model=run, output_dir=found))
    call(*command("evaluate", work / "test", model=run, output_dir=scores))
    predicted = {row["case"]: row["predicted"] for row in rows(found / "predictions.csv")}
    wrong = np.array([not row["case"].startswith(predicted[row["case"]]) for row in rows(found / "quality.csv")])
    first, error = wrong[: round(len(wrong) / 10)], summary(scores)["calibration_error"]
    print(
        f"Seed {seed}: accuracy {1 - wrong.mean():.3f}; calibration error {error['before']:.3f} before and "
        f"{error['after']:.3f} after; the first tenth has {first.sum()} of {wrong.sum()} mistakes, "
        f"{first.mean() / wrong.mean():.1f} times its share",
        flush=True,
    )


def main(file: str, minutes: float = 1, seeds: int | tuple = (0, 1, 2), folder: str | None = None) -> None:
    write_pictures(file, work := workspace(folder))
    on_each_core((partial(trial, work, seed, minutes) for seed in np.atleast_1d(seeds).tolist()), work)


if __name__ == "__main__":
    fire.Fire(main)
