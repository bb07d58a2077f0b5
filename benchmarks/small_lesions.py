"""Whether lesions a few voxels wide are found anywhere in generated scans of 256×256×160 voxels.

python benchmarks/small_lesions.py [--minutes 2] [--folder FOLDER]
"""

import fire
import numpy as np
from scipy import ndimage

from harness import interval, summary, tachyvox, workspace
from tachyvox.formats.nifti import write_with_affine

SHAPE, LESIONS, CASES = (256, 256, 160), 6, {"train": 10, "unseen": 4}


def scan(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns uneven, noisy tissue with lesions 3 to 5 voxels wide, and vessels as bright that are no lesions."""
    tissue = ndimage.zoom(rng.normal(100, 15, (8, 8, 5)), 32, order=1) + rng.normal(0, 10, SHAPE)
    labels, offsets = np.zeros(SHAPE, np.uint8), np.linalg.norm(np.indices((7, 7, 7)) - 3, axis=0)
    for x, y in rng.integers(0, SHAPE[0] - 3, (LESIONS, 2)):
        tissue[x : x + 3, y : y + 3] += 60
    for x, y, z in rng.integers(0, np.subtract(SHAPE, 7), (LESIONS, 3)):
        labels[x : x + 7, y : y + 7, z : z + 7] |= offsets <= rng.uniform(1.5, 2.5)
    return (tissue + 60 * labels).astype(np.int16), labels


def main(minutes: float = 2, folder: str | None = None) -> None:
    work, rng = workspace(folder), np.random.default_rng(0)
    for side, count in CASES.items():
        for index in range(count):
            for kind, voxels in zip(("images", "labels"), scan(rng), strict=True):
                write_with_affine(work / side / kind / f"{side}_{index}.nii", voxels, np.eye(4))
    tachyvox("train", work / "train", output_dir=work / "run", max_minutes=minutes)
    tachyvox("evaluate", work / "unseen", model=work / "run", output_dir=work / "scores")
    for metric in ("dice", "lesion_detection_rate", "lesion_false_discovery_rate"):
        print(metric, interval(summary(work / "scores"), metric))


if __name__ == "__main__":
    fire.Fire(main)
