"""Changes the values of (count, ...) float32 planes, 2D or 3D, each by its own amount.

The amounts are on the host. Each function returns a new tensor, and none waits for the device.
"""

import torch
from torch import Tensor
from torch.nn import functional

BLUR_REACH_SIGMAS = 3
TINY = 1e-7


def add_noise(planes: Tensor, deviations: Tensor, seeds: Tensor) -> Tensor:
    """Adds Gaussian noise to each plane, from that plane's own seed."""
    noise, generator = torch.empty_like(planes), torch.Generator(planes.device)
    for plane, seed in zip(noise, seeds.tolist(), strict=True):
        plane.normal_(generator=generator.manual_seed(seed))
    return planes.addcmul(noise, _for_each(planes, deviations))


def blur(planes: Tensor, sigmas_voxels: Tensor) -> Tensor:
    """Blurs with a Gaussian. Sums of shifted views are quicker than a one-channel convolution, and stay in fp32."""
    for axis, sigmas in enumerate(sigmas_voxels.T, 1):
        reaches = (BLUR_REACH_SIGMAS * sigmas).round()
        if not (radius := int(reaches.max())):
            continue
        offsets = torch.arange(-radius, radius + 1)[:, None]
        weights = (offsets / sigmas.clamp_min(TINY)).square().mul(-0.5).exp() * (offsets.abs() <= reaches)
        size, first, last = planes.shape[axis], planes.narrow(axis, 0, 1), planes.narrow(axis, -1, 1)
        padded, planes = torch.cat([first] * radius + [planes] + [last] * radius, axis), torch.zeros_like(planes)
        for start, weight in enumerate(_for_each(planes, weights / weights.sum(0))):
            planes.addcmul_(padded.narrow(axis, start, size), weight)
    return planes


def change_brightness(planes: Tensor, factors: Tensor) -> Tensor:
    """Multiplies each plane by its factor."""
    return planes * _for_each(planes, factors)


def change_contrast(planes: Tensor, factors: Tensor) -> Tensor:
    """Stretches each plane's values about their mean, within the old range."""
    low, high = _range(planes)
    factors = _for_each(planes, factors)
    return (planes * factors).add_(_mean(planes) * (1 - factors)).clamp_(low, high)


def lower_resolution(planes: Tensor, factors: Tensor) -> Tensor:
    """Resamples to a coarser grid and back, linearly both ways so that nothing shifts against the label."""
    shape, mode = planes.shape[1:], "trilinear" if planes.ndim == 4 else "bilinear"
    sizes = (factors * torch.tensor(shape)).round().clamp_min(1).int().tolist()
    small = (
        functional.interpolate(plane[None, None], size, mode=mode) for plane, size in zip(planes, sizes, strict=True)
    )
    return torch.cat([functional.interpolate(plane, shape, mode=mode)[0] for plane in small])


def change_gamma(planes: Tensor, gammas: Tensor) -> Tensor:
    """Bends each plane's values by a power curve, and keeps their mean and deviation. A constant plane stays."""
    low, high = _range(planes)
    # Logarithm and exponential together cost the CPU less than `pow`.
    curved = (planes - low).div_(high - low + TINY).clamp_min_(TINY).log_().mul_(_for_each(planes, gammas)).exp_()
    curved -= _mean(curved)
    mean = _mean(planes)
    gain = (_mean((planes - mean).square_()) / (_mean(curved.square()) + TINY**2)).sqrt()
    return curved.mul_(gain).add_(mean)


def change_inverted_gamma(planes: Tensor, gammas: Tensor) -> Tensor:
    """Applies `change_gamma` to the negated planes, so that the curve bends from the bright end."""
    return change_gamma(-planes, gammas).neg_()


def change_colour(images: Tensor, maps: Tensor) -> Tensor:
    """Applies a (3, 4) affine map to each of (count, 3, ...) images. A matrix product would be coarse under TF32."""
    *weights, offset = _for_each(images[:, 0], maps.permute(2, 0, 1))
    for channel, weight in zip(images.split(1, dim=1), weights, strict=True):
        offset = offset.addcmul(channel, weight)
    return offset


def _for_each(planes: Tensor, amounts: Tensor) -> Tensor:
    """Returns the amounts on the planes' device, with an axis of length 1 for each of a plane's."""
    return amounts.to(planes.device, non_blocking=True)[(..., *[None] * (planes.ndim - 1))]


def _mean(planes: Tensor) -> Tensor:
    return planes.mean(tuple(range(1, planes.ndim)), keepdim=True)


def _range(planes: Tensor) -> tuple[Tensor, Tensor]:
    axes = tuple(range(1, planes.ndim))
    return planes.amin(axes, keepdim=True), planes.amax(axes, keepdim=True)
