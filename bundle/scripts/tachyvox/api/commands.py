"""The commands as functions, and `preview`. Each takes settings as keywords, and raises UserError for bad input."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from markupsafe import Markup
from torch import Tensor, nn

from tachyvox.api.own_parts import applying_with, training_with, trial_nodes
from tachyvox.api.results import Comparison, CrossValidation, Predictions, Run, Scores, view
from tachyvox.api.session import PathLike, Paths, called_from_python, given_settings, plain
from tachyvox.launching.invocation import Invocation
from tachyvox.plan import Plan
from tachyvox.records import Index, convert, convert_given
from tachyvox.report.pictures import Panel, drawn
from tachyvox.runs.folder import Progress
from tachyvox.studies.compare import compare_results, write_comparison
from tachyvox.studies.crossval import cross_validate
from tachyvox.tasks import from_plan

OwnNetwork = Callable[..., nn.Module | Tensor] | None  # a module, its class, or a function that makes one
OwnLoss = Callable[..., Any] | dict[str, Any] | None  # a module, a function of (prediction, target), or a node


MOST_SHOWN = 16
# Without a cache, so that only the batch's own cases are preprocessed.
UNCACHED = {"train::dataset::_target_": "monai.data.Dataset", "num_workers": 0}


def train(
    dataset_dir: Paths | None = None,
    output_dir: PathLike | None = None,
    *,
    network: OwnNetwork = None,
    loss: OwnLoss = None,
    **settings: Any,
) -> Run:
    """Trains a model, or continues the run in `output_dir`. An interrupt saves it, and raises KeyboardInterrupt.

    A class given as `network` gets the plan's spatial_dims, in_channels and out_channels, if it takes them.
    An instance is copied, with its weights, and stays as it is.
    """
    given = given_settings(settings, dataset_dir=dataset_dir, output_dir=output_dir, network=network, loss=loss)
    with called_from_python(), training_with(given) as values:
        invocation = Invocation.of("training", values)
        invocation.run()
        return Run.read(invocation.settings.output)


def crossval(
    dataset_dir: Paths | None = None,
    output_dir: PathLike | None = None,
    *,
    network: OwnNetwork = None,
    loss: OwnLoss = None,
    **settings: Any,
) -> CrossValidation:
    """Trains every fold as `train` does, and pools their out-of-fold scores. As a model, the result is an ensemble."""
    given = given_settings(settings, dataset_dir=dataset_dir, output_dir=output_dir, network=network, loss=loss)
    with called_from_python(), training_with(given) as values:
        return CrossValidation.read(cross_validate(values))


def predict(
    dataset_dir: Paths | None = None,
    output_dir: PathLike | None = None,
    *,
    model: Paths | None = None,
    network: OwnNetwork = None,
    **settings: Any,
) -> Predictions:
    """Applies a model to files. `network` is for a run that was trained with one, in another Python session."""
    given = given_settings(settings, dataset_dir=dataset_dir, output_dir=output_dir, model=model)
    return Predictions.read(_apply("inference", given, network))


def evaluate(
    dataset_dir: Paths | None = None,
    output_dir: PathLike | None = None,
    *,
    model: Paths | None = None,
    network: OwnNetwork = None,
    **settings: Any,
) -> Scores:
    """Scores a model, or the files given as `predictions`."""
    given = given_settings(settings, dataset_dir=dataset_dir, output_dir=output_dir, model=model)
    return Scores.read(_apply("evaluation", given, network))


def compare(*results: PathLike, output_dir: PathLike | None = None) -> Comparison:
    """Returns paired differences of evaluations or cross-validations from the first, on the cases that all have."""
    comparison = compare_results(convert(plain(results), tuple[Path, ...], "A result"))
    if output_dir is not None:
        write_comparison(comparison, convert_given(plain(output_dir), Path, "output_dir"))
    return Comparison(**vars(comparison))


def _apply(workflow: str, given: dict[str, Any], network: OwnNetwork) -> Path:
    with called_from_python():
        invocation = Invocation.of(workflow, given)
        with applying_with(network, invocation):
            invocation.run()
    return invocation.settings.output


def preview(dataset_dir: Paths | None = None, *, step: int = 0, **settings: Any) -> "Batch":
    """Returns the augmented batch that `train` would take at this step, counted from 0. Makes no run."""
    step = convert(step, Index, "step")
    with called_from_python():
        given = {**given_settings(settings, dataset_dir=dataset_dir), "processes": 1}
        with training_with(given) as values, trial_nodes({**values, **UNCACHED}) as node:
            task = node("setup::task")
            with closing(node("train::dataloader")) as loader:
                loader.seek(*divmod(step, len(loader)))
                loader.share_done = node("setup::limits").share_done(Progress(), step)  # early patches are smaller
                passes = [task.prepare_batch(one.batch) for one in next(iter(loader))]
    inputs, targets = ([sample for one in passes for sample in one[part]] for part in (0, 1))
    return Batch(inputs, targets, task.plan)


@dataclass(frozen=True, repr=False)
class Batch:
    """The samples of one training step, from `preview`. A notebook shows them as pictures."""

    inputs: list[Tensor]  # for each sample, what the network gets
    targets: list[Tensor]  # and what the loss sets its output against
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
