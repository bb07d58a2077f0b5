"""The job that every part works on: generated abdominal CT with 13 organs."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tachyvox.formats.nifti import write_with_affine
from tachyvox.system.machine import usable_cores

ORGANS, TRAINING_SCANS, TEST_SCANS = 13, 15, 8


@dataclass(frozen=True)
class Job:
    folder: Path
    device: str

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def shape(self) -> tuple[int, int, int]:
        """A CPU only rehearses, on small scans."""
        return (512, 512, 200) if self.on_gpu else (48, 48, 32)


def write_scans(job: Job) -> dict:
    def write(seed: int) -> None:
        rng = np.random.default_rng(seed)
        affine = np.diag([*[round(rng.uniform(0.75, 0.85), 2)] * 2, 1.5, 1])
        folder = job.folder / ("train" if seed < TRAINING_SCANS else "test")
        for kind, voxels in zip(("images", "labels"), _abdomen(rng, job.shape), strict=True):
            write_with_affine(folder / kind / f"ct_{seed:02}.nii.gz", voxels, affine)

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(write, range(TRAINING_SCANS + TEST_SCANS)))
    return {"training": TRAINING_SCANS, "test": TEST_SCANS, "shape": job.shape, "classes": ORGANS + 1}


def _abdomen(rng: np.random.Generator, shape: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Air around a noisy body with a ring of round organs, each of its own density."""
    x, y, z = (np.linspace(-1, 1, size, dtype=np.float32) for size in shape)
    labels = np.zeros(shape, np.uint8)
    for organ, angle in enumerate(np.linspace(0, 2 * np.pi, ORGANS, endpoint=False), 1):
        centre = np.array([0.55 * np.cos(angle), 0.55 * np.sin(angle), 0.4 * (-1) ** organ]) + rng.normal(0, 0.02, 3)
        radii = rng.uniform(0.8, 1.2, 3) * (0.2, 0.2, 0.3)
        offsets = [(axis - at) / radius for axis, at, radius in zip((x, y, z), centre, radii, strict=True)]
        box = np.ix_(*(np.abs(offset) < 1 for offset in offsets))
        inside = sum(offset[near] ** 2 for offset, near in zip(offsets, box, strict=True)) < 1
        labels[box] = np.where(inside, organ, labels[box])
    image = labels * np.int16(30) + rng.integers(-120, -80, shape, np.int16)
    image[np.hypot(x[:, None], y) > 0.92] = -1000
    return image, labels
