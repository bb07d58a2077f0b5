"""MONAI's caching datasets, less the habits that would make a run slow, stale or stuck. Each item gives an Entry."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import monai.data

from tachyvox.data.caching import Cache, entry_key
from tachyvox.data.prefetch import reader_threads, work_through
from tachyvox.data.preprocessed import Item, Preprocessed
from tachyvox.distributed import Group
from tachyvox.draws import Purpose, generator
from tachyvox.errors import Interrupted, UserError
from tachyvox.system.machine import GB
from tachyvox.system.signals import stop_requested

logger = logging.getLogger(__name__)

KEPT_MAPPED = 96  # entries; each holds a file descriptor, of which some systems allow 256
VERIFIED_BYTES = GB  # checksums of this much take under a second; larger caches rely on each entry's seal
DEFERRED_BYTES = GB / 4  # less is prepared in seconds


class PersistentDataset(monai.data.PersistentDataset):
    """Keyed by content, written atomically, healed when damaged, and mapped: a patch costs only its own bytes.

    With `may_defer`, a large cache starts cold: each case is prepared when it is first needed.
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
        """Prepares every case that is missing. Every process must call this."""
        verify = sum(item.nbytes for item in self.data) <= VERIFIED_BYTES
        work_through(lambda item: self.prepare(item, verify), self._own_share(group), group, "Preprocess")
        self.is_cold = False

    def prepare(self, item: Item, verify: bool = False) -> None:
        self._cachecheck(item, verify)
        self.disk.discard("decoded", item.stats.content_hash)

    def _own_share(self, group: Group) -> Sequence[Item]:
        """The processes that see the same folder divide the work, whichever machines they are on."""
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
        """Mapping an entry anew costs a fault for each page that a patch touches, which is more than copying it."""
        key = self._keys[self.data[index].identity]
        state = self.disk.state("prepared", key)
        kept_state, entry = self._mapped.get(index, (None, None))
        if entry is None or state != kept_state:
            entry = self._cachecheck(self.data[index])
            # One that was only just prepared is in RAM, and is not kept.
            if state == self.disk.state("prepared", key) and (index in self._mapped or len(self._mapped) < KEPT_MAPPED):
                self._mapped[index] = state, entry
        return entry

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapped": {}}


class MemoryDataset(monai.data.CacheDataset):
    """Each case is prepared by one process and handed to the others. Entries are never copied when read."""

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
    """How many cases the window holds and how many wait to enter it. Both together stay within the RAM."""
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
