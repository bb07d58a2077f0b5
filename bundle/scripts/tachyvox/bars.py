"""Progress bars, which in a notebook redraw an output of their own and need no widgets."""

import io
from typing import Any

from tqdm import tqdm

from tachyvox.logs import in_notebook

IN_CELL = {"ncols": 90, "ascii": False, "mininterval": 0.5}
CELL_DELAY_SECONDS = 0.5


def progress_bar(*arguments: Any, **options: Any) -> tqdm:
    """Takes tqdm's arguments."""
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
