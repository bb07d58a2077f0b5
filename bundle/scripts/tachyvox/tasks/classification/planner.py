"""Classification's part of a plan, and how it is made from the fingerprint for the kind of device."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from torch import nn

from tachyvox.augment.recipe import Augmentation, for_whole_pictures
from tachyvox.errors import UserError, suggestion
from tachyvox.metrics.classification import membership
from tachyvox.networks.pretrained import encoder_arguments, read_pretrained
from tachyvox.networks.resnet import ResNet
from tachyvox.plan import Network, Plan, Training
from tachyvox.planning.channels import are_colour_pictures, choose_channels, true_colours
from tachyvox.planning.geometry import coarse_axes, shrunk
from tachyvox.planning.planner_input import PlannerInput, clamp
from tachyvox.records import Count, Positive, Range, convert, to_plain
from tachyvox.scans.normalization import Channel, least_white
from tachyvox.scans.resampling import PREVIEW_SIDE
from tachyvox.settings import CLASSIFICATION
from tachyvox.tasks.classification.fingerprint import ClassificationStats, spread_axes

logger = logging.getLogger(__name__)

MULTIPLE = 4
LEAST_SIDE = 16
ROOMY_PERCENTILE = 90  # of the volumes' extents; the few that are larger shrink to fit

DIRECTED_NAME = re.compile(
    r"left|right|horizontal|vertical|diagonal|clockwise|rotat|mirror|flip|upside"
    r"|(?<![a-z])(l|r|lt|rt|od|os|up|down|upper|lower|top|bottom)(?![a-z])",
    re.IGNORECASE,
)
CLEAR_DEVIATIONS = 1.5  # between a class and the rest, in deviations within them
CLEAR_ERRORS = 4.0  # the same in standard errors, so that a few cases do not differ by chance
VISIBLE_LEVEL = 0.25  # of the deviation within an image


@dataclass(frozen=True)
class ClassificationPlan:
    """A classifier's recipe. A volume's axes are in RAS order; a picture's are its rows and columns."""

    classes: tuple[str, ...]
    multi_label: bool
    frame: tuple[Count, ...]  # every image is fitted into it whole, in its own proportions
    spacing_mm: tuple[Positive, ...] | None  # of a volume, unless it must shrink to fit; pictures fill the frame
    channels: tuple[Channel, ...]
    augmentation: Augmentation
    shift: Annotated[float, Range(0, 0.5)]  # how far training moves an image at most, as a share of the frame
    white: Annotated[int, Range(0, 65535)] | None = None  # in a 16-bit picture; 0 takes each one's own depth

    def __post_init__(self) -> None:
        if (len(self.frame), len(self.spacing_mm or ())) not in ((2, 0), (3, 3)):
            raise UserError("The plan needs a frame of 2 values without spacing_mm, or 3 values in each.")
        if len({name.lower() for name in self.classes}) < len(self.classes):
            raise UserError(f"The classes must differ in more than letter case: {', '.join(self.classes)}.")
        if len(self.classes) < (1 if self.multi_label else 2):
            raise UserError(f"Classification needs two classes or more, but there is only: {', '.join(self.classes)}.")
        self.augmentation.check_dimensions(len(self.frame))

    @property
    def long_side(self) -> int:
        """What pictures are shrunk to as they are read."""
        return max(PREVIEW_SIDE, *self.frame)


@dataclass(frozen=True)
class FrameBudget:
    """How much image, network and training a kind of device can afford."""

    frame_voxels: int
    batch: int
    width: int
    blocks: int  # in each stage
    passes: int  # over the data
    steps: tuple[int, int]
    learning_rate: float


