"""Turns k-space into images, in single precision whatever the caller's autocast: it leaves complex tensors alone."""

import torch
from torch import Tensor

PLANE = (-2, -1)


def coil_images(kspace: Tensor) -> Tensor:
    """Returns the centred, orthonormal inverse FFT of the last two axes."""
    return torch.fft.fftshift(torch.fft.ifft2(torch.fft.ifftshift(kspace, dim=PLANE), norm="ortho"), dim=PLANE)


def power(values: Tensor) -> Tensor:
    """Returns squared magnitudes, without the square root that `abs` would take."""
    return (values * values.conj()).real


def root_sum_of_squares(images: Tensor, floor: float = 1e-12) -> Tensor:
    """Combines (B, coils, H, W) images into (B, H, W). The floor keeps the gradient finite where all coils are zero."""
    return (power(images).sum(dim=1) + floor**2).sqrt()


def standardize(values: Tensor) -> tuple[Tensor, Tensor]:
    """Scales each complex sample to a root mean square of 1. Returns that and the (B,) factors that undo it.

    A sample of zeros stays zero and has the factor 0, which also stops every gradient to whatever processed it.
    """
    parts = torch.view_as_real(values).flatten(1)
    peak = torch.maximum(parts.amax(dim=1), -parts.amin(dim=1))
    bounded = parts / _nonzero(peak)[:, None]  # squares of raw values could leave the range of single precision
    spread = (2 * bounded.square().mean(dim=1)).sqrt()
    scaled = bounded / _nonzero(spread)[:, None]
    return torch.view_as_complex(scaled.view(*values.shape, 2)), peak * spread


def _nonzero(divisor: Tensor) -> Tensor:
    return torch.where(divisor > 0, divisor, 1.0)


def measured_part(images: Tensor, unshifted_mask: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Returns what remains of images when only the frequencies in the mask are kept.

    This is a circular convolution, so it commutes with the shifts of a centred FFT: only the mask is shifted, once.
    Along an axis on which the mask is constant, and which `dims` leaves out, the two transforms cancel.
    """
    return torch.fft.ifftn(torch.fft.fftn(images, dim=dims) * unshifted_mask, dim=dims)
