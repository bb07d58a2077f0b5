"""Puts back what MONAI, torchrun and a run change in the process, which may be a notebook's kernel."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tachyvox.system.signals import STOP_SIGNALS

SIGNALS = [*STOP_SIGNALS, *(getattr(signal, name) for name in ("SIGHUP", "SIGQUIT") if hasattr(signal, name))]


@contextmanager
def process_restored() -> Iterator[None]:
    """Restores sys.path, the environment, signal handlers and torch's global state when the block ends."""
    path, environment, threads = list(sys.path), dict(os.environ), torch.get_num_threads()
    benchmark = torch.backends.cudnn.benchmark
    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in SIGNALS if on_main_thread}
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        sys.path[:] = path
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = benchmark
        for number, handler in handlers.items():
            if handler is not None:  # None stands for one that Python did not install
                signal.signal(number, handler)
