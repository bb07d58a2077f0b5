"""What every call from Python shares: plain settings in, exceptions out, and nothing left behind."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tachyvox.errors import BAD_INPUT_STATUS, INTERRUPTED_STATUS, Interrupted, UserError
from tachyvox.records import map_leaves
from tachyvox.system.logs import errors_are_raised, logging_of_process
from tachyvox.system.signals import deferring_signals, raise_if_stop_requested

PathLike = str | os.PathLike[str]  # a result is one too
Paths = PathLike | Sequence[PathLike]
STOPPED = "Stopped. Repeat the call to continue from what was saved."


@contextmanager
def called_from_python() -> Iterator[None]:
    """Turns exit statuses into exceptions, and holds an interrupt back until the work can stop without loss."""
    earlier = errors_are_raised.set(True)
    try:
        with logging_of_process(0), deferring_signals():
            yield
            raise_if_stop_requested()
    except Interrupted:
        raise KeyboardInterrupt(STOPPED) from None
    except SystemExit as ending:
        if ending.code == INTERRUPTED_STATUS:
            raise KeyboardInterrupt(STOPPED) from None
        if ending.code == BAD_INPUT_STATUS:
            raise UserError(str(ending.__cause__)) from None
        raise ending.__cause__ or RuntimeError(f"The workflow ended with status {ending.code}.") from None
    finally:
        errors_are_raised.reset(earlier)


def plain(value: Any) -> Any:
    """Returns the value with paths for results, and Python's numbers and lists for NumPy's."""
    value = map_leaves(lambda leaf: Path(leaf) if isinstance(leaf, os.PathLike) else leaf, value)
    return map_leaves(lambda leaf: leaf.tolist() if type(leaf).__module__ == "numpy" else leaf, value)


def given_settings(settings: Mapping[str, Any], **named: Any) -> dict[str, Any]:
    """Returns all the settings as plain values. A named one that is None is left to an `args_file`, or the default."""
    return plain({**settings, **{name: value for name, value in named.items() if value is not None}})
