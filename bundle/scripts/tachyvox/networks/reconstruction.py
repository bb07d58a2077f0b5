"""The zero-filled and U-Net reconstructions, and the loss that trains reconstruction networks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tachyvox.crop import SSIM_WINDOW, centre_crop
from tachyvox.errors import UserError
from tachyvox.networks.fourier import coil_images, root_sum_of_squares, standardize
from tachyvox.networks.reconstruction_unet import CorrectionUNet, set_smooth


def _zero_filled(kspace: Tensor, crop: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Returns the magnitude of standardized k-space, and the (B, 1, 1) factors that restore its units."""
    kspace, scale = standardize(kspace)
    return root_sum_of_squares(centre_crop(coil_images(kspace), crop)), scale[:, None, None]


class ZeroFilled(nn.Module):
    """The baseline without parameters: unmeasured frequencies are taken as zero."""

    def forward(self, kspace: Tensor, mask: Tensor, centre_lines: Tensor, crop: tuple[int, int]) -> Tensor:
        """Returns (B, *crop) magnitudes in the units of `kspace`. Every reconstruction network is called so.

        Args:
            kspace: complex64 (B, coils, H, W), zero outside the mask.
            mask: bool (B, W), or (B, H, W) for a pattern that is not made of whole columns.
            centre_lines: integer (B,), the fully sampled columns in the middle; 0 finds them from the mask.
            crop: the height and width of the result.
        """
        image, scale = _zero_filled(kspace, crop)
        return image * scale


class ReconstructionUNet(nn.Module):
    """Corrects the zero-filled magnitude, which it equals before training. The defaults are the published sizes."""

    def __init__(self, filters: int = 32, poolings: int = 4, smooth: bool = False) -> None:
        super().__init__()
        self.unet = CorrectionUNet(1, filters, poolings)
        set_smooth(self, smooth)

    def forward(self, kspace: Tensor, mask: Tensor, centre_lines: Tensor, crop: tuple[int, int]) -> Tensor:
        image, scale = _zero_filled(kspace, crop)
        return (image + self.unet(image[:, None])[:, 0]).abs() * scale


class SsimLoss(nn.Module):
    """Computes 1 − fastMRI's SSIM, averaged over (B, h, w) images that were divided by their volume's maximum."""

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        if min(target.shape[-2:]) < SSIM_WINDOW:
            raise UserError(
                f"SSIM needs images of {SSIM_WINDOW}×{SSIM_WINDOW} or more, not {tuple(target.shape[-2:])}."
            )
        x, y = prediction.float(), target.float()
        # Autocast does not narrow pooling, as it would a convolution. Only the sum of the variances is needed.
        moments = torch.stack([x, y, x * y, x * x + y * y], dim=1)
        moments = functional.avg_pool2d(moments, (SSIM_WINDOW, 1), stride=1)
        mean_x, mean_y, mean_xy, mean_squares = functional.avg_pool2d(moments, (1, SSIM_WINDOW), stride=1).unbind(1)
        product, squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
        unbiased = SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
        luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
        structure = (2 * unbiased * (mean_xy - product) + 0.03**2) / (unbiased * (mean_squares - squares) + 0.03**2)
        return 1 - (luminance * structure).mean()
