"""Computes segmentation losses as exact means over samples, so that splitting a batch never changes a gradient.

MONAI's losses cannot ignore voxels in every variant, and their Dice has no gradient where a class is absent.
Inside this module tensors are contiguous (batch, classes, voxels), on which the CPU's kernels are quickest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn import functional

from tachyvox.errors import UserError, suggestion
from tachyvox.networks.class_sums import class_sums

ACTIVATIONS = ("softmax", "sigmoid", "relu")
SMOOTHING_VOXELS = 1e-5
ABSENT_CLASS_SHARE = 0.01
SMALLEST_BASE = 1e-12
RELU_LOG_FLOOR = 1e-3
WING_THETA, WING_ALPHA, WING_OMEGA = 0.5, 2.1, 14.0


def activate(logits: Tensor, activation: str) -> Tensor:
    """Returns probabilities in fp32 from (batch, classes, ...) logits.

    `relu` divides each sample by its own maximum over classes and voxels, where that is above 1. SoftSeg divides by
    any maximum, which in a patch without the structure turns the faintest response into a certain object.
    """
    _check_name("activation", activation, ACTIVATIONS)
    logits = logits.float()
    if activation == "relu":
        return logits.relu() / _peak(logits)
    return logits.softmax(1) if activation == "softmax" else logits.sigmoid()


def _peak(logits: Tensor) -> Tensor:
    return logits.amax(dim=tuple(range(1, logits.ndim)), keepdim=True).clamp_min(1)


def _check_name(kind: str, name: str, valid: tuple[str, ...]) -> None:
    if name not in valid:
        raise UserError(f"There is no {kind} '{name}'. {suggestion(name, valid)}")


@dataclass
class _Comparison:
    """Outputs beside their targets. The probabilities are computed once, if a term needs them."""

    logits: Tensor
    truth: Tensor  # 0 wherever a voxel is ignored
    counted: Tensor | None  # 0 or 1, per voxel or per class and voxel; None when all count
    activation: str
    _probabilities: Tensor | None = None  # torch.compile cannot trace Python 3.11's cached_property

    @property
    def probabilities(self) -> Tensor:
        if self._probabilities is None:
            self._probabilities = self._activated()
        return self._probabilities

    def _activated(self) -> Tensor:
        probabilities = activate(self.logits, self.activation)
        if self.activation != "relu":
            return probabilities
        # A ReLU that is off has no gradient, so an all-negative output would never recover. This adds exactly 0,
        # but lets the gradient through wherever the target is positive.
        fixed = self.logits.detach()
        missed = fixed.clone().le_(0).mul_(self.truth.sign())  # as floats, which the CPU handles quicker than booleans
        return probabilities.addcmul(self.logits - fixed, missed.div_(_peak(fixed)))

    @property
    def cross_entropy(self) -> Tensor:
        """The cross-entropy of each class and voxel, scaled so that their mean is the usual loss."""
        if self.activation == "softmax":
            return self.logits.log_softmax(1) * (self.truth * -self.logits.shape[1])
        logits = self.logits
        if self.activation == "relu":  # Its outputs reach 0 and 1, where the logarithm is infinite.
            logits = torch.logit(self.probabilities * (1 - 2 * RELU_LOG_FLOOR) + RELU_LOG_FLOOR)
        return functional.binary_cross_entropy_with_logits(logits, self.truth, reduction="none")

    @property
    def voxels(self) -> Tensor:
        """How many voxels count, per sample and class."""
        count = self.logits.new_full((), self.logits.shape[2]) if self.counted is None else self.counted.sum(2)
        return count.expand(self.logits.shape[:2])

    def total(self, values: Tensor) -> Tensor:
        """Returns the sum over the voxels that count, per sample and class."""
        return (values if self.counted is None else values * self.counted).sum(2)

    def mean(self, values: Tensor) -> Tensor:
        """Returns the mean over classes and the voxels that count, per sample; 0 when none does."""
        return self.total(values).sum(1) / self.voxels.sum(1).clamp_min(1)


def _sums(pair: _Comparison) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the shared, claimed, true and counted voxels of each sample and foreground class."""
    exclusive = pair.activation == "softmax"
    # The minimum is the product for hard labels; for fractions it keeps the optimum at the fraction itself.
    shared = (pair.probabilities * pair.truth if exclusive else torch.minimum(pair.probabilities, pair.truth)).sum(2)
    claimed, true = pair.total(pair.probabilities), pair.truth.sum(2)
    shared, claimed, true, voxels = (one[:, int(exclusive) :] for one in (shared, claimed, true, pair.voxels))
    return shared, claimed, true, voxels


def _tversky(pair: _Comparison, miss_weight: float) -> Tensor:
    """Returns one minus the Tversky index, averaged over foreground classes. Equal weights give Dice."""
    return _tversky_of_sums(*_sums(pair), miss_weight)


def _tversky_of_sums(shared: Tensor, claimed: Tensor, true: Tensor, voxels: Tensor, miss_weight: float) -> Tensor:
    # An absent class would score 0 whatever is predicted. Scoring it as if a small object had been found as well
    # makes a false positive cost about as much as it does beside a real object.
    smoothing = (true < 0.5) * (voxels * ABSENT_CLASS_SHARE) + SMOOTHING_VOXELS
    index = (shared + smoothing) / ((1 - miss_weight) * claimed + miss_weight * true + smoothing)
    return 1 - index.mean(1)


