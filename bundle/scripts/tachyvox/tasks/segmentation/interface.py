"""A segmentation's plan and network in words: for the log, and for those who use the network outside tachyvox."""

from tachyvox.plan import Network
from tachyvox.records import to_plain
from tachyvox.tasks.interface import Interface, Port, magnitude_format, normalization_steps, times
from tachyvox.tasks.segmentation.plan import SegmentationPlan
from tachyvox.tasks.segmentation.planner import AXIS_NAMES
from tachyvox.tasks.segmentation.predict import window_multiples

AXES = ("left to right", "posterior to anterior", "inferior to superior")


def plan_in_words(recipe: SegmentationPlan) -> list[str]:
    """Says what the plan chose, a line for each subject."""
    labels = recipe.labels
    slices = "3D" if recipe.slice_axis is None else f"2D, on {AXIS_NAMES[recipe.slice_axis]} slices"
    kind = "soft" if labels.soft else "exclusive" if labels.exclusive else "overlapping"
    unit = "mm" if recipe.typical_spacing_mm else "of the pictures' pixels"
    seen = f"{slices}; patches of {times(recipe.patch)} at a spacing of {times(recipe.spacing_mm)} {unit}"
    if recipe.framing == "whole":
        seen = f"2D; each whole picture at low resolution, within {times(recipe.patch)} (or --framing patches)"
    elif not recipe.typical_spacing_mm:
        seen += " (or --framing whole)"
    elif recipe.early_patch:
        seen += f"; at first of {times(recipe.early_patch)}"
    return [
        seen,
        "channels: " + ", ".join(f"{one.name} ({one.normalization})" for one in recipe.channels),
        f"{kind} classes: {', '.join(one.name for one in labels.classes)}; loss {recipe.loss}",
        f"mirrored axes: {', '.join(map(str, recipe.augmentation.mirror_axes)) or 'none'}",
    ]


def describe(recipe: SegmentationPlan, network: Network, threshold: float | None, cleanup: str) -> Interface:
    """Returns what a segmentation network takes and gives."""
    labels, multiples = recipe.labels, window_multiples(recipe, network)
    names, patches = [one.name for one in labels.classes], recipe.framing == "patches"
    outputs = ("background", *names) if labels.exclusive else tuple(names)
    channels = tuple(channel.name for channel in recipe.channels)
    return Interface(
        summary=f"segments {', '.join(names)} in {recipe.spatial_dims}D",
        input=Port("image", magnitude_format(recipe.channels), channels, recipe.patch, patches),
        output=Port("image", "labels" if labels.exclusive else "classes", outputs, recipe.patch, patches),
        preprocessing=tuple(_patch_steps(recipe, multiples) if patches else _whole_steps(recipe)),
        activation=labels.activation,
        postprocessing=tuple(_later_steps(recipe, threshold, cleanup)),
        facts={
            "framing": recipe.framing,
            "slice_axis": recipe.slice_axis,
            "spacing_mm": to_plain(recipe.spacing_mm) if patches and recipe.typical_spacing_mm else None,
            "patch": to_plain(recipe.patch),
            "channels": to_plain(recipe.channels),
            "labels": {one.name: one.written for one in labels.classes},
        },
        multiples=multiples,
    )


def _patch_steps(recipe: SegmentationPlan, multiples: tuple[int, ...]) -> list[str]:
    axes = "; ".join(name for axis, name in enumerate(AXES) if axis != recipe.slice_axis)
    turn = f"Turn a volume to RAS, so that the spatial axes run: {axes}."
    if recipe.slice_axis is not None:
        turn += f" Its slices along RAS axis {recipe.slice_axis} are the samples."
    if recipe.slice_axis == 2:
        turn += " A picture's axes are its rows and columns."
    unit = "mm" if recipe.typical_spacing_mm else "of the picture's pixels"
    whole = f"to multiples of {times(multiples)}. Cut it into windows only beyond {recipe.window_voxels:,} voxels"
    windows = whole if multiples else "cut windows of that size"
    without_air = f"Crop that to where the first CT channel is above {recipe.air_below_hu}."
    return [
        turn,
        "Crop it to the box that holds all non-zero values.",
        *([] if recipe.air_below_hu is None else [without_air]),
        *normalization_steps(recipe.channels),
        f"Resample it to a spacing of {times(recipe.spacing_mm)} {unit}.",
        f"Pad it with zeros, on both sides, to at least {times(recipe.patch)}, and {windows}.",
    ]


def _whole_steps(recipe: SegmentationPlan) -> list[str]:
    return [
        "Read the picture as (channels, rows, columns).",
        *normalization_steps(recipe.channels),
        f"Resize it, keeping its proportions, to the largest size that fits in {times(recipe.patch)}.",
        "Pad it with zeros, on both sides, to that size.",
    ]


def _later_steps(recipe: SegmentationPlan, threshold: float | None, cleanup: str) -> list[str]:
    labels = recipe.labels
    choice = "the likeliest channel" if labels.exclusive and not threshold else f"each class from {threshold or 0.5} up"
    values = ", ".join(f"{one.name} as {one.written}" for one in labels.classes)
    return [
        "Average the windows where they overlap; then undo the padding, the resizing, the crop and the turn.",
        f"Take {choice}. Label files hold {values}.",
        *([f"Clean up: {cleanup}."] if cleanup else []),
    ]
