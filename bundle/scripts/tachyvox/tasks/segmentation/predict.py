"""Segments one scan with one model or an ensemble: windows, test-time augmentation, and the way back to its grid."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from tachyvox.case import Preprocessed
from tachyvox.engine.precision import DeviceNetwork
from tachyvox.networks.losses import activate
from tachyvox.networks.unet import ResidualUNet
from tachyvox.plan import Network
from tachyvox.scans.reading import Scan
from tachyvox.settings import Settings
from tachyvox.tasks.segmentation.architectures import local_multiples
from tachyvox.tasks.segmentation.findings import Findings, Sketch
from tachyvox.tasks.segmentation.native import Volumes, rows_on_grid
from tachyvox.tasks.segmentation.pictures import Backdrop
from tachyvox.tasks.segmentation.plan import SegmentationPlan
from tachyvox.tasks.segmentation.preprocess import Geometry
from tachyvox.tasks.segmentation.windows import SlidingWindowInferer

UNCERTAINTY_VIEWS = 8
VALIDATION_OVERLAP = 0.25  # after each epoch


@dataclass(frozen=True, kw_only=True)
class PreprocessedScan(Preprocessed):
    """A scan to segment on its own grid. Without this, as from the cache, it is segmented on the plan's grid."""

    geometry: Geometry
    backdrop: Backdrop | None  # only for a contact sheet, as it holds on to the image
    probabilities_in: Path | None  # the folder that holds the probabilities meanwhile, if they are to be written
    scan: Scan | None  # for the intensities within the predicted structures; None where it is being scored


@dataclass(frozen=True)
class Segmented:
    """A segmentation's prediction."""

    volumes: Volumes
    geometry: Geometry | None = None
    backdrop: Backdrop | None = None
    scan: Scan | None = None
    sketch: Sketch | None = None
    is_cleaned: bool = False  # so that the masks may lack some of what the sketch has

    @cached_property
    def findings(self) -> tuple[Findings, Findings]:
        """What the network found, and what is left of that in the masks."""
        assert self.sketch is not None
        predicted = self.sketch.findings()
        return predicted, self.sketch.left_in(self.volumes.masks, predicted) if self.is_cleaned else predicted

    def plane(self, index: int) -> np.ndarray:
        """Returns one class's mask."""
        return self.volumes.masks.plane(index)


def segment(members: Sequence[tuple[SegmentationPlan, Preprocessed, DeviceNetwork]], settings: Settings) -> Segmented:
    """Returns the members' mean decision. They advance together, a row at a time, so that none holds a whole volume."""
    (recipe, first, _), images = members[0], [case.arrays["image"] for _, case, _ in members]
    shape = images[0].shape[1:]
    slabs, *others = each = [
        probabilities(image, plan, network, views(plan, settings.mirror, settings.uncertainty))
        for image, (plan, _, network) in zip(images, members, strict=True)
    ]
    if others:
        rows = (rows_on_grid(own, image.shape[1], shape) for own, image in zip(each, images, strict=True))
        slabs = (torch.stack([part.to(row[0].device) for part in row]).mean(0) for row in zip(*rows, strict=True))
    if not isinstance(first, PreprocessedScan):
        box = [slice(0, size) for size in shape]
        return Segmented(Volumes.empty(recipe.labels, shape).fill(slabs, shape[0], box, settings.threshold))
    volumes = Volumes.empty(recipe.labels, first.geometry.shape, first.probabilities_in, settings.uncertainty)
    sketch = Sketch(recipe, first.geometry)
    volumes.fill(sketch.taken_from(slabs), shape[0], first.geometry.box, settings.threshold)
    return Segmented(volumes, first.geometry, first.backdrop, first.scan, sketch)


