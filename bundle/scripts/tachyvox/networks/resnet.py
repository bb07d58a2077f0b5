"""ResNets in 2D and 3D, as a classifier and as the encoder of a U-Net. Their weights are named as ImageNet's are."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from tachyvox.networks.unet import Layers, Up

BOTTLENECK_EXPANSION = 4


class Block(nn.Module):
    """A residual block of two convolutions, or of three with `bottleneck`."""

    def __init__(self, layers: Layers, inputs: int, width: int, stride: int, bottleneck: bool, smooth: bool) -> None:
        super().__init__()
        self.outputs = width * (BOTTLENECK_EXPANSION if bottleneck else 1)
        self.activation = nn.SiLU() if smooth else nn.ReLU()
        steps = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            steps = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        for number, (before, after, kernel, step) in enumerate(steps, 1):
            convolution, norm = layers.normed(before, after, [kernel] * layers.dimensions, step)
            self.add_module(f"conv{number}", convolution)
            self.add_module(f"bn{number}", norm)
        nn.init.zeros_(norm.weight)  # each block starts as the identity, which learns faster
        self.steps = len(steps)
        keeps_shape = stride == 1 and inputs == self.outputs
        self.downsample = (
            nn.Identity() if keeps_shape else layers.normed(inputs, self.outputs, [1] * layers.dimensions, stride)
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        shortcut = self.downsample(features)
        for number in range(1, self.steps + 1):
            features = self.get_submodule(f"bn{number}")(self.get_submodule(f"conv{number}")(features))
            features = self.activation(features + shortcut if number == self.steps else features)
        return features


class ResNetEncoder(nn.Module):
    """Gives the features at a half, a quarter, an eighth and so on of the input's size.

    Without `smooth` it is ImageNet's: a wide first kernel, max pooling and ReLU, as pretrained weights need.
    """

    def __init__(
        self, spatial_dims: int, in_channels: int, blocks: Sequence[int], width: int, bottleneck: bool, smooth: bool
    ) -> None:
        super().__init__()
        layers = Layers(spatial_dims, "batch")
        self.conv1, self.bn1 = layers.normed(in_channels, width, [3 if smooth else 7] * spatial_dims, 2)
        self.activation = nn.SiLU() if smooth else nn.ReLU()
        self.pool = nn.Identity() if smooth else {2: nn.MaxPool2d, 3: nn.MaxPool3d}[spatial_dims](3, 2, 1)
        self.widths = [width]
        for level, count in enumerate(blocks):
            stage, inputs = nn.Sequential(), self.widths[-1]
            for index in range(count):
                stride = 2 if index == 0 and (level or smooth) else 1
                block = Block(layers, inputs, width * 2**level, stride, bottleneck, smooth)
                stage.append(block)
                inputs = block.outputs
            self.add_module(f"layer{level + 1}", stage)
            self.widths.append(inputs)

    def forward(self, image: torch.Tensor) -> list[torch.Tensor]:
        levels = [self.activation(self.bn1(self.conv1(image)))]
        features = self.pool(levels[0])
        for number in range(1, len(self.widths)):
            features = self.get_submodule(f"layer{number}")(features)
            levels.append(features)
        return levels


class ResNet(nn.Module):
    """Gives a logit per class for an image of any size."""

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        blocks: Sequence[int],
        width: int = 64,
        bottleneck: bool = False,
        smooth: bool = False,
    ) -> None:
        super().__init__()
        self.encoder = ResNetEncoder(spatial_dims, in_channels, blocks, width, bottleneck, smooth)
        self.head = nn.Linear(self.encoder.widths[-1], out_channels)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(image)[-1].flatten(2).mean(2))


class ResNetUNet(nn.Module):
    """A 2D U-Net whose decoder is narrow, as its ResNet encoder knows the most. Sides must be multiples of 32."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        blocks: Sequence[int],
        features: Sequence[int],
        width: int = 64,
        bottleneck: bool = False,
    ) -> None:
        super().__init__()
        layers = Layers(2, "batch")
        self.encoder = ResNetEncoder(2, in_channels, blocks, width, bottleneck, smooth=False)
        self.narrow = nn.ModuleList(
            layers.normed(wide, narrow, (1, 1)) for wide, narrow in zip(self.encoder.widths, features, strict=True)
        )
        self.decoder = nn.ModuleList(
            Up(layers, features[level], features[level - 1], (3, 3), (2, 2))
            for level in range(len(features) - 1, 0, -1)
        )
        self.head = layers.enlarging(features[0], out_channels, (2, 2), bias=True)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        skips = [narrow(level) for narrow, level in zip(self.narrow, self.encoder(image), strict=True)]
        features = functional.silu(skips.pop())
        for stage in self.decoder:
            features = stage(features, skips.pop())
        return self.head(features)
