"""Counts the memory that a training step needs on a GPU, from shapes alone: nothing is computed, timed or allocated."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tachyvox.engine.parallel import blocks, recompute_block
from tachyvox.system.logs import log_levels

WEIGHT_COPIES = 5  # the weights, AdamW's two moments, the gradients under exchange, and the best weights so far
WIDENED = (functional.group_norm, functional.layer_norm, functional.softmax, functional.interpolate, Tensor.softmax)


@dataclass(frozen=True)
class Step:
    """The parts of a training step, for `peak_bytes` to count."""

    network: nn.Module  # counting spoils it
    loss: Callable
    blank_batch: Callable[[], Sequence[Any]]  # makes what a task's `prepare_batch` gives


def peak_bytes(step: Step, half_precision: bool, recompute: bool) -> int | None:
    """Returns the most bytes that tensors hold at once; None for a network whose work depends on its values.

    cuDNN's workspace and the allocator's gaps come on top. A compiled step needs less.
    """
    weights = list(step.network.parameters())
    for block in blocks(step.network) if recompute else ():
        block.forward = partial(_widening, block.forward)  # the backward pass, which repeats it, is outside the mode
        recompute_block(block)
    try:
        quiet = log_levels({"torch._subclasses": "CRITICAL"})
        with quiet, FakeTensorMode(allow_non_fake_inputs=True), _Tally() as tally:
            inputs, target, *extras = step.blank_batch()
            with torch.autocast("cpu", torch.bfloat16, enabled=half_precision):
                prediction = _widening(step.network.train(), inputs, *extras)
                loss = step.loss(prediction, target).mean()
            torch.autograd.grad(loss, [one for one in weights if one.requires_grad], allow_unused=True)
    except Exception:  # a user's network may raise anything; the task's own check reports a real fault
        return None
    return tally.peak + WEIGHT_COPIES * sum(one.nbytes for one in weights)


def _widening(forward: Callable, *inputs: Any, **named: Any) -> Any:
    with _CudaAutocast():
        return forward(*inputs, **named)


class _CudaAutocast(TorchFunctionMode):
    """Fake tensors take a CPU's autocast. CUDA's also runs these few functions in fp32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Mapping | None = None) -> Any:
        if func in WIDENED and args and torch.is_autocast_enabled("cpu"):
            args = (args[0].float(), *args[1:])
        return func(*args, **(kwargs or {}))


class _Tally(TorchDispatchMode):
    """Adds up the storages that operations create, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._held = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Mapping | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not any(one.alias_info for one in func._schema.returns):  # neither a view nor a change in place
            for storage in (one.untyped_storage() for one in tree_leaves(result) if isinstance(one, Tensor)):
                if not hasattr(storage, "tallied"):
                    storage.tallied = weakref.finalize(storage, self._add, -storage.nbytes())  # type: ignore[attr-defined]
                    self._add(storage.nbytes())
        return result

    def _add(self, nbytes: int) -> None:
        self._held += nbytes
        self.peak = max(self.peak, self._held)