@dataclass(frozen=True)
class View:
    """One test-time augmentation of a window."""

    flips: tuple[int, ...] = ()  # tensor dimensions
    shift: tuple[int, ...] = ()  # voxels along each spatial axis
    gain: float = 1.0

    def apply(self, windows: torch.Tensor) -> torch.Tensor:
        """Returns the windows shifted, mirrored and scaled."""
        windows = _shifted(windows, self.shift)
        return (windows.flip(self.flips) if self.flips else windows) * self.gain

    def undo(self, output: torch.Tensor) -> torch.Tensor:
        """Returns the network's output mirrored and shifted back."""
        return _shifted(output.flip(self.flips) if self.flips else output, [-voxels for voxels in self.shift])


def views(recipe: SegmentationPlan, mirror: bool, uncertainty: bool) -> list[View]:
    """Returns the views to average. Only axes that training mirrored are flipped: others could swap left and right."""
    augmentation = recipe.augmentation
    is_mirrored = augmentation.mirror_probability and (mirror or uncertainty)
    axes = [2 + axis for axis in augmentation.mirror_axes if is_mirrored]
    flips = [subset for count in range(len(axes) + 1) for subset in itertools.combinations(axes, count)]
    if not uncertainty:
        return [View(subset) for subset in flips]
    rng = np.random.default_rng(0)
    movable = [axis not in augmentation.flat_axes for axis in range(recipe.spatial_dims)]
    shifts = rng.integers(-2, 3, (UNCERTAINTY_VIEWS, recipe.spatial_dims)) * movable
    gains = np.linspace(0.85, 1.15, UNCERTAINTY_VIEWS)
    return [View(*view) for view in zip(itertools.cycle(flips), map(tuple, shifts.tolist()), gains.tolist())]


def window_multiples(recipe: SegmentationPlan, network: Network) -> tuple[int, ...]:
    """Returns the steps in which prediction's windows grow; nothing where they keep the patch's size."""
    return tuple(local_multiples(network)) if recipe.window_voxels else ()


def planned_windows(recipe: SegmentationPlan, network: Network, overlap: float) -> SlidingWindowInferer:
    """Returns the sliding-window inferer for a plan."""
    if multiples := window_multiples(recipe, network):
        return SlidingWindowInferer(recipe.window, overlap, recipe.window_voxels, (1, *multiples)[-3:])
    return SlidingWindowInferer(recipe.window, overlap)


def probabilities(
    image: np.ndarray, recipe: SegmentationPlan, model: DeviceNetwork, seen: list[View]
) -> Iterable[torch.Tensor]:
    """Returns the network's probabilities as slabs of (output channels, some rows, y, z), in order."""

    def predict(windows: torch.Tensor) -> torch.Tensor:
        windows = (windows[:, :, 0] if recipe.spatial_dims == 2 else windows).float()
        outputs = (view.undo(_activated(model, view.apply(windows), recipe.labels.activation)) for view in seen)
        mean = next(outputs) if len(seen) == 1 else sum(outputs, torch.tensor(0.0)) / len(seen)
        return mean[:, :, None] if recipe.spatial_dims == 2 else mean

    inputs = torch.from_numpy(np.require(image, requirements="W"))[None].to(model.device)
    if type(model.inferer).__module__.startswith("monai."):  # these return the whole volume, in the input's type
        return [model.inferer(inputs.float(), predict)[0]]
    result = model.inferer(inputs, predict)
    return [result[0]] if isinstance(result, torch.Tensor) else result


def _activated(model: DeviceNetwork, windows: torch.Tensor, activation: str) -> torch.Tensor:
    logits = model(windows)
    # Fresh memory for a whole scan's classes costs a CPU as much as the softmax. Another network may keep its output.
    if activation == "softmax" and logits.is_cpu and type(model.network) is ResidualUNet and not logits.requires_grad:
        logits = logits.float().contiguous()
        return torch.softmax(logits, 1, out=logits)
    return activate(logits, activation)


def _shifted(tensor: torch.Tensor, shift: Iterable[int]) -> torch.Tensor:
    """Shifts a tensor along its spatial axes, repeating the border."""
    for dimension, voxels in enumerate(shift, 2):
        if voxels:
            size = tensor.shape[dimension]
            sources = (torch.arange(size, device=tensor.device) - voxels).clamp(0, size - 1)
            tensor = tensor.index_select(dimension, sources)
    return tensor
