"""The only code that sees MONAI's parser: it reads the running config's request, and builds its nodes."""

import inspect
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from pydoc import locate
from typing import Any

from monai.bundle import ConfigComponent, ConfigParser, ConfigWorkflow
from monai.utils import ensure_tuple

from tachyvox.bundle_files import BUNDLE_ROOT
from tachyvox.errors import Interrupted, UserError, causes, suggestion, user_error_in
from tachyvox.plan import Network
from tachyvox.records import map_leaves, nodes
from tachyvox.runs.overrides import SEPARATOR, TARGET, as_meant, shipped_config
from tachyvox.workflows.request import Request, parse_request, workflow_help


def read_request(workflow: str) -> Request:
    """Returns the settings and overrides of the config that is running."""
    parser = Nodes.running().parser
    config = parser.get()
    if "help" in config or "h" in config:  # how Fire hands over --help
        print(workflow_help(workflow, f"python -m monai.bundle run {workflow} --config_file FILE"))
        raise SystemExit(0)
    request = parse_request(config, workflow, lambda id: _as_typed(_resolved(parser, id)))
    for id in request.overrides:
        _mend(parser, id)
    if not any(id.split(SEPARATOR)[0] == "network_def" for id in request.overrides):
        return request
    return replace(request, network=_network(parser, shipped_config(workflow)["network_def"]))


@dataclass(frozen=True)
class Nodes:
    """Builds the nodes of a config by their ids, each once."""

    parser: ConfigParser

    @staticmethod
    def running() -> "Nodes":
        """Returns those of the config that has called the present function."""
        parser = _calling("self", ConfigParser)
        assert parser is not None, "only a MONAI config can call this"
        return Nodes(parser)

    def __call__(self, id: str) -> Any:
        return self.parser.get_parsed_content(id)

    def check_overrides(self, request: Request) -> None:
        """Refuses an overridden component that does not exist, or does not take its arguments."""
        for id in self._overridden(request):
            for path, node in nodes(self.parser[id], (id,)):
                if ConfigComponent.is_instantiable(node):
                    _check_arguments(self.parser, SEPARATOR.join(path), node)

    def build_overrides(self, request: Request) -> None:
        """Builds the overridden nodes, so that a failure is blamed on the override."""
        for id in self._overridden(request):
            try:
                self(id)
            except (RuntimeError, ValueError, KeyError, SyntaxError) as error:
                *_, root = causes(error)
                if isinstance(root, UserError | Interrupted) or user_error_in(error):
                    raise
                raise UserError(f"The override of {id} cannot be built: {type(root).__name__}: {root}") from error

    def _overridden(self, request: Request) -> list[str]:
        """Returns the outermost component around each changed leaf, but for the one that is running."""
        ways = (list(accumulate(id.split(SEPARATOR), lambda a, b: a + SEPARATOR + b)) for id in request.overrides)
        ids = (next((id for id in way if ConfigComponent.is_instantiable(self.parser[id])), way[-1]) for way in ways)
        return [id for id in dict.fromkeys(ids) if id != request.workflow]


def find_bundle_root() -> str:
    """Returns the bundle that the running config belongs to, whatever the working directory."""
    workflow = _calling("self", ConfigWorkflow)
    files = _calling("config_file_", (str, list, tuple))  # as MONAI's tools call it, such as verify_net_in_out
    folder = workflow.config_root_path if workflow else files and Path(ensure_tuple(files)[0]).parent
    return str(folder.resolve().parent if folder and folder.resolve().name == "configs" else BUNDLE_ROOT)


def _calling(name: str, kind: Any) -> Any:
    """Returns a caller's variable of this name and kind. MONAI tells a component nothing of the config around it."""
    frame = inspect.currentframe()
    while frame is not None:
        if name in frame.f_code.co_varnames and isinstance(frame.f_locals.get(name), kind):
            return frame.f_locals[name]
        frame = frame.f_back
    return None


def _resolved(parser: ConfigParser, id: str) -> Any:
    try:
        return parser.get_parsed_content(id)
    except (RuntimeError, ValueError, KeyError, SyntaxError) as error:
        raise UserError(f"{id}: MONAI reads a leading $ or @ as code, and that failed: {error}") from error


def _as_typed(value: Any) -> Any:
    """MONAI's parser turns every # into ::, in paths too, where only the first is likely."""
    return map_leaves(lambda leaf: leaf.replace(SEPARATOR, "#") if isinstance(leaf, str) else leaf, value)


def _mend(parser: ConfigParser, id: str) -> None:
    """Makes an overridden node's values what the user meant."""
    node = parser[id]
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
            if "@setup" in value or "@trained" in value:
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
