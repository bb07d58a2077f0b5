"""Makes a segmentation plan from the fingerprint, for the kind of device."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tachyvox.augment.recipe import Augmentation, for_whole_pictures
from tachyvox.case import DatasetInfo
from tachyvox.errors import UserError
from tachyvox.plan import Network, Plan, Training
from tachyvox.planning import geometry
from tachyvox.planning.channels import are_colour_pictures, choose_channels, compressed
from tachyvox.planning.planner_input import PlannerInput, clamp
from tachyvox.records import convert, to_plain
from tachyvox.scans.normalization import Channel
from tachyvox.settings import SEGMENTATION, Framing, Settings
from tachyvox.tasks.segmentation import architectures
from tachyvox.tasks.segmentation.architectures import Budget, local_multiples
from tachyvox.tasks.segmentation.fingerprint import SegmentationStats, class_frequencies
from tachyvox.tasks.segmentation.label_choice import choose_labels
from tachyvox.tasks.segmentation.plan import LabelScheme, SegmentationPlan, working_axes
from tachyvox.tasks.segmentation.predict import VALIDATION_OVERLAP, planned_windows
from tachyvox.tasks.segmentation.preprocess import ScanPreprocessor

PASSES_OVER_DATA = {"cpu": 100, "small gpu": 500, "gpu": 1000, "large gpu": 1000}
MOST_DATA_IN_BATCH = 0.05
WEIGHT_DECAY = 0.05
TRUNCATION_PROBABILITY, MAGNITUDE_BRIGHTNESS_PROBABILITY = 0.15, 0.6
AXIS_NAMES = ("sagittal", "coronal", "axial")

# Of the long side. Skin lesions and lungs are about 0.2 thick, ribs 0.03, and cells, axons and vessels under 0.02.
THICK_SHARE = 0.035
PIXELS_ACROSS_THINNEST = 8

SIDED_NAME = re.compile(r"left|right|(?<![a-z])(l|r|lh|rh|lt|rt|lv|rv)(?![a-z])", re.IGNORECASE)
USUAL_SHARE = 0.8
LEAST_OFFSET = 0.04  # from the scan's middle, as a share of its extent

AIR_HU, LEAST_AIR_SHARE = -500.0, 0.15


def make_plan(given: PlannerInput) -> Plan:
    """Returns a segmentation's plan: its classes, spacing, patch, augmentation, network and schedule."""
    settings, scans = given.settings, list(given.train.values())
    base: SegmentationPlan | None = convert(given.base.recipe, SegmentationPlan, "recipe") if given.base else None
    labels = choose_labels(given.info, given.all_stats, bool(settings.soft_labels))
    slice_axis = base.slice_axis if base else _choose_slice_axis(settings, scans)
    axes = list(working_axes(slice_axis)[slice_axis is not None :])
    framing = choose_framing(given, base, architectures.small_picture_pixels(given))
    budget = architectures.choose_budget(given, framing, len(axes), labels.out_channels)
    channels = plan_channels(given.info, scans, len(axes))
    channels = channels_to_fine_tune(base, channels, labels) if base else channels
    typical, spacing, wanted = _choose_grid(given, base, framing, axes, budget)
    network, patch = _choose_network(given, wanted, spacing, budget, len(channels), labels)
    if network.name != "unet" or base:
        budget = replace(budget, muon=False)
    mirror_axes = tuple(axes.index(axis) for axis in mirrorable_axes(scans, labels) if axis in axes)
    if framing == "whole":
        usual = for_whole_pictures(len(mirror_axes) == 2, are_colour_pictures(scans))
    else:
        usual = budget.augmentation
    usual = _for_field_of_view(usual, channels, scans, len(axes))
    augmentation = _choose_augmentation(usual, spacing, patch, mirror_axes)
    frequencies = class_frequencies(labels, scans) if budget.muon and labels.exclusive else []
    recipe = SegmentationPlan(
        slice_axis=slice_axis,
        spacing_mm=tuple(spacing.tolist()),
        patch=patch,
        typical_spacing_mm=tuple(typical.tolist()) if scans[0].sized else None,
        channels=channels,
        labels=labels,
        loss=settings.loss_name or ("adaptive_wing" if labels.soft else budget.loss if labels.exclusive else "dice_ce"),
        foreground_share=0.0 if framing == "whole" else budget.foreground_share,
        slice_filter=settings.slice_filter,
        augmentation=augmentation.scaled(1.0 if settings.augmentation is None else settings.augmentation),
        framing=framing,
        class_shares=tuple(float(f"{row['% of voxels'] / 100:.2g}") for row in frequencies),
        early_patch=() if settings.patch_size or base else _choose_early_patch(network, patch, spacing, budget),
        air_below_hu=air_below_hu(channels) if slice_axis is None else None,
        window_voxels=budget.window_voxels if _may_grow_windows(network, labels, base) else 0,
        tunes_cleanup=labels.ignore is None and not labels.soft,  # scribbles do not show how many objects there are
        stack_sidecars=True,
        colours=_colours(given.info, labels),
        class_colours={**(base.class_colours if base else {}), **given.info.class_colours},
        as_suv=True,
    )
    return Plan(SEGMENTATION, network, _choose_training(given, recipe, network, budget), to_plain(recipe))