GPU_2D = FrameBudget(256**2, 32, 64, 2, 200, (2000, 50_000), 2e-3)
GPU_3D = FrameBudget(128**3, 8, 32, 2, 200, (2000, 50_000), 1e-3)
BUDGETS = {
    ("cpu", 2): FrameBudget(96**2, 16, 24, 1, 60, (800, 6000), 4e-3),
    ("cpu", 3): FrameBudget(48**3, 8, 16, 1, 60, (800, 4000), 4e-3),
    ("small gpu", 2): replace(GPU_2D, frame_voxels=224**2),
    ("small gpu", 3): replace(GPU_3D, frame_voxels=96**3),
    ("gpu", 2): GPU_2D,
    ("gpu", 3): GPU_3D,
    ("large gpu", 2): replace(GPU_2D, frame_voxels=384**2),
    ("large gpu", 3): replace(GPU_3D, frame_voxels=160**3),
}
PRETRAINED_ON_CPU = FrameBudget(128**2, 16, 0, 0, 20, (150, 2000), 5e-4)
LEAST_PRETRAINED_SIDE = 64  # its encoder halves five times
ARCHITECTURES: dict[str, type[nn.Module]] = {"resnet": ResNet}
WEIGHT_DECAY = 0.05
SHIFT = 0.06
VOLUME_AUGMENTATION = replace(
    Augmentation().scaled(0.5),
    rotation_probability=0.6,
    rotation_degrees=(15,) * 3,
    scale_probability=0.6,
    scale_range=(0.9, 1.1),
    low_resolution_probability=0.0,
)


def make_plan(given: PlannerInput) -> Plan:
    """Returns a classifier's plan: its frame, channels, augmentation, network and schedule."""
    settings, scans = given.settings, list(given.train.values())
    base: ClassificationPlan | None = convert(given.base.recipe, ClassificationPlan, "recipe") if given.base else None
    dimensions = len(base.frame if base else spread_axes(scans[0].shape))
    if settings.pretrained and (base or dimensions == 3):
        reason = "a model to fine-tune brings its own weights" if base else "its encoders are 2D, and these are volumes"
        raise UserError(f"Leave pretrained out: {reason}.")
    budget = _choose_budget(given, dimensions)
    classes = _choose_classes(given, base)
    frame = _choose_frame(given, base, budget, dimensions)
    spacing = volume_spacing(scans, frame) if dimensions == 3 else None
    channels = base.channels if base else _choose_channels(given, classes)
    strength = 1.0 if settings.augmentation is None else settings.augmentation
    augmentation = _choose_augmentation(scans, classes, len(channels), spacing).scaled(strength)
    shift, white = SHIFT * min(1.0, strength), _choose_white(scans)
    recipe = ClassificationPlan(classes, given.info.multi_label, frame, spacing, channels, augmentation, shift, white)
    network = given.overridden(_choose_network(given, recipe, budget))
    return Plan(CLASSIFICATION, network, _choose_training(given, budget), to_plain(recipe))


def _choose_budget(given: PlannerInput, dimensions: int) -> FrameBudget:
    budget = BUDGETS[given.device, dimensions]
    if not (given.settings.pretrained or (given.base and given.base.network.arguments.get("smooth") is False)):
        return budget
    on_gpu = replace(budget, passes=40, steps=(500, 20_000), learning_rate=PRETRAINED_ON_CPU.learning_rate)
    return PRETRAINED_ON_CPU if given.device == "cpu" else on_gpu


def _choose_classes(given: PlannerInput, base: ClassificationPlan | None) -> tuple[str, ...]:
    """Returns the dataset's classes, which all folds share. A model to fine-tune keeps its order of the same ones."""
    classes = given.info.classes
    if base and sorted(map(str.lower, base.classes)) == sorted(map(str.lower, classes)):
        return base.classes
    return classes


