"""The overrides of a config as runs store them: only the leaves that the user changed, by their ids."""

import re
from collections.abc import Mapping
from typing import Any

from tachyvox.bundle_files import CONFIG_FILES
from tachyvox.formats.documents import read_yaml
from tachyvox.records import children, field_types, nodes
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


def is_expression(value: Any) -> bool:
    """Returns whether a value holds a MONAI expression or reference, which only the running config can resolve."""
    return any(isinstance(node, str) and node.startswith(("$", "@", "%")) for _, node in nodes(value))


def changed_leaves(config: Any, shipped: Any, id: str = "") -> dict[str, Any]:
    """Returns what differs from the shipped config, by id. A node that was replaced, not changed, comes whole."""
    own, known = children(config), children(shipped)
    is_changed_in_place = known and type(config) is type(shipped) and known.keys() <= own.keys()
    if id and not (is_changed_in_place and (isinstance(config, dict) or len(own) == len(known))):
        return {} if config == shipped else {id: config}
    prefix = id and id + SEPARATOR
    parts = (changed_leaves(node, known.get(key, ...), prefix + key) for key, node in own.items())
    return {leaf: value for part in parts for leaf, value in part.items()}


def comparable(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns training's overrides in one form, whether they were typed as whole nodes or as leaves."""
    shipped = {**_leaves(shipped_config("training")), "optimizer::params": "$@network.parameters()"}
    settings = {name: value for name, value in overrides.items() if name in field_types(Settings)}
    leaves = _leaves({id: node for id, node in overrides.items() if id not in settings})
    return {**settings, **{id: as_meant(value) for id, value in leaves.items() if shipped.get(id, ...) != value}}


def from_version_1(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Reduces the whole nodes that format version 1 stored to the leaves that the user changed."""
    overrides = dict(overrides)
    handlers, own = overrides.get("train::handlers"), len(shipped_config("training")["train"]["own_handlers"])
    if isinstance(handlers, list) and FIRST_WIRING.search(str(handlers[own - 1 : own])):  # the trainer's came first
        overrides |= {"train::own_handlers": handlers[:own], "train::handlers": handlers[own:]}
    return {id: value for id, value in comparable(overrides).items() if not FIRST_WIRING.search(str(value))}


def _leaves(config: Mapping[str, Any]) -> dict[str, Any]:
    return {SEPARATOR.join(path): node for path, node in nodes(config) if path and not children(node)}
