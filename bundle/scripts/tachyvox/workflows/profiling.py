"""Training's job, timing a few steps and one validation instead of running: where the time goes, and what helps."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import asdict

from tqdm import tqdm

from tachyvox.engine.handlers import HIGH_WAIT, remedy
from tachyvox.engine.precision import Precision
from tachyvox.engine.profiling import StepProfile, profile_steps
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.errors import listing
from tachyvox.workflows.config import built_node
from tachyvox.workflows.training import TrainingJob

logger = logging.getLogger(__name__)

NOTABLE_SHARE = 0.2


class ProfilingJob(TrainingJob):
    may_defer_preparation = False

    def run(self, trainer: SupervisedTrainer) -> None:
        profile = profile_steps(trainer)
        validation = _validation_seconds() if self.validation_items else 0.0
        self.result = {**asdict(profile), "validation": validation}
        if self.group.is_rank_zero:
            logger.info(listing(self._heading(profile, trainer), _parts(profile)))
            logger.info(self._length(profile, validation))
            logger.info(listing("What would help:", self._advice(profile, validation, trainer)))

    def _heading(self, profile: StepProfile, trainer: SupervisedTrainer) -> str:
        rate = self.plan.training.batch_size / profile.whole
        return (
            f"A step takes {profile.whole * 1e3:.1f} ms ({rate:.1f} samples/s) in {trainer.precision}, loading with "
            f"{trainer.loader}. A process reads {profile.batch_bytes / 1e6:.3g} MB for it, and the gradients are "
            f"{profile.gradient_bytes / 1e6:.3g} MB. Its parts, timed one by one:"
        )

    def _length(self, profile: StepProfile, validation: float) -> str:
        training = self.plan.training
        epoch = training.steps_per_epoch * profile.whole + validation
        seconds = min(epoch * (training.epochs or math.inf), 60 * (training.max_minutes or math.inf))
        steps = round(seconds / epoch * training.steps_per_epoch)
        return (
            f"The run will take about {tqdm.format_interval(max(1, seconds))} for {steps} steps; "
            f"each epoch's validation takes {validation:.1f} s of that."
        )

    def _advice(self, profile: StepProfile, validation: float, trainer: SupervisedTrainer) -> Iterator[str]:
        settings, total = self.settings, sum(profile.parts.values())
        if profile.parts["read"] > HIGH_WAIT * total:
            yield f"Reading holds the step up. {remedy(trainer.loader)}"
        if profile.parts["augment"] > NOTABLE_SHARE * total and settings.augmentation != 0:
            yield "--augmentation 0.5 changes half as many samples, which may cost accuracy."
        if trainer.precision != (best := Precision.of(self.group, amp=True)):
            yield f"--amp true: this device has {best} natively."
        if self.memory.recompute:
            yield "--recompute false saves a second forward pass, if the memory allows."
        if profile.exchange > NOTABLE_SHARE * profile.whole:
            yield "A larger --batch_size: the processes then meet less often for each sample."
        if validation > NOTABLE_SHARE * self.plan.training.steps_per_epoch * profile.whole:
            yield "A larger --steps_per_epoch, with fewer epochs, validates less often."
        more = "more GPUs (--gpu_ids)" if self.group.device.type == "cuda" else "a GPU"
        network = (profile.parts["forward"] + profile.parts["backward"]) / total
        yield f"The network takes {network:.0%}: {more} would speed that up; --max_minutes fits the run to your time."


def _parts(profile: StepProfile) -> list[str]:
    total = sum(profile.parts.values())
    lines = [f"{name:<10}{seconds * 1e3:9.1f} ms {seconds / total:5.0%}" for name, seconds in profile.parts.items()]
    within = "within forward and backward" if profile.exchange else "one process has none"
    return [*lines, f"{'exchange':<10}{profile.exchange * 1e3:9.1f} ms       ({within})"]


def _validation_seconds() -> float:
    validator = built_node("validate::evaluator")
    started = time.perf_counter()
    validator.run()
    return time.perf_counter() - started
