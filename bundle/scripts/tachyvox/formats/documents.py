"""Reads JSON and YAML, within limits on size and nesting, and writes YAML."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from tachyvox.formats.refusal import read_text, reading
from tachyvox.records import MAX_DEPTH
from tachyvox.system.atomic import write_text

JSON_LIMIT_MB = 64
YAML_LIMIT_MB = 32
MAX_ALIASED_VALUES = 1_000_000
INLINE_AT_MOST = 16
WITH_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
REPEATED = "'{}' appears twice, with different values; keep one"


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads 1e-4 as a number, and 010 and dates as text. PyYAML's own YAML 1.1 does the opposite."""

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """Returns an integer, or the text itself if it has leading zeros or a colon."""
        return node.value if re.fullmatch(r"0[0-9_]+|.*:.*", node.value) else self.construct_yaml_int(node)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Refuses a key that has two different values. PyYAML would silently keep the last."""
        if not getattr(node, "is_flat", False):  # afterwards it also holds the merged entries that it overrides
            named = [(key, value) for key, value in node.value if isinstance(key.value, str) and key.value != "<<"]
            last = {key.value: value.value for key, value in named}
            for key, value in named:
                if last[key.value] != value.value:
                    raise ValueError(f"line {key.start_mark.line + 1}: {REPEATED.format(key.value)}")
            node.is_flat = True  # type: ignore[attr-defined]
        super().flatten_mapping(node)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        """Makes a repeated value be written out in full."""
        return True

    def represent_items(self, items: list[Any] | tuple[Any, ...]) -> yaml.Node:
        """Puts a short list of plain values on one line."""
        inline = len(items) <= INLINE_AT_MOST and not any(isinstance(item, dict | list | tuple) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=inline)


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", WITH_EXPONENT, list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)
_Dumper.add_representer(list, _Dumper.represent_items)
_Dumper.add_representer(tuple, _Dumper.represent_items)


def read_json(path: Path) -> Any:
    """Reads a JSON file. Raises `UserError` if it is malformed, too large or too deep."""
    text = read_text(path, JSON_LIMIT_MB)
    with reading(path):
        try:
            content = json.loads(text, object_pairs_hook=_without_conflicts)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}: {error.msg}") from error
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
        _check_depth(content)
    return content


def read_yaml(path: Path) -> Any:
    """Reads a YAML file. Raises `UserError` if it is malformed, too large or too deep."""
    text = read_text(path, YAML_LIMIT_MB)
    with reading(path):
        try:
            _check_expansion(text)
            content = yaml.load(text, _Loader)
        except yaml.MarkedYAMLError as error:
            where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
            raise ValueError(f"{where}{error.problem}") from error
        _check_depth(content)
    return content


def write_yaml(path: Path, content: Any) -> None:
    """Writes YAML atomically, with the keys in their given order."""
    write_text(path, yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120))


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    for key, value in pairs if len(content) < len(pairs) else ():
        if repr(content[key]) != repr(value):
            raise ValueError(REPEATED.format(key))
    return content


def _check_depth(content: Any) -> None:
    level = [content]
    for _ in range(MAX_DEPTH + 1):
        groups = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not groups:
            return
        level = [item for group in groups for item in group]
    raise ValueError(TOO_DEEP)


def _check_expansion(text: str) -> None:
    """Counts, from the parser's events and before anything is built, the values that aliases stand for."""
    anchor_sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []  # each open collection's anchor, and the count where it began
    aliased = 0
    for written, event in enumerate(yaml.parse(text, _Loader)):
        if isinstance(event, yaml.AliasEvent):
            aliased += anchor_sizes.get(event.anchor, 1)
            if aliased > MAX_ALIASED_VALUES or any(anchor == event.anchor for anchor, _ in unclosed):
                raise ValueError(f"its aliases stand for more than the limit of {MAX_ALIASED_VALUES:,} values")
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, written + aliased))
            if len(unclosed) > MAX_DEPTH:
                raise ValueError(TOO_DEEP)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            anchor_sizes[anchor] = written + aliased - start
