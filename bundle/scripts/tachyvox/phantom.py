"""Generates small datasets to try things on: `python -m tachyvox.phantom FOLDER [--kind KIND]`."""

from collections.abc import Callable, Sequence
from pathlib import Path

import fire
import numpy as np
from PIL import Image
from scipy import ndimage

from tachyvox.errors import suggestion
from tachyvox.formats.nifti import write_with_affine
from tachyvox.formats.tables import write_rows
from tachyvox.system.atomic import atomic_path

SPACING_MM = (1.0, 1.0, 1.5)
FIGURES = ("cross", "ring", "round")


def make_phantom(seed: int, shape: Sequence[int] = (48, 48, 32)) -> tuple[np.ndarray, np.ndarray]:
    """Returns an image and its labels: a bright organ (1) with a dark lesion (2), in uneven and noisy tissue."""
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
    """Writes a volume for each seed to images/, and its labels to labels/."""
    for seed in seeds:
        for kind, voxels in zip(("images", "labels"), make_phantom(seed, shape), strict=True):
            write_with_affine(folder / kind / f"phantom_{seed:03}.nii.gz", voxels, np.diag([*SPACING_MM, 1]))


def make_picture(seed: int, shape: Sequence[int] = (192, 256)) -> tuple[np.ndarray, np.ndarray]:
    """Returns (rows, columns, 3) bytes and their mask: a darker spot with an uneven edge, on mottled skin."""
    rng = np.random.default_rng(seed)
    down, across = _offsets(shape, rng.uniform(-0.12, 0.12, 2))
    angle, waves = np.arctan2(down, across), rng.uniform(0, 2 * np.pi, 4)
    edge = rng.uniform(0.15, 0.3) * (1 + sum(np.sin(n * angle + at) * 0.25 / n for n, at in enumerate(waves, 2)))
    mask = np.hypot(down, across) < edge
    shade = 1 - rng.uniform(0.25, 0.5) * ndimage.gaussian_filter(mask.astype(np.float32), 1) + _mottling(rng, shape)
    return _coloured(shade, rng), mask * np.uint8(255)


def write_pictures(folder: Path, seeds: Sequence[int], shape: Sequence[int] = (192, 256)) -> None:
    """Writes a picture for each seed to images/, and its mask to masks/."""
    for seed in seeds:
        picture, mask = make_picture(seed, shape)
        _save(folder / "images" / f"spot_{seed:03}.jpg", picture)
        _save(folder / "masks" / f"spot_{seed:03}.png", mask)


def make_figures(seed: int, names: Sequence[str], shape: Sequence[int]) -> np.ndarray:
    """Returns a colour picture or a volume that shows these of the FIGURES, side by side.

    Only form tells them apart: all are about as large, and lighter or darker than their ground by chance.
    """
    rng, count = np.random.default_rng(seed), len(names)
    shade = 1 + _mottling(rng, shape)
    for place, name in enumerate(rng.permutation(names)):
        centre = rng.uniform(-0.1, 0.1, len(shape)) / count
        centre[1] += ((place + 0.5) / count - 0.5) * shape[1] / min(shape)
        radius = rng.uniform(0.27, 0.37) * min(1, 1.2 * shape[1] / min(shape) / count)
        turn = np.linalg.qr(rng.standard_normal((len(shape), len(shape))))[0]
        inside = _figure(name, np.tensordot(turn, _offsets(shape, centre), 1) / radius)
        shade += inside * rng.choice([-1, 1]) * rng.uniform(0.25, 0.45)
    if len(shape) == 2:
        return _coloured(shade, rng)
    return (rng.uniform(150, 300) * (shade + 0.06 * rng.standard_normal(shape))).astype(np.int16)


def write_classes(folder: Path, seeds: Sequence[int], shape: Sequence[int] = (64, 64)) -> None:
    """Writes a folder for each of the FIGURES, which take turns. Two sizes in `shape` give pictures, three volumes."""
    for seed in seeds:
        name = FIGURES[seed % len(FIGURES)]
        _write_figures(folder / name, seed, [name], shape)


