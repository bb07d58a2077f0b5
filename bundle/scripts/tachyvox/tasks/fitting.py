"""Fits training into a GPU's memory: by a smaller patch where the plan may choose it, else by recomputing."""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial

import torch

from tachyvox.distributed.devices import Hardware
from tachyvox.engine.memory import Step, peak_bytes
from tachyvox.plan import Plan
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.system.logs import log_levels, package_logger
from tachyvox.tasks.base import Task

logger = logging.getLogger(__name__)

USABLE_SHARE = 0.8  # the rest is for CUDA itself, cuDNN's workspace and the allocator's gaps
LEAST_PATCH_SHARE = 1 / 32  # of the usual voxels; if even that is too much, the patch is not the cause


@dataclass(frozen=True)
class MemoryUse:
    """What a training step needs of a GPU, and whether it recomputes its activations."""

    recompute: bool
    peak_bytes: int | None = None  # None on a CPU, and where it cannot be counted


def fitted_plan(kind: type[Task], given: PlannerInput, hardware: Hardware) -> Plan:
    """Returns the task's plan, with a smaller patch or batch if a step would not fit the GPU.

    The step that is counted is one device's with the plan's own batch, so neither the number of processes nor
    `batch_size` changes the patch. A patch that was asked for, or learnt by a model, counts as recomputed.
    """
    if hardware.memory_bytes is None:
        return kind.make_plan(given)
    alone = replace(given, processes=1, settings=replace(given.settings, batch_size=None))
    recompute = given.base is not None or given.settings.patch_size is not None
    share, counted, excess = 1.0, None, 0.0
    with log_levels({package_logger.name: logging.ERROR}):
        while share >= LEAST_PATCH_SHARE:
            plan = kind.make_plan(replace(alone, patch_share=share))
            if plan != counted:
                peak = _count(kind(plan), given, plan.training.batch_size, hardware, recompute)
                counted, excess = plan, (peak or 0) / usable_bytes(hardware)
            if excess <= 1:
                break
            share /= min(max(excess, 1.1), 2)
    return kind.make_plan(replace(given, patch_share=share if excess <= 1 else 1.0))


def plan_memory(task: Task, given: PlannerInput, hardware: Hardware) -> MemoryUse:
    """Counts a step as this run takes it, and turns on `recompute` if that is unset and the step needs it."""
    recompute = bool(given.settings.recompute)
    if hardware.memory_bytes is None:
        return MemoryUse(recompute)
    samples = math.ceil(task.plan.training.batch_size / given.processes / given.settings.accumulation)
    peak, usable = _count(task, given, samples, hardware, recompute), usable_bytes(hardware)
    if peak is None:
        logger.info("This network's memory cannot be counted from shapes, so the plan may not fit the GPU.")
        return MemoryUse(recompute)
    if peak > usable and given.settings.recompute is None:
        recompute, peak = True, _count(task, given, samples, hardware, True) or peak
    how = ", with its activations recomputed to save memory" if recompute else ""
    need = f"A step needs up to {peak / 2**30:.1f} GB of the GPU's {hardware.memory_bytes / 2**30:.0f}{how}."
    if peak > usable:
        logger.warning("%s If it runs out, try --accumulation 2, a smaller patch_size or --parallel model.", need)
    else:
        logger.info("%s", need)
    return MemoryUse(recompute, peak)


def usable_bytes(hardware: Hardware) -> float:
    """Returns what a plan may fill. It goes by whole gigabytes, since drivers keep differing amounts back."""
    return USABLE_SHARE * 2**30 * max(1, (hardware.memory_bytes or 0) // 2**30)


def _count(task: Task, given: PlannerInput, samples: int, hardware: Hardware, recompute: bool) -> int | None:
    blank = partial(task.blank_batch, samples if task.samples_stack else 1, list(given.train.values()))
    if type(task).blank_batch is Task.blank_batch:
        return None
    half_precision = given.settings.amp and hardware.fastest_dtype != torch.float32
    return peak_bytes(Step(task.network(), task.loss(), blank), half_precision, recompute)
