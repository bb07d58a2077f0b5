"""Turns SIGTERM, SIGUSR1 and Ctrl-C into a request that the work answers where it can stop without loss."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from tachyvox.errors import Interrupted

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]

stop_requested = threading.Event()
_deferring = threading.Lock()


def raise_if_stop_requested() -> None:
    """Raises Interrupted if a signal has asked the work to stop."""
    if stop_requested.is_set():
        raise Interrupted


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Turns signals into `stop_requested` until the outermost such block ends. A second Ctrl-C stops at once."""

    def request_stop(number: int, _frame: FrameType | None) -> None:
        if number in received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.add(number)
        stop_requested.set()

    if not _deferring.acquire(blocking=False):
        yield
        return
    received: set[int] = set()
    handled = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, request_stop) for number in handled}
    try:
        yield
    finally:
        stop_requested.clear()
        _deferring.release()
        for number, handler in previous.items():
            signal.signal(number, handler)
