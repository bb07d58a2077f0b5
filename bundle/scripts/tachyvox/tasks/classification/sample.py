"""Training samples: how often each case is drawn, what is cut from it, and the loss."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tachyvox.augment.draw import draw
from tachyvox.case import Item, Preprocessed
from tachyvox.tasks.classification.planner import ClassificationPlan


def shifted_sample(recipe: ClassificationPlan, case: Preprocessed, rng: np.random.Generator) -> dict[str, Any]:
    """Returns the whole image, moved a little within its frame, and its augmentation's parameters."""
    image = case.arrays["image"]
    for axis, size in enumerate(recipe.frame, 1):
        reach = int(recipe.shift * size)
        image = image.take(np.arange(size) + rng.integers(-reach, reach + 1), axis, mode="clip")
    spacing = recipe.spacing_mm or (1.0, 1.0)
    return {
        "image": torch.from_numpy(image),
        "label": torch.tensor(case.arrays["target"]),
        "augmentation": draw(recipe.augmentation, rng, recipe.frame, spacing, len(recipe.channels)),
    }


def weigh_by_class(items: Sequence[Item]) -> list[float]:
    """Returns weights as if a class were drawn first, and then one of its cases. Having no class counts as one."""
    kinds = [item.case.classes or ("",) for item in items]
    counts = Counter(name for names in kinds for name in names)
    return [sum(1 / counts[name] for name in names) for names in kinds]


class ClassificationLoss(nn.Module):
    """Cross-entropy: over the classes, or for each on its own where a case may have several."""

    def __init__(self, multi_label: bool) -> None:
        super().__init__()
        self.multi_label = multi_label

    def forward(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if self.multi_label:
            return functional.binary_cross_entropy_with_logits(logits.float(), target)
        return functional.cross_entropy(logits.float(), target)
