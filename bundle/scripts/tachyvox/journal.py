"""A file of JSON lines that all processes add to, and that a run killed at any moment leaves readable."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tachyvox.logs import append_line
from tachyvox.plan import require_format

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Journal:
    path: Path

    def add(self, **content: Any) -> None:
        """Begins with a line break, which ends a line that was cut short."""
        append_line(self.path, "\n" + json.dumps({"format_version": FORMAT_VERSION, **content}))

    def entries(self) -> list[dict[str, Any]]:
        entries = []
        for line in self.path.read_bytes().splitlines() if os.access(self.path, os.R_OK) else []:
            with suppress(ValueError):  # empty, or cut short by a full disk
                entries.append(json.loads(line.decode()))
        for entry in entries:
            require_format({"format_version": 1, **entry}, FORMAT_VERSION, str(self.path))  # the first had no number
        return entries
