"""Chooses where preprocessed cases are kept; and MONAI's caching datasets, less the habits that would stall a run."""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import monai.data

from tachyvox import __version__
from tachyvox.case import CaseStats, Item, Preprocessed
from tachyvox.data.disk_cache import DiskCache
from tachyvox.data.prefetch import reader_threads, work_through
from tachyvox.distributed import Group
from tachyvox.draws import Purpose, digest, generator
from tachyvox.errors import Interrupted, UserError
from tachyvox.settings import Settings
from tachyvox.system.machine import GB, available_memory_bytes, default_cache_dir, free_disk_bytes, is_in_memory
from tachyvox.system.signals import stop_requested

logger = logging.getLogger(__name__)

DISK_SHARE = 0.9  # checkpoints may be on the same disk

KEPT_MAPPED = 96  # entries; each holds a file descriptor, of which some systems allow 256
VERIFIED_BYTES = GB  # checksums of this much take under a second; larger caches rely on each entry's seal
DEFERRED_BYTES = GB / 4  # less is preprocessed in seconds


@dataclass(frozen=True)
class CacheChoice:
    """What a run remembers of its cache."""

    mode: str  # persistent, memory, smart or none
    machine_ram_bytes: int


@dataclass(frozen=True)
class Cache:
    """Where a run keeps its preprocessed cases, and how much RAM they may take."""

    choice: CacheChoice
    disk: DiskCache | None
    ram_bytes: int  # what one process may hold

    @property
    def mode(self) -> str:
        return self.choice.mode

    @property
    def validation_mode(self) -> str:
        """The mode for validation, which needs every case each time: a window cannot give that."""
        return "none" if self.mode == "smart" else self.mode


def open_disk_cache(settings: Settings) -> DiskCache | None:
    """Returns the cache on disk; None if this mode keeps nothing there, or `auto` finds no folder to write to."""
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
    """Returns a hash of the case's content and the preprocessing, whose repr lists all that it depends on."""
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
    """Chooses the cache's mode. `smart` draws other samples than the rest, so a continued run never switches it."""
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
        logger.info("Cache: %s%s (%.3g GB of preprocessed data).", mode, where, total / GB)
    return Cache(CacheChoice(mode, ram * group.local_size), disk, ram)


def discard_decoded(disk: DiskCache | None, cases: Iterable[CaseStats]) -> None:
    """Removes the decoded copies that the fingerprint left of these cases."""
    if disk:
        for stats in cases:
            disk.discard("decoded", stats.content_hash)


def _missing_bytes(items: Sequence[Item], preprocess: Callable, disk: DiskCache) -> int:
    """Returns the extra disk space needed: the missing entries, less the decoded copies that they replace."""
    missing = [item for item in items if not disk.size("prepared", entry_key(item, preprocess))]
    return sum(item.nbytes - disk.size("decoded", item.stats.content_hash) for item in missing)


def _has_room(disk: DiskCache | None, needed: int, machine_ram: int) -> bool:
    if disk is None:
        return False
    room = disk.free_bytes() * DISK_SHARE
    return needed <= (min(room, machine_ram) if is_in_memory(disk.folder) else room)


class PersistentDataset(monai.data.PersistentDataset):
    """Keeps cases on disk by content, heals damaged ones, and maps them: a patch costs only its own bytes.

    With `may_defer`, a large cache starts cold: each case is preprocessed when it is first needed.
    """

    def __init__(
        self,
        data: Sequence[Item],
        transform: Callable[[Item], Preprocessed],
        cache: Cache,
        group: Group,
        may_defer: bool = False,
    ) -> None:
        if cache.disk is None:
            raise UserError("A persistent dataset needs a cache folder: use --cache persistent.")
        super().__init__(data, transform, cache.disk.folder)
        self.disk, self.preprocess = cache.disk, transform
        self._keys = {item.identity: entry_key(item, transform) for item in data}
        self._mapped: dict[int, tuple[object, Preprocessed]] = {}
        missing = (item.nbytes for item in data if not self.disk.size("prepared", self._keys[item.identity]))
        self.is_cold = may_defer and any(group.gather(sum(missing) > DEFERRED_BYTES))
        if not self.is_cold:
            self.fill(group)

    def fill(self, group: Group) -> None:
        """Preprocesses every case that is missing. Every process must call this."""
        verify = sum(item.nbytes for item in self.data) <= VERIFIED_BYTES
        work_through(lambda item: self.prepare(item, verify), self._own_share(group), group, "Preprocess")
        self.is_cold = False

    def prepare(self, item: Item, verify: bool = False) -> None:
        """Makes sure that the item is cached, and drops its decoded copy even if it was cached already."""
        self._cachecheck(item, verify)
        self.disk.discard("decoded", item.stats.content_hash)

    def _own_share(self, group: Group) -> Sequence[Item]:
        """Returns this process's items. Those that see the same folder divide the work, on whichever machine."""
        marks = group.gather(self.disk.leave_mark())
        sharing = [rank for rank, mark in enumerate(marks) if (self.disk.folder / mark.name).exists()]
        group.barrier()
        marks[group.rank].unlink()
        return self.data[sharing.index(group.rank) :: len(sharing)]

    def _cachecheck(self, item_transformed: Item, verify: bool = False) -> Preprocessed:
        key = self._keys[item_transformed.identity]
        entry = self.disk.load("prepared", key, verify)
        if entry is None:
            if self.disk.size("prepared", key):
                logger.warning("The cache entry of %s is damaged, and is being rebuilt.", item_transformed.case.name)
            entry = self.preprocess(item_transformed)
            self.disk.save("prepared", key, entry)
            self.disk.discard("decoded", item_transformed.stats.content_hash)
        return entry

    def _transform(self, index: int) -> Preprocessed:
        """Returns an entry, and keeps it mapped: mapping anew costs a fault for each page that a patch touches."""
        key = self._keys[self.data[index].identity]
        state = self.disk.state("prepared", key)
        kept_state, entry = self._mapped.get(index, (None, None))
        if entry is None or state != kept_state:
            entry = self._cachecheck(self.data[index])
            # One that was only just preprocessed is in RAM, and is not kept.
            if state == self.disk.state("prepared", key) and (index in self._mapped or len(self._mapped) < KEPT_MAPPED):
                self._mapped[index] = state, entry
        return entry

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapped": {}}


