"""A reconstruction network, described for those who use it outside tachyvox."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tachyvox.records import to_plain
from tachyvox.tasks.interface import Interface, Port
from tachyvox.tasks.reconstruction.sample import Masking

ANY_SIZE = ("63+n", "63+p")  # MONAI's way to say "from 64 up"
TRIALS = (  # the shape of k-space, the crop, and the centre lines
    ((2, 3, 90, 76), (70, 66), 6),
    ((1, 1, 64, 64), (64, 64), 0),
    ((3, 2, 161, 135), (131, 129), 9),
)
CALL = (
    "network(kspace, mask, centre_lines, crop) gives (batch, rows, columns) of the crop. `mask` is bool (batch, "
    "columns); `centre_lines` is int64 (batch,), the fully sampled columns in the middle, or 0 to find them; `crop` is "
    "int64 (2,), the result's rows and columns, each from 64 up to those of k-space."
)


def describe(masking: Masking) -> Interface:
    """Returns what a reconstruction network takes and gives."""
    factors = " or ".join(f"{factor:g}×" for factor in masking.accelerations)
    coils = ("a receiver coil; give as many channels as there are coils",)
    return Interface(
        summary=f"reconstructs MR slices from k-space that is undersampled {factors} by {masking.mask_type} masks",
        input=Port("image", "kspace", coils, ANY_SIZE, dtype="complex64"),
        output=Port("image", "magnitude", ("root sum of squares of the coil images",), ANY_SIZE),
        preprocessing=(
            "Take a slice's k-space as complex64 (coils, rows, columns), centred, in any unit.",
            "Set the columns that were not measured to zero.",
        ),
        activation=None,
        postprocessing=("The output is the image's magnitude, in the unit of k-space (an orthonormal FFT).",),
        facts=to_plain(masking),
        onnx_obstacle="a reconstruction network computes with complex numbers, which ONNX's operators do not take",
        exported_call=CALL,
        own_trials=_trials,
    )


def taking_kspace_alone(network: nn.Module) -> nn.Module:
    """Lets the network be called with k-space alone, as MONAI's tools do. Its names and the full call stay."""
    network.forward = partial(_forward, network.forward)
    return network


def _forward(forward: Callable[..., Tensor], kspace: Tensor, *rest: Any, **named: Any) -> Tensor:
    """Calls the network. Given k-space alone, columns of zeros count as unmeasured, and the result gets a channel."""
    if rest or named:
        return forward(kspace, *rest, **named)
    mask = (kspace != 0).flatten(1, 2).any(1)
    return forward(kspace, mask, kspace.new_zeros(len(kspace), dtype=torch.long), tuple(kspace.shape[-2:]))[:, None]


def _trials() -> list[dict[str, Tensor]]:
    generator, trials = torch.Generator().manual_seed(0), []
    for shape, crop, centre_lines in TRIALS:
        batch, columns = shape[0], shape[-1]
        mask = torch.rand(batch, columns, generator=generator) < 0.3
        mask[:, columns // 2 - 5 : columns // 2 + 5] = True
        kspace = torch.randn(shape, dtype=torch.complex64, generator=generator) * mask[:, None, None]
        lines = torch.full((batch,), centre_lines)
        trials.append({"kspace": kspace, "mask": mask, "centre_lines": lines, "crop": torch.tensor(crop)})
    return trials
