"""Builds the network that a plan names. That imports it, so a stranger's plan goes through `vetting` first."""

from collections.abc import Mapping
from pydoc import ErrorDuringImport, locate
from typing import Any

from monai.bundle import ComponentLocator
from torch import nn

from tachyvox.errors import UserError, suggestion
from tachyvox.plan import Network

TARGET = "_target_"


def build_network(network: Network, architectures: Mapping[str, type[nn.Module]]) -> nn.Module:
    """Returns a new network: one of the `architectures`, or any torch module that the plan names by its path."""
    kind = architectures.get(network.name) or _module_class(network.name, architectures)
    arguments = {name: _argument(value) for name, value in network.arguments.items()}
    try:
        return kind(**arguments)
    except (TypeError, ValueError, LookupError, ArithmeticError, AssertionError, AttributeError, RuntimeError) as error:
        cause = repr(error)[:300]
        raise UserError(f"The network '{network.name}' cannot be built from its arguments: {cause}.") from error


def full_name(name: str) -> str:
    """Returns a class's name with its module, which may be left out for MONAI's classes."""
    homes = None if "." in name else ComponentLocator().get_component_module_name(name)
    home = homes[0] if isinstance(homes, list) else homes
    return f"{home}.{name}" if home else name


def _argument(value: Any) -> Any:
    if isinstance(value, Mapping) and TARGET in value:
        return build_network(Network(value[TARGET], {key: item for key, item in value.items() if key != TARGET}), {})
    return [_argument(item) for item in value] if isinstance(value, list) else value


def _module_class(name: str, architectures: Mapping[str, type[nn.Module]]) -> type[nn.Module]:
    path = full_name(name)
    try:
        kind = locate(path) if "." in path else None
    except ErrorDuringImport as error:
        raise UserError(f"The network '{name}' cannot be imported: {error.value!r}.") from error
    if kind is None:
        advice = "Is its package installed, or on PYTHONPATH?" if "." in name else suggestion(name, architectures)
        raise UserError(f"There is no network '{name}'. {advice}")
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UserError(f"'{name}' is not a subclass of torch.nn.Module, and a plan may name nothing else.")
    return kind
