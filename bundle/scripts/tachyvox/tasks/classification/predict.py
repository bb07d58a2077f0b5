"""Gives one scan's probabilities, with one model or an ensemble, and decides on classes from probabilities."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tachyvox.case import Preprocessed
from tachyvox.engine.precision import DeviceNetwork, require_finite
from tachyvox.errors import UserError
from tachyvox.metrics.classification import positive_class
from tachyvox.report.pictures import Panel


@dataclass(frozen=True)
class Decision:
    """The rule that turns probabilities into classes."""

    classes: tuple[str, ...]
    multi_label: bool
    threshold: float | None = None
    positive: str | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and not self.multi_label and len(self.classes) > 2:
            raise UserError(
                f"threshold is for two classes, or for cases that may have several. Of these {len(self.classes)} "
                "the likeliest is predicted; leave it out."
            )
        has_positive = not self.multi_label and positive_class(self.classes, self.positive) is not None
        if self.positive is not None and not has_positive:
            classes = ", ".join(self.classes)
            raise UserError(f"positive_class must be one of two exclusive classes, and these are {classes}.")
        if self.threshold is not None and not (self.multi_label or has_positive):
            raise UserError(f"threshold needs positive_class: set it to {' or '.join(self.classes)}.")

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """Marks the predicted ones among (cases, classes)."""
        if self.multi_label:
            return probabilities >= (self.threshold or 0.5)
        chosen = probabilities.argmax(axis=1)
        if self.threshold is not None:
            positive = positive_class(self.classes, self.positive) or 0
            chosen = np.where(probabilities[:, positive] >= self.threshold, positive, 1 - positive)
        return chosen[:, None] == np.arange(len(self.classes))


@dataclass(frozen=True, kw_only=True)
class FramedScan(Preprocessed):
    """A scan to classify, with its thumbnails for a contact sheet."""

    panels: Sequence[Panel]


@dataclass(frozen=True)
class Classified:
    """A classifier's prediction."""

    decision: Decision
    probabilities: np.ndarray  # for each class; NaN where another tool gave none
    chosen: np.ndarray  # marks the predicted classes
    panels: Sequence[Panel] = ()


def class_probabilities(
    image: np.ndarray, network: DeviceNetwork, multi_label: bool, mirrored: Sequence[int]
) -> np.ndarray:
    """Returns each class's probability, averaged over the copies that are mirrored along these axes.

    An image goes through alone, so that no other can change its rounding. The result is in double precision, or
    confident answers would all be 1 and could not be ranked.
    """
    inputs, axes = torch.tensor(image).to(network.device).float(), [1 + axis for axis in mirrored]
    flips = [subset for count in range(len(axes) + 1) for subset in itertools.combinations(axes, count)]
    logits = require_finite(network.inferer(torch.stack([inputs.flip(flip) for flip in flips]), network).cpu().double())
    return (logits.sigmoid() if multi_label else logits.softmax(1)).mean(0).numpy()
