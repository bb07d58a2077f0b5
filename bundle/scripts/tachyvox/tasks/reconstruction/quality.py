"""Refuses k-space that a model cannot handle, and holds a reconstruction against the lines that were measured."""

import math
from collections.abc import Iterator

import torch

from tachyvox.crop import centre_crop
from tachyvox.errors import counted
from tachyvox.networks.fourier import PLANE, coil_images, measured_part, power, root_sum_of_squares, standardize
from tachyvox.planning.fingerprint import COILS, Ranges, range_in_words
from tachyvox.tasks.reconstruction.preprocess import KspaceScan
from tachyvox.tasks.reconstruction.sample import Masking, Measurement

DISAGREEMENT = "disagreement"
HIGH_DISAGREEMENT = 0.1
CHECKED_EVERY, ROWS_EVERY, ROUNDS = 4, 4, 6  # slices; rows, where the mask makes them independent
MOST_TIMES_THE_ACCELERATION = 2.5


def refusals(scan: KspaceScan, ranges: Ranges, trained: Masking) -> Iterator[str]:
    """Yields why a model cannot handle this k-space. Any number of coils above one is of a kind."""
    header, coils = scan.header, ranges.get(COILS)
    if coils and (coils[0] > 1 if header.coils == 1 else coils[1] == 1):
        yield f"it has {counted(header.coils, 'coil')}, but the model was trained on {range_in_words(coils)}"
    if header.has_mask and (mask := scan.read_slice(header.slices // 2).mask) is not None:
        share, most = mask[..., slice(*header.padding)].mean(), max(trained.accelerations)
        if share * most * MOST_TIMES_THE_ACCELERATION < 1:
            yield f"only {share:.1%} of it was measured, but the model was trained on {1 / most:.0%} or more"


def misfit(measurement: Measurement, image: torch.Tensor) -> torch.Tensor:
    """Returns the energy of the measured lines that an image leaves unexplained, and their whole energy.

    An image has neither phase nor coils. They are sought by projecting in turn onto its magnitude and onto the
    measured lines, so any network can be checked. Whatever lies outside the image's crop is left free.
    """
    kspace, mask = measurement.kspace.to(image.device), measurement.mask.to(image.device)
    kspace, scale = standardize(kspace[None])
    measured, target = coil_images(kspace), torch.full(kspace.shape[-2:], math.nan, device=image.device)
    centre_crop(target, measurement.crop).copy_(image / scale.clamp_min(1e-30))
    dims = (-1,) if mask.ndim == 1 else PLANE
    if mask.ndim == 1:
        measured, target = (
            centre_crop(one, (len(image), len(mask)))[..., ::ROWS_EVERY, :] for one in (measured, target)
        )
    images, unshifted = measured, torch.fft.ifftshift(mask, dim=dims)
    for _ in range(ROUNDS):
        images = images * (target / root_sum_of_squares(images, 1e-6)).nan_to_num(1.0)[:, None]
        residual = measured_part(images - measured, unshifted, dims)
        images = images - residual
    return torch.stack([power(residual).sum(), power(measured).sum()]).cpu().double() * scale.cpu().double() ** 2
