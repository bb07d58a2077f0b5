"""A classifier's plan and network in words: for the log, and for those who use the network outside tachyvox."""

from collections.abc import Sequence

from tachyvox.metrics.classification import positive_class
from tachyvox.records import to_plain
from tachyvox.system.redaction import last_part
from tachyvox.tasks.classification.planner import ClassificationPlan
from tachyvox.tasks.classification.predict import Decision
from tachyvox.tasks.interface import Interface, Port, magnitude_format, normalization_steps, times


def plan_in_words(recipe: ClassificationPlan, mirrored: Sequence[int], pretrained: str | None) -> list[str]:
    """Says what the plan chose, a line for each subject."""
    spacing = f", at {times(recipe.spacing_mm)} mm" if recipe.spacing_mm else ""
    return [
        f"{len(recipe.frame)}D; each image is fitted whole into {times(recipe.frame)}{spacing}",
        "channels: " + ", ".join(f"{one.name} ({one.normalization})" for one in recipe.channels),
        f"{'any number' if recipe.multi_label else 'one'} of the classes: {', '.join(recipe.classes)}",
        f"mirrored axes: {', '.join(map(str, mirrored)) or 'none'}",
        *([f"the encoder starts from {last_part(pretrained)}"] if pretrained else []),
    ]


def describe(recipe: ClassificationPlan, decide: Decision) -> Interface:
    """Returns what a classifier's network takes and gives."""
    channels, images = tuple(one.name for one in recipe.channels), "volumes" if recipe.spacing_mm else "2D images"
    return Interface(
        summary=f"classifies {images} as {'any' if recipe.multi_label else 'one'} of: {', '.join(recipe.classes)}",
        input=Port("image", magnitude_format(recipe.channels), channels, recipe.frame),
        output=Port("probabilities", "classes" if recipe.multi_label else "labels", recipe.classes, ()),
        preprocessing=tuple(_steps(recipe)),
        activation="sigmoid" if recipe.multi_label else "softmax",
        postprocessing=(_decision(recipe, decide.threshold, decide.positive),),
        facts={name: to_plain(getattr(recipe, name)) for name in ("frame", "spacing_mm", "channels", "classes")},
    )


def _steps(recipe: ClassificationPlan) -> list[str]:
    fit = f"keeping its proportions, to the largest size that fits in {times(recipe.frame)}."
    if recipe.spacing_mm:
        read = "Turn the volume to RAS."
        resize = f"Resample it to a spacing of {times(recipe.spacing_mm)} mm. If it is then too large, shrink it, {fit}"
    else:
        read, resize = "Read the picture as (channels, rows, columns); turn a single slice to RAS.", f"Resize it, {fit}"
    pad = f"Pad each channel on both sides to {times(recipe.frame)}, with the median of its border."
    white = recipe.white or "the least of 255, 1023, 4095, 16383 and 65535 that holds its values"
    is_scaled = recipe.white != 65535 and recipe.channels[0].normalization == "colour"
    scaling = [f"Scale a 16-bit picture so that {white} becomes 65535."] if is_scaled else []
    return [read, *scaling, *normalization_steps(recipe.channels), resize, pad]


def _decision(recipe: ClassificationPlan, threshold: float | None, positive: str | None) -> str:
    if recipe.multi_label:
        return f"Take each class whose probability is {threshold or 0.5} or more."
    if threshold:
        name = recipe.classes[positive_class(recipe.classes, positive) or 0]
        return f"Take {name} from a probability of {threshold} up."
    return "Take the likeliest class."
