"""Reconstructs a slice or a whole file, and writes it in fastMRI's submission format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tachyvox.case import Preprocessed
from tachyvox.data.prefetch import prefetched
from tachyvox.engine.precision import DeviceNetwork
from tachyvox.formats.fastmri import KspaceHeader, write_reconstruction
from tachyvox.formats.nifti import write_with_affine
from tachyvox.tasks.reconstruction.preprocess import KspaceScan
from tachyvox.tasks.reconstruction.quality import CHECKED_EVERY, misfit
from tachyvox.tasks.reconstruction.sample import Masking


@dataclass(frozen=True, kw_only=True)
class WholeVolume(Preprocessed):
    """A volume to reconstruct. Its slices are read one by one, just ahead of the network."""

    scan: KspaceScan


@dataclass(frozen=True)
class Reconstructed:
    """A reconstruction's prediction."""

    images: np.ndarray  # (slices, rows, columns)
    header: KspaceHeader | None = None  # of a whole volume
    disagreement: float | None = None  # likewise: with the measured lines, as a share of their norm


def reconstruct(case: Preprocessed, networks: Sequence[DeviceNetwork], masking: Masking) -> Reconstructed:
    """Undersamples a slice or each slice of a volume, unless it is so already, and returns the networks' mean."""
    if not isinstance(case, WholeVolume):
        return Reconstructed(masking.measure(case).reconstructed_by(networks)[None])
    scan = case.scan
    slices = prefetched(lambda index: masking.measure(scan.preprocessed(index)), range(scan.header.slices), 1)
    images, energies = [], torch.zeros(2, dtype=torch.float64)
    for index, measurement in enumerate(slices):
        images.append(measurement.reconstructed_by(networks))
        if (index - scan.header.slices // 2) % CHECKED_EVERY == 0:
            energies += misfit(measurement, torch.from_numpy(images[-1]).to(networks[0].device))
    unexplained, measured = energies.tolist()
    return Reconstructed(np.stack(images), scan.header, math.sqrt(unexplained / measured) if measured else 0.0)


def write_volume(prediction: Reconstructed, submission: Path, nifti: Path | None = None) -> None:
    """Writes the submission, and the same as NIfTI, which gets voxel sizes but no position in the patient."""
    write_reconstruction(submission, prediction.images)
    if nifti and (header := prediction.header):
        spacing_mm = (*(header.pixel_size_mm or (1, 1)), header.slice_thickness_mm or 1)
        write_with_affine(nifti, prediction.images.transpose(1, 2, 0), np.diag([*spacing_mm, 1]))
