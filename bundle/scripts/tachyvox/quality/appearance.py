"""What a network sees in a scan, as one vector, and how far that lies from what it saw in the training scans."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tachyvox.errors import UserError
from tachyvox.records import Positive

DEPTHS = (0.27, 0.4, 0.53, 0.67)  # of the convolutions, in order, whose inputs are watched
MOST_POINTS, MOST_CHANNELS = 4096, 64  # that are sampled of each
FULL_CONTRAST = 0.3  # between neighbouring points of a normalized image; flatter parts, such as air, count less
DIRECTIONS, FLOOR = 16, 0.1  # the principal components that are kept, and the variance that is added to all
LEAST_CASES = 5
FOLDS = 8


class Watcher:
    """Sums up a network's inner features over all the windows that pass through it."""

    def __init__(self) -> None:
        self._sums: dict[int, torch.Tensor] = {}
        self._weights = torch.empty(0)

    def vector(self) -> np.ndarray:
        """Returns each watched feature's mean and deviation; empty if the network has no such features."""
        parts = [np.empty(0)]
        for _, sums in sorted(self._sums.items()):
            weight, first, second = sums.cpu().double().numpy()
            parts += [first / weight, np.sqrt(np.maximum(second / weight - (first / weight) ** 2, 0))]
        return np.nan_to_num(np.concatenate(parts), posinf=0, neginf=0)

    def take_image(self, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        """Weighs the points of the network's input by their contrast."""
        image = arguments[0][:, :1]
        side = round(MOST_POINTS ** (1 / (image.ndim - 2)))
        points = _sampled(image, [min(side, size) for size in image.shape[2:]])
        steps = torch.stack([(points - points.roll(1, axis)).abs() for axis in range(2, image.ndim)])
        self._weights = steps.amax(0).clamp(1e-4, FULL_CONTRAST).square()

    def take_features(self, layer: int, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        """Adds a layer's input at those points, or at its own if they are fewer."""
        features, weights = arguments[0], self._weights
        if features.ndim != weights.ndim or len(features) != len(weights):
            return
        shape = tuple(map(min, features.shape[2:], weights.shape[2:]))
        features = _sampled(features, shape, math.ceil(features.shape[1] / MOST_CHANNELS))
        weights = functional.interpolate(weights, shape, mode="area")
        features, weights = features.movedim(1, -1).flatten(0, -2), weights.flatten()
        with torch.autocast(features.device.type, enabled=False):
            sums = torch.stack(
                [weights.sum().expand(features.shape[1]), weights @ features, weights @ features.square()]
            )
        self._sums[layer] = self._sums.get(layer, 0) + sums


@contextmanager
def watching(network: nn.Module) -> Iterator[Watcher]:
    """Yields a watcher of a network that takes batches of images."""
    watcher, convolutions = Watcher(), [one for one in network.modules() if isinstance(one, nn.modules.conv._ConvNd)]
    with ExitStack() as hooks:
        hooks.enter_context(network.register_forward_pre_hook(watcher.take_image))
        for layer in {int(depth * len(convolutions) + 0.4) for depth in DEPTHS if len(convolutions) > 1}:
            hooks.enter_context(convolutions[layer].register_forward_pre_hook(partial(watcher.take_features, layer)))
        yield watcher


def _sampled(batch: torch.Tensor, shape: Sequence[int], every: int = 1) -> torch.Tensor:
    if batch.shape[2:] != tuple(shape):
        batch = functional.interpolate(batch, tuple(shape), mode="nearest-exact")
    return batch[:, ::every].float()


@dataclass(frozen=True)
class Appearance:
    """A Gaussian over the vectors of the training scans and of degraded copies, which teach it what does not matter."""

    mean: tuple[float, ...]
    scale: tuple[Positive, ...]
    directions: tuple[tuple[float, ...], ...]
    variances: tuple[Positive, ...]
    usual: Positive = 1.0  # the distance of a scan that it was not fitted to
    farthest: float = 0.0  # the highest novelty among such scans and their copies

    def __post_init__(self) -> None:
        lengths = set(map(len, (self.mean, self.scale, *self.directions)))
        if len(lengths) > 1 or not 0 < len(self.directions) == len(self.variances):
            raise UserError("The calibration's appearance has lists of different lengths.")

    @staticmethod
    def fitted(cases: Sequence[np.ndarray]) -> "Appearance | None":
        """Returns the fit to each case's vectors, its own before its copies'. None if they are too few or all alike."""
        if len(cases) < LEAST_CASES or not np.concatenate(cases).std(axis=0).any():
            return None
        distances = []
        for fold in range(min(FOLDS, len(cases))):
            others = _gaussian([own for index, own in enumerate(cases) if index % FOLDS != fold])
            distances += [[others.distance(vector) for vector in own] for own in cases[fold::FOLDS]]
        if not (usual := float(np.median([own[0] for own in distances]))):
            return None
        return _gaussian(cases, usual, math.log(np.percentile(np.concatenate(distances), 98) / usual))

    def distance(self, vector: np.ndarray) -> float:
        """Returns the Mahalanobis distance."""
        mean, scale, directions, variances = self._arrays
        along = directions @ (offset := (vector - mean) / scale)
        return math.sqrt((along**2 / variances).sum() + np.square(offset - along @ directions).sum() / FLOOR)

    def novelty(self, vector: np.ndarray) -> float | None:
        """Returns the logarithm of how many times as far as usual a scan lies; None for another network's vector."""
        if len(vector) != len(self.mean) or not math.isfinite(ratio := self.distance(vector) / self.usual):
            return None
        return math.log(ratio + 1e-9)

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [np.array(one) for one in (self.mean, self.scale, self.directions, self.variances)]


def _gaussian(cases: Sequence[np.ndarray], usual: float = 1.0, farthest: float = 0.0) -> Appearance:
    vectors = np.concatenate(cases)
    mean, deviations = vectors.mean(axis=0), vectors.std(axis=0)
    scale = deviations + 0.2 * deviations.mean() + 1e-6  # a feature that hardly varied must not decide alone
    _, lengths, directions = np.linalg.svd((vectors - mean) / scale / math.sqrt(len(vectors)), full_matrices=False)
    kept = tuple(map(tuple, directions[:DIRECTIONS].round(4).tolist()))
    variances = tuple((lengths[:DIRECTIONS] ** 2 + FLOOR).tolist())
    return Appearance(tuple(mean.tolist()), tuple(scale.tolist()), kept, variances, usual, farthest)
