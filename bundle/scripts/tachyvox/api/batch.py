"""A training batch as the network gets it, to look at before training."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup

from tachyvox.api.html import view
from tachyvox.api.session import Paths, called_from_python, given_settings
from tachyvox.formats.kspace import combined_magnitude
from tachyvox.plan import Plan
from tachyvox.records import Index, convert
from tachyvox.report.drawing import drawn
from tachyvox.report.page import COLOURS
from tachyvox.report.pictures import THUMBNAIL_SIDE, Outline, Panel, Pen, cut, picture_panel, plane_panels
from tachyvox.settings import CLASSIFICATION, RECONSTRUCTION

if TYPE_CHECKING:
    from torch import Tensor

MOST_SHOWN = 16
# Without a cache, so that only the batch's own cases are prepared.
UNCACHED = {"train::dataset::_target_": "monai.data.Dataset", "num_workers": 0}


def preview(dataset_dir: Paths | None = None, *, step: int = 0, **settings: Any) -> "Batch":
    """The augmented batch that `train` would take at this step, counted from 0, with these settings. Makes no run."""
    step = convert(step, Index, "step")
    with called_from_python():
        from tachyvox.api.own_parts import training_with, trial_nodes

        given = {**given_settings(settings, dataset_dir=dataset_dir), "processes": 1}
        with training_with(given) as values, trial_nodes({**values, **UNCACHED}) as node:
            job = node("job")
            with closing(node("train::dataloader")) as loader:
                loader.seek(*divmod(step, len(loader)))
                passes = [job.task.prepare_batch(one.batch) for one in next(iter(loader))]
    inputs, targets = ([sample for one in passes for sample in one[part]] for part in (0, 1))
    return Batch(inputs, targets, job.plan)


@dataclass(frozen=True, repr=False)
class Batch:
    inputs: list["Tensor"]  # for each sample, what the network gets
    targets: list["Tensor"]  # and what the loss sets its output against
    plan: Plan = field(compare=False)

    def __repr__(self) -> str:
        return f"Batch({len(self.inputs)} samples: {tuple(self.inputs[0].shape)} -> {tuple(self.targets[0].shape)})"

    def _repr_html_(self) -> str:
        samples = list(zip(self.inputs, self.targets, strict=True))[:MOST_SHOWN]
        figures = [_figure(*_views(image.numpy(), target.numpy(), self.plan)) for image, target in samples]
        return view(repr(self), *figures)


def _views(image: np.ndarray, target: np.ndarray, plan: Plan) -> tuple[Sequence[Panel], str]:
    if plan.task == RECONSTRUCTION:
        planes = (np.log1p(np.abs(image[0]) / (np.abs(image).mean() or 1)), combined_magnitude(image), target)
        return [picture_panel(plane[None], side=THUMBNAIL_SIDE) for plane in planes], "k-space, zero-filled, target"
    spacing = plan.recipe["spacing_mm"] or (1, 1)
    extent = [size * step for size, step in zip(image.shape[1:], spacing, strict=True)]
    if plan.task == CLASSIFICATION:
        outlines, names = [], [name for name, has in zip(plan.recipe["classes"], target, strict=True) if has]
    else:
        outlines = list(_outlines(target, plan.recipe["labels"]))
        names = [outline.pen.name for outline in outlines]
    caption = ", ".join(names) or "no label"
    if len(extent) == 2:
        return [picture_panel(image, extent[1] / extent[0], outlines, THUMBNAIL_SIDE)], caption
    through = (np.median(np.argwhere(outlines[-1].mask), 0) + 0.5) / image.shape[1:] if outlines else (0.5,) * 3

    def across(axis: int) -> list[Outline]:
        return [Outline(pen, cut(mask, axis, through)) for pen, mask in outlines]

    return plane_panels(image[0], extent, through, across, THUMBNAIL_SIDE), caption


def _outlines(target: np.ndarray, labels: dict[str, Any]) -> Iterator[Outline]:
    for index, one in enumerate(labels["classes"]):
        mask = target[0] == index + 1 if labels["activation"] == "softmax" else target[index] >= 0.5
        if mask.any():
            yield Outline(Pen(one["name"], COLOURS[index % len(COLOURS)]), mask)


def _figure(panels: Sequence[Panel], caption: str) -> Markup:
    image = Markup('<img src="{0.address}" width="{0.width}" height="{0.height}" alt="{1}" style="display:inline"> ')
    images = Markup().join(image.format(drawn(panel), panel.title or caption) for panel in panels)
    figure = Markup('<figure style="display:inline-block;margin:4px">{}<figcaption>{}</figcaption></figure>')
    return figure.format(images, caption)
