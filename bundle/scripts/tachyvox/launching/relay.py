"""Shows the output of torchrun's processes in a notebook, whose cells do not see what those inherit."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from tachyvox.logs import in_notebook

POLL_SECONDS = 0.2


@contextmanager
def relaying_output(log_dir: Path) -> Iterator[list[str]]:
    """Yields the options that make torchrun write to files below `log_dir`; none outside a notebook."""
    if not in_notebook():
        yield []
        return
    ended = threading.Event()
    thread = threading.Thread(target=_follow, args=(log_dir, ended), name="relay", daemon=True)
    thread.start()
    try:
        yield ["--redirects=3"]
    finally:
        ended.set()
        thread.join()


def _follow(log_dir: Path, ended: threading.Event) -> None:
    files: dict[Path, TextIO] = {}
    with ExitStack() as stack:
        is_last_round = False
        while not is_last_round:
            is_last_round = ended.wait(POLL_SECONDS)
            for path in sorted(log_dir.rglob("std*.log"), reverse=True):
                if path not in files:
                    files[path] = stack.enter_context(path.open(errors="replace"))
                if text := files[path].read():
                    print(text, end="", file=sys.stdout if path.stem == "stdout" else sys.stderr, flush=True)
