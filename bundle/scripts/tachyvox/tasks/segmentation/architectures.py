"""The networks that can be asked for by name, and how much network, patch and augmentation a device can afford."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from monai.networks.nets import AttentionUnet, SegResNet, SwinUNETR
from torch import nn

from tachyvox.augment.recipe import Augmentation
from tachyvox.errors import UserError, suggestion
from tachyvox.networks.build import build_network
from tachyvox.networks.pretrained import encoder_arguments, read_pretrained
from tachyvox.networks.resnet import ResNetUNet
from tachyvox.networks.unet import ResidualUNet
from tachyvox.plan import Network
from tachyvox.planning.geometry import Stage, rounded_to
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.settings import Framing, Settings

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
    """How large a U-Net is: the features of its first and its widest stage, and the blocks in each."""

    width: int
    widest: int
    depth: int


def design(name: str, stages: Sequence[Stage], size: Size, in_channels: int, out_channels: int) -> Network:
    """Returns the named architecture with its arguments for these stages. Refuses an unknown name."""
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
        "attention_unet": {"channels": [*[half] * (len(halvings) == len(stages)), *features], "strides": halvings},
        "segresnet": {"init_filters": half},
        "swin_unetr": {"feature_size": 12 if size.width < 32 else 48},
    }
    ends = {"spatial_dims": len(strides[0]), "in_channels": in_channels, "out_channels": out_channels}
    return Network(name, {**ends, **own[name]})


def design_pretrained(name: str, spatial_dims: int, in_channels: int, out_channels: int) -> Network:
    """Returns a 2D U-Net around the named pretrained ResNet."""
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
    """Returns the nearest patch that a network of unknown strides takes; else the patch, for `misfit` to explain."""
    candidates = [tuple(patch), *(rounded_to(patch, [multiple] * len(patch)) for multiple in (8, 16, 32, 64))]
    fitting = (one for one in dict.fromkeys(candidates) if misfit(network, one, in_channels, out_channels) is None)
    return next(fitting, tuple(patch))


def misfit(network: Network, patch: Sequence[int], in_channels: int, out_channels: int) -> str | None:
    """Returns why the network cannot segment such a patch, found by trying; None if it can."""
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


@dataclass(frozen=True)
class Budget:
    """How much patch, network and training a kind of device can afford."""

    patch_voxels: float
    batches: tuple[int, int]  # the least, which fills the device, and the most for small patches
    size: Size
    stages: int
    steps: tuple[int, int] = (2000, 50_000)
    learning_rate: float = 1e-3
    halve_first: bool = False
    scan_voxels: float = math.inf  # a larger scan is made coarser, so that a patch sees enough around it
    voxels_across: float = 4  # that the thinnest structure keeps when a scan is made coarser
    foreground_share: float = 0.33
    muon: bool = False  # the default U-Net then learns with Muon, and its head starts at the classes' shares
    loss: str = "dice_ce"  # for exclusive classes
    early_patch_voxels: float = math.inf  # with twice the batch
    window_voxels: int = 0  # up to which windows grow in prediction
    steps_in_a_minute: float = 200  # a guess, which sets only how often a run with a time limit validates
    augmentation: Augmentation = field(default_factory=Augmentation)


# Widths are multiples of 16, which a CPU's kernels are made for: 24 costs as much as 32.
CPU_2D = Budget(128**2, (4, 8), Size(32, 128, 1), 4, (500, 6000), 6e-3, halve_first=True, scan_voxels=100 * 128**2)
CPU_3D = replace(
    CPU_2D,
    patch_voxels=48**3,
    batches=(2, 2),
    size=Size(32, 96, 1),
    voxels_across=2,
    foreground_share=0.66,
    muon=True,
    loss="present_dice_ce",
)
GPU_3D = Budget(128 * 160 * 160, (2, 16), Size(32, 320, 1), 6)
GPU_2D = Budget(512 * 512, (12, 64), Size(32, 512, 1), 7)
PATCHES = {
    ("cpu", 3): CPU_3D,
    ("cpu", 2): CPU_2D,
    ("small gpu", 3): GPU_3D,
    ("small gpu", 2): replace(GPU_2D, batches=(8, 32)),
    ("gpu", 3): GPU_3D,
    ("gpu", 2): GPU_2D,
    ("large gpu", 3): replace(GPU_3D, patch_voxels=192**3, size=Size(32, 320, 2)),
    ("large gpu", 2): replace(GPU_2D, batches=(24, 64), size=Size(32, 512, 2)),
}
WHOLE_ON_CPU = Budget(96 * 128, (8, 8), Size(32, 128, 1), 5, (1000, 6000), 4e-3, halve_first=True)
WHOLE_ON_GPU = Budget(256 * 256, (16, 32), Size(32, 320, 1), 6, learning_rate=2e-3, halve_first=True)
PRETRAINED_RATE = 1e-3

# A CPU's short run learns more from many steps of a narrow network, and loses by being shown more variety than it can
# learn. A long one would learn its cases by heart without that variety.
SHORT_MINUTES, LONG_MINUTES, STEPS_IN_A_MINUTE = 3, 15, 1000
MILD = replace(Augmentation(), rotation_degrees=(15,) * 3, scale_range=(0.85, 1.15))

# In minutes, a patch learns only if it sees which part of the body it is in. Detail comes with longer runs.
SCAN_VOXELS, COARSE_MINUTES = 500_000, 10
FEW_CLASSES = 8  # beyond them the loss and the head are much of a step, and a small patch cannot tell them apart
EARLY_PATCH_VOXELS = 30_000
WINDOW_VALUES, VALUES_BESIDE_CLASSES = 2**26, 16  # held at once in prediction; for each voxel, in the first stage

# A GPU's plan nears the one without a time limit, and reaches it here.
FULL_GPU_MINUTES, LEAST_GPU_SHARE, GPU_PATCHES_PER_SCAN = 240, 1 / 16, 8


def choose_budget(given: PlannerInput, framing: Framing, dimensions: int, out_channels: int) -> Budget:
    """Returns the budget for the device, scaled to the time that the settings allow."""
    if given.device == "cpu":
        minutes = _minutes(given.settings)
        budget = _for_length(WHOLE_ON_CPU if framing == "whole" else PATCHES["cpu", dimensions], minutes)
        budget = _for_volumes(budget, minutes, out_channels) if dimensions == 3 else budget
    else:
        budget = WHOLE_ON_GPU if framing == "whole" else PATCHES[given.device, dimensions]
        budget = _for_gpu_minutes(budget, given.settings.max_minutes) if dimensions == 3 else budget
        budget = replace(budget, patch_voxels=budget.patch_voxels * given.patch_share)
    return replace(budget, learning_rate=PRETRAINED_RATE) if given.settings.pretrained else budget


def small_picture_pixels(given: PlannerInput) -> float:
    """Returns the size up to which a picture is one patch anyway."""
    return (PATCHES["cpu", 2] if given.device == "cpu" else WHOLE_ON_GPU).patch_voxels


def _minutes(settings: Settings) -> float:
    """Returns the time allowed. By the settings alone, since a plan must not depend on timings."""
    steps = settings.epochs * settings.steps_per_epoch if settings.epochs and settings.steps_per_epoch else None
    limits = [limit for limit in (settings.max_minutes, steps and steps / STEPS_IN_A_MINUTE) if limit]
    return min(limits, default=SHORT_MINUTES)


def _for_volumes(budget: Budget, minutes: float, out_channels: int) -> Budget:
    share = min(1, FEW_CLASSES / out_channels) ** 0.5
    return replace(
        budget,
        patch_voxels=budget.patch_voxels * share,
        scan_voxels=SCAN_VOXELS * max(1, minutes / COARSE_MINUTES) ** 0.5 * share,
        early_patch_voxels=EARLY_PATCH_VOXELS if out_channels <= FEW_CLASSES else math.inf,
        window_voxels=WINDOW_VALUES // (out_channels + VALUES_BESIDE_CLASSES),
    )


def _for_length(budget: Budget, minutes: float) -> Budget:
    budget = replace(budget, steps_in_a_minute=STEPS_IN_A_MINUTE / 2)
    if minutes >= LONG_MINUTES:
        return replace(budget, size=replace(budget.size, widest=128))
    is_short = minutes < SHORT_MINUTES
    augmentation = replace(MILD.scaled(0.25 if is_short else 0.75), mirror_probability=MILD.mirror_probability)
    return replace(budget, size=Size(16, 128, 1) if is_short else budget.size, augmentation=augmentation)


def _for_gpu_minutes(budget: Budget, minutes: float | None) -> Budget:
    """Applies a CPU's rules at a GPU's scale: the less time, the smaller the patch and the coarser the scan."""
    if minutes is None or minutes >= FULL_GPU_MINUTES:
        return budget
    share = max(math.sqrt(minutes / FULL_GPU_MINUTES), LEAST_GPU_SHARE)
    return replace(
        budget,
        patch_voxels=budget.patch_voxels * share,
        scan_voxels=budget.patch_voxels * GPU_PATCHES_PER_SCAN * share / (1 - share),
        steps_in_a_minute=budget.steps_in_a_minute / share,
        voxels_across=CPU_3D.voxels_across,
        foreground_share=CPU_3D.foreground_share,
        muon=True,
        loss=CPU_3D.loss,
    )
