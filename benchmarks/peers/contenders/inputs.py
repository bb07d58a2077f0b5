"""Makes the generated scans, and hands a trained network over. It runs in tachyvox's environment."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import large_ct
from tachyvox.formats.nifti import write_with_affine

TRAINED_SLICES = 140
ORGANS_PER_CLASS = 5  # stock MONAI would not hold the probabilities of 14 classes in memory


def scans(folder: str, count: int, shape: list[int]) -> None:
    """Noisy bodies with two organs, each scan shifted differently. Scans that exist are kept."""
    offsets = np.ix_(*(np.linspace(-1, 1, size, dtype=np.float32) for size in shape))
    labels = np.zeros(shape, np.uint8, order="F")
    for value, (centre, radius) in enumerate([(-0.3, 0.3), (0.4, 0.2)], 1):
        labels[sum((offset - centre) ** 2 for offset in offsets) < radius**2] = value
    image = np.random.default_rng(0).integers(-40, 40, shape[::-1], np.int16).T + labels * np.int16(80)
    image[np.hypot(*offsets[:2])[..., 0] > 0.95] -= 1000

    def write(index: int) -> None:
        shift = np.random.default_rng(index).integers(-12, 13, 3)
        for kind, voxels in {"labelsTr": labels, "imagesTr": image + np.int16(index)}.items():
            path = Path(folder, kind, f"scan_{index:03}.nii.gz")
            if not path.exists():
                write_with_affine(path, np.roll(voxels, shift, (0, 1, 2)), np.eye(4))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write, range(count)))


def ct(scan: str, data: str, slices: int) -> None:
    image, organs = large_ct.body()
    labels, affine = (organs + ORGANS_PER_CLASS - 1) // ORGANS_PER_CLASS, np.diag([*large_ct.SPACING_MM, 1])
    for kind, voxels in {"images": image, "labels": labels}.items():
        write_with_affine(Path(data, kind, "part.nii.gz"), voxels[:, :, :TRAINED_SLICES], affine)
    write_with_affine(Path(scan), image[:, :, -slices:], affine)


def hand_over(run: str, file: str) -> None:
    import torch

    from tachyvox.workflows.trained import open_models

    model = open_models([run])
    recipe = model.task.recipe
    (channel,) = recipe.channels
    assert channel.normalization == "ct"
    geometry = {"spacing_mm": recipe.spacing_mm, "patch": recipe.patch}
    torch.save({"network": model.load_into(model.task.network()), **geometry, **vars(channel)}, file)
