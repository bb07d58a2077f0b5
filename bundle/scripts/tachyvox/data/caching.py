"""Chooses where prepared cases are kept, from their size and the RAM and disk that are really available."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tachyvox import __version__
from tachyvox.data.disk_cache import DiskCache
from tachyvox.data.preprocessed import Item
from tachyvox.distributed import Group
from tachyvox.draws import digest
from tachyvox.errors import UserError
from tachyvox.settings import Settings
from tachyvox.system.machine import GB, available_memory_bytes, default_cache_dir, free_disk_bytes, is_in_memory

logger = logging.getLogger(__name__)

DISK_SHARE = 0.9  # checkpoints may be on the same disk


@dataclass(frozen=True)
class CacheChoice:
    """What a run remembers of its cache."""

    mode: str  # persistent, memory, smart or none
    machine_ram_bytes: int


@dataclass(frozen=True)
class Cache:
    choice: CacheChoice
    disk: DiskCache | None
    ram_bytes: int  # what one process may hold

    @property
    def mode(self) -> str:
        return self.choice.mode

    @property
    def validation_mode(self) -> str:
        """Validation needs every case each time, which a window cannot give."""
        return "none" if self.mode == "smart" else self.mode


def open_disk_cache(settings: Settings) -> DiskCache | None:
    """None when this mode keeps nothing on disk, or when `auto` finds no folder that it may write to."""
    if settings.cache in ("memory", "none"):
        return None
    folder = settings.cache_dir or default_cache_dir()
    try:
        DiskCache(folder).make_private()
        problem = None if os.access(folder, os.W_OK) else "Permission denied"
    except OSError as error:
        problem = error.strerror
    if problem is None:
        may_persist = settings.cache != "smart" and not is_in_memory(folder)
        return DiskCache(folder, ", ".join(map(str, settings.roots)), free_disk_bytes(folder) if may_persist else 0)
    if settings.cache_dir or settings.cache == "persistent":
        raise UserError(f"Cannot write to the cache folder {folder}: {problem}. Choose another cache_dir.")
    logger.warning("Cannot write to the cache folder %s (%s), so nothing is kept on disk.", folder, problem)
    return None


def entry_key(item: Item, preprocess: Callable) -> str:
    """Covers the case's content and the preparation, whose repr lists all that it depends on."""
    return digest(item.stats.cache_key, item.slice, repr(preprocess), __version__)


def choose_cache(
    settings: Settings,
    items: Sequence[Item],
    preprocess: Callable,
    disk: DiskCache | None,
    group: Group,
    worth_caching: bool,
    earlier: CacheChoice | None,
) -> Cache:
    """`smart` draws other samples than the other modes, so a continued run keeps it, or keeps out of it."""
    earlier_mode = earlier and earlier.mode
    usual = earlier.machine_ram_bytes if earlier and earlier.mode == "smart" else available_memory_bytes() // 2
    machine_ram = int(settings.cache_gb * GB) if settings.cache_gb else usual
    may_persist = settings.cache == "persistent" or (settings.cache == "auto" and worth_caching)
    missing = _missing_bytes(items, preprocess, disk) if disk and may_persist else 0
    offers = group.gather((machine_ram // group.local_size, _has_room(disk, missing, machine_ram)))
    ram, on_disk = min(ram for ram, _ in offers), all(room for _, room in offers)
    total = sum(item.nbytes for item in items)

    mode: str = settings.cache
    if mode == "auto" and earlier_mode == "smart":
        mode = "smart"
    elif mode == "auto" and not worth_caching:
        mode = "none"
    elif mode == "auto":
        fallback = "none" if earlier_mode or 2 * max(item.nbytes for item in items) > ram else "smart"
        mode = "persistent" if on_disk else "memory" if total <= ram else fallback
    elif mode == "memory" and total > ram:
        raise UserError(
            f"cache: memory needs {total * group.local_size / GB:.3g} GB on this machine, but cache_gb allows "
            f"{ram * group.local_size / GB:.3g}. Raise cache_gb, or use --cache persistent or smart."
        )
    elif mode == "persistent" and not on_disk:
        raise UserError(
            f"cache: persistent needs {missing / GB:.3g} GB more, and {disk and disk.folder} has no room for it. "
            "Choose another cache_dir, free some with `tachyvox cache clear`, or use --cache smart."
        )
    if group.is_rank_zero:
        where = f" in {disk.folder}" if disk and mode == "persistent" else ""
        logger.info("Cache: %s%s (%.3g GB of prepared data).", mode, where, total / GB)
    return Cache(CacheChoice(mode, ram * group.local_size), disk, ram)


def discard_unused(cache: Cache, surveyed: Iterable[Any], items: Sequence[Item]) -> None:
    """Removes the decoded cases that the survey left, and that no preparation is about to take."""
    wanted = {item.stats.content_hash for item in items if cache.mode == "persistent"}
    discard_decoded(cache.disk, (stats for stats in surveyed if stats.content_hash not in wanted))


def discard_decoded(disk: DiskCache | None, surveyed: Iterable[Any]) -> None:
    for stats in surveyed:
        if disk:
            disk.discard("decoded", stats.content_hash)


def _missing_bytes(items: Sequence[Item], preprocess: Callable, disk: DiskCache) -> int:
    """A decoded case gives up its room once it is prepared."""
    missing = [item for item in items if not disk.size("prepared", entry_key(item, preprocess))]
    return sum(item.nbytes - disk.size("decoded", item.stats.content_hash) for item in missing)


def _has_room(disk: DiskCache | None, needed: int, machine_ram: int) -> bool:
    if disk is None:
        return False
    room = disk.free_bytes() * DISK_SHARE
    return needed <= (min(room, machine_ram) if is_in_memory(disk.folder) else room)
