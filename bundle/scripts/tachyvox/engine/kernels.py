"""Steers a network to quicker kernels: a CPU's best convolutions, and compiled work between a GPU's convolutions.

Results change only by rounding.
"""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

ONEDNN_ABOVE = 20480  # channels × x × y; up to it, torch gives a lone fp32 volume to a kernel that is 5 times slower

logger = logging.getLogger(__name__)

LEAST_VALUES = 2**23  # a smaller feature map is done sooner than a compiled function is called
MOST_SHAPES = 64


def speed_up_convolutions(network: nn.Module) -> None:
    """Steers a CPU's convolutions to quicker kernels, in place. Their weights and names stay as they are."""
    modules: list[Any] = list(network.modules())
    for module in modules:
        if quicker := _quicker_way(module, module is modules[-1]):
            module.forward = partial(quicker, module, module.forward)


def _quicker_way(module: nn.Module, is_last: bool) -> Callable | None:
    if _is_enlarging(module):
        return _head if is_last and module.bias is not None else _enlarged_in_halves
    is_plain = type(module) is nn.Conv3d and module.padding_mode == "zeros" and not isinstance(module.padding, str)
    return _convolved_in_halves if is_plain else None


def _is_enlarging(module: Any) -> bool:
    """Returns whether it is a transposed convolution that turns each voxel into a block of its own."""
    if type(module) not in (nn.ConvTranspose2d, nn.ConvTranspose3d) or module.kernel_size != module.stride:
        return False
    return not any((*module.padding, *module.output_padding)) and module.groups == max(module.dilation) == 1


def _is_slow(volume: Tensor) -> bool:
    is_fp32 = volume.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return volume.ndim == 5 and len(volume) == 1 and is_fp32 and math.prod(volume.shape[1:4]) <= ONEDNN_ABOVE


def _convolved_in_halves(module: Any, forward: Callable, volume: Tensor) -> Tensor:
    if not _is_slow(volume) or module.groups > 1 or max(module.kernel_size) == 1:
        return forward(volume)
    (padding, *others), step = module.padding, module.stride[0]
    reach = module.dilation[0] * (module.kernel_size[0] - 1) + 1
    rows = (volume.shape[2] + 2 * padding - reach) // step + 1
    if rows < 2:
        return forward(volume)
    offset = math.ceil(rows / 2) * step
    halves = _halves(volume, padding, offset, offset - step + reach)
    arguments = module.weight, module.bias, module.stride, (0, *others), module.dilation, module.groups
    return _joined(functional.conv3d(halves, *arguments), rows)


def _enlarged_in_halves(module: Any, forward: Callable, volume: Tensor, *more: Any, **named: Any) -> Tensor:
    if more or named or not _is_slow(volume):
        return forward(volume, *more, **named)
    half = math.ceil(volume.shape[2] / 2)
    return _joined(forward(_halves(volume, 0, half, half)), volume.shape[2] * module.stride[0])


def _halves(volume: Tensor, padding: int, offset: int, rows: int) -> Tensor:
    """Returns a batch of two pieces of so many `rows` from the padded volume, the second starting at `offset`."""
    padded = functional.pad(volume, (0, 0, 0, 0, padding, offset + rows - volume.shape[2] - padding))
    return torch.cat([padded[:, :, :rows], padded[:, :, offset:]])


def _joined(halves: Tensor, rows: int) -> Tensor:
    return halves.movedim(1, -1).flatten(0, 1)[None, :rows].movedim(-1, 1)


def _head(module: Any, forward: Callable, features: Tensor, *more: Any, **named: Any) -> Tensor:
    """Runs the last layer with each class contiguous, as softmax wants it. oneDNN is slow with so few channels."""
    if more or named or features.ndim != module.weight.ndim:
        return forward(features, *more, **named)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else features.dtype
    (samples, _, *shape), block = features.shape, module.stride
    rows, bias = features.movedim(1, -1).flatten(1, -2), module.bias.repeat_interleave(math.prod(block))
    blocks = _Product.apply(*(one.to(dtype) for one in (rows, module.weight.flatten(1), bias)))
    order = [place for axis in range(len(shape)) for place in (2 + len(shape) + axis, 2 + axis)]
    interleaved = blocks.view(samples, -1, *block, *shape).permute(0, 1, *order)
    return interleaved.reshape(samples, -1, *(size * factor for size, factor in zip(shape, block, strict=True)))


class _Product(torch.autograd.Function):
    """`(rows @ weight + bias).mT`, contiguous. Autograd would give the rows' gradient transposed, which is slow."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return torch.baddbmm(bias[:, None], weight.T.expand(len(rows), -1, -1), rows.mT)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        (rows, weight), (gradient,) = ctx.saved_tensors, gradients
        for_rows = torch.bmm(gradient.mT, weight.T.expand(len(rows), -1, -1))  # `@` would copy the gradient first
        return for_rows, (gradient @ rows).sum(0).T, gradient.sum((0, 2))


def fuse(*networks: nn.Module) -> None:
    """Compiles each module's method `fusable(features, ...)` in place: the norms, sums and activations, and the loss.

    Unfused, each of those reads and writes a whole feature map. Convolutions stay with cuDNN, so the graphs are small.
    A shape is compiled when training first meets it; validation stays as it is.
    """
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
                cause = str(error).partition("\n\n")[0].replace("\n", " ")[:300]
                logger.warning("torch.compile failed, so training is slower: %s", cause)
        return plain(features, *others)
