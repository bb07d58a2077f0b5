"""Spreads a network that knows nothing of it over the processes, and gives its state back as plain tensors."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DeviceMesh, DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tachyvox.distributed import Group
from tachyvox.engine.kernels import speed_up_convolutions
from tachyvox.engine.precision import guard_convolutions, to_channels_last
from tachyvox.networks.sync_norm import synchronize_norms

logger = logging.getLogger(__name__)

SHARDED_UNIT_SHARE = 1 / 8


class ParallelNetwork(nn.Module):
    """Wraps a network for training: as it is in one process, else copied by DDP or sharded by FSDP2."""

    def __init__(self, network: nn.Module, group: Group, parallel: str = "data", recompute: bool = False) -> None:
        super().__init__()
        self._group = group
        self._is_sharded = parallel == "model" and not group.is_alone
        self.saves_memory = self._is_sharded or recompute
        # In lists, so that they are no submodules.
        self._spare = [_hollowed(copy.deepcopy(network)).to(group.device)] if self._is_sharded else []
        self._inner = [network]
        self._norms = [] if group.is_alone else synchronize_norms(network, group.adder())
        dropouts = (module for module in network.modules() if isinstance(module, nn.modules.dropout._DropoutNd))
        if group.is_rank_zero and not group.is_alone and any(module.p > 0 for module in dropouts):
            logger.warning("This network uses dropout, so its weights depend on the number of processes.")
        if group.is_rank_zero and parallel == "model" and group.is_alone:
            logger.warning("parallel: model has nothing to shard over in one process.")
        if group.device.type == "cpu":
            speed_up_convolutions(network)
            guard_convolutions(network)
        if recompute:
            for block in blocks(network):
                recompute_block(block)
        self.module = self._shard(network) if self._is_sharded else self._replicate(network)

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)

    @contextmanager
    def one_pass(self, is_last: bool, counted: bool) -> Iterator[None]:
        """Wraps one micro-batch. DDP exchanges gradients only in a step's last; FSDP2 in each, to save memory."""
        for norm in self._norms:
            norm.counted = counted
        waits = isinstance(self.module, DistributedDataParallel) and not is_last
        with self.module.no_sync() if waits else nullcontext():  # type: ignore[operator]
            yield

    def plain_state(self) -> dict[str, torch.Tensor]:
        """Returns the state_dict on the host. Every process must call this; only rank zero gets the values."""
        return {name: for_rank_zero(tensor, self._group) for name, tensor in self._inner[0].state_dict().items()}

    def copy_of_state(self) -> dict[str, torch.Tensor]:
        """Returns a whole copy on rank zero, on the device if it can stay there. All must call this."""
        if self._is_sharded:
            return self.plain_state()
        state = self._inner[0].state_dict() if self._group.is_rank_zero else {}
        return {name: tensor.clone() for name, tensor in state.items()}

    def load_plain_state(self, state: dict[str, torch.Tensor]) -> None:
        """Loads a whole state_dict, of which each process keeps its own shards."""
        current = self._inner[0].state_dict()
        self._inner[0].load_state_dict({name: laid_out_like(current[name], state[name]) for name in current})

    @contextmanager
    def unwrapped(self) -> Iterator[nn.Module]:
        """Yields the network as a module that exchanges nothing, which each process may run as often as it likes."""
        if not self._is_sharded:
            yield self._inner[0]
            return
        spare, sharded = self._spare[0], self._inner[0]
        tensors = dict(chain(sharded.named_parameters(), sharded.named_buffers()))
        for name, tensor in chain(spare.named_parameters(), spare.named_buffers()):
            tensor.data = whole(tensors[name])
        try:
            yield to_channels_last(spare)
        finally:
            _hollowed(spare)

    def _replicate(self, network: nn.Module) -> nn.Module:
        to_channels_last(network.to(self._group.device))
        if self._group.is_alone:
            return network
        for parameter in network.parameters():
            if parameter.requires_grad and 1 in parameter.shape:
                parameter.register_hook(partial(_with_strides, parameter.stride()))
        # The norms keep their buffers equal. Only a network of the user's can leave parameters unused.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers`")  # older releases of torch lack its new name
            replica = DistributedDataParallel(
                network,
                process_group=self._group.channel,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=not _is_ours(network),
            )
        if self._group.device.type == "cpu" and self._group.shared_memory is not None:
            replica.register_comm_hook((self._group.adder(), self._group.size), _averaged)
        return replica

    def _shard(self, network: nn.Module) -> nn.Module:
        from torch.distributed.fsdp import fully_shard

        mesh = DeviceMesh.from_group(self._group.channel, self._group.device.type)
        for parameter in network.parameters():
            parameter.data = parameter.data.contiguous()  # FSDP2 refuses channels-last weights
        # Another's module may read a child's weights without calling it, and FSDP2 gathers them only for a call.
        for module in (*blocks(network, SHARDED_UNIT_SHARE if _is_ours(network) else None), network):
            fully_shard(module, mesh=mesh)
        return network


