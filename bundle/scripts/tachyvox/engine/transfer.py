"""Brings a batch to the device. On a GPU the copy runs on a stream of its own, beside the step before."""

from typing import Any

import torch


class Transfer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._stream is None:
            return {**batch, **self._moved(batch)}
        with torch.cuda.stream(self._stream):
            moved = self._moved(batch)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._stream)
        for tensor in moved.values():
            tensor.record_stream(computing)  # or the next copy could reuse its memory while the step reads it
        return {**batch, **moved}

    def _moved(self, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {name: one.to(self._device, non_blocking=True) for name, one in batch.items() if torch.is_tensor(one)}
