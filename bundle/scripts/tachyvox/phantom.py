"""A small generated dataset to try things on: `python -m tachyvox.phantom FOLDER`."""

from collections.abc import Sequence
from pathlib import Path

import fire
import numpy as np
from scipy import ndimage

from tachyvox.formats.nifti import write_with_affine

SPACING_MM = (1.0, 1.0, 1.5)


def make_phantom(seed: int, shape: Sequence[int] = (48, 48, 32)) -> tuple[np.ndarray, np.ndarray]:
    """An image and its labels: a bright organ (1) with a dark lesion (2), in uneven and noisy tissue."""
    rng = np.random.default_rng(seed)
    axes = np.ix_(*((np.arange(size, dtype=np.float32) + 0.5) / size for size in shape))

    def ellipsoid(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        x, y, z = ((axis - at) / radius for axis, at, radius in zip(axes, centre, radii, strict=True))
        return x**2 + y**2 + z**2 < 1

    centre, radii = rng.uniform(0.35, 0.65, 3), rng.uniform(0.22, 0.33, 3)
    labels = ellipsoid(centre, radii).astype(np.uint8)
    labels[ellipsoid(centre + radii * rng.uniform(-0.3, 0.3, 3), radii * rng.uniform(0.4, 0.55))] = 2
    tissue = ndimage.zoom(rng.normal(0, 12, (4, 4, 4)), np.divide(shape, 4), np.float32, order=1)
    image = np.array([200, 300, 130], np.float32)[labels] + tissue + 20 * rng.standard_normal(shape, np.float32)
    return image.astype(np.int16), labels


def write_phantoms(folder: Path, seeds: Sequence[int], shape: Sequence[int] = (48, 48, 32)) -> None:
    for seed in seeds:
        for kind, voxels in zip(("images", "labels"), make_phantom(seed, shape), strict=True):
            write_with_affine(folder / kind / f"phantom_{seed:03}.nii.gz", voxels, np.diag([*SPACING_MM, 1]))


def main(folder: str) -> None:
    """Writes 20 phantoms to FOLDER/train and 5 others to FOLDER/test."""
    write_phantoms(Path(str(folder), "train"), range(20))
    write_phantoms(Path(str(folder), "test"), range(20, 25))


if __name__ == "__main__":
    fire.Fire(main)
