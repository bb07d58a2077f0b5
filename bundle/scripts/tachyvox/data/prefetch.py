"""Work in threads, in order, and never far ahead: memory stays flat however many items there are."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tachyvox.distributed import Group
from tachyvox.errors import Interrupted, UserError, counted, listing, user_error_in
from tachyvox.system.logs import progress_bar
from tachyvox.system.machine import GB, available_memory_bytes
from tachyvox.system.signals import stop_requested

T = TypeVar("T")
R = TypeVar("R")

BYTES_PER_READER = 3 * GB  # a whole-body CT while it is being resampled


def prefetched(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Yields what `map` would, with `threads` results under way while the caller uses the last."""
    if threads == 0:
        yield from map(work, items)
        return
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def attempt(work: Callable[..., R], *arguments: object) -> R | UserError:
    """Returns the result, or the UserError as a value: one bad file must not hide the others."""
    try:
        return work(*arguments)
    except Exception as error:
        problem = user_error_in(error)
        if problem is None:
            raise
        return UserError(str(problem))  # without the traceback, whose frames hold the voxels


def reader_threads(group: Group) -> int:
    """Returns how many cases this process may read at once, by its cores and the free memory."""
    return max(1, min(group.cores, available_memory_bytes() // group.local_size // BYTES_PER_READER))


def work_through(work: Callable[[T], R], own: Sequence[T], group: Group, title: str) -> list[R]:
    """Returns the results for this process's items, as all do at once. If any is refused, all raise, naming each."""
    outcomes = []
    results = prefetched(lambda item: attempt(work, item), own, reader_threads(group))
    pace = 0.1 if sys.stderr.isatty() else 30  # seconds between updates; a log file needs few
    is_hidden = not group.is_rank_zero
    for outcome in progress_bar(results, title, len(own), leave=False, mininterval=pace, delay=pace, disable=is_hidden):
        outcomes.append(outcome)
        if stop_requested.is_set():
            break
    refused = [str(outcome) for outcome in outcomes if isinstance(outcome, UserError)]
    reports = group.gather((refused, stop_requested.is_set()))
    if any(stopped for _, stopped in reports):
        raise Interrupted
    problems = sorted({problem for refused, _ in reports for problem in refused})
    if problems:
        raise UserError(listing(f"{title} stopped at {counted(len(problems), 'problem')}:", problems))
    return [outcome for outcome in outcomes if not isinstance(outcome, UserError)]


def divide(work: Callable[[T], R], items: Sequence[T], group: Group, title: str) -> list[R]:
    """Returns every item's result in every process, in order. Each item is worked on by only one."""
    shares = group.gather(work_through(work, group.share(items), group, title))
    return [shares[index % group.size][index // group.size] for index in range(len(items))]
