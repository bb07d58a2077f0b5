"""Finds what a user changed in a workflow's config. MONAI takes a mistyped id for a new one, and runs on."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tachyvox.bundle_files import CONFIG_FILES
from tachyvox.errors import UserError, suggestion
from tachyvox.formats.documents import read_yaml
from tachyvox.settings import settings_of, unknown_setting

SEPARATOR = "::"
TARGET = "_target_"
MONAI_IDS = ("_meta_", "imports", "initialize", "finalize", "save_execute_config")
NUMBER = re.compile(r"[-+]?\d*\.?\d+e[-+]?\d+", re.IGNORECASE)
FIRST_WIRING = {  # as in the runs that 0.1.0 stored
    "optimizer": {TARGET: "tachyvox.engine.optimizer.AdamW", "params": "$@network.parameters()"},
    "network": {"recompute": "$@job.settings.recompute"},
}
WORDS = {"true": True, "false": False, "null": None}


def shipped_config(workflow: str) -> dict[str, Any]:
    return dict(read_yaml(CONFIG_FILES[workflow]))


def apply_override(config: dict[str, Any], id: str, value: Any) -> None:
    """As MONAI does, but with a message when the way to the id leads nowhere."""
    *parents, last = id.replace("#", SEPARATOR).split(SEPARATOR)
    node: Any = config
    for depth, key in enumerate([*parents, last]):
        keys = (
            list(map(str, range(len(node)))) if isinstance(node, list) else list(node) if isinstance(node, dict) else []
        )
        if key not in keys and not (depth == len(parents) and isinstance(node, dict)):
            raise UserError(f"The override '{id}' names nothing: there is no '{key}'. {suggestion(key, keys)}")
        index = int(key) if isinstance(node, list) else key
        if depth == len(parents):
            node[index] = value
        else:
            node = node[index]


def refuse_unknown_ids(config: Mapping[str, Any], shipped: Mapping[str, Any]) -> None:
    """A new id is the user's own node only if something refers to it."""
    texts = "\n".join(_texts(config)).replace("#", SEPARATOR)
    groups = {"": (config, shipped)}
    for name, node in shipped.items():
        if isinstance(node, dict) and TARGET not in node and isinstance(config.get(name), dict):
            groups[name + SEPARATOR] = (config[name], node)
    for prefix, (own, known) in groups.items():
        for key in own.keys() - known.keys() - set(MONAI_IDS):
            if not re.search(rf"[@%]{re.escape(prefix + str(key))}(?!\w)", texts):
                raise unknown_setting(prefix + str(key), [prefix + name for name in known])


def overridden_nodes(config: Mapping[str, Any], workflow: str) -> dict[str, Any]:
    """By id, the nodes that are not the shipped ones. A component counts as a whole; settings are left out."""
    skipped = {entry.name for entry in settings_of(workflow)} | set(MONAI_IDS)
    return dict(
        _differences({id: node for id, node in config.items() if id not in skipped}, shipped_config(workflow), "")
    )


def as_changes(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's overrides without the wiring that the user left as it was, which differs between releases."""
    wiring = dict(_differences(shipped_config("training"), {"train": {}, "validate": {}, "datasets": {}}, ""))

    def changed(id: str, node: dict[str, Any]) -> dict[str, Any]:
        shipped = [own for own in (wiring.get(id), FIRST_WIRING.get(id)) if isinstance(own, dict)]
        return {key: value for key, value in node.items() if all(own.get(key, ...) != value for own in shipped)}

    return {
        id: changed(id, node) if isinstance(node, dict) and TARGET in node else node for id, node in overrides.items()
    }


def as_meant(value: Any) -> Any:
    """Fire leaves `false` and `null` as text, and YAML does so with `1e-4`."""
    if isinstance(value, str):
        return float(value) if NUMBER.fullmatch(value) else WORDS.get(value, value)
    return value


def _differences(config: Mapping[str, Any], shipped: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, node in config.items():
        original = shipped.get(key)
        if isinstance(node, dict) and isinstance(original, dict) and TARGET not in original:
            yield from _differences(node, original, f"{prefix}{key}{SEPARATOR}")
        elif node != original:
            yield f"{prefix}{key}", node


def _texts(node: Any) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, Mapping | list | tuple):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _texts(child)