class MemoryDataset(monai.data.CacheDataset):
    """Keeps cases in RAM. Each is preprocessed by one process and handed to the others, and never copied when read."""

    def __init__(self, data: Sequence[Item], transform: Callable[[Item], Preprocessed], group: Group) -> None:
        super().__init__(data, transform, copy_cache=False, as_contiguous=False, runtime_cache="threads")
        own = work_through(transform, group.share(data), group, "Preprocess")
        self._cache = []
        for turn in range(math.ceil(len(data) / group.size)):  # a case at a time, so that no second copy builds up
            shares = group.gather(own[turn : turn + 1])
            shares[group.rank] = own[turn : turn + 1]
            self._cache += [entry for share in shares for entry in share]

    def _transform(self, index: int) -> Preprocessed:
        return self._cache[index]


class SmartCacheDataset(monai.data.SmartCacheDataset):
    """A window over this process's own cases. Where it stands follows from the epoch, so a resumed run finds it."""

    def __init__(
        self,
        data: Sequence[Item],
        transform: Callable[[Item], Preprocessed],
        cache: Cache,
        group: Group,
        seed: int,
        epochs: int | None,
        epochs_done: int,
    ) -> None:
        shuffled = [data[index] for index in generator(seed, Purpose.WINDOW).permutation(len(data))]
        own = list(group.share(shuffled)) or [shuffled[group.rank % len(shuffled)]]
        window, replaced = _window_sizes(own, max(item.nbytes for item in data), cache.ram_bytes, epochs)
        start = epochs_done * replaced % len(own)
        self.epoch, self._is_closed = epochs_done, False
        self._error: Exception | None = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "cache_num is greater or equal")
            super().__init__(
                own[start:] + own[:start],
                transform,
                replace_rate=(max(replaced, 1) - 0.5) / window,  # MONAI rounds up
                cache_num=window,
                num_init_workers=reader_threads(group),
                num_replace_workers=max(1, reader_threads(group) // 4),
                progress=group.is_rank_zero,
                shuffle=False,
                copy_cache=False,
                as_contiguous=False,
            )
        if any(group.gather(stop_requested.is_set())):
            raise Interrupted
        self._raise_loading_error()
        logger.info("The smart window holds %d of %d cases, and replaces %d each epoch.", window, len(own), replaced)

    @property
    def window(self) -> list[Item]:
        return [self.data[(self._start_pos + offset) % len(self.data)] for offset in range(self.cache_num)]

    def update_cache(self) -> None:
        super().update_cache()
        self.epoch += 1
        self._raise_loading_error()

    def shutdown(self) -> None:
        self._is_closed = True
        super().shutdown()

    def _transform(self, index: int) -> Preprocessed:
        return self._cache[index]

    def _load_cache_item(self, idx: int) -> Any:
        if self._is_closed or stop_requested.is_set():
            return None
        try:
            return self.transform(self.data[idx])
        except Exception as error:  # it would end MONAI's thread, and the next update would wait for ever
            self._error = error
            return None

    def _raise_loading_error(self) -> None:
        if self._error is not None:
            raise self._error


def _window_sizes(own: Sequence[Item], largest_bytes: int, ram_bytes: int, epochs: int | None) -> tuple[int, int]:
    """Returns how many cases the window holds and how many wait to enter it. Both together stay within the RAM."""
    places = ram_bytes // largest_bytes
    if places >= len(own):
        return len(own), 0
    if places < 2:
        raise UserError(
            f"cache: smart needs room for two cases in each process, {2 * largest_bytes / GB:.3g} GB; "
            f"cache_gb leaves it {ram_bytes / GB:.3g}."
        )
    replaced = places // 2  # the fastest turnover, and the same whatever the run's length
    if epochs is not None and places - replaced + (epochs - 1) * replaced < len(own):
        needed = math.ceil((len(own) - places) / replaced) + 2
        logger.warning("In %d epochs the smart window misses some cases; it needs %d to visit all.", epochs, needed)
    return places - replaced, replaced
