"""Computes the sums for Dice and cross-entropy of exclusive classes, in a third of autograd's passes over logits.

It is for CPUs. A GPU's scattered sums are slow and differ from run to run, and there torch.compile fuses the passes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

SMALLEST_PROBABILITY = 1e-30  # only the loss's value is capped by it, not its gradient


class ClassSums(NamedTuple):
    """Sums over the voxels that count, for each sample and class."""

    shared: Tensor  # the probability given to the class where it is true
    claimed: Tensor  # the probability given to it anywhere
    true: Tensor  # its voxels
    surprise: Tensor  # minus the logarithm of the true class's probability; for each sample only


def class_sums(logits: Tensor, target: Tensor, ignore: bool) -> ClassSums:
    """Sums (batch, classes, voxels) logits against (batch, 1, voxels) indices. `ignore` skips the index `classes`."""
    counted = (target < logits.shape[1]).float() if ignore else None
    indices = target.long()
    return ClassSums(*_Sums.apply(logits, indices.clamp_max(logits.shape[1] - 1) if ignore else indices, counted))


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, indices: Tensor, counted: Tensor | None) -> tuple[Tensor, ...]:
        probabilities = logits.softmax(1)
        right = probabilities.gather(1, indices)
        surprise = right.clamp_min(SMALLEST_PROBABILITY).log_().neg_()
        weights = torch.ones_like(right) if counted is None else counted
        if counted is not None:
            probabilities, right, surprise = probabilities.mul_(counted), right * counted, surprise * counted
        shared, true = (_by_class(one, indices, logits.shape[1]) for one in (right, weights))
        ctx.save_for_backward(probabilities, right, indices, weights)
        ctx.mark_non_differentiable(true)
        return shared, probabilities.sum(2), true, surprise.sum((1, 2))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        probabilities, right, indices, weights = ctx.saved_tensors
        to_shared, to_claimed, _, to_surprise = (one[..., None] for one in gradients)
        # What reaches the true class's logit alone. Softmax takes its share of that, and of the rest, from all.
        direct = to_shared.expand(-1, -1, right.shape[2]).gather(1, indices).mul_(right)
        direct.addcmul_(weights, to_surprise[..., None], value=-1)
        with torch.autocast("cpu", enabled=False):
            common = torch.baddbmm(direct, to_claimed.mT, probabilities)
        return (to_claimed - common).mul_(probabilities).scatter_add_(1, indices, direct), None, None


def _by_class(values: Tensor, indices: Tensor, classes: int) -> Tensor:
    """Sums the values of each class, in double precision, since they are added one after the other."""
    pairs = zip(indices[:, 0], values[:, 0].double(), strict=True)
    return torch.stack([torch.bincount(own, amounts, classes) for own, amounts in pairs]).float()
