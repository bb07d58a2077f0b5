"""Makes k-space in fastMRI's layout from magnitude MR volumes, with invented coils, phase and noise."""

import logging
import math
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image

from tachyvox.case import Case, Query
from tachyvox.errors import UserError, listing
from tachyvox.formats.fastmri import header_xml
from tachyvox.formats.hdf5 import MAX_SLICE_VALUES, writing
from tachyvox.formats.images import read_image
from tachyvox.formats.kspace import combined_magnitude, to_kspace
from tachyvox.formats.volume import Volume
from tachyvox.layouts import find_cases
from tachyvox.records import Count, Fraction, Index, Range, convert

logger = logging.getLogger(__name__)

BRIGHT_TISSUE = 2e-5  # in the units of k-space and targets, which are as small as a scanner's
EMPTY_BELOW = 0.05  # of the mean of the fullest slice
SMALLEST_SIZE = 16


@dataclass(frozen=True)
class Options:
    """The choices that `simulate` offers."""

    coils: Count = 8  # 1 gives the single-coil layout
    size: Annotated[int, Range(SMALLEST_SIZE)] | None = None  # each slice's centre square is resampled to size×size
    slices: Count | None = None  # at most this many per volume, evenly spread; empty ones are always left out
    noise: Fraction = 0.005  # each coil's standard deviation, as a share of the brightest tissue
    seed: Index = 0  # with a volume's name, it decides the coils, the phase and the noise

    def __post_init__(self) -> None:
        if self.coils * (self.size or SMALLEST_SIZE) ** 2 > MAX_SLICE_VALUES:
            raise UserError(f"coils and size ask for more than {MAX_SLICE_VALUES:,} values in a slice. Lower them.")


def simulate(source: Path | str, output_dir: Path | str, **options: Any) -> list[Path]:
    """Writes one fully sampled file per volume, and returns their paths.

    Args:
        source: a folder of MR volumes, or one file. In a known dataset layout the labels are passed over.
        output_dir: where the files go. None that exists is replaced.
        options: those of `Options`, as values or as text.
    """
    source, output_dir, asked = Path(source), Path(output_dir), convert(options, Options, "simulate")
    cohort = find_cases([source], Query(labelled=False))
    if cohort.task == "reconstruction":
        raise UserError(f"{source} already holds k-space. Give a folder of MR volumes.")
    paths = [output_dir / f"{case.name.replace('/', '_')}.h5" for case in cohort.cases]
    if shared := [str(path) for path, uses in Counter(paths).items() if uses > 1]:
        raise UserError(listing("Several volumes would be written to one file. Rename those that lead to:", shared))
    if taken := [str(path) for path in paths if path.exists()]:
        raise UserError(listing("These files exist. Delete them, or choose another output_dir:", taken))
    # Reading everything first costs little, and a bad file then leaves no half-made dataset behind.
    usable = [(case, path) for case, path in zip(cohort.cases, paths, strict=True) if _is_usable(case)]
    if not usable:
        raise UserError(f"{source} holds no MR volume with any signal.")
    for case, path in usable:
        images, spacing_mm = _slices_of(read_image(case.images[0]), asked.size, asked.slices)
        _write(path, case, images, spacing_mm, asked)
        logger.info(f"Simulated {path}: {len(images)} slices of {images.shape[1]}×{images.shape[2]}.")
    return [path for _, path in usable]


def _is_usable(case: Case) -> bool:
    volume = read_image(case.images[0])
    if len(case.images) > 1 or len(volume.voxels) > 1:
        logger.info(f"{case.name} has several channels; only the first is used.")
    if not np.isfinite(volume.voxels[0]).all():
        logger.warning(f"{case.name} has NaN or infinite voxels, which are taken as 0.")
    magnitude = _magnitude(volume)
    # A mask beside its scan takes only two values, and so does nothing that was measured.
    usable = bool(((magnitude > magnitude.min()) & (magnitude < magnitude.max())).any())
    if not usable:
        logger.warning(f"Left out {case.name}: it is empty or a binary mask.")
    return usable


def _magnitude(volume: Volume) -> np.ndarray:
    return np.nan_to_num(volume.voxels[0].astype(np.float32), posinf=0).clip(min=0)


