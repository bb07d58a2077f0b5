"""Lets any loss learn from labels that say less than everything: unknown classes, and scribbles.

`unknown` is (batch, classes), without the background. Logits are fp32, and targets as `SegmentationLoss` takes them.
"""

import torch
from torch import Tensor

from tachyvox.networks.losses import activate

NEVER = -30.0  # a logit whose probability is as good as 0
OUT_OF_REACH = -1e4
LEAST_GUESSED_VOXELS = 50
PRESUMPTION_WEIGHT = 8.0


def without_unknown(logits: Tensor, unknown: Tensor, exclusive: bool) -> Tensor:
    """Returns logits that agree with a label's background wherever they predict a class that is unknown there.

    Among exclusive classes its probability goes to the background, which is the marginal loss of Shi et al. (2021).
    So where another class is labelled, it is still wrong.
    """
    unknown = _by_voxel(unknown, logits)
    if not exclusive:
        return logits.masked_fill(unknown, NEVER)
    # The background's logit rises by minus the logarithm of its share among them. logsumexp is ten times slower.
    known, hidden = (torch.cat([torch.zeros_like(one[:, :1]), one], 1) for one in (~unknown, unknown))
    shares = (logits + known * OUT_OF_REACH).log_softmax(1)
    return torch.addcmul(logits + hidden * NEVER, shares, (~(known | hidden)).float(), value=-1)


@torch.no_grad()
def with_guesses(logits: Tensor, target: Tensor, guessable: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """Returns the target with the network's own finds of these unknown classes drawn in, and which it found.

    Without them, a class that few cases have a label for is learned from those few alone.
    """
    exclusive = activation == "softmax"
    guesses = activate(logits, activation)[:, int(exclusive) :].gt_(0.5)  # as floats, which a CPU handles quicker
    guesses.mul_(torch.eq(target, 0, out=torch.empty_like(target)))
    found = (guesses.flatten(2).sum(2) >= LEAST_GUESSED_VOXELS) & guessable.to(logits.device, non_blocking=True)
    if not exclusive:
        return target + guesses.mul_(_by_voxel(found, logits)), found
    indices = found * torch.arange(1.0, logits.shape[1], device=logits.device)
    return target + guesses.mul_(_by_voxel(indices, logits)).sum(1, keepdim=True), found


def presumption_loss(logits: Tensor, presumed: Tensor, activation: str) -> Tensor:
    """Returns the cost of predicting anything in the (batch, 1, ...) voxels that are presumed to be background.

    It is linear in the probability, unlike cross-entropy, so it gives way to a structure that nobody scribbled on.
    """
    probabilities = activate(logits, activation)
    foreground = 1 - probabilities[:, :1] if activation == "softmax" else probabilities.sum(1, keepdim=True)
    return PRESUMPTION_WEIGHT * (foreground * presumed).mean()


def _by_voxel(by_class: Tensor, logits: Tensor) -> Tensor:
    return by_class.to(logits.device, non_blocking=True).view(*by_class.shape, *[1] * (logits.ndim - 2))
