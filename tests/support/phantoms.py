"""Tiny datasets, written with nibabel."""

import nibabel as nib
import numpy as np

from tachyvox.phantom import make_phantom

SHAPE = (20, 18, 16)


def save(path, voxels, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)
    return path


def voxels(path):
    return np.asanyarray(nib.load(path).dataobj)


def write_dataset(root, cases=6, shape=SHAPE, affine=None, relabel=lambda labels: labels, first=0):
    """images/case_N.nii.gz with labels/case_N.nii.gz, whose values are 1 and 2."""
    for seed in range(first, first + cases):
        image, labels = make_phantom(seed, shape)
        save(root / "images" / f"case_{seed}.nii.gz", image, affine)
        save(root / "labels" / f"case_{seed}.nii.gz", relabel(labels), affine)
    return root