def slice_axis_number(axis: int | str | None) -> int | None:
    """Returns the RAS axis that the setting slice_axis names."""
    return AXIS_NAMES.index(axis) if isinstance(axis, str) else axis


def _colours(info: DatasetInfo, labels: LabelScheme) -> dict[str, int]:
    """Returns the palette's colour for the background and each class, if that tells them apart."""
    values = [0, *(value for one in labels.classes for value in one.values), *filter(None, [labels.ignore])]
    colours = {str(value): info.colours[value] for value in dict.fromkeys(values) if value in info.colours}
    return colours if len(set(colours.values())) == len(set(values)) else {}


def _choose_slice_axis(settings: Settings, scans: Sequence[SegmentationStats]) -> int | None:
    flat = [axis for axis in (2, 1, 0) if all(scan.shape[axis] == 1 for scan in scans)]
    asked = slice_axis_number(settings.slice_axis)
    if flat and (settings.spatial_dims == 3 or asked not in (None, *flat)):
        raise UserError("These images are single slices; leave spatial_dims and slice_axis unset.")
    if settings.spatial_dims == 3 and asked is not None:
        raise UserError("slice_axis is for spatial_dims: 2.")
    if flat or asked is not None:
        return flat[0] if flat else asked
    if settings.spatial_dims != 2:
        return None
    spacing = np.median([scan.spacing_mm for scan in scans], axis=0)
    return int(spacing.argmax()) if spacing.max() > 1.5 * np.median(spacing) else 2


def _choose_grid(
    given: PlannerInput, base: SegmentationPlan | None, framing: Framing, axes: list[int], budget: Budget
) -> tuple[np.ndarray, np.ndarray, list[float]]:
    """Returns the scans' typical spacing, the one to train at, and the patch before it is fitted to the network."""
    settings, scans = given.settings, list(given.train.values())
    same_units = base is not None and scans[0].sized == (base.typical_spacing_mm is not None)
    asked = settings.spacing or (base.spacing_mm if base and same_units else None)
    typical, spacing, shape = _choose_spacing(scans, axes, budget, asked)
    if framing == "whole":
        spacing, own = np.ones(2), frame(scans, budget.patch_voxels)
    else:
        own = geometry.fitted_patch(shape, spacing, budget.patch_voxels).tolist()
    patch = settings.patch_size or (geometry.shrunk(base.patch, given.patch_share) if base else own)
    return typical, spacing, _per_axis(patch, axes, "patch_size")


