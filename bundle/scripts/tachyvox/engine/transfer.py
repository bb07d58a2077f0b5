"""Brings a batch to the device. On a GPU the copy runs on a stream of its own, beside the step before."""

from typing import Any

import torch


class Transfer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._stream is None:
            return batch
        tensors = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
        with torch.cuda.stream(self._stream):
            moved = {name: tensor.to(self._device, non_blocking=True) for name, tensor in tensors.items()}
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._stream)
        for tensor in moved.values():
            tensor.record_stream(computing)  # or the next copy could reuse its memory while the step reads it
        return {**batch, **moved}
