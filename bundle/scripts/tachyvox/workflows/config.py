"""Reads the config that MONAI is running: its settings, and what the user overrode."""

import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from pydoc import locate
from typing import Any, TypeVar

from monai.bundle import ConfigComponent, ConfigParser, ConfigWorkflow

from tachyvox.bundle_files import BUNDLE_ROOT
from tachyvox.errors import UserError, suggestion
from tachyvox.plan import Network
from tachyvox.records import convert_given
from tachyvox.settings import Settings, parse_settings, settings_of
from tachyvox.workflows.help import workflow_help
from tachyvox.workflows.overrides import (
    SEPARATOR,
    TARGET,
    as_meant,
    overridden_nodes,
    refuse_unknown_ids,
    shipped_config,
)

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    settings: Settings
    overrides: dict[str, Any]  # by id, as plain values
    device: str | None  # if the user named one
    network: Network | None  # if the user overrode `network_def`


def read_request(workflow: str) -> Request:
    parser, shipped = calling(ConfigParser), shipped_config(workflow)
    assert parser is not None, "only a MONAI config can call this"
    config = parser.get()
    if "help" in config or "h" in config:  # how Fire hands over --help
        print(workflow_help(workflow, f"python -m monai.bundle run {workflow} --config_file FILE"))
        raise SystemExit(0)
    refuse_unknown_ids(config, shipped)
    names = [entry.name for entry in settings_of(workflow) if entry.name in config]
    settings = parse_settings({name: _as_typed(_resolved(parser, name)) for name in names}, workflow)
    for id in overridden_nodes(config, workflow):
        _mend(parser, id)
    overrides = overridden_nodes(config, workflow)
    device = convert_given(str(_resolved(parser, "device")), str, "device") if "device" in overrides else None
    network = _network(parser, shipped["network_def"]) if "network_def" in overrides else None
    plain = json.loads(json.dumps(overrides, default=lambda value: type(value).__qualname__))
    return Request(
        settings, {id: node for id, node in plain.items() if id not in ("device", "bundle_root")}, device, network
    )


def find_bundle_root() -> str:
    """The bundle that the config belongs to, whatever the working directory."""
    workflow = calling(ConfigWorkflow)
    folder = workflow and Path(workflow.config_root_path).resolve()
    return str(folder.parent if folder and folder.name == "configs" else BUNDLE_ROOT)


def built_node(id: str) -> Any:
    """Another node of the config that is running."""
    parser = calling(ConfigParser)
    assert parser is not None, "only a MONAI config can call this"
    return parser.get_parsed_content(id)


def calling(kind: type[T]) -> T | None:
    """MONAI tells a component nothing of the config around it, so its parser is found on the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames and isinstance(frame.f_locals.get("self"), kind):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def _resolved(parser: ConfigParser, id: str) -> Any:
    try:
        return parser.get_parsed_content(id)
    except (RuntimeError, ValueError, KeyError, SyntaxError) as error:
        raise UserError(f"{id}: MONAI reads a leading $ or @ as code, and that failed: {error}") from error


def _as_typed(value: Any) -> Any:
    """MONAI's parser turns every # into ::, in paths too, where only the first is likely."""
    if isinstance(value, dict):
        return {key: _as_typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_typed(item) for item in value]
    return value.replace(SEPARATOR, "#") if isinstance(value, str) else value


def _mend(parser: ConfigParser, id: str) -> None:
    """Makes an overridden node's values what the user meant, and refuses arguments that its component lacks."""
    node = parser[id]
    if ConfigComponent.is_instantiable(node):
        _check_arguments(parser, id, node)
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            _mend(parser, f"{id}{SEPARATOR}{key}")
    elif as_meant(node) is not node:
        # In place: assigning through the parser would reset it in the middle of its work.
        parent, _, key = id.rpartition(SEPARATOR)
        parser[parent][int(key) if isinstance(parser[parent], list) else key] = as_meant(node)
        parser.ref_resolver.items[id].update_config(as_meant(node))


def _check_arguments(parser: ConfigParser, id: str, node: dict[str, Any]) -> None:
    if not isinstance(node[TARGET], str) or node[TARGET].startswith(("$", "@")):
        return
    component = ConfigComponent(node, locator=parser.locator)
    target = locate(component.resolve_module_name())
    if not callable(target):
        raise UserError(f"{id}: there is no class or function '{node[TARGET]}'. Is it installed, or on PYTHONPATH?")
    parameters = inspect.signature(target).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in component.resolve_args().keys() - parameters.keys():
            raise UserError(f"{id}: {node[TARGET]} takes no '{name}'. {suggestion(name, parameters)}")


def _network(parser: ConfigParser, shipped: dict[str, Any]) -> Network:
    """The override as plain values, for the plan: inference rebuilds the network from there."""
    node = parser["network_def"]
    if not ConfigComponent.is_instantiable(node) or not isinstance(node[TARGET], str):
        raise UserError(
            "network_def must be a node with a _target_ that names a torch module, so that a plan can hold it."
        )

    def plain(value: Any, id: str) -> Any:
        if isinstance(value, dict):
            return {key: plain(item, f"{id}{SEPARATOR}{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, f"{id}{SEPARATOR}{index}") for index, item in enumerate(value)]
        if isinstance(value, str) and value.startswith(("$", "@")) and id in parser.ref_resolver.items:
            if "@job" in value or "@trained" in value:
                raise UserError(f"{id} cannot refer to the plan, since it becomes part of the plan.")
            return plain(_resolved(parser, id), "")
        if not isinstance(value, str | int | float | None):
            raise UserError(f"network_def: a plan holds only plain values, not a {type(value).__name__}.")
        return value

    own = {
        key: value
        for key, value in node.items()
        if key not in ConfigComponent.non_arg_keys and value != shipped.get(key, ...)
    }
    return Network("" if node[TARGET] == shipped[TARGET] else node[TARGET], plain(own, "network_def"))
