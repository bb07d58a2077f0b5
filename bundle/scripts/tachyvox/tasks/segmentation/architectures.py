"""The networks that can be asked for by name, and whether a network fits a patch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from monai.networks.nets import AttentionUnet, SegResNet, SwinUNETR
from torch import nn

from tachyvox.errors import UserError, suggestion
from tachyvox.networks.build import build_network
from tachyvox.networks.pretrained import encoder_arguments, read_pretrained
from tachyvox.networks.resnet import ResNetUNet
from tachyvox.networks.unet import ResidualUNet
from tachyvox.plan import Network
from tachyvox.planning.geometry import Stage, rounded_to

ARCHITECTURES: dict[str, type[nn.Module]] = {
    "unet": ResidualUNet,
    "attention_unet": AttentionUnet,
    "segresnet": SegResNet,
    "swin_unetr": SwinUNETR,
    "resnet_unet": ResNetUNet,
}
DECODER_FEATURES = [16, 32, 48, 64, 96]
REAL_TRIAL_VOXELS = 2**17  # a larger patch is tried on shapes alone


@dataclass(frozen=True)
class Size:
    width: int
    widest: int
    depth: int


def design(name: str, stages: Sequence[Stage], size: Size, in_channels: int, out_channels: int) -> Network:
    if name == "resnet_unet":
        raise UserError("resnet_unet comes with its encoder: give pretrained, and leave architecture unset.")
    if name not in ARCHITECTURES:
        raise UserError(f"There is no architecture '{name}' for segmentation. {suggestion(name, ARCHITECTURES)}")
    features = [min(size.width * 2**level, size.widest) for level in range(len(stages))]
    strides, kernels = [list(stage.stride) for stage in stages], [list(stage.kernel) for stage in stages]
    half = size.width // 16 * 8  # for networks with a stage at full resolution; their group norms need multiples of 8
    halvings = [stride for stride in strides if max(stride) > 1]
    own: dict[str, dict[str, Any]] = {
        "unet": {"features": features, "strides": strides, "kernels": kernels, "depth": size.depth, "norm": "batch"},
        "attention_unet": {
            "channels": [*[half] * (len(halvings) == len(stages)), *features],
            "strides": halvings,
        },
        "segresnet": {"init_filters": half},
        "swin_unetr": {"feature_size": 12 if size.width < 32 else 48},
    }
    ends = {"spatial_dims": len(strides[0]), "in_channels": in_channels, "out_channels": out_channels}
    return Network(name, {**ends, **own[name]})


def design_pretrained(name: str, spatial_dims: int, in_channels: int, out_channels: int) -> Network:
    if spatial_dims != 2:
        raise UserError("pretrained encoders are 2D. Add --spatial_dims 2 to train on slices, or leave it out.")
    ends = {"in_channels": in_channels, "out_channels": out_channels}
    return Network("resnet_unet", {**ends, **encoder_arguments(read_pretrained(name)), "features": DECODER_FEATURES})


def local_multiples(network: Network) -> list[int]:
    """Returns what an input's sides must divide by, if the network treats inputs of any size alike; else nothing.

    Instance norm does not: its statistics are those of the whole input.
    """
    if network.name != "unet" or network.arguments.get("norm", "batch") != "batch":
        return []
    return [math.prod(axis) for axis in zip(*network.arguments["strides"], strict=True)]


def nearest_fitting_patch(
    network: Network, patch: Sequence[int], in_channels: int, out_channels: int
) -> tuple[int, ...]:
    """For a network whose strides we do not know. If none fits, the patch itself, for `misfit` to explain."""
    candidates = [tuple(patch), *(rounded_to(patch, [multiple] * len(patch)) for multiple in (8, 16, 32, 64))]
    fitting = (one for one in dict.fromkeys(candidates) if misfit(network, one, in_channels, out_channels) is None)
    return next(fitting, tuple(patch))


def misfit(network: Network, patch: Sequence[int], in_channels: int, out_channels: int) -> str | None:
    """Why the network cannot segment such a patch, found by trying; None if it can."""
    device = "cpu" if math.prod(patch) <= REAL_TRIAL_VOXELS else "meta"
    module = build_network(network, ARCHITECTURES).to(device).train()
    try:
        with torch.no_grad():
            output = module(torch.zeros(2, in_channels, *patch, device=device))
    except (RuntimeError, ValueError, AssertionError, TypeError, IndexError) as error:
        return None if device == "meta" and "meta" in str(error).lower() else str(error).splitlines()[0]
    if not isinstance(output, torch.Tensor):
        return f"it returns a {type(output).__name__}, not one tensor"
    if output.shape[1:] != (out_channels, *patch):
        return f"its output has the shape {tuple(output.shape[1:])}, where the labels need {(out_channels, *patch)}"
    return None
