"""Changes to the values of one float32 channel, 2D or 3D. Each returns a new tensor, and none waits for the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

BLUR_REACH_SIGMAS = 3
TINY = 1e-7


def add_noise(plane: Tensor, deviation: float, generator: torch.Generator) -> Tensor:
    return plane.add(torch.randn(plane.shape, generator=generator, device=plane.device), alpha=deviation)


def blur(plane: Tensor, sigmas_voxels: Sequence[float]) -> Tensor:
    """A Gaussian blur as sums of shifted views, which are quicker than a one-channel convolution and stay in fp32."""
    for axis, sigma in enumerate(sigmas_voxels):
        if not sigma:
            continue
        size, radius = plane.shape[axis], round(BLUR_REACH_SIGMAS * sigma)
        weights = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
        padded = torch.cat([plane.narrow(axis, 0, 1)] * radius + [plane] + [plane.narrow(axis, -1, 1)] * radius, axis)
        plane = torch.zeros_like(plane)
        for start, weight in enumerate(weights):
            plane.add_(padded.narrow(axis, start, size), alpha=weight / sum(weights))
    return plane


def change_contrast(plane: Tensor, factor: float) -> Tensor:
    """Stretch about the mean, within the old range."""
    low, high = plane.aminmax()
    return (plane * factor).add_(plane.mean() * (1 - factor)).clamp_(low, high)


def lower_resolution(plane: Tensor, factors: Sequence[float]) -> Tensor:
    """Down to a coarser grid and back, linearly both ways so that nothing shifts against the label."""
    coarse = [max(round(size * factor), 1) for size, factor in zip(plane.shape, factors, strict=True)]
    mode = "trilinear" if plane.ndim == 3 else "bilinear"
    small = functional.interpolate(plane[None, None], coarse, mode=mode)
    return functional.interpolate(small, plane.shape, mode=mode)[0, 0]


def change_gamma(plane: Tensor, gamma: float) -> Tensor:
    """A power curve over the range of values, which keeps their mean and deviation. A constant plane stays as it is."""
    low, high = plane.aminmax()
    # Logarithm and exponential together cost the CPU less than `pow`.
    curved = (plane - low).div_(high - low + TINY).clamp_min_(TINY).log_().mul_(gamma).exp_()
    curved -= curved.mean()
    mean = plane.mean()
    gain = ((plane - mean).square_().mean() / (curved.square().mean() + TINY**2)).sqrt()
    return curved.mul_(gain).add_(mean)
