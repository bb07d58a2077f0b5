"""Batch norm over the samples of all processes. torch's SyncBatchNorm refuses CPUs, and waits for the GPU."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


class SyncNorm(_BatchNorm):
    channel: dist.ProcessGroup
    counted = True  # False while this process's samples are padding

    def _check_input_dim(self, input: torch.Tensor) -> None:
        pass

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return super().forward(input)
        mean, variance, count = _statistics(input.detach(), self.counted, self.channel)
        if self.track_running_stats:
            self._track(mean, variance * count / (count - 1).clamp(min=1))
        return _Normalize.apply(
            input, self.weight, self.bias, mean, variance, count, self.eps, self.counted, self.channel
        )

    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        weight: Any = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, weight)
        self.running_var.lerp_(variance, weight)


def synchronize_norms(network: nn.Module, channel: dist.ProcessGroup) -> list[SyncNorm]:
    """Converts the network's batch norms in place; its state_dict stays the same."""
    norms: list[Any] = [module for module in network.modules() if isinstance(module, _BatchNorm)]
    for norm in norms:
        norm.__class__, norm.channel = SyncNorm, channel
    return norms


def _statistics(
    features: torch.Tensor, counted: bool, channel: dist.ProcessGroup
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Sums travel in double precision, where the mean's square can be taken off without loss."""
    if features.is_cuda:
        variance, mean = torch.var_mean(features.float(), [0, *range(2, features.ndim)], correction=0)
    else:  # batch norm's own kernel is several times quicker on channels-last
        mean, variance = torch.batch_norm_update_stats(features.float(), None, None, 0.0)
    mean, own_count = mean.double(), counted * features.numel() // features.shape[1]
    sums = torch.stack([mean, variance + mean.square(), torch.ones_like(mean)]) * own_count
    dist.all_reduce(sums, group=channel)
    mean, count = sums[0] / sums[2], sums[2]
    return mean.float(), (sums[1] / count - mean.square()).clamp(min=0).float(), count.float()


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        features, weight, bias, mean, variance, count, ctx.eps, ctx.counted, ctx.channel = inputs
        ctx.save_for_backward(features, weight, mean, variance, count)
        return nn.functional.batch_norm(features, mean, variance, weight, bias, False, 0.0, ctx.eps)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        features, weight, mean, variance, count = ctx.saved_tensors
        inverse_deviation = torch.rsqrt(variance + ctx.eps)
        gain = torch.ones_like(mean) if weight is None else weight
        # First as if the statistics were constants; then their own dependence on the features is added.
        to_features, to_weight, to_bias = torch.ops.aten.native_batch_norm_backward(
            gradients[0], features, gain, mean, variance, mean, inverse_deviation, False, ctx.eps, [True, True, True]
        )
        sums = torch.stack([to_weight, to_bias])
        dist.all_reduce(sums, group=ctx.channel)
        if ctx.counted:
            slope = -gain * inverse_deviation.square() * sums[0] / count
            offset = -gain * inverse_deviation * sums[1] / count - slope * mean
            per_channel = (-1, *[1] * (features.ndim - 2))
            to_features = torch.addcmul(to_features, features, slope.view(per_channel)).add_(offset.view(per_channel))
        affine = (None, None) if weight is None else (to_weight, to_bias)
        return (to_features.to(features.dtype), *affine, *[None] * 6)
