"""Builds the network that a plan names. A plan is data: it can name a torch module, and no other code."""

from collections.abc import Mapping
from pydoc import ErrorDuringImport, locate
from typing import Any

from monai.bundle import ComponentLocator
from torch import nn

from tachyvox.errors import UserError, suggestion
from tachyvox.plan import Network

TARGET = "_target_"


def build_network(network: Network, architectures: Mapping[str, type[nn.Module]]) -> nn.Module:
    kind = architectures.get(network.name) or _module_class(network.name, architectures)
    arguments = {name: _argument(value) for name, value in network.arguments.items()}
    try:
        return kind(**arguments)
    except (TypeError, ValueError, KeyError, IndexError) as error:
        raise UserError(f"The network '{network.name}' cannot be built from its arguments: {error!r}.") from error


def _argument(value: Any) -> Any:
    if isinstance(value, Mapping) and TARGET in value:
        return build_network(Network(value[TARGET], {key: item for key, item in value.items() if key != TARGET}), {})
    return [_argument(item) for item in value] if isinstance(value, list) else value


def _module_class(name: str, architectures: Mapping[str, type[nn.Module]]) -> type[nn.Module]:
    homes = None if "." in name else ComponentLocator().get_component_module_name(name)
    home = homes[0] if isinstance(homes, list) else homes
    try:
        kind = locate(f"{home}.{name}" if home else name) if home or "." in name else None
    except ErrorDuringImport as error:
        raise UserError(f"The network '{name}' cannot be imported: {error.value!r}.") from error
    if kind is None:
        advice = "Is its package installed, or on PYTHONPATH?" if "." in name else suggestion(name, architectures)
        raise UserError(f"There is no network '{name}'. {advice}")
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UserError(f"'{name}' is not a subclass of torch.nn.Module, and a plan may name nothing else.")
    return kind
