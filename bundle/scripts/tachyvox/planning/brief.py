"""All that a plan may depend on. Timings, free memory and workers are not among it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from tachyvox.case import Declared
from tachyvox.plan import Network, Plan, Training
from tachyvox.settings import Settings

DeviceKind = Literal["cpu", "small gpu", "gpu", "large gpu"]

VALIDATION_SHARE = 0.05
LEAST_VALIDATION_SAMPLES = 500  # under a minute on a CPU; always affordable
LEAST_EPOCHS = 2
EPOCH_STEPS = (50, 2500)


def device_kind(device: torch.device) -> DeviceKind:
    if device.type != "cuda":
        return "cpu"
    gigabytes = torch.cuda.get_device_properties(device).total_memory / 2**30
    return "small gpu" if gigabytes < 14 else "gpu" if gigabytes < 38 else "large gpu"


@dataclass(frozen=True)
class Brief:
    settings: Settings
    declared: Declared
    train: dict[str, Any]  # findings, by case name
    validation: dict[str, Any]
    device: DeviceKind
    processes: int  # may size the batch when the user has not, and nothing else
    base: Plan | None = None  # the plan of the model to fine-tune
    network: Network | None = None  # from an override of `network_def`

    def overridden(self, network: Network) -> Network:
        """The planned network, or the user's. An override without a name changes only arguments."""
        if self.network is None:
            return network
        return (
            self.network
            if self.network.name
            else Network(network.name, {**network.arguments, **self.network.arguments})
        )

    def training(
        self, device_batch: int, samples: float, validation_samples: float, learning_rate: float, weight_decay: float
    ) -> Training:
        """The schedule that sees `samples`, given what suits one device and what a validation costs in samples."""
        # Processes on a CPU divide its cores, so more of them bring no more room for samples.
        spread = math.ceil(device_batch / self.processes) if self.device == "cpu" else device_batch
        batch_size = self.settings.batch_size or spread * self.processes
        total_steps = samples / batch_size
        affordable = max(LEAST_VALIDATION_SAMPLES, samples * VALIDATION_SHARE / LEAST_EPOCHS)
        validated = min(1.0, affordable / max(1, validation_samples))
        balanced_steps = validated * validation_samples / VALIDATION_SHARE / batch_size
        epoch_steps = max(min(balanced_steps, total_steps), clamp(total_steps / 200, EPOCH_STEPS))
        steps_per_epoch = self.settings.steps_per_epoch or 10 * round(epoch_steps / 10)
        scaled_rate = learning_rate * clamp(math.sqrt(batch_size / device_batch), (0.5, 2))
        return Training(
            batch_size=batch_size,
            steps_per_epoch=steps_per_epoch,
            learning_rate=float(f"{scaled_rate / (1 if self.base is None else 4):.2g}"),
            weight_decay=weight_decay,
            epochs=max(1, round(total_steps / steps_per_epoch)),
            validation_cases=None if validated == 1 else max(1, int(validated * len(self.validation))),
            pretrained=None if self.base else self.settings.pretrained,
        )


def clamp(value: float, bounds: Sequence[float]) -> float:
    return min(max(value, bounds[0]), bounds[1])
