"""The overrides of a config as runs store them: only the leaves that the user changed, by their ids."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tachyvox.bundle_files import CONFIG_FILES
from tachyvox.formats.documents import read_yaml
from tachyvox.records import field_types
from tachyvox.settings import Settings

SEPARATOR = "::"
TARGET = "_target_"
NUMBER = re.compile(r"[-+]?\d*\.?\d+e[-+]?\d+", re.IGNORECASE)
FIRST_WIRING = re.compile(r"@(job|train::deal|validate::procedure)\b|tachyvox\.(workflows|engine|data)\.")
WORDS = {"true": True, "false": False, "null": None}


def shipped_config(workflow: str) -> dict[str, Any]:
    """Returns a workflow's YAML file as this package ships it."""
    return dict(read_yaml(CONFIG_FILES[workflow]))


def as_meant(value: Any) -> Any:
    """Returns `false`, `null` and `1e-4` as values, where Fire or YAML has left them as text."""
    if isinstance(value, str):
        return float(value) if NUMBER.fullmatch(value) else WORDS.get(value, value)
    return value


def changed_leaves(config: Any, shipped: Any, id: str = "") -> dict[str, Any]:
    """Returns what differs from the shipped config, by id. A node that was replaced, not changed, comes whole."""
    own, known = _children(config), _children(shipped)
    is_changed_in_place = known and type(config) is type(shipped) and known.keys() <= own.keys()
    if id and not (is_changed_in_place and (isinstance(config, dict) or len(own) == len(known))):
        return {} if config == shipped else {id: config}
    parts = (changed_leaves(node, known.get(key, ...), _joined(id, key)) for key, node in own.items())
    return {leaf: value for part in parts for leaf, value in part.items()}


def comparable(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns training's overrides in one form, whether they were typed as whole nodes or as leaves."""
    shipped = {**dict(_leaves(shipped_config("training"))), "optimizer::params": "$@network.parameters()"}
    settings = {name: value for name, value in overrides.items() if name in field_types(Settings)}
    leaves = _leaves({id: node for id, node in overrides.items() if id not in settings})
    return {**settings, **{id: as_meant(value) for id, value in leaves if shipped.get(id, ...) != value}}


def from_version_1(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Reduces the whole nodes that format version 1 stored to the leaves that the user changed."""
    overrides = dict(overrides)
    handlers, own = overrides.get("train::handlers"), len(shipped_config("training")["train"]["own_handlers"])
    if isinstance(handlers, list) and FIRST_WIRING.search(str(handlers[own - 1 : own])):  # the trainer's came first
        overrides |= {"train::own_handlers": handlers[:own], "train::handlers": handlers[own:]}
    return {id: value for id, value in comparable(overrides).items() if not FIRST_WIRING.search(str(value))}


def _children(node: Any) -> dict[str, Any]:
    if isinstance(node, Mapping | list | tuple):
        return {str(key): child for key, child in (node.items() if isinstance(node, Mapping) else enumerate(node))}
    return {}


def _leaves(node: Any, id: str = "") -> Iterator[tuple[str, Any]]:
    for key, child in _children(node).items():
        yield from _leaves(child, _joined(id, key)) if _children(child) else [(_joined(id, key), child)]


def _joined(id: str, key: str) -> str:
    return f"{id}{SEPARATOR}{key}" if id else key