def for_rank_zero(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """Returns a copy on the host, gathered from all processes if it is sharded. Only rank zero gets values."""
    gathered = whole(tensor)
    return gathered.to("cpu", copy=not isinstance(tensor, DTensor)) if group.is_rank_zero else torch.empty(0)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Gathers a sharded tensor in every process, all of which must call this."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _averaged(state: tuple[Callable, int], bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages DDP's bucket of gradients at once: a CPU has no spare core on which that could overlap the step."""
    add_up, processes = state
    add_up(gradients := bucket.buffer().div_(processes))
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    done.set_result(gradients)
    return done


def _with_strides(strides: tuple[int, ...], gradient: torch.Tensor) -> torch.Tensor:
    """Gives a gradient its weight's strides along axes of length 1. Any would do there, but DDP compares them all."""
    own = zip(gradient.shape, gradient.stride(), strides, strict=True)
    return gradient.as_strided(gradient.shape, [wanted if size == 1 else stride for size, stride, wanted in own])


def _hollowed(network: nn.Module) -> nn.Module:
    """Returns the same layers, holding no memory."""
    for tensor in chain(network.parameters(), network.buffers()):
        tensor.data = tensor.new_empty(0)
    return network


def laid_out_like(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor` with the strides and shards of `model`, since fused optimizers walk the two together."""
    if isinstance(model, DTensor):
        tensor = tensor.to(model.device).contiguous()
        return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
    return torch.empty_like(model).copy_(tensor)


def blocks(network: nn.Module, most_share: float | None = None) -> list[nn.Module]:
    """Returns the units of recomputation: members of lists, and other parts with under half of the weights.

    With `most_share`, those of sharding, which are split down to that share: a process holds a unit whole,
    several times over, while it computes with it.
    """
    limit = _weights(network) * (most_share or 1 / 2)

    def below(module: nn.Module) -> Iterator[nn.Module]:
        for child in filter(_weights, module.children()):
            is_member = isinstance(module, nn.ModuleList) and most_share is None
            is_unit = is_member or _weights(child) <= limit or not list(child.children()) or hasattr(child, "fusable")
            if is_unit and not isinstance(child, nn.ModuleList | nn.ModuleDict):
                yield child
            else:
                yield from below(child)

    return list(dict.fromkeys(below(network)))


def _is_ours(network: nn.Module) -> bool:
    return type(network).__module__.startswith("tachyvox.")


def _weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def recompute_block(block: nn.Module) -> None:
    """Makes a block keep only its inputs, and compute the rest again in the backward pass."""
    # Replacing `forward` keeps the names in the state_dict, which a wrapper would change.
    block.forward = partial(
        checkpoint, block.forward, use_reentrant=False, context_fn=lambda: (nullcontext(), _buffers_kept(block))
    )


@contextmanager
def _buffers_kept(block: nn.Module) -> Iterator[None]:
    """Shields the buffers during the block: a recomputed pass must not count in batch norm's running statistics."""
    owners = [(module, dict(module.named_buffers(recurse=False))) for module in block.modules()]
    for module, buffers in owners:
        module._buffers.update({name: buffer.clone() for name, buffer in buffers.items()})
    try:
        yield
    finally:
        for module, buffers in owners:
            module._buffers.update(buffers)
