"""Dice of a trained run on scans that were cut or padded, beside its Dice on the same voxels of the whole scans.

PYTHONPATH=benchmarks python -m scans.field_of_view RUN UNSEEN [--most 8]

UNSEEN is a folder that `make bench-scans` made. A third of each axis is cut off in turn, from alternating ends.
Padding adds a quarter on each side, of each channel's lowest value, with noise like that of air.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

import fire
import nibabel
import numpy as np
from nibabel.affines import from_matvec
from nibabel.processing import resample_from_to

from harness import tachyvox, workspace
from scans import sets

Change = Callable[[nibabel.Nifti1Image, int, bool], nibabel.Nifti1Image]  # of a volume, its case's number, is_image


def cut(axis: int) -> Change:
    def change(volume: nibabel.Nifti1Image, number: int, is_image: bool) -> nibabel.Nifti1Image:
        third = volume.shape[axis] // 3
        return volume.slicer[(*[slice(None)] * axis, slice(third, None) if number % 2 else slice(-third))]

    return change


def padded(volume: nibabel.Nifti1Image, number: int, is_image: bool) -> nibabel.Nifti1Image:
    voxels, margins = np.asanyarray(volume.dataobj), np.array(volume.shape) // 4
    larger = np.zeros(volume.shape + 2 * margins, np.float32 if is_image else voxels.dtype)
    if is_image:
        larger += voxels.min() + np.abs(np.random.default_rng(number).normal(0, voxels.std() / 50, larger.shape))
    larger[tuple(map(slice, margins, margins + volume.shape))] = voxels
    return nibabel.Nifti1Image(larger, volume.affine @ from_matvec(np.eye(3), -margins))


def main(run: str, unseen: str, most: int = 8, folder: str | None = None) -> None:
    work, source = workspace(folder), Path(unseen)
    names, figures = sets.case_names(source)[:most], []
    changes = {"whole": lambda volume, *_: volume, **{f"cut {axis}": cut(axis) for axis in range(3)}, "padded": padded}
    for title, change in changes.items():
        _write(source, names, change, work / title)
        tachyvox("predict", work / title / "imagesTr", model=run, output_dir=work / title / "found")
        (work / title / "expected").mkdir()
        for number, name in enumerate(names):
            file = f"{name}_seg{sets.ENDING}"
            nibabel.save(
                change(nibabel.load(work / "whole" / "found" / file), number, False), work / title / "expected" / file
            )
        now, before = (sets.score(work / title / kind, work / title)["dice"] for kind in ("found", "expected"))
        figures.append(f"{title} {now:.3f} ({now - before:+.3f})")
    print("Dice:", "; ".join(figures))


def _write(source: Path, names: list[str], change: Change, target: Path) -> None:
    for kind in ("imagesTr", "labelsTr"):
        (target / kind).mkdir(parents=True)
    shutil.copy(source / "dataset.json", target)
    for number, name in enumerate(names):
        label = nibabel.load(sets.label_file(source, name))
        nibabel.save(change(label, number, False), sets.label_file(target, name))
        for file in sets.image_files(source, name):
            image = nibabel.load(file)
            image = image if image.shape == label.shape else resample_from_to(image, label, order=1)
            nibabel.save(change(image, number, True), target / "imagesTr" / file.name)


if __name__ == "__main__":
    fire.Fire(main)