def _present_dice(pair: _Comparison) -> Tensor:
    return _present_dice_of_sums(*_sums(pair)[:3])


def _present_dice_of_sums(shared: Tensor, claimed: Tensor, true: Tensor) -> Tensor:
    """Returns the Dice loss of the classes that a sample holds. A patch lacks most, which would drown those it has."""
    present = true >= 0.5
    return ((1 - 2 * shared / (claimed + true).clamp_min(0.5)) * present).sum(1) / present.sum(1).clamp_min(1)


def _cross_entropy(pair: _Comparison) -> Tensor:
    return pair.mean(pair.cross_entropy)


def _focal(pair: _Comparison) -> Tensor:
    """Returns the focal loss with γ = 2, weighted by the distance to the target so that it holds for fractions too."""
    return pair.mean((pair.truth - pair.probabilities).square() * pair.cross_entropy)


def _adaptive_wing(pair: _Comparison) -> Tensor:
    """Returns the Adaptive Wing loss with ε = 1: a logarithm up to an error of θ, and its tangent beyond."""
    error, exponent = (pair.truth - pair.probabilities).abs(), WING_ALPHA - pair.truth
    at_theta = _power(error.new_full((), WING_THETA), exponent)
    slope = exponent * at_theta / (WING_THETA * (1 + at_theta))
    near = error.clamp_max(WING_THETA)
    return WING_OMEGA * pair.mean(_power(near, exponent).log1p() + slope * (error - near))


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    """Returns `base ** exponent`, sooner than `pow` on the CPU, and with a gradient of 0 at a base of 0."""
    return (base.clamp_min(SMALLEST_BASE).log() * exponent).exp()


_dice = partial(_tversky, miss_weight=0.5)

# Each loss is a sum of terms, and each term gives a value per sample.
LOSSES: dict[str, tuple[Callable[[_Comparison], Tensor], ...]] = {
    "dice_ce": (_dice, _cross_entropy),
    "present_dice_ce": (_present_dice, _cross_entropy),
    "dice": (_dice,),
    "ce": (_cross_entropy,),
    "focal": (_focal,),
    "dice_focal": (_dice, _focal),
    "tversky": (partial(_tversky, miss_weight=0.7),),
    "adaptive_wing": (_adaptive_wing,),
}


class SegmentationLoss(nn.Module):
    """Computes one of `LOSSES` on (batch, C, ...) logits, in fp32 and without waiting for the device.

    With `softmax` the target is (batch, 1, ...) class indices, where 0 is background and, with `ignore`, C counts for
    nothing. With `sigmoid` or `relu` it is (batch, C, ...) fractions, where with `ignore` negative values count for
    nothing. An empty target gives a finite loss that grows with false positives; a wholly ignored one gives 0.
    """

    def __init__(self, name: str, activation: str, ignore: bool = False) -> None:
        super().__init__()
        _check_name("loss", name, tuple(LOSSES))
        _check_name("activation", activation, ACTIVATIONS)
        self.name, self.activation, self.ignore = name, activation, ignore

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        expected = (len(logits), 1 if self.activation == "softmax" else logits.shape[1], *logits.shape[2:])
        if target.shape != expected:
            raise UserError(
                f"The network's output of shape {tuple(logits.shape)} does not fit labels of shape "
                f"{tuple(target.shape)} under {self.activation}. Check the network's output channels and strides."
            )
        # Fake tensors stand for a GPU's while its memory is counted.
        has_shortcut = self.name in ("dice_ce", "present_dice_ce") and self.activation == "softmax"
        if has_shortcut and logits.is_cpu and not is_fake(logits):
            widened = logits.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
            return self._from_sums(widened.flatten(2), target.flatten(2))
        return self.fusable(logits, target)

    def _from_sums(self, logits: Tensor, target: Tensor) -> Tensor:
        """Returns the same loss as `fusable`, sooner on a CPU."""
        shared, claimed, true, surprise = class_sums(logits, target, self.ignore)
        voxels = true.sum(1, keepdim=True)
        sums = shared[:, 1:], claimed[:, 1:], true[:, 1:]
        dice = _tversky_of_sums(*sums, voxels, 0.5) if self.name == "dice_ce" else _present_dice_of_sums(*sums)
        return (dice + surprise / voxels[:, 0].clamp_min(1)).mean()

    def fusable(self, logits: Tensor, target: Tensor) -> Tensor:
        """Returns the loss by plain tensor operations, which torch.compile can fuse."""
        # Autocast narrows none of the operations that follow.
        pair = self._compare(logits.contiguous().float().flatten(2), target.contiguous().float().flatten(2))
        return torch.stack([term(pair) for term in LOSSES[self.name]]).sum(0).mean()

    def _compare(self, logits: Tensor, target: Tensor) -> _Comparison:
        if self.activation == "softmax":
            classes = torch.arange(logits.shape[1], dtype=target.dtype, device=target.device)
            truth = torch.eq(target, classes[:, None], out=torch.empty_like(logits))
            counted = truth.sum(1, keepdim=True) if self.ignore else None
        else:
            truth, counted = (target.clamp_min(0), (target >= 0).float()) if self.ignore else (target, None)
        return _Comparison(logits, truth, counted, self.activation)
