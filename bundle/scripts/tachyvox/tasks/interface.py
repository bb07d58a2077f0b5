"""What a model's network takes and gives, for those who use it outside tachyvox."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tachyvox.plan import Plan
from tachyvox.scans.normalization import Channel

NORMALIZATIONS = {
    "zscore": "subtract its mean, and divide by its standard deviation",
    "zscore_nonzero": "subtract the mean of its non-zero values, and divide by their standard deviation; zeros stay 0",
    "ct": "clip to [{0.clip[0]}, {0.clip[1]}], subtract {0.mean} and divide by {0.deviation}",
    "magnitude": "subtract its 0.1th percentile, and divide by the mean of the tissue, as "
    "tachyvox.scans.normalization.tissue_levels gives it",
    "ct_asinh": "clip to [{0.clip[0]}, {0.clip[1]}], subtract {0.mean}, divide by {0.deviation} and take the asinh",
    "fixed": "subtract {0.mean} and divide by {0.deviation}",
    "colour": "divide by white (255, or 65535 for 16 bits), subtract {0.mean} and divide by {0.deviation}",
    "rescale": "map its minimum to 0 and its maximum to 1",
    "none": "leave its values as they are",
}
TRIAL_BATCHES = (2, 1, 3)


@dataclass(frozen=True)
class Port:
    """A tensor of the shape (batch, channels, *spatial_shape), in the terms of MONAI's metadata.json."""

    type: str
    format: str
    channels: tuple[str, ...]
    spatial_shape: tuple[int | str, ...]
    is_patch_data: bool = False
    dtype: str = "float32"
    value_range: tuple[float, ...] = ()


@dataclass(frozen=True)
class Interface:
    """A network's input and output, and the steps before and after it."""

    summary: str  # completes "This model ..."
    input: Port
    output: Port
    preprocessing: tuple[str, ...]  # the steps from a file to the input
    activation: str | None  # softmax, sigmoid or relu, where the output is logits
    postprocessing: tuple[str, ...]  # the steps after the activation
    facts: dict[str, Any]  # the numbers in these steps, for programs
    multiples: tuple[int, ...] = ()  # if given, the input's sides may be any multiples of these
    onnx_obstacle: str | None = None
    exported_call: str | None = None  # where an exported network takes more than `input`
    own_trials: Callable[[], Sequence[Mapping[str, Tensor]]] | None = None

    def trials(self) -> Sequence[Mapping[str, Tensor]]:
        """Returns arguments, by name, on which an exported network must agree with the original."""
        if self.own_trials:
            return self.own_trials()
        generator, trials = torch.Generator().manual_seed(0), []
        for index, batch in enumerate(TRIAL_BATCHES):
            sides = np.array(self.input.spatial_shape, int) + np.multiply(self.multiples or 0, index)
            noise = torch.randn(batch, len(self.input.channels), *sides.tolist(), generator=generator)
            trials.append({"image": noise / batch + index / 4})
        return trials


def plain_interface(plan: Plan, size: tuple[int, ...]) -> Interface:
    """Returns what the arguments of a plan's network say of it, for a task that describes no more."""
    arguments = plan.network.arguments
    shape = size or (64,) * arguments.get("spatial_dims", 3)
    taken, given = (tuple(map(str, range(arguments.get(end, 1)))) for end in ("in_channels", "out_channels"))
    ports = Port("image", "magnitude", taken, shape), Port("image", "magnitude", given, shape)
    steps = (f"Preprocess the scan as tachyvox's task {plan.task} does.",)
    return Interface(f"is for {plan.task}", *ports, steps, None, (), plan.recipe)


def normalization_steps(channels: Sequence[Channel]) -> list[str]:
    """Says in a sentence for each channel how it is normalized."""
    return [
        f"Channel {index} ({channel.name}): {NORMALIZATIONS[channel.normalization].format(channel)}."
        for index, channel in enumerate(channels)
    ]


def magnitude_format(channels: Sequence[Channel]) -> str:
    """Returns the format that MONAI's metadata gives an image with these channels."""
    return "hounsfield" if all(channel.is_ct for channel in channels) else "magnitude"


def times(values: Sequence[Any]) -> str:
    """Returns sizes as text, such as 64×64×32."""
    return "×".join(f"{value:.3g}" if isinstance(value, float) else str(value) for value in values)
