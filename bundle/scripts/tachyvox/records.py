"""Turns plain values from YAML, JSON or a command line into typed records, and back.

Settings and plans both pass through here, so `false`, `1e-4` and `0,1` mean the same wherever they are typed.
"""

import math
import os
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NewType, Union, get_args, get_origin, get_type_hints

import yaml

from tachyvox.errors import UserError, suggestion

TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
NOTHING = ("null", "none", "~")
CAN_BE_EMPTY = (str, Mapping, list, tuple)
MAX_DEPTH = 64  # of lists and mappings within each other
Location = NewType("Location", str)  # a URL, or an absolute path
SCALAR_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    Location: "a path or URL",
}


@dataclass(frozen=True)
class Range:
    """The limits of a number, for use in an `Annotated` type."""

    low: float
    high: float = math.inf
    includes_low: bool = True

    def holds(self, value: float) -> bool:
        """Returns whether the value lies within the limits."""
        return (value >= self.low if self.includes_low else value > self.low) and value <= self.high

    def __str__(self) -> str:
        start = f"from {self.low:g}" if self.includes_low else f"above {self.low:g}"
        return start if self.high == math.inf else f"{start} up to {self.high:g}"


Count = Annotated[int, Range(1)]
Index = Annotated[int, Range(0)]
Positive = Annotated[float, Range(0, includes_low=False)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]


def convert(value: Any, kind: Any, name: str) -> Any:
    """Returns `value` as the type `kind`, or raises a UserError that gives `name` and what is valid."""
    try:
        return _convert(value, kind, name)
    except (ValueError, TypeError, OverflowError, OSError, RuntimeError, yaml.YAMLError):
        raise UserError(f"{name} must be {describe(kind)}, not {str(value)[:80]!r}.") from None


def convert_given(value: Any, kind: Any, name: str) -> Any:
    """Converts what a user typed, and refuses an empty value, since a script's unset variable leaves one."""
    is_bare = value is True and bool not in (kind, *get_args(kind))  # a flag without its value
    if is_bare or _is_blank(value) or _is_blank(converted := convert(value, kind, name)):
        raise UserError(f"{name} has no value. It must be {describe(kind)}; for its default, leave it out.")
    return converted


def _is_blank(value: Any) -> bool:
    return any(not (n.strip() if isinstance(n, str) else n) for _, n in nodes(value) if isinstance(n, CAN_BE_EMPTY))


@cache
def field_types(record: type) -> dict[str, Any]:
    """Returns the type of each field of a dataclass, with its annotations."""
    hints = get_type_hints(record, include_extras=True)
    return {field.name: hints[field.name] for field in fields(record)}


def describe(kind: Any) -> str:
    """Returns in words what a type accepts, such as "a whole number from 1"."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return f"{describe(arguments[0])} {arguments[1]}"
    if origin in (Union, types.UnionType):
        return " or ".join(describe(option) for option in arguments if option is not type(None))
    if origin is Literal:
        return ("one of " if len(arguments) > 1 else "") + ", ".join(map(str, arguments))
    if origin in (tuple, list):
        return f"{describe(arguments[0])}, or a list of such"
    return SCALAR_NAMES.get(kind, "a mapping of names to values")


def home_expanded(path: str | os.PathLike) -> Path:
    """Returns the path with a leading ~ replaced by the home folder."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path raises for a name such as ~a.png


def children(node: Any) -> dict[str, Any]:
    """Returns what a mapping or a list holds, by key or index; nothing for any other value."""
    pairs = node.items() if isinstance(node, Mapping) else enumerate(node) if isinstance(node, list | tuple) else ()
    return {str(key): child for key, child in pairs}


def nodes(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields a value and all that is nested in it, each with the keys that lead to it."""
    yield path, node
    for key, child in children(node).items():
        yield from nodes(child, (*path, key))


def map_leaves(change: Callable[[Any], Any], node: Any) -> Any:
    """Returns nested mappings and lists as dicts and lists, with `change` applied to every other value in them."""
    if isinstance(node, Mapping):
        return {key: map_leaves(change, child) for key, child in node.items()}
    return [map_leaves(change, child) for child in node] if isinstance(node, list | tuple | range) else change(node)


def to_plain(value: Any) -> Any:
    """Returns the value as only dicts, lists, text, numbers and None, which YAML and JSON can hold."""
    if is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping | list | tuple):
        return map_leaves(to_plain, value)
    return str(value) if isinstance(value, Path) else value


def _convert(value: Any, kind: Any, name: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin is Annotated:
        number = _convert(value, arguments[0], name)
        if not arguments[1].holds(number):
            raise ValueError(number)
        return number
    if origin in (Union, types.UnionType):
        return _first_fit(value, arguments, name)
    if origin is Literal:
        return arguments[[str(option) for option in arguments].index(str(value).strip().lower())]
    if origin in (tuple, list):
        return origin(_convert(item, arguments[0], name) for item in _items(value, arguments[0]))
    if origin is dict:
        return {str(key): convert(item, arguments[1], f"{name}.{key}") for key, item in _pairs(value).items()}
    if isinstance(kind, type) and is_dataclass(kind):
        return _record(_pairs(value), kind, name)
    return _scalar(value, kind)


def _first_fit(value: Any, options: tuple[Any, ...], name: str) -> Any:
    if type(None) in options and (value is None or str(value).lower() in NOTHING):
        return None
    for option in options:
        try:
            return _convert(value, option, name)
        except (ValueError, TypeError):
            continue
    raise ValueError(value)


def _items(value: Any, kind: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str) or (kind in (Path, Location) and home_expanded(value).exists()):
        return [value]
    if value.startswith("["):
        return list(_parsed(value))
    if get_origin(kind) is Annotated and value.startswith("(") and value.endswith(")"):
        value = value[1:-1]  # only around numbers, since a name may have brackets of its own
    return [item.strip() for item in value.split(",") if item.strip()]


def _pairs(value: Any) -> Mapping[str, Any]:
    if isinstance(value, str):
        value = _parsed(value) if value.startswith("{") else dict([value.split("=", 1)])
    if not isinstance(value, Mapping):
        raise TypeError(value)
    return value


def _parsed(text: str) -> Any:
    """Parses YAML with every item left as text, so 007 stays. Aliases, which could fill the memory, are refused."""
    depth = 0
    for event in yaml.parse(text):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
            raise ValueError(text)
    return yaml.load(text, yaml.BaseLoader)


def _record(values: Mapping[str, Any], kind: Any, name: str) -> Any:
    kinds = field_types(kind)
    for key in values:
        if key not in kinds:
            raise UserError(f"{name} has no entry '{key}'. {suggestion(str(key), kinds)}")
    for field in fields(kind):
        if field.name not in values and field.default is MISSING and field.default_factory is MISSING:
            raise UserError(f"{name} lacks the entry '{field.name}'.")
    return kind(**{key: convert(item, kinds[key], f"{name}.{key}") for key, item in values.items()})


def _scalar(value: Any, kind: Any) -> Any:
    text = str(value).strip()
    if kind is bool and text.lower() in TRUTH:
        return TRUTH[text.lower()]
    if isinstance(value, bool) or not isinstance(value, str | int | float | Path):
        raise TypeError(value)
    if kind is str:
        return str(value)
    if kind is Location:
        return text if "://" in text else str(_scalar(value, Path))
    if kind is Path and text:
        return home_expanded(str(value)).absolute()
    number = float(text)
    if kind is float and math.isfinite(number):
        return number
    if kind is int and number.is_integer():
        return int(text) if text.isdecimal() else value if isinstance(value, int) else int(number)
    raise ValueError(value)
