"""A residual U-Net whose stages each have their own stride and kernel, as anisotropic scans need.

Its activation is smooth. ReLU's gradient jumps at 0, which turns the rounding differences between numbers of
processes into visibly different weights within a few steps.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional

Norm = Literal["batch", "instance"]


class Layers:
    """Makes convolutions and norms for either 2D or 3D."""

    def __init__(self, spatial_dims: int, norm: Norm) -> None:
        self.convolution: Callable[..., nn.Module] = {2: nn.Conv2d, 3: nn.Conv3d}[spatial_dims]
        self.transposed: Callable[..., nn.Module] = {2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}[spatial_dims]
        self._batch_norm = {2: nn.BatchNorm2d, 3: nn.BatchNorm3d}[spatial_dims]
        self.dimensions, self._norm = spatial_dims, norm

    def normed(self, inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int] | int = 1) -> Any:
        """Returns a convolution followed by its norm."""
        # No bias: the norm would cancel it, and Adam would then move it by rounding noise alone.
        padding = [size // 2 for size in kernel]
        norm = {"batch": self._batch_norm(outputs), "instance": nn.GroupNorm(outputs, outputs)}[self._norm]
        return nn.Sequential(self.convolution(inputs, outputs, tuple(kernel), stride, padding, bias=False), norm)

    def enlarging(self, inputs: int, outputs: int, stride: Sequence[int], bias: bool) -> nn.Module:
        """Returns a layer that enlarges each axis by its stride, and changes the number of channels."""
        if max(stride) == 1:
            return self.convolution(inputs, outputs, 1, bias=bias)
        return self.transposed(inputs, outputs, tuple(stride), tuple(stride), bias=bias)


class Unit(nn.Sequential):
    """A convolution, its norm and the activation. With `residual` the input is added before the activation."""

    residual = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.fusable(self[0](input), input if self.residual else None)

    def fusable(self, features: torch.Tensor, shortcut: torch.Tensor | None) -> torch.Tensor:
        """Applies all that follows the convolution, which torch.compile can fuse."""
        features = self[1](features)
        return functional.silu(features if shortcut is None else features + shortcut)


class ResidualUnit(Unit):
    """A `Unit` that adds its input before the activation."""

    residual = True


class Down(nn.Module):
    """An encoder stage: a strided unit, and then `depth` residual ones."""

    def __init__(
        self, layers: Layers, inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int], depth: int
    ) -> None:
        super().__init__()
        self.enter = Unit(*layers.normed(inputs, outputs, kernel, tuple(stride)))
        self.refine = nn.ModuleList(ResidualUnit(*layers.normed(outputs, outputs, kernel)) for _ in range(depth))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        features = self.enter(features)
        for unit in self.refine:
            features = unit(features)
        return features


class Up(nn.Module):
    """A decoder stage: enlarges the features, adds the skipped ones, and refines the sum."""

    def __init__(self, layers: Layers, inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int]) -> None:
        super().__init__()
        self.enlarge = layers.enlarging(inputs, outputs, stride, bias=False)
        self.refine = ResidualUnit(*layers.normed(outputs, outputs, kernel))

    def forward(self, features: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return self.refine(self.enlarge(features) + skip)


class ResidualUNet(nn.Module):
    """The U-Net that segments. Each axis of the input must be a multiple of the product of its strides."""

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        features: Sequence[int],
        strides: Sequence[Sequence[int]],
        kernels: Sequence[Sequence[int]],
        depth: int = 1,
        norm: Norm = "batch",
    ) -> None:
        super().__init__()
        layers = Layers(spatial_dims, norm)
        widths = [in_channels, *features]
        self.encoder = nn.ModuleList(
            Down(layers, *stage, depth) for stage in zip(widths[:-1], features, kernels, strides, strict=True)
        )
        self.decoder = nn.ModuleList(
            Up(layers, features[level], features[level - 1], kernels[level - 1], strides[level])
            for level in range(len(features) - 1, 0, -1)
        )
        self.head = layers.enlarging(features[0], out_channels, strides[0], bias=True)

    def start_from(self, shares: Sequence[float]) -> None:
        """Starts the head halfway to the classes' shares of the voxels, which saves steps on the background."""
        bias: Any = self.head.bias
        if len(shares) == len(bias):
            bias.data = torch.tensor(shares).clamp_min(1e-6).log() / 2

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        skips = []
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        skips.pop()
        for stage in self.decoder:
            features = stage(features, skips.pop())
        return self.head(features)
