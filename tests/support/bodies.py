"""Tiny scans of a body with three organs that have a side, and scans of something else."""

import json

import numpy as np
from scipy import ndimage

from phantoms import save

SHAPE, AFFINE = (28, 24, 16), np.diag([2.0, 2.0, 3.0, 1.0])
ORGANS = {  # centre and radii as shares of the scan, and brightness
    "liver": ((0.64, 0.66, 0.62), (0.22, 0.17, 0.24), 330),
    "left_kidney": ((0.27, 0.33, 0.42), (0.12, 0.13, 0.24), 460),
    "right_kidney": ((0.70, 0.28, 0.36), (0.11, 0.13, 0.2), 60),
}


def ellipsoid(centre, radii):
    axes = np.ix_(*((np.arange(size) + 0.5) / size for size in SHAPE))
    return sum(((axis - at) / radius) ** 2 for axis, at, radius in zip(axes, centre, radii, strict=True)) < 1


def body(seed, noise=15):
    """Returns the image and its labels."""
    rng = np.random.default_rng(seed)
    image, labels = 200.0 * ellipsoid((0.5, 0.5, 0.5), (0.5, 0.48, 2)), np.zeros(SHAPE, np.uint8)
    for value, (centre, radii, brightness) in enumerate(ORGANS.values(), 1):
        inside = ellipsoid(centre + rng.uniform(-0.04, 0.04, 3), radii * rng.uniform(0.88, 1.12, 3))
        image[inside], labels[inside] = brightness, value
    return np.abs(ndimage.gaussian_filter(image, 0.5) + rng.normal(0, noise, SHAPE)).astype(np.float32), labels


def sponge(seed):
    """Returns an image with a body's size and range of values, and nothing else of it."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(SHAPE), 1.2)
    return np.where(field > 0.3 * field.std(), 450, 200 * (field > -field.std()) + 10).astype(np.float32)


def write_bodies(root, seeds, noise=lambda seed: 15, relabel=lambda seed, labels: labels):
    """Writes a dataset in nnU-Net's layout, with the cases `patientN`."""
    for seed in seeds:
        image, labels = body(seed, noise(seed))
        save(root / "imagesTr" / f"patient{seed}_0000.nii.gz", image, AFFINE)
        save(root / "labelsTr" / f"patient{seed}.nii.gz", relabel(seed, labels), AFFINE)
    labels = {name: value for value, name in enumerate(("background", *ORGANS))}
    (root / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T2"}, "labels": labels}))
    return root
