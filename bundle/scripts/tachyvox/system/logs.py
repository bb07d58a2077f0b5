"""Sets up what a user sees of a command: one log for all processes, one voice on screen, and progress bars."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tachyvox.errors import UserError

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "IProgress not found")  # our bars need no widgets
    from tqdm.auto import tqdm

package_logger = logging.getLogger("tachyvox")
errors_are_raised = ContextVar("errors_are_raised", default=False)  # to a caller, who would see them twice

IN_CELL = {"ncols": 90, "ascii": False, "mininterval": 0.5}
CELL_DELAY_SECONDS = 0.5


def in_notebook() -> bool:
    """Returns whether this process is a notebook's kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


def append_line(path: Path, line: str) -> None:
    """Adds a line to a file, safely even from several processes and machines at once."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            if hasattr(os, "lockf"):
                with suppress(OSError):  # appending is atomic except on NFS, and not every file system has locks
                    os.lockf(file.fileno(), os.F_LOCK, 0)
            file.write(line + "\n")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


class Screen(logging.Handler):
    """Prints the log around the progress bar. Processes other than rank zero show only warnings and errors."""

    def __init__(self, is_rank_zero: bool) -> None:
        super().__init__(logging.DEBUG if is_rank_zero else logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR and errors_are_raised.get():
            return
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        prefix = {logging.WARNING: "Note: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        with suppress(OSError):  # a closed terminal must not end a run
            encoding = stream.encoding or "utf-8"
            tqdm.write((prefix + self.format(record)).encode(encoding, "backslashreplace").decode(encoding), stream)
            stream.flush()


class LogFile(logging.Handler):
    """Writes the log to a file, but only once the run has its folder, so that a refused command leaves no trace."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(f"%(asctime)s [process {rank}] %(levelname)s %(message)s"))
        self._path: Path | None = None
        self._held: list[str] = []

    def open(self, path: Path) -> None:
        """Starts writing to `path`, first the lines that were held back."""
        self._path = path
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._held.append(self.format(record))
        self.flush()

    def flush(self) -> None:
        if self._path is not None and self._held:
            with suppress(UserError):  # on a full disk the checkpoint's error says so
                append_line(self._path, "\n".join(self._held))
                self._held.clear()


@contextmanager
def logging_of_process(rank: int) -> Iterator[None]:
    """Sends the package's log to the screen and to a `LogFile`, within the block."""
    handlers = [Screen(rank == 0), LogFile(rank)]
    earlier = package_logger.handlers, package_logger.propagate
    package_logger.handlers = [*(one for one in earlier[0] if not isinstance(one, Screen | LogFile)), *handlers]
    package_logger.propagate = False
    try:
        with log_levels({package_logger.name: package_logger.level or logging.INFO}):
            yield
    finally:
        package_logger.handlers, package_logger.propagate = earlier


@contextmanager
def log_levels(levels: Mapping[str, int | str]) -> Iterator[None]:
    """Sets the named loggers' levels within the block."""
    earlier = {name: logging.getLogger(name).level for name in levels}
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    try:
        yield
    finally:
        for name, level in earlier.items():
            logging.getLogger(name).setLevel(level)


def write_log_to(path: Path) -> None:
    """Starts writing the log to this file, from its first line on."""
    for handler in package_logger.handlers:
        if isinstance(handler, LogFile):
            handler.open(path)


def progress_bar(*arguments: Any, **options: Any) -> tqdm:
    """Returns a progress bar that suits a terminal or a notebook. It takes tqdm's arguments."""
    if not in_notebook() or options.get("disable"):
        return tqdm(*arguments, **options)
    # In a cell's text, tqdm's cursor movements would show, and every line of the log would leave a bar behind.
    delay = min(options.get("delay", CELL_DELAY_SECONDS), CELL_DELAY_SECONDS)
    return _CellBar(*arguments, **{**options, **IN_CELL, "delay": delay, "disable": False, "file": _Discarded()})


class _Discarded(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


class _CellBar(tqdm):
    _output: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        from IPython.display import DisplayHandle

        content = {"text/plain": str(self) if msg is None else msg}
        if self._output is None:
            self._output = DisplayHandle()
            self._output.display(content, raw=True)
        else:
            self._output.update(content, raw=True)
        return True
