"""Lets any loss learn from labels that say less than everything: unknown classes, and scribbles.

`unknown` is (batch, classes), without the background. Targets are as `SegmentationLoss` takes them.
"""

import torch
from torch import Tensor

from tachyvox.networks.losses import activate

NEVER = -30.0  # a logit whose probability is as good as 0
LEAST_GUESSED_VOXELS = 50
PRESUMPTION_WEIGHT = 8.0


def without_unknown(logits: Tensor, unknown: Tensor, exclusive: bool) -> Tensor:
    """Returns logits that agree with a label's background wherever they predict a class that is unknown there.

    Among exclusive classes its probability goes to the background, which is the marginal loss of Shi et al. (2021).
    So where another class is labelled, it is still wrong.
    """
    logits, unknown = logits.float().contiguous(), _by_voxel(unknown, logits)
    if not exclusive:
        return logits.masked_fill(unknown, NEVER)
    merged = torch.cat([torch.ones_like(unknown[:, :1]), unknown], 1)
    background = logits.masked_fill(~merged, -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat([background, torch.where(unknown, background.detach() + NEVER, logits[:, 1:])], 1)


@torch.no_grad()
def with_guesses(logits: Tensor, target: Tensor, guessable: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Returns the target with the network's own finds of these unknown classes drawn in, and which it found.

    Without them, a class that few cases have a label for is learned from those few alone.
    """
    exclusive = activation == "softmax"
    is_likely = activate(logits.contiguous(), activation)[:, int(exclusive) :] > 0.5
    guesses = is_likely & (target == 0) & _by_voxel(guessable, logits)
    found = guesses.flatten(2).sum(2) >= LEAST_GUESSED_VOXELS
    if not exclusive:
        return target + (guesses & _by_voxel(found, logits)), found
    indices = found * torch.arange(1, logits.shape[1], device=logits.device, dtype=torch.int16)
    return target + (guesses * _by_voxel(indices, logits)).sum(1, keepdim=True, dtype=torch.int16), found


def presumption_loss(logits: Tensor, presumed: Tensor, activation: str) -> Tensor:
    """Returns the cost of predicting anything in the (batch, 1, ...) voxels that are presumed to be background.

    It is linear in the probability, unlike cross-entropy, so it gives way to a structure that nobody scribbled on.
    """
    probabilities = activate(logits.contiguous(), activation)
    foreground = 1 - probabilities[:, :1] if activation == "softmax" else probabilities.sum(1, keepdim=True)
    return PRESUMPTION_WEIGHT * (foreground * presumed).mean()


def _by_voxel(by_class: Tensor, logits: Tensor) -> Tensor:
    return by_class.to(logits.device, non_blocking=True).view(*by_class.shape, *[1] * (logits.ndim - 2))
