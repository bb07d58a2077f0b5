"""What a user asks of a workflow: its settings and overrides, checked without importing torch; and its --help."""

import json
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tachyvox.errors import UserError, suggestion
from tachyvox.plan import Network
from tachyvox.records import children, convert_given, describe, field_types, map_leaves, nodes
from tachyvox.runs.overrides import SEPARATOR, TARGET, as_meant, changed_leaves, shipped_config
from tachyvox.settings import Settings, parse_settings, settings_of, unknown_setting
from tachyvox.tasks import TASKS

MONAI_IDS = ("_meta_", "imports", "initialize", "finalize", "save_execute_config")

WIDTH = 100
ON_OVERRIDES = (
    "Any node of the workflow's YAML can be overridden too, such as --loss, --network_def or --optimizer#lr. "
    "--args_file FILE reads settings from a YAML or JSON file."
)


@dataclass(frozen=True)
class Request:
    """A workflow's settings, and what the user changed in its YAML."""

    workflow: str
    settings: Settings
    overrides: dict[str, Any]  # the changed leaves by id, as plain values
    device: str | None = None  # if the user named one
    network: Network | None = None  # if the user overrode `network_def`


def parse_request(config: Mapping[str, Any], workflow: str, value_of: Callable[[str], Any]) -> Request:
    """Sets a config against the shipped one. `value_of` gives a node's value; `...` where it is not known yet."""
    shipped, names = shipped_config(workflow), [entry.name for entry in settings_of(workflow)]
    _refuse_unknown_ids(config, shipped)
    values = {name: value for name in names if name in config and (value := value_of(name)) is not ...}
    task = convert_given(values.get("task", "auto"), _kind("task"), "task")
    leaves = changed_leaves({id: node for id, node in config.items() if id not in (*names, *MONAI_IDS)}, shipped)
    plain = json.loads(json.dumps(leaves, default=lambda value: type(value).__qualname__))
    overrides = {
        id: map_leaves(as_meant, node) for id, node in plain.items() if not re.match(r"(device|bundle_root)\b", id)
    }
    own = value_of("device") if "device" in leaves else ...
    device = None if own is ... else convert_given(str(own), str, "device")
    return Request(workflow, parse_settings({**values, "task": task}, workflow), overrides, device)


def _kind(setting: str) -> Any:
    return Literal[("auto", *TASKS)] if setting == "task" else field_types(Settings)[setting]


def apply_override(config: dict[str, Any], id: str, value: Any) -> None:
    """Sets a node as MONAI does, but refuses an id whose parents do not exist."""
    *parents, last = id.replace("#", SEPARATOR).split(SEPARATOR)
    node: Any = config
    for depth, key in enumerate([*parents, last]):
        keys = list(children(node)) if isinstance(node, list | dict) else []
        if key not in keys and not (depth == len(parents) and isinstance(node, dict)):
            raise UserError(f"The override '{id}' names nothing: there is no '{key}'. {suggestion(key, keys)}")
        index = int(key) if isinstance(node, list) else key
        if depth == len(parents):
            node[index] = value
        else:
            node = node[index]


def _refuse_unknown_ids(config: Mapping[str, Any], shipped: Mapping[str, Any]) -> None:
    """Refuses a new id that nothing refers to. MONAI would take a mistyped one for a new node, and run on."""
    texts = "\n".join(node for _, node in nodes(config) if isinstance(node, str)).replace("#", SEPARATOR)
    groups = {"": (config, shipped)}
    for name, node in shipped.items():
        if isinstance(node, dict) and TARGET not in node and isinstance(config.get(name), dict):
            groups[name + SEPARATOR] = (config[name], node)
    for prefix, (own, known) in groups.items():
        if prefix and own and known.keys() - own.keys():
            one = prefix.replace(SEPARATOR, "#") + str(next(iter(own)))
            raise UserError(f"A nested override replaces all of {prefix.removesuffix(SEPARATOR)}. Write it as {one}.")
        for key in own.keys() - known.keys() - set(MONAI_IDS):
            if not re.search(rf"[@%]{re.escape(prefix + str(key))}(?!\w)", texts):
                raise unknown_setting(prefix + str(key), [prefix + name for name in known])


def workflow_help(workflow: str, usage: str, more: str = "") -> str:
    """Returns the text of --help, from the table of settings."""
    lines = [f"Usage: {usage} [--SETTING VALUE ...]", *(["", textwrap.fill(more, WIDTH)] if more else [])]
    entries = settings_of(workflow)
    for tasks in dict.fromkeys(entry.metadata["tasks"] for entry in entries):
        lines += ["", f"Settings for {' and '.join(tasks)}:" if tasks else "Settings:"]
        for entry in (entry for entry in entries if entry.metadata["tasks"] == tasks):
            default = "" if entry.default is None else f"; default {str(entry.default).lower()}"
            lines.append(f"  --{entry.name}  ({describe(_kind(entry.name))}{default})")
            lines += textwrap.wrap(entry.metadata["meaning"], WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join([*lines, "", textwrap.fill(ON_OVERRIDES, WIDTH)])
