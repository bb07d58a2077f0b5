"""Checks the network of a plan that someone else wrote, before anything is imported or allocated for it."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from monai.networks import nets
from torch import nn
from torch.overrides import TorchFunctionMode

from tachyvox.errors import UserError
from tachyvox.networks.build import TARGET, build_network, full_name
from tachyvox.plan import Network
from tachyvox.records import nodes

# Their arguments name no file and no code. Those that can download do so only if `pretrained`, which is refused.
MONAI_NETWORKS = (
    *("AttentionUnet", "BasicUNet", "DynUNet", "FlexibleUNet", "HighResNet", "MedNeXt", "SegResNet", "SegResNetDS"),
    *("SwinUNETR", "UNet", "UNETR", "VNet", "Classifier", "DenseNet", "DenseNet121", "DenseNet169", "DenseNet201"),
    *("DenseNet264", "EfficientNetBN", "ResNet", "SENet", "SEResNet50", "SEResNet101", "SEResNeXt50"),
)
TORCH_LAYERS = ("activation", "batchnorm", "conv", "dropout", "instancenorm", "linear", "normalization", "pooling")
MAX_VALUES = 10_000
MAX_NUMBER = 2**16
MAX_OPERATIONS_PER_WEIGHT = 100  # building a layer takes about ten
SPARE_OPERATIONS = 2000


def require_vetted(network: Network, architectures: Mapping[str, type[nn.Module]]) -> None:
    """Refuses a network that names a device, has huge arguments, or uses a class not known to be harmless."""
    values = [node for _, node in nodes(network.arguments)]
    if len(values) > MAX_VALUES or any(isinstance(node, int | float) and abs(node) > MAX_NUMBER for node in values):
        raise UserError(f"its network has more than {MAX_VALUES:,} arguments, or one above {MAX_NUMBER:,}")
    mappings = [node for node in values if isinstance(node, Mapping)]
    if any("device" in node for node in mappings):
        raise UserError("its network names a device")
    if network.name not in architectures:
        _require_vetted_class(network.name, network.arguments, architectures)
    for node in mappings:
        if TARGET in node:
            _require_vetted_class(str(node[TARGET]), node, {})


def outline(network: Network, architectures: Mapping[str, type[nn.Module]], weights: int) -> nn.Module:
    """Builds the network with shapes but no values, and gives up once it has far more layers than `weights`."""
    with torch.device("meta"), _Budget(SPARE_OPERATIONS + MAX_OPERATIONS_PER_WEIGHT * weights):
        return build_network(network, architectures)


class _Budget(TorchFunctionMode):
    def __init__(self, operations: int) -> None:
        super().__init__()
        self._left = operations

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._left -= 1
        if self._left < 0:
            raise UserError("The plan's network has far more layers than the model has weights.")
        # Transformers read their layers' dropout rates from a linspace, which therefore needs values.
        needs_values = function is torch.linspace and args[2:] and args[2] <= MAX_VALUES
        return function(*args, **{**(kwargs or {}), **({"device": "cpu"} if needs_values else {})})


def _require_vetted_class(name: str, arguments: Mapping[str, Any], architectures: Mapping[str, type]) -> None:
    module, _, attribute = full_name(name).rpartition(".")
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)  # an import would already run code
    vetted = [*architectures.values(), *(getattr(nets, one) for one in MONAI_NETWORKS)]
    layers = [f"torch.nn.modules.{one}" for one in TORCH_LAYERS]
    if not (isinstance(kind, type) and issubclass(kind, nn.Module) and (kind in vetted or kind.__module__ in layers)):
        raise UserError(f"'{name}' is not a subclass of torch.nn.Module that is known to be harmless")
    pretrained = inspect.signature(kind).parameters.get("pretrained")
    if arguments.get("pretrained", pretrained.default if pretrained else False) is not False:
        raise UserError(f"'{name}' would download or load weights, as `pretrained` is not false")