def _slices_of(volume: Volume, size: int | None, count: int | None) -> tuple[np.ndarray, tuple[float, float, float]]:
    """Returns slices across the coarsest axis (or the shortest of equals), and their (slice, row, column) spacing."""
    spacing, shape = volume.spacing_mm, volume.shape
    across = max(range(3), key=lambda axis: (shape[axis] == 1, round(spacing[axis] / max(spacing), 2), -shape[axis]))
    row_mm, column_mm = (spacing[axis] for axis in range(3) if axis != across)
    images = np.moveaxis(_magnitude(volume), across, 0)
    means = images.mean(axis=(1, 2))
    kept = np.flatnonzero(means > EMPTY_BELOW * means.max())
    if count is not None and count < len(kept):
        kept = kept[((np.arange(count) + 0.5) * len(kept) / count).astype(int)]
    if size is None:
        return images[kept], (spacing[across], row_mm, column_mm)
    _, height, width = images.shape
    side_mm = min(height * row_mm, width * column_mm)
    top, left = max(height - side_mm / row_mm, 0) / 2, max(width - side_mm / column_mm, 0) / 2
    box = (left, top, width - left, height - top)
    squares = [Image.fromarray(images[index]).resize((size, size), Image.Resampling.BICUBIC, box) for index in kept]
    pixel_mm = side_mm / size
    return np.stack([np.asarray(square) for square in squares]).clip(min=0), (spacing[across], pixel_mm, pixel_mm)


def _write(path: Path, case: Case, images: np.ndarray, spacing_mm: tuple[float, float, float], asked: Options) -> None:
    rng, coils = np.random.default_rng([asked.seed, *os.fsencode(case.name)]), asked.coils
    count, height, width = images.shape
    brightest = float(np.percentile(images[images > 0], 99)) if images.any() else 1.0
    y, x = np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width)[None, :]
    sensitivities = _sensitivities(y, x, coils, rng)
    target = np.empty(images.shape, np.float32)
    with writing(path) as file:
        shape = (coils, height, width) if coils > 1 else (height, width)
        stored = file.create_dataset("kspace", (count, *shape), np.complex64)
        for index, image in enumerate(images):
            clean = to_kspace(sensitivities * (image / brightest * np.exp(1j * _smooth_phase(y, x, rng))))
            hiss = (rng.standard_normal(clean.shape) + 1j * rng.standard_normal(clean.shape)) / math.sqrt(2)
            kspace = (BRIGHT_TISSUE * (clean + asked.noise * hiss)).astype(np.complex64)
            stored[index], target[index] = kspace.reshape(shape), combined_magnitude(kspace)
        file["reconstruction_rss" if coils > 1 else "reconstruction_esc"] = target
        file["ismrmrd_header"] = header_xml((height, width), spacing_mm[1:], spacing_mm[0])
        maximum, norm = float(target.max()), float(np.linalg.norm(target))
        file.attrs.update(acquisition="SIMULATED", patient_id=case.subject, max=maximum, norm=norm)


def _sensitivities(y: np.ndarray, x: np.ndarray, coils: int, rng: np.random.Generator) -> np.ndarray:
    """Returns the maps of coils on a ring around the slice, each fading with distance, with a norm of 1."""
    angles = 2 * np.pi * (np.arange(coils) + rng.uniform(0, coils) + rng.uniform(-0.15, 0.15, coils)) / coils
    centres = rng.uniform(1.2, 1.5, coils) * np.exp(1j * angles)
    offsets = x + 1j * y - centres[:, None, None]
    phases = np.stack([_smooth_phase(y, x, rng) for _ in range(coils)])
    maps = (1 + np.abs(offsets) ** 2 / 0.8**2) ** -1.5 * np.exp(1j * phases)
    return maps / np.linalg.norm(maps, axis=0)


def _smooth_phase(y: np.ndarray, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns a random quadratic in radians, as field inhomogeneity gives."""
    terms = (y, x, y * y, y * x, x * x)
    return sum((rng.normal(0, 0.7) * term for term in terms), start=rng.uniform(-np.pi, np.pi, (1, 1)))