def _choose_frame(
    given: PlannerInput, base: ClassificationPlan | None, budget: FrameBudget, dimensions: int
) -> tuple[int, ...]:
    if asked := given.settings.patch_size:
        if len(asked) not in (1, dimensions):
            raise UserError(f"patch_size needs one value or {dimensions}, as the images are {dimensions}D.")
        return asked * (dimensions // len(asked))
    if base:
        return shrunk(base.frame, given.patch_share)
    frame = choose_frame(list(given.train.values()), budget.frame_voxels * given.patch_share)
    growth = max(1, math.ceil(LEAST_PRETRAINED_SIDE / max(frame))) if given.settings.pretrained else 1
    return tuple(size * growth for size in frame)


def _choose_channels(given: PlannerInput, classes: Sequence[str]) -> tuple[Channel, ...]:
    """Chooses the channels. A grey image is normalized by itself, as scanners differ, unless that hides its class."""
    scans = list(given.train.values())
    if are_colour_pictures(scans):
        return true_colours()
    channels = choose_channels(given.info, scans)
    zscored = [index for index, one in enumerate(channels) if one.normalization == "zscore"]
    if not (zscored and depend_on_brightness(scans, classes, len(channels))):
        return channels
    logger.warning(
        "The classes differ in plain brightness, so it is kept. If that comes from the scanners and not from the "
        "subjects, set the channels' normalization to zscore in the plan."
    )
    return tuple(_fixed(one, index, scans) if index in zscored else one for index, one in enumerate(channels))


def _choose_white(scans: Sequence[ClassificationStats]) -> int:
    """Returns the plan's white. Pictures that all have 16 bits share one white, so that a dark one stays dark."""
    deep = [scan for scan in scans if scan.has_16_bits]
    if not are_colour_pictures(scans):
        return 65535 if deep else 0  # as the fingerprint measured their levels
    return least_white(max(high for scan in deep for _, high in scan.ranges)) if len(deep) == len(scans) else 0


def _fixed(channel: Channel, index: int, scans: Sequence[ClassificationStats]) -> Channel:
    levels, deviations = np.transpose([(s.levels[index], s.deviations[index]) for s in scans if index < s.channels])
    mean, deviation = (float(f"{x:.5g}") for x in (levels.mean(), np.sqrt(levels.var() + np.mean(deviations**2))))
    return Channel(channel.name, "colour" if scans[0].picture else "fixed", mean=mean, deviation=deviation or 1)


def _choose_augmentation(
    scans: Sequence[ClassificationStats], classes: Sequence[str], channels: int, spacing: Sequence[float] | None
) -> Augmentation:
    """Chooses the augmentation. Volumes and grey pictures, such as radiographs, have sides and are never mirrored."""
    if spacing is None:
        colour = are_colour_pictures(scans) and channels == 3
        chosen = for_whole_pictures(colour and not depend_on_direction(scans, classes), colour)
    else:
        flat = coarse_axes(spacing)  # thick slices are turned only within their plane
        degrees = (tilt if {*flat} <= {axis} else 0 for axis, tilt in enumerate(VOLUME_AUGMENTATION.rotation_degrees))
        chosen = replace(VOLUME_AUGMENTATION, rotation_degrees=tuple(degrees), flat_axes=flat)
    if depend_on_brightness(scans, classes, channels):
        return replace(chosen, colour_probability=0.0, brightness_probability=0.0)
    return chosen


def _choose_network(given: PlannerInput, recipe: ClassificationPlan, budget: FrameBudget) -> Network:
    name, outputs = given.settings.architecture or "resnet", {"out_channels": len(recipe.classes)}
    if given.base:
        same = given.base.recipe["classes"] == list(recipe.classes)
        return Network(given.base.network.name, {**given.base.network.arguments, **({} if same else outputs)})
    if name not in ARCHITECTURES:
        raise UserError(f"There is no architecture '{name}' for classification. {suggestion(name, ARCHITECTURES)}")
    ends = {"spatial_dims": len(recipe.frame), "in_channels": len(recipe.channels), **outputs}
    if given.settings.pretrained:
        return Network(name, {**ends, **encoder_arguments(read_pretrained(given.settings.pretrained)), "smooth": False})
    stages = int(clamp(math.log2(max(recipe.frame) / 6), (2, 4)))  # which leaves about three features across
    return Network(name, {**ends, "blocks": [budget.blocks] * stages, "width": budget.width, "smooth": True})


def _choose_training(given: PlannerInput, budget: FrameBudget) -> Training:
    steps = len(given.train) * budget.passes / budget.batch
    # A case is validated alone, which on a GPU takes a good part of the time of a whole batch.
    validation_samples = len(given.validation) * (1 if given.device == "cpu" else budget.batch / 4)
    return given.training(budget.batch, steps, budget.steps, validation_samples, budget.learning_rate, WEIGHT_DECAY)


def choose_frame(scans: Sequence[ClassificationStats], most_voxels: float) -> tuple[int, ...]:
    """Returns a frame of the images' usual proportions, and along no axis finer than they are."""
    extents = _extents(scans)
    shape = np.median([np.take(scan.shape, spread_axes(scan.shape)) for scan in scans], axis=0)
    if len(shape) == 2:
        extent = np.median(extents / extents.max(axis=1, keepdims=True), axis=0)
        finest = extent / extent.max() * shape.max()
    else:
        extent = np.percentile(extents, ROOMY_PERCENTILE, axis=0)
        finest = extent / np.median([scan.spacing_mm for scan in scans], axis=0)
    step = (extent / finest).min()
    while np.prod(frame := np.minimum(extent / step, finest)) > most_voxels:
        step *= 1.01
    frame *= max(1, LEAST_SIDE / frame.max())
    return tuple(MULTIPLE * max(1, round(size / MULTIPLE)) for size in frame)


def volume_spacing(scans: Sequence[ClassificationStats], frame: Sequence[int]) -> tuple[float, ...]:
    """Returns the spacing at which nearly every volume lies within the frame."""
    extent = np.percentile(_extents(scans), ROOMY_PERCENTILE, axis=0)
    return tuple(float(f"{step:.5g}") for step in extent / frame)


def _extents(scans: Sequence[ClassificationStats]) -> np.ndarray:
    return np.array([np.multiply(scan.shape, scan.spacing_mm)[spread_axes(scan.shape)] for scan in scans])


def depend_on_direction(scans: Sequence[ClassificationStats], classes: Sequence[str]) -> bool:
    """Returns whether the classes depend on direction: by their names, or because their pictures lie differently."""
    named = any(DIRECTED_NAME.search(name) for name in classes)
    return named or _tell_apart(np.array([scan.pose for scan in scans]), scans, classes)


def depend_on_brightness(scans: Sequence[ClassificationStats], classes: Sequence[str], channels: int) -> bool:
    """Returns whether plain brightness or hue tells any class from the others."""
    levels = np.array([np.resize(scan.levels, channels) for scan in scans])
    least = VISIBLE_LEVEL * float(np.median([np.mean(scan.deviations) for scan in scans]))
    hues = levels - levels.mean(axis=1, keepdims=True)
    return _tell_apart(levels, scans, classes, least) or _tell_apart(hues, scans, classes, least)


def _tell_apart(
    figures: np.ndarray, scans: Sequence[ClassificationStats], classes: Sequence[str], least: float = 0
) -> bool:
    """Returns whether any column of (scans, figures) clearly sets a class apart, and by more than `least`."""
    for has in membership([scan.classes for scan in scans], classes).T:
        sides = figures[has], figures[~has]
        if min(map(len, sides)) < 2:
            continue
        gap = np.abs(sides[0].mean(axis=0) - sides[1].mean(axis=0))
        deviation = np.sqrt(sum(len(side) * side.var(axis=0) for side in sides) / (len(figures) - 2))
        needed = max(CLEAR_DEVIATIONS, CLEAR_ERRORS * np.sqrt(sum(1 / len(side) for side in sides)))
        if (gap > np.maximum(needed * deviation, least)).any():
            return True
    return False
