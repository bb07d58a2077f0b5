"""All that a plan may depend on. Timings, free memory and workers are not among it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal

from tachyvox.case import DatasetInfo, Stats
from tachyvox.distributed.devices import Hardware
from tachyvox.plan import Network, Plan, Training
from tachyvox.settings import Settings

logger = logging.getLogger(__name__)

DeviceKind = Literal["cpu", "small gpu", "gpu", "large gpu"]

VALIDATION_SHARE = 0.05
LEAST_VALIDATION_SAMPLES = 500  # under a minute on a CPU; always affordable
LEAST_EPOCHS, TIMED_EPOCHS = 2, 6
EPOCH_STEPS = (50, 2500)


def device_kind(hardware: Hardware) -> DeviceKind:
    """Returns which of the four kinds a device is, by its memory."""
    if hardware.memory_bytes is None:
        return "cpu"
    gigabytes = hardware.memory_bytes / 2**30
    return "small gpu" if gigabytes < 14 else "gpu" if gigabytes < 38 else "large gpu"


@dataclass(frozen=True)
class PlannerInput(Generic[Stats]):
    """What a task makes its plan from."""

    settings: Settings
    info: DatasetInfo
    train: dict[str, Stats]  # by case name
    validation: dict[str, Stats]
    device: DeviceKind
    processes: int  # an unset batch grows to give each a sample; nothing else depends on them
    base: Plan | None = None  # the plan of the model to fine-tune
    network: Network | None = None  # from an override of `network_def`
    is_continued: bool = False  # whether the run has begun, with a plan that was accepted then
    patch_share: float = 1.0  # of the usual voxels; below 1 where a step would not fit the GPU

    @property
    def all_stats(self) -> dict[str, Stats]:
        return {**self.train, **self.validation}

    def overridden(self, network: Network) -> Network:
        """Returns the planned network, or the user's. An override without a name changes only arguments."""
        if self.network is None:
            return network
        arguments = {**network.arguments, **self.network.arguments}
        return self.network if self.network.name else Network(network.name, arguments)

    def training(
        self,
        device_batch: int,
        steps: float,
        step_limits: Sequence[int],
        validation_samples: float,
        learning_rate: float,
        weight_decay: float,
        steps_in_a_minute: float | None = None,
    ) -> Training:
        """Returns the schedule for `steps` batches that suit one device. A validation costs `validation_samples`.

        With `steps_in_a_minute`, a run with a time limit validates often enough to draw a curve, on fewer cases.
        """
        samples = clamp(steps, step_limits) * device_batch
        affordable = max(LEAST_VALIDATION_SAMPLES, samples * VALIDATION_SHARE / LEAST_EPOCHS)
        if steps_in_a_minute and self.settings.max_minutes and not self.settings.epochs:
            samples = self.settings.max_minutes * steps_in_a_minute * device_batch
            affordable = samples * VALIDATION_SHARE / TIMED_EPOCHS
        batch_size = self.settings.batch_size or max(device_batch, self.processes)
        total_steps = samples / batch_size
        if batch_size > device_batch and not self.settings.batch_size:
            total_steps = max(total_steps, step_limits[0])
            logger.warning(
                f"The batch grows from {device_batch} to {batch_size}, so that each process has a sample. The model "
                "will differ from that of fewer processes, unless they are given this run's plan."
            )
        validated = clamp(affordable / max(1, validation_samples), (1 / max(1, len(self.validation)), 1))
        balanced_steps = validated * validation_samples / VALIDATION_SHARE / batch_size
        epoch_steps = max(min(balanced_steps, total_steps), clamp(total_steps / 200, EPOCH_STEPS))
        steps_per_epoch = self.settings.steps_per_epoch or 10 * max(1, round(epoch_steps / 10))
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
    """Returns the value, brought within (lowest, highest)."""
    return min(max(value, bounds[0]), bounds[1])
