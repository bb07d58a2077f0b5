"""A configuration that remembers which of its keys have been used, and the settings made from them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tachyvox.errors import UserError
from tachyvox.formats.documents import read_json
from tachyvox.records import convert, field_types
from tachyvox.settings import Settings

SECTIONS = ("loader_parameters", "training_parameters", "split_dataset", "default_model", "Modified3DUNet")
EMPTY: tuple[Any, ...] = (None, "", [])


class Translation:
    """A key is a path with dots. An empty value counts as omitted."""

    def __init__(self, source: Path) -> None:
        self._source, self._content = source, read_json(source)
        if not isinstance(self._content, dict) or not self._content.keys() & set(SECTIONS):
            raise UserError(f"{source} is not an ivadomed configuration: it has none of {', '.join(SECTIONS)}.")
        self._used: set[tuple[str, ...]] = set()
        self.settings: dict[str, Any] = {}
        self.reasons: dict[str, str] = {}  # why a key has no equal, where that depends on its value
        self.remarks: dict[str, list[str]] = defaultdict(list)  # the keys that each applies to

    def has(self, key: str) -> bool:
        return self._find(key) not in EMPTY

    def spelling(self, key: str, older: str) -> str:
        return older if self.has(older) and not self.has(key) else key

    def peek(self, key: str, kind: Any, default: Any = None) -> Any:
        return convert(self._find(key), kind, f"{self._source}: {key}") if self.has(key) else default

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        self.use(key)
        return self.peek(key, kind, default)

    def use(self, key: str) -> None:
        self._used.add(tuple(key.split(".")))

    def copy(self, key: str, setting: str, default: Any = None, remark: str = "") -> None:
        if (value := self.take(key, field_types(Settings)[setting], default)) is not None:
            self.settings[setting] = value
            if remark:
                self.remark(key, remark)

    def remark(self, key: str, text: str) -> None:
        self.remarks[text].append(key)

    def refusal(self, cause: str) -> UserError:
        return UserError(f"{self._source}: {cause}")

    def used_keys(self) -> list[str]:
        return [".".join(path) for path, _ in _leaves(self._content) if path in self._used]

    def unused_leaves(self) -> list[tuple[str, Any]]:
        return [(".".join(path), value) for path, value in _leaves(self._content) if path not in self._used]

    def _find(self, key: str) -> Any:
        node, parts = self._content, key.split(".")
        for depth, part in enumerate(parts):
            if node in EMPTY:
                return None
            if not isinstance(node, dict):  # the value is not quoted, since it may be a secret
                raise self.refusal(f"{'.'.join(parts[:depth])} must be an object, in braces.")
            node = node.get(part)
        return node


def printable(text: str) -> str:
    """With line breaks and other controls escaped, so that a comment stays one."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def _leaves(node: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in node.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value
