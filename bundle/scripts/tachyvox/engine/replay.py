"""Replays a forward and backward pass as a CUDA graph: a small pass is over sooner than Python can launch it."""

from collections.abc import Callable

import torch

EAGER_PASSES = 3  # in which cuDNN chooses its kernels, as it cannot while recording
MOST_VALUES = 2**22  # a larger batch keeps the GPU busy anyway
MOST_MEMORY_SHARE = 0.3  # a graph holds its memory through validation

Pass = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Replay:
    """The pass must not wait for the device, and its inputs must keep their shape. It overwrites the gradients."""

    def __init__(self, run: Pass) -> None:
        self._run, self._passes = run, 0
        self._graph: torch.cuda.CUDAGraph | None = None

    @property
    def holds_gradients(self) -> bool:
        """If so they lie in the graph's memory, and must not be cleared."""
        return self._graph is not None

    def __call__(self, inputs: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        self._passes += 1
        if self._passes == EAGER_PASSES + 1 and _is_small(inputs):
            self._inputs, self._target, self._graph = inputs.clone(), target.clone(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):  # the loader pins memory meanwhile
                self._loss = self._run(self._inputs, self._target)
        if self._graph is None:
            return self._run(inputs, target)
        self._inputs.copy_(inputs)
        self._target.copy_(target)
        self._graph.replay()
        return self._loss


def _is_small(inputs: torch.Tensor) -> bool:
    room = MOST_MEMORY_SHARE * torch.cuda.get_device_properties(inputs.device).total_memory
    return inputs.numel() <= MOST_VALUES and torch.cuda.max_memory_allocated(inputs.device) <= room
