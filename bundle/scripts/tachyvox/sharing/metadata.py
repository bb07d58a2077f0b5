"""A packed bundle's metadata.json."""

from importlib.metadata import PackageNotFoundError, version
from typing import Any

import monai
import numpy as np
import torch

from tachyvox import __version__
from tachyvox.bundle_files import BUNDLE_ROOT
from tachyvox.formats.documents import read_json
from tachyvox.sharing.card import CODE_TERMS, Credit
from tachyvox.sharing.record import scores_of
from tachyvox.tasks.interface import Interface, Port
from tachyvox.tasks.standalone import interface_of, interfaces, take_one_input
from tachyvox.workflows.trained import TrainedModel

FORMAT_VERSION = 1
NOT_STATED = "Not stated"
ACTIVATIONS = {
    "softmax": "The output is logits: a softmax over the channels gives probabilities.",
    "sigmoid": "The output is logits: a sigmoid gives each class's probability.",
    "relu": "Set the output's negative values to 0, and divide each sample by its maximum where that is above 1.",
}


def metadata(name: str, model: TrainedModel, credit: Credit) -> dict[str, Any]:
    shipped, interface = read_json(BUNDLE_ROOT / "configs" / "metadata.json"), interface_of(model.task)
    (scores, scores_note), members = scores_of(model), interfaces(model.task)
    return {
        "schema": shipped["schema"],
        "format_version": FORMAT_VERSION,
        "name": name,
        "version": credit.version,
        "changelog": {credit.version: f"Packed by tachyvox {__version__}"},
        "tachyvox_version": __version__,
        "monai_version": monai.__version__,
        "pytorch_version": torch.__version__.partition("+")[0],
        "numpy_version": np.__version__,
        "required_packages_version": {
            package: _installed(package) or tested for package, tested in shipped["required_packages_version"].items()
        },
        "task": model.plan.task.capitalize(),
        "description": credit.description or f"This model {interface.summary}.",
        "authors": credit.authors or NOT_STATED,
        "copyright": f"{credit.terms} {CODE_TERMS}",
        "data_source": credit.data_source or NOT_STATED,
        "intended_use": "Research. Not for diagnosis or treatment.",
        "eval_metrics": scores,
        "eval_metrics_note": scores_note,
        **usage(interface),
        **({} if take_one_input(members) else {"members": [usage(member) for member in members]}),
    }


def usage(interface: Interface) -> dict[str, Any]:
    """How to feed the network, and how to read its output."""
    activation = [ACTIVATIONS[interface.activation]] if interface.activation else []
    return {
        "network_data_format": {
            "inputs": {"image": _tensor(interface.input)},
            "outputs": {"pred": _tensor(interface.output)},
        },
        "preprocessing": list(interface.preprocessing),
        "postprocessing": [*activation, *interface.postprocessing],
        "parameters": {**interface.facts, "activation": interface.activation},
    }


def as_text(content: Any) -> Any:
    """MONAI parses metadata as a config, where a leading $, @ or % is code or a reference. A space prevents that."""
    if isinstance(content, dict):
        return {key: as_text(item) for key, item in content.items()}
    if isinstance(content, list):
        return [as_text(item) for item in content]
    return f" {content}" if isinstance(content, str) and content.startswith(("$", "@", "%")) else content


def _tensor(port: Port) -> dict[str, Any]:
    return {
        "type": port.type,
        "format": port.format,
        "modality": {"hounsfield": "CT", "kspace": "MR"}.get(port.format, "n/a"),
        "num_channels": len(port.channels),
        "spatial_shape": list(port.spatial_shape),
        "dtype": port.dtype,
        "value_range": list(port.value_range),
        "is_patch_data": port.is_patch_data,
        "channel_def": {str(index): name for index, name in enumerate(port.channels)},
    }


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
