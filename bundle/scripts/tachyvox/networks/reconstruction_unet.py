"""The 2D U-Net inside both reconstruction models, with the layers of fastMRI's (Zbontar et al., 2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tachyvox.errors import UserError

NEGATIVE_SLOPE = 0.2


def require_count(name: str, value: int, least: int) -> None:
    """Refuses a network's argument that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UserError(f"The network's {name} must be a whole number of at least {least}, not {value!r}.")


class NormalizeAndActivate(nn.Module):
    """Instance norm and the activation. As a group norm with a group per channel it is faster on a CPU."""

    smooth = False

    def forward(self, features: Tensor) -> Tensor:
        features = functional.group_norm(features, features.shape[1])
        return functional.silu(features) if self.smooth else functional.leaky_relu_(features, NEGATIVE_SLOPE)


def set_smooth(network: nn.Module, smooth: bool) -> None:
    """Chooses SiLU, or the published leaky ReLU, whose kink amplifies rounding differences between runs."""
    for module in network.modules():
        if isinstance(module, NormalizeAndActivate):
            module.smooth = smooth


def _convolutions(channels_in: int, channels_out: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False),
        NormalizeAndActivate(),
        nn.Conv2d(channels_out, channels_out, 3, padding=1, bias=False),
        NormalizeAndActivate(),
    )


class UpLevel(nn.Module):
    """A decoder level: doubles the size of the coarse features, and merges them with the skipped ones."""

    def __init__(self, filters: int) -> None:
        super().__init__()
        self.enlarge = nn.Sequential(
            nn.ConvTranspose2d(2 * filters, filters, 2, stride=2, bias=False), NormalizeAndActivate()
        )
        self.merge = _convolutions(2 * filters, filters)

    def forward(self, coarse: Tensor, skipped: Tensor) -> Tensor:
        return self.merge(torch.cat([self.enlarge(coarse), skipped], dim=1))


class CorrectionUNet(nn.Module):
    """Predicts a correction to (B, channels, H, W) images of any size, in their precision. It starts as zero."""

    channels_first = True  # with so few channels, channels-last loses more in the norms than it gains in convolutions

    def __init__(self, channels: int, filters: int, poolings: int) -> None:
        super().__init__()
        require_count("filters", filters, 1)
        require_count("poolings", poolings, 0)
        widths = [filters * 2**level for level in range(poolings + 1)]
        self.down = nn.ModuleList(map(_convolutions, [channels, *widths], widths))
        self.up = nn.ModuleList(UpLevel(width) for width in reversed(widths[:-1]))
        self.head = nn.Conv2d(filters, channels, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.stride = 2**poolings

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        features = self._padded(images)
        skipped: list[Tensor] = []
        for level in self.down:
            features = level(functional.avg_pool2d(features, 2) if skipped else features)
            skipped.append(features)
        skipped.pop()
        for level in self.up:
            features = level(features, skipped.pop())
        return self.head(features)[..., :height, :width].to(images.dtype)

    def _padded(self, images: Tensor) -> Tensor:
        """Pads so that every pooling halves evenly and the coarsest level has several pixels to normalize."""
        below, right = (max(-size % self.stride, 2 * self.stride - size) for size in images.shape[-2:])
        return functional.pad(images, (0, right, 0, below)).contiguous()
