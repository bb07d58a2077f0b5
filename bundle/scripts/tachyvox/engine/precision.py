"""Runs a network at the precision, and in the memory layout, that its device is best at."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from tachyvox.distributed import Group
from tachyvox.errors import UserError
from tachyvox.system.signals import raise_if_stop_requested

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Precision:
    """The type of number that a network computes in, on its device."""

    device: torch.device
    dtype: torch.dtype

    @staticmethod
    def of(group: Group, amp: bool) -> "Precision":
        """Returns the same type in every process of the group."""
        return Precision(group.device, group.hardware.fastest_dtype if amp else torch.float32)

    def autocast(self) -> AbstractContextManager:
        """Returns the context in which operations run in this type."""
        if self.dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype)

    def scaler(self) -> torch.amp.GradScaler:
        """Returns a loss scaler, which does nothing unless the type is fp16."""
        return torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

    def __str__(self) -> str:
        return {torch.bfloat16: "bf16", torch.float16: "fp16 with loss scaling"}.get(self.dtype, "fp32")


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a batch of images or volumes laid out channels-last; any other tensor as it is."""
    if tensor.ndim not in CHANNELS_LAST or not tensor.is_floating_point():
        return tensor
    return tensor.to(memory_format=CHANNELS_LAST[tensor.ndim])


def to_channels_last(network: nn.Module) -> nn.Module:
    """Lays out the convolutions' weights channels-last, except in the parts that say `channels_first = True`."""
    if isinstance(network, nn.modules.conv._ConvNd):
        network.weight.data = channels_last(network.weight.data)
    for child in () if getattr(network, "channels_first", False) else network.children():
        to_channels_last(child)
    return network


def guard_convolutions(network: nn.Module) -> None:
    """Keeps a CPU's training off two kinds of oneDNN's kernels, which give wrong gradients and corrupt memory.

    They are bf16 on inputs thinner than the kernel, and, with AVX2, strided 1×1 kernels on few channels.
    """
    for module in network.modules():
        if isinstance(module, nn.modules.conv._ConvNd):
            is_padded = module.padding != "valid" and any(module.padding)
            if max(module.kernel_size) == 1 < max(module.stride) and not (module.transposed or is_padded):
                module.forward = partial(_subsampled_first, module, module.forward)
            module.forward = partial(_in_fp32_if_thin, module, module.forward)


def _subsampled_first(module: Any, forward: Callable, volume: torch.Tensor, *more: Any, **named: Any) -> torch.Tensor:
    stride, module.stride = module.stride, (1,) * len(module.stride)
    try:
        every: Any = (..., *(slice(None, None, step) for step in stride))
        return forward(channels_last(volume[every]), *more, **named)
    finally:
        module.stride = stride


def _in_fp32_if_thin(module: Any, forward: Callable, volume: torch.Tensor, *more: Any, **named: Any) -> torch.Tensor:
    axes = zip(volume.shape[2:], module.kernel_size, module.dilation, strict=False)
    if torch.is_grad_enabled() and any(size <= (kernel - 1) * dilation for size, kernel, dilation in axes):
        with torch.autocast("cpu", enabled=False):
            return forward(volume.to(module.weight.dtype), *more, **named)
    return forward(volume, *more, **named)


class Ensemble(nn.ModuleList):
    """Several networks, whose predictions a task averages."""


@dataclass(frozen=True)
class DeviceNetwork:
    """A network on its device, and the inferer that feeds it."""

    network: nn.Module
    inferer: Any  # for an ensemble, perhaps a list with each member's
    precision: Precision

    @property
    def device(self) -> torch.device:
        return self.precision.device

    @property
    def members(self) -> list["DeviceNetwork"]:
        """Each of an ensemble's networks with its inferer; else only this one."""
        if not isinstance(self.network, Ensemble):
            return [self]
        inferers = self.inferer if isinstance(self.inferer, list) else [self.inferer] * len(self.network)
        return [DeviceNetwork(*member, self.precision) for member in zip(self.network, inferers, strict=True)]

    def __call__(self, inputs: torch.Tensor, *extras: Any) -> torch.Tensor:
        raise_if_stop_requested()  # a large scan takes longer than a scheduler waits
        with self.precision.autocast():
            return self.network(channels_last(inputs.to(self.device, non_blocking=True)), *extras)


def require_finite(output: torch.Tensor) -> torch.Tensor:
    """Returns a network's output, or refuses one that holds NaN or infinity."""
    if not output.sum().isfinite():
        raise UserError("the network's output is not finite. Try --amp false; if that fails too, its weights are bad.")
    return output
