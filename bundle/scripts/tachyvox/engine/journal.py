"""A file of JSON lines that all processes add to, and that a run killed at any moment leaves readable."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tachyvox.logs import append_line


@dataclass(frozen=True)
class Journal:
    path: Path

    def begin(self) -> None:
        """Shows now whether the folder can be written, and ends a line that was cut short."""
        append_line(self.path, "")

    def add(self, **content: Any) -> None:
        append_line(self.path, json.dumps(content))

    def entries(self) -> list[dict[str, Any]]:
        entries = []
        for line in self.path.read_bytes().splitlines() if self.path.exists() else []:
            with suppress(ValueError):  # empty, or cut short by a full disk
                entries.append(json.loads(line.decode()))
        return entries
