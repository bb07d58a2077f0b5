"""Gives a process its device, and joins it to the others that torchrun started."""

import logging
import os
import platform
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from tachyvox.distributed.group import Group
from tachyvox.distributed.lifeline import Failure, Lifeline
from tachyvox.errors import BAD_INPUT_STATUS, UserError

logger = logging.getLogger(__name__)

# Preparation and validation take as long as they take. The lifeline, not a time-out, finds a dead process.
PATIENCE = timedelta(days=14)
STARTUP_PATIENCE = timedelta(minutes=15)


def own_rank() -> int:
    return int(os.environ.get("RANK", 0))


def join(gpu_ids: Sequence[int] | None = None, device: str | None = None) -> Group:
    rank, size = own_rank(), int(os.environ.get("WORLD_SIZE", 1))
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def take_device() -> torch.device:
        own = choose_device(gpu_ids, device, local_rank, local_size)
        if own.type == "cuda":
            torch.cuda.set_device(own)  # before anything else, or GPU 0 gets a context
        return own

    group = Group(take_device()) if size == 1 else _connect(take_device, rank, size, local_size)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), group.cores))
    return group


def choose_device(gpu_ids: Sequence[int] | None, device: str | None, local_rank: int, local_size: int) -> torch.device:
    """Creates no CUDA context. Ids count within CUDA_VISIBLE_DEVICES, as torch's do."""
    kind, _, index = (device or "").partition(":")
    if kind not in ("", "cpu", "cuda") or (index and not index.isdigit()):
        raise UserError(f"device must be cpu, cuda or cuda:N, not '{device}'.")
    if gpu_ids and (kind == "cpu" or index):
        raise UserError(f"gpu_ids contradicts the device '{device}'; give only one of them.")
    visible = torch.cuda.device_count()
    if kind == "cpu" or not (kind or gpu_ids or visible):
        return torch.device("cpu")
    allowed = [int(index)] if index else list(gpu_ids or range(max(visible, 1)))
    require_gpus(allowed, visible)
    if local_size > len(allowed):
        raise UserError(
            f"{local_size} processes on this machine would share {len(allowed)} GPU(s). "
            "Start one process per GPU, or add --device cpu."
        )
    if gpu_ids and local_size < len(allowed) and local_rank == 0:
        logger.warning(
            "gpu_ids names %d GPUs, but %d process(es) started, and each takes one. "
            "The tachyvox command starts one per GPU.",
            len(allowed),
            local_size,
        )
    return torch.device("cuda", allowed[local_rank])


def require_gpus(gpu_ids: Sequence[int], visible: int) -> None:
    if len(set(gpu_ids)) < len(gpu_ids):
        raise UserError(f"gpu_ids names a GPU twice: {list(gpu_ids)}.")
    missing = [gpu for gpu in gpu_ids if gpu >= visible]
    if missing:
        present = f"the valid ids are 0 to {visible - 1}" if visible else "torch sees no GPU here"
        limit = os.environ.get("CUDA_VISIBLE_DEVICES")
        within = "" if limit is None else f" (ids count within CUDA_VISIBLE_DEVICES={limit})"
        raise UserError(f"gpu_ids: there is no GPU {missing[0]}; {present}{within}.")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{device} ({card.name}, {card.total_memory / 2**30:.0f} GB, UUID {card.uuid}) on {platform.node()}"
    return f"cpu ({torch.get_num_threads()} thread(s)) on {platform.node()}"


def _connect(take_device: Callable[[], torch.device], rank: int, size: int, local_size: int) -> Group:
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=STARTUP_PATIENCE))
    # torchrun keeps its store when it restarts the processes.
    attempt = f"tachyvox/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    lifeline = Lifeline(attempt, rank, size, one_machine=size == local_size)
    try:
        device = take_device()
    except UserError as error:  # the other machines may have their GPUs, and must not wait
        lifeline.fail(Failure(BAD_INPUT_STATUS, str(error)))
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=dist.PrefixStore(f"{attempt}/group", store),
        rank=rank,
        world_size=size,
        timeout=PATIENCE,
        device_id=device if on_gpu else None,
    )
    host_channel = dist.new_group(backend="gloo", timeout=PATIENCE)
    return Group(device, rank, size, local_size, host_channel, lifeline)