def write_multi_label(folder: Path, seeds: Sequence[int], shape: Sequence[int] = (48, 112)) -> None:
    """Writes images/, each with any number of the FIGURES, and classes.csv with a column of 0 and 1 for each."""
    rows = []
    for seed in seeds:
        has = {name: seed >> bit & 1 for bit, name in enumerate(FIGURES)}
        path = _write_figures(folder / "images", seed, [name for name in FIGURES if has[name]], shape)
        rows.append({"image": path.name, **has})
    write_rows(folder / "classes.csv", rows)


def _write_figures(folder: Path, seed: int, names: Sequence[str], shape: Sequence[int]) -> Path:
    path = folder / f"figure_{seed:03}{'.png' if len(shape) == 2 else '.nii.gz'}"
    if len(shape) == 2:
        _save(path, make_figures(seed, names, shape))
    else:
        write_with_affine(path, make_figures(seed, names, shape), np.eye(4))
    return path


def _figure(name: str, points: np.ndarray) -> np.ndarray:
    """Returns which of the (axes, ...) points lie in the figure, which reaches to about 1 from the middle."""
    thickness = {2: 0.2, 3: 0.27}[len(points)]
    if name == "ring":
        return (np.hypot(*points[:2]) - 0.7) ** 2 + (points[2:] ** 2).sum(axis=0) < (0.85 * thickness) ** 2
    if name == "cross":
        lengths = np.sort(np.abs(points), axis=0)
        return (lengths[-1] < 1) & (np.linalg.norm(lengths[:-1], axis=0) < 0.93 * thickness)
    return np.linalg.norm(points, axis=0) < {2: 0.67, 3: 0.58}[len(points)]


def _offsets(shape: Sequence[int], centre: np.ndarray) -> np.ndarray:
    """Returns each voxel's offset from a point near the middle, as (axes, *shape), in lengths of the shortest side."""
    axes = ((np.arange(size) + 0.5 - size / 2) / min(shape) - at for size, at in zip(shape, centre, strict=True))
    return np.array(np.meshgrid(*axes, indexing="ij"), np.float32)


def _mottling(rng: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
    coarse = rng.normal(0, 0.06, (5,) * len(shape))
    return ndimage.zoom(coarse, np.divide(shape, 5), np.float32, order=1, mode="nearest")


def _coloured(shade: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    colour = np.array([170, 135, 120]) * rng.uniform(0.85, 1.1) * rng.uniform(0.93, 1.07, 3)
    return (shade[..., None] * colour + rng.normal(0, 7, (*shade.shape, 3))).clip(0, 255).astype(np.uint8)


def _save(path: Path, pixels: np.ndarray) -> None:
    with atomic_path(path) as partial:
        Image.fromarray(pixels).save(partial)


# What writes each kind, and how many cases it has to train and to test on.
KINDS: dict[str, tuple[Callable[[Path, Sequence[int]], None], int, int]] = {
    "volumes": (write_phantoms, 20, 5),
    "pictures": (write_pictures, 40, 10),
    "picture_classes": (write_classes, 150, 60),
    "volume_classes": (lambda folder, seeds: write_classes(folder, seeds, (32, 32, 32)), 150, 60),
    "multi_label": (write_multi_label, 160, 64),
}


def main(folder: str, kind: str = "volumes") -> None:
    """Writes cases to FOLDER/train and others to FOLDER/test.

    Args:
        kind: volumes or pictures, to segment; picture_classes, volume_classes or multi_label, to classify.
    """
    if kind not in KINDS:
        raise SystemExit(f"There is no kind '{kind}'. {suggestion(str(kind), KINDS)}")
    write, to_train, to_test = KINDS[kind]
    write(Path(str(folder), "train"), range(to_train))
    write(Path(str(folder), "test"), range(to_train, to_train + to_test))


if __name__ == "__main__":
    fire.Fire(main)
