"""Gives a process its device, and joins it to the others that torchrun started."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from tachyvox.distributed.devices import Hardware, choose_device, take
from tachyvox.distributed.group import Group
from tachyvox.distributed.lifeline import Failure, Lifeline
from tachyvox.errors import BAD_INPUT_STATUS, UserError

# Preprocessing and validation take as long as they take. The lifeline, not a time-out, finds a dead process.
PATIENCE = timedelta(days=14)
STARTUP_PATIENCE = timedelta(minutes=15)


def own_rank() -> int:
    """Returns this process's number, as torchrun set it; 0 without torchrun."""
    return int(os.environ.get("RANK", 0))


def join(gpu_ids: Sequence[int] | None = None, device: str | None = None, runs_network: bool = True) -> Group:
    """Returns this process's group. Work that runs no network takes a GPU only if one is named."""
    rank, size = own_rank(), int(os.environ.get("WORLD_SIZE", 1))
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    require_platform_for(size)
    device = device if device or gpu_ids or runs_network else "cpu"

    def take_device() -> torch.device:
        return take(choose_device(gpu_ids, device, local_rank, local_size))

    group = Group(take_device()) if size == 1 else connect(take_device, rank, size, local_size)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), group.cores))
    return group


def require_platform_for(processes: int) -> None:
    """Refuses more than one process on Windows."""
    if processes > 1 and sys.platform == "win32":
        raise UserError(
            "Several processes cannot work together on Windows, where torch has no NCCL. Use one process, or run "
            "tachyvox in WSL 2 (wsl --install), which reaches the same GPUs."
        )


def connect(take_device: Callable[[], torch.device], rank: int, size: int, local_size: int) -> Group:
    """Joins the processes through gloo alone. NCCL starts only when training uses the group's `channel`."""
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=STARTUP_PATIENCE))
    # torchrun keeps its store when it restarts the processes.
    attempt = f"tachyvox/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    lifeline = Lifeline(attempt, rank, size, one_machine=size == local_size)
    try:
        device, own_store = take_device(), dist.PrefixStore(f"{attempt}/group", store)
        dist.init_process_group("gloo", store=own_store, rank=rank, world_size=size, timeout=PATIENCE)
        group = Group(device, rank, size, local_size, lifeline)
        return replace(group, common_hardware=Hardware.common_to(group.gather(Hardware.of(device))))
    except UserError as error:  # the other machines may have their GPUs, and must not wait
        lifeline.fail(Failure(BAD_INPUT_STATUS, str(error)))
