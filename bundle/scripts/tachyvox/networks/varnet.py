"""The end-to-end variational network (Sriram et al., 2020), computed on coil images instead of on k-space.

The FFT is unitary, so a cascade's update is the same in either domain. On images it needs no shifts, and a mask of
whole columns needs transforms along rows only. Rows are then independent, so those outside the crop (half of
them, with an oversampled readout) are dropped before the first convolution.
"""

import torch
from torch import Tensor, nn

from tachyvox.crop import centre_crop
from tachyvox.networks.fourier import PLANE, coil_images, measured_part, root_sum_of_squares, standardize
from tachyvox.networks.reconstruction_unet import CorrectionUNet, require_count, set_smooth

SENSITIVITY_FLOOR = 1e-3  # of the slice's root mean square; where there is less signal, the maps fade to zero


def centre_band(mask: Tensor, centre_lines: Tensor) -> Tensor:
    """Marks, in each row of a (B, N) mask, its centre lines; where their count is 0, the symmetric sampled run."""
    size = mask.shape[-1]
    middle = size // 2
    before = mask[:, :middle].flip(1).cumprod(dim=1).sum(dim=1)
    after = mask[:, middle:].cumprod(dim=1).sum(dim=1)
    found = (2 * torch.minimum(before, after)).clamp(min=1)
    count = torch.where(centre_lines > 0, centre_lines, found)[:, None]
    first = (size - count + 1) // 2
    position = torch.arange(size, device=mask.device)
    return (position >= first) & (position < first + count)


def calibration_region(mask: Tensor, centre_lines: Tensor) -> Tensor:
    """Returns a mask of the fully sampled middle of k-space, shaped to multiply (B, coils, H, W)."""
    if mask.ndim == 2:
        return centre_band(mask, centre_lines)[:, None, None, :]
    height, width = mask.shape[-2:]
    columns = centre_band(mask[:, height // 2, :], centre_lines)
    rows = centre_band(mask[:, :, width // 2], torch.zeros_like(centre_lines))
    return rows[:, None, :, None] & columns[:, None, None, :]


class ComplexUNet(CorrectionUNet):
    """Corrects complex (B, H, W) images, with the real and imaginary parts as two channels."""

    def __init__(self, filters: int, poolings: int) -> None:
        super().__init__(2, filters, poolings)

    def forward(self, images: Tensor) -> Tensor:
        parts = super().forward(torch.view_as_real(images).permute(0, 3, 1, 2))
        return torch.complex(parts[:, 0], parts[:, 1])


class Sensitivities(nn.Module):
    """Estimates the coils' maps: refines each blurred image alone, and scales all to a root sum of squares of 1."""

    def __init__(self, filters: int, poolings: int) -> None:
        super().__init__()
        self.unet = ComplexUNet(filters, poolings)

    def forward(self, blurred: Tensor) -> Tensor:
        coils, strength = standardize(blurred.flatten(0, 1))
        refined = blurred + (self.unet(coils) * strength[:, None, None]).view_as(blurred)
        return refined * root_sum_of_squares(refined, SENSITIVITY_FLOOR).reciprocal()[:, None]


class Cascade(nn.Module):
    """One step towards the measured frequencies, and one learned correction of the combined image."""

    def __init__(self, filters: int, poolings: int) -> None:
        super().__init__()
        self.unet = ComplexUNet(filters, poolings)
        self.consistency = nn.Parameter(torch.ones(1))

    def forward(
        self, images: Tensor, zero_filled: Tensor, sensitivities: Tensor, unshifted_mask: Tensor, dims: tuple[int, ...]
    ) -> Tensor:
        disagreement = measured_part(images - zero_filled, self.consistency * unshifted_mask, dims)
        correction = self.unet((images * sensitivities.conj()).sum(dim=1))
        return images - disagreement - sensitivities * correction[:, None]


class VarNet(nn.Module):
    """Reconstructs by cascades. It is called like `ZeroFilled`, and equals it untrained. Defaults are as published."""

    def __init__(
        self,
        cascades: int = 12,
        filters: int = 18,
        poolings: int = 4,
        sensitivity_filters: int = 8,
        sensitivity_poolings: int = 4,
        smooth: bool = False,
    ) -> None:
        super().__init__()
        require_count("cascades", cascades, 1)
        require_count("sensitivity_filters", sensitivity_filters, 1)
        require_count("sensitivity_poolings", sensitivity_poolings, 0)
        self.sensitivities = Sensitivities(sensitivity_filters, sensitivity_poolings)
        self.cascades = nn.ModuleList(Cascade(filters, poolings) for _ in range(cascades))
        set_smooth(self, smooth)

    def forward(self, kspace: Tensor, mask: Tensor, centre_lines: Tensor, crop: tuple[int, int]) -> Tensor:
        batch, _, height, width = kspace.shape
        dims, region = ((-1,), (crop[0], width)) if mask.ndim == 2 else (PLANE, (height, width))
        unshifted_mask = torch.fft.ifftshift(mask, dim=dims).view(batch, 1, -1, width)

        kspace, scale = standardize(kspace)
        zero_filled = centre_crop(coil_images(kspace), region).contiguous()
        blurred = centre_crop(coil_images(kspace * calibration_region(mask, centre_lines)), region).contiguous()
        sensitivities = self.sensitivities(blurred)
        images = zero_filled
        for cascade in self.cascades:
            images = cascade(images, zero_filled, sensitivities, unshifted_mask, dims)
        return root_sum_of_squares(centre_crop(images, crop)) * scale[:, None, None]
