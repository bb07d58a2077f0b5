"""Finds the cores, memory and disk that this job may really use, which containers and schedulers may limit."""

import ctypes
import math
import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

SHARED_MEMORY = Path("/dev/shm")  # a container's default is 64 MB
CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
SCRATCH_VARIABLES = ("SLURM_TMPDIR", "LOCAL_SCRATCH", "PBS_JOBFS")
JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
GB = 10**9
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # of glibc's malloc.h


def usable_cores() -> int:
    """Returns how many cores this process may use, by its affinity, SLURM and its control groups."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += _from_environment("SLURM_CPUS_ON_NODE")
    for folder in _cgroups("cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us")  # of cgroups v1
        quota = _numbers(folder / "cpu.max") or [number for name in names for number in _numbers(folder / name)]
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return max(1, min(limits))


def available_memory_bytes() -> int:
    """Returns the memory that is available, within the limits of SLURM and the control groups."""
    limits = [psutil.virtual_memory().available]
    limits += [megabytes * 2**20 for megabytes in _from_environment("SLURM_MEM_PER_NODE")]
    limits += [megabytes * 2**20 * usable_cores() for megabytes in _from_environment("SLURM_MEM_PER_CPU")]
    for folder in _cgroups("memory"):
        for limit in _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes"):
            limits.append(limit - _unreclaimable_bytes(folder))
    return max(0, min(limits))


def keep_freed_memory(keep: bool) -> None:
    """Tells glibc whether to keep freed tensors for the next step, or to hand them back to the system.

    Kept memory costs no page faults, but its gaps can double the process's size.
    """
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(M_TRIM_THRESHOLD, 2**28 if keep else 2**22)
        library.mallopt(M_MMAP_THRESHOLD, 2**25 if keep else 2**20)


def free_disk_bytes(folder: Path) -> int:
    """Returns the free space on the folder's disk."""
    return shutil.disk_usage(folder).free


def is_in_memory(folder: Path) -> bool:
    """Returns whether files in this folder take RAM, as they do in /dev/shm and on many clusters' /tmp."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(mounts, key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")


def default_cache_dir() -> Path:
    """Returns a cache folder in the job's scratch space, or else the user's own."""
    in_job = any(name in os.environ for name in JOB_VARIABLES)
    for name in (*SCRATCH_VARIABLES, *(["TMPDIR"] if in_job else [])):
        if os.environ.get(name) and Path(os.environ[name]).is_dir():
            return Path(os.environ[name], f"tachyvox-{Path.home().name}")
    return user_cache_dir()


def user_cache_dir() -> Path:
    """Returns tachyvox's folder in XDG_CACHE_HOME, or in ~/.cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tachyvox")


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields this process's control groups and their parents, in version 1 and 2. A limit on any of them binds."""
    for line in _text(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / folder for folder in (own, *own.parents))


def _unreclaimable_bytes(cgroup: Path) -> int:
    counts = dict(line.split() for line in _text(cgroup / "memory.stat").splitlines())
    return sum(int(counts.get(name, 0)) for name in ("anon", "total_rss"))


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _text(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""


def _from_environment(name: str) -> list[int]:
    value = os.environ.get(name, "")
    return [int(value)] if value.isdigit() and int(value) else []
