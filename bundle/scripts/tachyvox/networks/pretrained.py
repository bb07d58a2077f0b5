"""Loads ImageNet weights into a ResNet encoder. They come as safetensors, which cannot hold code."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tachyvox.errors import UserError
from tachyvox.networks.resnet import ResNetEncoder
from tachyvox.records import home_expanded

EXAMPLE = "timm/resnet18.a1_in1k"
WEIGHTS_FILE = "model.safetensors"

Weights = dict[str, torch.Tensor]


def read_pretrained(name: str) -> Weights:
    """Reads an encoder's weights from a repository on Hugging Face or a file, without ImageNet's last layer."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    path = home_expanded(name) if name.endswith(".safetensors") else _download(name)
    try:
        weights = {key: tensor for key, tensor in load_file(path).items() if not key.startswith("fc.")}
    except (OSError, SafetensorError) as error:
        raise UserError(f"pretrained: cannot read {path}: {error}.") from error
    if not _is_plain_resnet(weights):
        raise UserError(f"pretrained: {name} is not a plain ResNet with timm's names, such as {EXAMPLE}.")
    return weights


def encoder_arguments(weights: Weights) -> dict[str, Any]:
    """Returns the `blocks`, `width` and `bottleneck` of the ResNet that these weights are for."""
    blocks = [sum(bool(re.fullmatch(rf"layer{n}\.\d+\.conv1\.weight", key)) for key in weights) for n in range(1, 5)]
    return {"blocks": blocks, "width": len(weights["conv1.weight"]), "bottleneck": "layer1.0.conv3.weight" in weights}


def load_encoder(network: nn.Module, weights: Weights) -> nn.Module:
    """Loads the weights into the network's encoder. An image without three channels is seen as a grey picture."""
    encoder = getattr(network, "encoder", None)
    if not isinstance(encoder, ResNetEncoder):
        raise UserError("pretrained needs the network that the plan chooses for it; leave network_def unset.")
    first, channels = weights["conv1.weight"], encoder.conv1.in_channels
    if channels != first.shape[1]:
        first = first.sum(1, keepdim=True).expand(-1, channels, -1, -1) / channels
    try:
        encoder.load_state_dict({**weights, "conv1.weight": first})
    except RuntimeError as error:
        raise UserError("pretrained: its weights do not fit the plan's network.") from error
    return network


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, WEIGHTS_FILE))
    except Exception as error:  # the hub's errors share no class with those of its HTTP library
        raise UserError(
            f"pretrained: cannot download {name} from Hugging Face ({type(error).__name__}). Check the name and the "
            f"network; or fetch its {WEIGHTS_FILE} elsewhere, and give that file."
        ) from error


def _is_plain_resnet(weights: Weights) -> bool:
    if "conv1.weight" not in weights:
        return False
    with torch.device("meta"):
        expected = ResNetEncoder(2, 3, **encoder_arguments(weights), smooth=False).state_dict()
    shapes = [{key: value.shape for key, value in one.items() if value.ndim} for one in (weights, expected)]
    return shapes[0] == shapes[1] and "layer4.0.conv1.weight" in weights
