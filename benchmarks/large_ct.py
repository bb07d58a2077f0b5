"""Peak memory of inference on generated 512×512×600 CT scans with 14 classes, two in a row.

python benchmarks/large_ct.py [--spacing 1.5] [--folder FOLDER]

The model trains for 40 steps, on a part of the scan. `--spacing 0.8,0.8,1` predicts at the scans' own spacing.
"""

import fire
import numpy as np

from harness import tachyvox, workspace
from tachyvox.formats.nifti import write_with_affine

SHAPE, SPACING_MM, ORGANS = (512, 512, 600), (0.8, 0.8, 1.0), 13


def body() -> tuple[np.ndarray, np.ndarray]:
    """Air around a cylinder that holds long organs, each of its own density."""
    rng = np.random.default_rng(0)
    x, y = np.ix_(np.arange(SHAPE[0]) - 256, np.arange(SHAPE[1]) - 256)
    plane = np.zeros(SHAPE[:2], np.uint8)
    for organ, angle in enumerate(np.linspace(0, 2 * np.pi, ORGANS, endpoint=False), 1):
        plane[np.hypot(x - 150 * np.cos(angle), y - 150 * np.sin(angle)) < 32] = organ
    labels = np.zeros(SHAPE, np.uint8)
    labels[:, :, 50:550] = plane[..., None]
    image = labels * np.int16(40) + rng.integers(-10, 10, SHAPE, np.int16)
    image[np.hypot(x, y) > 230] = -1000
    return image, labels


def main(spacing: object = 1.5, folder: str | None = None) -> None:
    work, (image, labels) = workspace(folder), body()
    for name in ("first", "second"):
        write_with_affine(work / "scans" / f"{name}.nii.gz", image, np.diag([*SPACING_MM, 1]))
    for kind, voxels in {"images": image, "labels": labels}.items():
        write_with_affine(work / "data" / kind / "part.nii.gz", voxels[:, :, :140], np.diag([*SPACING_MM, 1]))
    del image, labels
    settings = {"spacing": str(spacing).strip("()"), "patch_size": 96, "epochs": 1, "steps_per_epoch": 40}
    tachyvox("train", work / "data", output_dir=work / "run", **settings)
    measured = tachyvox(
        "predict", work / "scans", model=work / "run", output_dir=work / "out", overlap=0.25, watch=True
    )
    print(f"Peak resident memory {measured.resident_mb:.0f} MB; {measured.seconds / 2:.0f} s a scan.")


if __name__ == "__main__":
    fire.Fire(main)
