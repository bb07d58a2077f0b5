"""Gives one scan's probabilities, with one model or an ensemble, and decides on classes from probabilities."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tachyvox.case import Case
from tachyvox.data.preprocessed import Preprocessed
from tachyvox.engine.procedure import DeviceNetwork, require_finite
from tachyvox.errors import UserError
from tachyvox.metrics.classification import positive_class
from tachyvox.scans.reading import read_aloud
from tachyvox.settings import Settings
from tachyvox.tasks.classification.plan import ClassificationPlan
from tachyvox.tasks.classification.preprocess import Preprocess
from tachyvox.tasks.classification.review import panels_of_scan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decision:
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
            raise UserError(
                f"positive_class must be one of two exclusive classes, and these are {', '.join(self.classes)}."
            )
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


class Classifier:
    def __init__(self, recipes: Sequence[ClassificationPlan], settings: Settings) -> None:
        """A recipe for each member of the model. They agree in their classes."""
        self._recipes, self._mirror = recipes, settings.mirror
        self.decide = Decision(recipes[0].classes, recipes[0].multi_label, settings.threshold, settings.positive_class)
        if settings.mirror and not any(map(mirrored_axes, recipes)):
            logger.warning("mirror has no effect: training mirrored no axis, since a class could depend on the side.")

    def load(self, case: Case) -> Preprocessed:
        """The first member's `image`, the `others`' images, and the scan's `traits` and `panels`."""
        scans = {side: read_aloud(case, side) for side in {recipe.long_side for recipe in self._recipes}}
        preparations = [Preprocess.of(recipe) for recipe in self._recipes]
        prepared = {one: one.image(scans[one.long_side], case.name) for one in set(preparations)}
        image, *others = (prepared[one] for one in preparations)
        scan = scans[min(scans)]
        return Preprocessed(
            {"image": image}, {"others": others, "traits": preparations[0].traits(scan), "panels": panels_of_scan(scan)}
        )

    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> np.ndarray:
        members = zip([entry.arrays["image"], *entry.meta["others"]], self._recipes, model.members, strict=True)
        return np.mean([probabilities(*member, self._mirror) for member in members], axis=0)


def mirrored_axes(recipe: ClassificationPlan) -> tuple[int, ...]:
    return recipe.augmentation.mirror_axes if recipe.augmentation.mirror_probability else ()


def probabilities(
    image: np.ndarray, recipe: ClassificationPlan, model: DeviceNetwork, mirror: bool = False
) -> np.ndarray:
    """An image goes through alone, so that no other can change its rounding.

    In double precision, or confident answers would all be 1 and could not be ranked.
    """
    inputs = torch.tensor(image).to(model.device).float()
    axes = [1 + axis for axis in mirrored_axes(recipe) if mirror]
    flips = [subset for count in range(len(axes) + 1) for subset in itertools.combinations(axes, count)]
    logits = require_finite(model.inferer(torch.stack([inputs.flip(flip) for flip in flips]), model).cpu().double())
    return (logits.sigmoid() if recipe.multi_label else logits.softmax(1)).mean(0).numpy()
