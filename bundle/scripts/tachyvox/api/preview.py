"""A training batch as the network gets it, to look at before training."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from tachyvox.api.results import view
from tachyvox.api.session import Paths, called_from_python, given_settings
from tachyvox.plan import Plan
from tachyvox.records import Index, convert
from tachyvox.report.pictures import Panel, drawn
from tachyvox.tasks import from_plan

if TYPE_CHECKING:
    from torch import Tensor

MOST_SHOWN = 16
# Without a cache, so that only the batch's own cases are prepared.
UNCACHED = {"train::dataset::_target_": "monai.data.Dataset", "num_workers": 0}


def preview(dataset_dir: Paths | None = None, *, step: int = 0, **settings: Any) -> "Batch":
    """Returns the augmented batch that `train` would take at this step, counted from 0. Makes no run."""
    step = convert(step, Index, "step")
    with called_from_python():
        from tachyvox.api.own_parts import training_with, trial_nodes

        given = {**given_settings(settings, dataset_dir=dataset_dir), "processes": 1}
        with training_with(given) as values, trial_nodes({**values, **UNCACHED}) as node:
            task = node("setup::task")
            with closing(node("train::dataloader")) as loader:
                loader.seek(*divmod(step, len(loader)))
                passes = [task.prepare_batch(one.batch) for one in next(iter(loader))]
    inputs, targets = ([sample for one in passes for sample in one[part]] for part in (0, 1))
    return Batch(inputs, targets, task.plan)


@dataclass(frozen=True, repr=False)
class Batch:
    inputs: list["Tensor"]  # for each sample, what the network gets
    targets: list["Tensor"]  # and what the loss sets its output against
    plan: Plan = field(compare=False)

    def __repr__(self) -> str:
        return f"Batch({len(self.inputs)} samples: {tuple(self.inputs[0].shape)} -> {tuple(self.targets[0].shape)})"

    def _repr_html_(self) -> str:
        task = from_plan(self.plan)
        samples = list(zip(self.inputs, self.targets, strict=True))[:MOST_SHOWN]
        figures = [_figure(*task.show_sample(image.numpy(), target.numpy())) for image, target in samples]
        return view(repr(self), *figures)


def _figure(panels: Sequence[Panel], caption: str) -> Markup:
    image = Markup('<img src="{0.address}" width="{0.width}" height="{0.height}" alt="{1}" style="display:inline"> ')
    images = Markup().join(image.format(drawn(panel), panel.title or caption) for panel in panels)
    figure = Markup('<figure style="display:inline-block;margin:4px">{}<figcaption>{}</figcaption></figure>')
    return figure.format(images, caption)
