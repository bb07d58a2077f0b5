"""Compiles the work between a network's convolutions, and the loss, into few GPU kernels.

Unfused, each norm, sum and activation reads and writes a whole feature map. A module offers such work as a method
`fusable(features, ...)`. Convolutions stay with cuDNN, so the graphs are small, and layers of one shape share one.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

logger = logging.getLogger(__name__)

LEAST_VALUES = 2**23  # a smaller feature map is done sooner than a compiled function is called
MOST_SHAPES = 64


def fuse(*networks: nn.Module) -> None:
    """Changes the modules in place. Each shape is compiled when training first meets it; validation stays as it is."""
    compiler = _Compiler()
    for module in (module for network in networks for module in network.modules() if hasattr(module, "fusable")):
        module.fusable = partial(compiler.run, module.fusable, torch.compile(module.fusable, dynamic=False))  # type: ignore[arg-type, assignment]


class _Compiler:
    def __init__(self) -> None:
        torch._dynamo.config.recompile_limit = max(MOST_SHAPES, torch._dynamo.config.recompile_limit)
        self._works = True

    def run(self, plain: Callable, compiled: Callable, features: torch.Tensor, *others: Any) -> torch.Tensor:
        if self._works and torch.is_grad_enabled() and features.numel() >= LEAST_VALUES:
            try:
                return compiled(features, *others)
            except torch._dynamo.exc.TorchDynamoException as error:  # such as no C compiler; nothing has run yet
                self._works = False
                logger.warning(
                    "torch.compile failed, so training is slower: %s",
                    str(error).partition("\n\n")[0].replace("\n", " ")[:300],
                )
        return plain(features, *others)