def _choose_spacing(
    scans: Sequence[SegmentationStats], axes: list[int], budget: Budget, asked: Sequence[float] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the scans' typical spacing, the one to train at, and a typical scan's shape at that."""
    spacings = np.array([scan.spacing_mm for scan in scans])[:, axes]
    shapes = np.array([scan.shape for scan in scans])[:, axes]
    typical, extent_mm = geometry.typical_spacing(spacings, shapes), np.median(spacings * shapes, axis=0)
    if asked:
        spacing = np.array(_per_axis(asked, axes, "spacing"))
    else:
        body_mm = np.median(spacings * np.array([scan.body_shape or scan.shape for scan in scans])[:, axes], axis=0)
        coarsest_mm = _thinnest_mm(scans)[axes] / budget.voxels_across
        spacing = geometry.coarsened(typical, body_mm, budget.scan_voxels, coarsest_mm)
    typical, spacing = (np.array([float(f"{step:.5g}") for step in steps]) for steps in (typical, spacing))
    return typical, spacing, np.maximum(extent_mm / spacing, 1)


def _thinnest_mm(scans: Sequence[SegmentationStats]) -> np.ndarray:
    by_class: dict[tuple[int, int], list[tuple[float, ...]]] = {}
    for scan in scans:
        for one in scan.structures:
            by_class.setdefault((one.file, one.value), []).append(one.thickness_mm)
    return np.min([np.median(own, axis=0) for own in by_class.values()] or [np.zeros(3)], axis=0)


def _per_axis(values: Sequence[float], axes: list[int], name: str) -> list[float]:
    if len(values) not in (1, len(axes)):
        raise UserError(f"{name} needs one value or {len(axes)}, as the model is {len(axes)}D; it has {len(values)}.")
    return list(values) * (len(axes) // len(values))


def _choose_network(
    given: PlannerInput, patch: list[float], spacing: np.ndarray, budget: Budget, in_channels: int, labels: LabelScheme
) -> tuple[Network, tuple[int, ...]]:
    is_asked = given.settings.patch_size is not None
    stages = geometry.stages(patch, spacing.tolist(), budget.stages, budget.halve_first, exact=is_asked)
    name = given.settings.architecture or "unet"
    network = architectures.design(name, stages, budget.size, in_channels, labels.out_channels)
    if encoder := given.settings.pretrained:
        network = architectures.design_pretrained(encoder, len(patch), in_channels, labels.out_channels)
    if given.base is not None:
        base = given.base.network
        network = Network(base.name, {**base.arguments, "out_channels": labels.out_channels})
    network = given.overridden(network)
    if is_asked or given.base is not None:
        return network, tuple(map(int, patch))
    total_stride = np.prod([stage.stride for stage in stages], axis=0)
    rounded = geometry.rounded_to(patch, total_stride.tolist())
    return network, architectures.nearest_fitting_patch(network, rounded, in_channels, labels.out_channels)


def _choose_early_patch(network: Network, patch: Sequence[int], spacing: np.ndarray, budget: Budget) -> tuple[int, ...]:
    """Returns a smaller first patch, if any. Many small ones teach what tissues look like sooner than a few large."""
    if math.prod(patch) <= 2 * budget.early_patch_voxels or not (multiples := local_multiples(network)):
        return ()
    fitted = geometry.fitted_patch(np.array(patch, float), spacing, budget.early_patch_voxels)
    return geometry.rounded_to(fitted.tolist(), multiples)


def _may_grow_windows(network: Network, labels: LabelScheme, base: SegmentationPlan | None) -> bool:
    """Returns whether a voxel's result depends only on its surroundings. `relu` divides by its whole window's peak."""
    return bool(local_multiples(network) and labels.activation != "relu" and (base is None or base.window_voxels))


def _for_field_of_view(
    usual: Augmentation, channels: Sequence[Channel], scans: Sequence[SegmentationStats], dimensions: int
) -> Augmentation:
    """Adds truncation for whole scans, which may end anywhere; and brightness, as that shifts a magnitude's mean."""
    if dimensions == 2 or not have_air(scans):
        return usual
    if all(channel.normalization == "magnitude" for channel in channels):
        usual = replace(usual, brightness_probability=MAGNITUDE_BRIGHTNESS_PROBABILITY)
    return replace(usual, truncation_probability=TRUNCATION_PROBABILITY)


def _choose_augmentation(
    usual: Augmentation, spacing: np.ndarray, patch: Sequence[int], mirror_axes: tuple[int, ...]
) -> Augmentation:
    """Sets the rotations and mirrors. Thick slices, or a patch that is a slab, are rotated only within their plane."""
    tilt = usual.rotation_degrees[0]
    if len(patch) == 2:
        return replace(usual, rotation_degrees=(180 if len(mirror_axes) == 2 else tilt,), mirror_axes=mirror_axes)
    extent_mm = spacing * patch
    thin = [axis for axis in range(3) if extent_mm[axis] * geometry.ANISOTROPY < np.median(extent_mm)]
    flat = geometry.coarse_axes(spacing.tolist())
    degrees = tuple(tilt if {*flat, *thin} <= {axis} else 0 for axis in range(3))
    return replace(usual, rotation_degrees=degrees, mirror_axes=mirror_axes, flat_axes=flat)


def _choose_training(given: PlannerInput, recipe: SegmentationPlan, network: Network, budget: Budget) -> Training:
    preprocess, patch_voxels = ScanPreprocessor.of(recipe), math.prod(recipe.patch)
    train = [preprocess.resampled_shape(scan.shape, scan) for scan in given.train.values()]
    validation = [preprocess.resampled_shape(scan.shape, scan) for scan in given.validation.values()]
    patches = sum(max(1, math.prod(shape) / patch_voxels) for shape in train)
    room = budget.batches[0] * budget.patch_voxels / patch_voxels
    least = min(budget.batches[0], 8 if recipe.framing == "whole" else 4)
    batch = int(clamp(min(room, MOST_DATA_IN_BATCH * patches), (least, budget.batches[1])))
    batch *= 2 if recipe.early_patch else 1
    steps = patches * PASSES_OVER_DATA[given.device] / batch
    inferer = planned_windows(recipe, network, VALIDATION_OVERLAP)
    # In training's samples, each of which costs three forward passes.
    cost = sum(map(inferer.voxels_passed, validation)) / math.prod(recipe.early_patch or recipe.patch) / 3
    rates = budget.learning_rate, WEIGHT_DECAY
    training = given.training(batch, steps, budget.steps, cost, *rates, budget.steps_in_a_minute)
    return replace(training, optimizer="muon") if budget.muon else training


def choose_framing(given: PlannerInput, base: SegmentationPlan | None, most_pixels: float) -> Framing:
    """Chooses `whole` if the pictures are larger than a patch and their thinnest class is thick; else `patches`."""
    scans, settings = list(given.train.values()), given.settings
    if settings.framing == "whole" and not scans[0].picture:
        raise UserError("framing: whole is for 2D pictures, not for volumes.")
    if settings.framing == "whole" and settings.spacing:
        raise UserError("spacing is for framing: patches. For whole pictures, patch_size sets the resolution.")
    if base or settings.framing:
        return base.framing if base else settings.framing or "patches"
    if not scans[0].picture or settings.spacing or np.median([np.prod(scan.shape) for scan in scans]) <= most_pixels:
        return "patches"
    return "whole" if thinnest_share(scans) >= THICK_SHARE else "patches"


def thinnest_share(scans: Sequence[SegmentationStats]) -> float:
    """Returns the median over the pictures of their thinnest structure's share; 0 if none has any."""
    shares = [scan.thinnest_share for scan in scans if scan.structures]
    return float(np.median(shares)) if shares else 0.0


def frame(scans: Sequence[SegmentationStats], pixels: float) -> list[float]:
    """Returns a frame of the usual proportions. It grows up to twice for a thin class, but never past the pictures."""
    extent = np.median([np.multiply(scan.shape, scan.spacing_mm)[:2] for scan in scans], axis=0)
    shape = extent * np.sqrt(pixels / extent.prod())
    growth = np.clip(PIXELS_ACROSS_THINNEST / (max(thinnest_share(scans), 1e-6) * shape.max()), 1, 2)
    longest = np.median([max(scan.shape) for scan in scans])
    return (shape * min(growth, longest / shape.max())).tolist()


def mirrorable_axes(scans: Sequence[SegmentationStats], labels: LabelScheme) -> list[int]:
    """Returns the RAS axes along which no structure usually lies to one side of another, or of the scan's middle."""
    if any(SIDED_NAME.search(one.name) for one in labels.classes):
        return []  # any single mirror makes a left organ the shape of a right one
    keys = sorted({(one.file, one.value) for scan in scans for one in scan.structures})
    places = np.full((3, len(keys) + 1, 2, len(scans)), np.nan)  # axis, structure, (centre, spread), scan
    places[:, -1] = [[0.5], [2 * LEAST_OFFSET]]
    column = {key: index for index, key in enumerate(keys)}
    for row, scan in enumerate(scans):
        for one in scan.structures:
            places[:, column[one.file, one.value], :, row] = np.transpose([one.centre, one.spread])
    return [axis for axis in range(3) if not any(_are_sided(*pair) for pair in itertools.combinations(places[axis], 2))]


def _are_sided(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether two structures lie apart for their spread, as the cord's horns do and strewn tissue does not."""
    both = ~np.isnan(first[0] - second[0])
    if not both.any():
        return False
    offsets, spread = (first[0] - second[0])[both], np.median(np.maximum(first[1], second[1])[both])
    usual = max((offsets > 0).mean(), (offsets < 0).mean()) >= USUAL_SHARE
    return bool(usual and abs(np.median(offsets)) > spread / 2)


def have_air(scans: Sequence[SegmentationStats]) -> bool:
    """Tells whole scans from crops that lie within the body."""
    return bool(np.median([scan.air_share for scan in scans]) > LEAST_AIR_SHARE)


def plan_channels(info: DatasetInfo, scans: Sequence[SegmentationStats], dimensions: int) -> tuple[Channel, ...]:
    """Chooses the channels. Volumes with air in them get no z-score, which changes with the field of view."""
    channels = compressed(choose_channels(info, scans), scans)
    if dimensions == 2 or not have_air(scans) or any(channel.is_ct for channel in channels):
        return channels
    chosen = [one for one in channels if "zscore" in one.normalization and one.name.lower() != "zscore"]
    return tuple(replace(one, normalization="magnitude") if one in chosen else one for one in channels)


def channels_to_fine_tune(base: SegmentationPlan, own: tuple[Channel, ...], labels: LabelScheme) -> tuple[Channel, ...]:
    """Returns the model's channels, unless they were chosen for other tissue: a liver's CT window hides a lung."""
    before, now = ([channel.name for channel in channels] for channels in (base.channels, own))
    if before != now and sorted(before) == sorted(now):
        raise UserError(f"The model takes the channels {before}, but the data has them in the order {now}.")
    if len(before) != len(now):
        return base.channels  # pictures are converted, and other data is refused with its cases named
    kinds = [[channel.is_ct for channel in channels] for channels in (base.channels, own)]
    if kinds[0] != kinds[1]:
        return own
    if base.labels.classes == labels.classes:
        return base.channels
    pairs = zip(base.channels, own, strict=True)
    return tuple(new if new.is_ct else replace(old, name=new.name) for old, new in pairs)


def air_below_hu(channels: Sequence[Channel]) -> float | None:
    """Returns AIR_HU, unless there is no CT or some of the labelled tissue is as thin as that."""
    ct = [channel for channel in channels if channel.is_ct]
    return AIR_HU if ct and ct[0].clip[0] > AIR_HU else None
