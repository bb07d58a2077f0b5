"""How much network, patch and augmentation a kind of device can afford in the time allowed."""

import math
from dataclasses import dataclass, field, replace

from tachyvox.augment.recipe import Augmentation
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.settings import Framing, Settings
from tachyvox.tasks.segmentation.architectures import Size


@dataclass(frozen=True)
class Budget:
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
CPU_2D = Budget(
    128 * 128, (4, 8), Size(32, 128, 1), 4, (500, 6000), 6e-3, halve_first=True, scan_voxels=100 * 128 * 128
)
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
    """Up to this size a picture is one patch anyway."""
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
