"""Runs a network at the precision, and in the memory layout, that its device is best at."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import nn

NATIVE_BF16_FLAGS = ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16")
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Precision:
    device: torch.device
    dtype: torch.dtype

    @staticmethod
    def of(device: torch.device, amp: bool) -> "Precision":
        return Precision(device, _fastest_dtype(device) if amp else torch.float32)

    def autocast(self) -> AbstractContextManager:
        if self.dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype)

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

    def __str__(self) -> str:
        return {torch.bfloat16: "bf16", torch.float16: "fp16 with loss scaling"}.get(self.dtype, "fp32")


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim not in CHANNELS_LAST or not tensor.is_floating_point():
        return tensor
    return tensor.to(memory_format=CHANNELS_LAST[tensor.ndim])


def to_channels_last(network: nn.Module) -> nn.Module:
    """Except for the parts that say `channels_first = True`."""
    # A pointwise kernel is the same in both layouts, and DDP warns of its strides.
    if isinstance(network, nn.modules.conv._ConvNd) and max(network.kernel_size) > 1:
        network.weight.data = channels_last(network.weight.data)
    for child in () if getattr(network, "channels_first", False) else network.children():
        to_channels_last(child)
    return network


def _fastest_dtype(device: torch.device) -> torch.dtype:
    """Emulated half precision is slower than fp32, so only native support counts."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    capabilities: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()  # older torch cannot tell
    return torch.bfloat16 if any(capabilities.get(flag) for flag in NATIVE_BF16_FLAGS) else torch.float32
