"""Chooses a process's device, refuses one that cannot work, and says what it is capable of."""

import logging
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tachyvox.errors import UserError, counted
from tachyvox.torch_build import nvidia_cards, remedy

logger = logging.getLogger(__name__)

NATIVE_BF16_FLAGS = ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16")
PRECISIONS = (torch.float32, torch.float16, torch.bfloat16)  # a GPU that has one natively has those before it


@dataclass(frozen=True)
class Hardware:
    """The fastest number type and the memory of a device, or the least of these in a group."""

    fastest_dtype: torch.dtype
    memory_bytes: int | None  # None for a CPU

    @staticmethod
    def of(device: torch.device) -> "Hardware":
        """Returns what one device can do."""
        memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
        return Hardware(fastest_dtype(device), memory)

    @staticmethod
    def common_to(devices: Sequence["Hardware"]) -> "Hardware":
        """Returns the least precision and memory. Scaled fp16 gradients must never be averaged with unscaled ones."""
        memories = [one.memory_bytes for one in devices if one.memory_bytes is not None]
        if 0 < len(memories) < len(devices):
            raise UserError("Some processes have a GPU and others have none. Give each one, or add --device cpu.")
        dtype = min((one.fastest_dtype for one in devices), key=PRECISIONS.index)
        return Hardware(dtype, min(memories, default=None))


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Returns the quickest type for mixed precision. Emulated half precision is slower than fp32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    capabilities: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()  # older torch cannot tell
    is_native = any(capabilities.get(flag) for flag in NATIVE_BF16_FLAGS)
    # Apple's processors have the instructions, but only oneDNN's convolutions use them, and macOS builds lack it.
    has_kernels = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if is_native and has_kernels else torch.float32


def choose_device(gpu_ids: Sequence[int] | None, device: str | None, local_rank: int, local_size: int) -> torch.device:
    """Returns this process's device, and creates no CUDA context. Ids count within CUDA_VISIBLE_DEVICES."""
    kind, _, index = (device or "").partition(":")
    if kind not in ("", "cpu", "cuda") or (index and not index.isdigit()):
        raise UserError(f"device must be cpu, cuda or cuda:N, not '{device}'.")
    if gpu_ids and (kind == "cpu" or index):
        raise UserError(f"gpu_ids contradicts the device '{device}'; give only one of them.")
    if kind == "cpu":
        return torch.device("cpu")
    visible = count_gpus()
    if not (kind or gpu_ids or visible):
        return torch.device("cpu")
    allowed = [int(index)] if index else list(gpu_ids or range(max(visible, 1)))
    require_gpus(allowed, visible)
    if local_size > len(allowed):
        raise UserError(
            f"{local_size} processes on this machine would share {counted(len(allowed), 'GPU')}. "
            "Start one process per GPU, or add --device cpu."
        )
    if gpu_ids and local_size < len(allowed) and local_rank == 0:
        logger.warning(
            "gpu_ids names %d GPUs, but the number of processes is %d, and each takes one. "
            "The tachyvox command starts one per GPU.",
            len(allowed),
            local_size,
        )
    return torch.device("cuda", allowed[local_rank])


def count_gpus() -> int:
    """Returns how many GPUs torch sees. Refuses if it sees none although this job has some."""
    if visible := torch.cuda.device_count():
        return visible
    first_allowed = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not (first_allowed.isdigit() or first_allowed.startswith(("GPU-", "MIG-"))):  # such as "" or -1: all are hidden
        return 0
    cards, granted = nvidia_cards(), os.environ.get("SLURM_GPUS_ON_NODE", "0")
    if not cards and granted == "0":
        return 0
    present = f"{counted(len(cards), 'GPU')} ({cards[0].name})" if cards else f"{counted(granted, 'GPU')} from SLURM"
    cause = "is a CPU build" if torch.version.cuda is None else f"finds none{_within_visible()}"
    raise UserError(
        f"This machine has {present}, but torch {torch.__version__} {cause}. Add --device cpu to leave them idle.\n"
        f"  {remedy(cards)}"
    )


def require_gpus(gpu_ids: Sequence[int], visible: int) -> None:
    """Refuses ids that repeat, or that none of the `visible` GPUs has."""
    if len(set(gpu_ids)) < len(gpu_ids):
        raise UserError(f"gpu_ids names a GPU twice: {list(gpu_ids)}.")
    missing = [gpu for gpu in gpu_ids if gpu >= visible]
    if missing:
        present = f"the valid ids are 0 to {visible - 1}" if visible else "torch sees no GPU here"
        raise UserError(f"gpu_ids: there is no GPU {missing[0]}; {present}{_within_visible()}.")


def take(device: torch.device) -> torch.device:
    """Makes a GPU this process's current one, and refuses it if it cannot run a small convolution."""
    if device.type != "cuda":
        return device
    try:
        torch.cuda.set_device(device)  # before anything else, or GPU 0 gets a context
        ones = torch.ones(1, 1, 3, 3, device=device)
        torch.nn.functional.conv2d(ones, ones).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0][:300]
        is_taken = "out of memory" in cause or "busy or unavailable" in cause
        advice = "Another program holds it: choose a free one with --gpu_ids." if is_taken else remedy(nvidia_cards())
        raise UserError(
            f"The GPU {device} cannot run torch {torch.__version__}: {cause}\n  {advice}\n  Or add --device cpu."
        ) from error
    return device


def describe_device(device: torch.device) -> str:
    """Returns the device's name, its memory or threads, and its machine, for the log."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{device} ({card.name}, {card.total_memory / 2**30:.0f} GB, UUID {card.uuid}) on {platform.node()}"
    return f"cpu ({counted(torch.get_num_threads(), 'thread')}) on {platform.node()}"


def _within_visible() -> str:
    limit = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if limit is None else f" (ids count within CUDA_VISIBLE_DEVICES={limit})"
