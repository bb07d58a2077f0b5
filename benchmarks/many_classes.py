"""Peak memory of training and prediction on generated 512×512×300 CT scans with 117 classes.

python benchmarks/many_classes.py [--minutes 1] [--folder FOLDER]

One class is a vessel 3 mm wide, which keeps the plan from coarsening the scans beyond 1.5 mm.
"""

import itertools

import fire
import numpy as np

from harness import tachyvox, workspace
from tachyvox.formats.nifti import write_with_affine

SHAPE, SPACING_MM, CLASSES, CASES = (512, 512, 300), (0.8, 0.8, 1.5), 117, 3


def body(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns air around a block of tissue, which holds a grid of organs, each of its own density."""
    labels = np.zeros(SHAPE, np.uint8)
    for organ, place in zip(range(1, CLASSES), itertools.product(range(5), repeat=3), strict=False):
        x, y, z = np.multiply(place, (80, 80, 55)) + rng.integers((56, 56, 10), (64, 64, 18))
        labels[x : x + 60, y : y + 60, z : z + 40] = organ
    labels[44:48, 250:254] = CLASSES
    image = np.full(SHAPE, -1000, np.int16)
    image[30:-30, 30:-30] = (labels * np.int16(8) + rng.integers(-10, 10, SHAPE, np.int16))[30:-30, 30:-30]
    return image, labels


def main(minutes: float = 1, folder: str | None = None) -> None:
    work = workspace(folder)
    for index in range(CASES):
        for kind, voxels in zip(("images", "labels"), body(np.random.default_rng(index)), strict=True):
            write_with_affine(work / "data" / kind / f"ct_{index}.nii", voxels, np.diag([*SPACING_MM, 1]))
    run, scan = work / "run", work / "data" / "images" / "ct_0.nii"
    measured = {
        "train": tachyvox("train", work / "data", output_dir=run, max_minutes=minutes, folds=CASES, watch=True),
        "predict": tachyvox("predict", scan, model=run, output_dir=work / "out", watch=True),
    }
    for name, one in measured.items():
        print(f"{name}: {one.seconds:.0f} s; peak {one.resident_mb:.0f} MB resident, {one.private_mb[0]:.0f} private.")


if __name__ == "__main__":
    fire.Fire(main)
