"""Normalizes a batch over the samples of all processes. torch's SyncBatchNorm refuses CPUs, and waits for the GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

AddUp = Callable[[Tensor], None]  # replaces a tensor by its sum over the processes


class SyncNorm(_BatchNorm):
    """A batch norm whose training statistics cover all processes. `synchronize_norms` makes them."""

    add_up: AddUp
    counted = True  # False while this process's samples are padding

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        mean, variance, count = _statistics(input.detach(), self.counted, self.add_up)
        if self.track_running_stats:
            self._track(mean, variance * (count / (count - 1).clamp(min=1)))
        return _Normalize.apply(
            input, self.weight, self.bias, mean, variance, count, self.eps, self.counted, self.add_up
        )

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        weight: Any = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, weight)
        self.running_var.lerp_(variance, weight)


def synchronize_norms(network: nn.Module, add_up: AddUp) -> list[SyncNorm]:
    """Converts the network's batch norms in place; its state_dict stays the same."""
    norms: list[Any] = [module for module in network.modules() if isinstance(module, _BatchNorm)]
    for norm in norms:
        norm.__class__, norm.add_up = SyncNorm, add_up
    return norms


def _statistics(features: Tensor, counted: bool, add_up: AddUp) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each channel's mean, variance and count. Sums travel in double precision, which loses no variance."""
    if torch.compiler.is_compiling() or features.is_meta:
        variance, mean = torch.var_mean(features.float(), [0, *range(2, features.ndim)], correction=0)
    else:  # batch norm's own kernel reads half precision once, and answers in the type of these running statistics
        unused = torch.zeros(2, features.shape[1], device=features.device)
        mean, variance = torch.batch_norm_update_stats(features, unused[0], unused[1], 0.0)
    mean, own_count = mean.double(), counted * features.numel() // features.shape[1]
    sums = torch.stack([mean, torch.addcmul(variance, mean, mean), torch.ones_like(mean)]) * own_count
    add_up(sums)
    mean, squares, count = sums[0] / sums[2], sums[1] / sums[2], sums[2]
    return mean.float(), torch.addcmul(squares, mean, mean, value=-1).clamp(min=0).float(), count.float()


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        features, weight, bias, mean, variance, count, ctx.eps, ctx.counted, ctx.add_up = inputs
        ctx.save_for_backward(features, weight, mean, variance, count)
        return functional.batch_norm(features, mean, variance, weight, bias, False, 0.0, ctx.eps)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, mean, variance, count = ctx.saved_tensors
        inverse_deviation = torch.rsqrt(variance + ctx.eps)
        gain = torch.ones_like(mean) if weight is None else weight
        (gradient,) = gradients
        # With one sample the layout is ambiguous, and the CPU's kernel then reads the two tensors in different orders.
        if features.is_cpu and not torch.compiler.is_compiling() and gradient.stride() != features.stride():
            gradient = torch.empty_like(features).copy_(gradient)
        # First as if the statistics were constants.
        to_features, to_weight, to_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, features, gain, mean, variance, mean, inverse_deviation, False, ctx.eps, [True, True, True]
        )
        sums = torch.stack([to_weight, to_bias])
        ctx.add_up(sums)
        if ctx.counted:  # What passes through the statistics is linear in the normalized features: one more norm.
            slope, offset = sums * (-gain * inverse_deviation / count)
            to_features += functional.batch_norm(features, mean, variance, slope, offset, False, 0.0, ctx.eps)
        affine = (None, None) if weight is None else (to_weight, to_bias)
        return (to_features, *affine, *[None] * 6)
