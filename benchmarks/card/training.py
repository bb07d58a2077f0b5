"""tachyvox's own training, watched by a handler. The first epoch warms up, and the second is measured."""

import time
import warnings

import torch
import yaml
from ignite.engine import Engine, Events

from card.job import Job
from card.meter import Meter
from harness import history
from tachyvox.cli import main


class Probe:
    figures: dict = {}  # noqa: RUF012 - the config builds the handler, so its caller cannot hold it

    def __init__(self, planned_bytes: int | None) -> None:
        self.figures["planned_gb"] = planned_bytes and planned_bytes / 2**30

    def attach(self, trainer: Engine) -> None:
        self._on_gpu = trainer.state.device.type == "cuda"
        trainer.add_event_handler(Events.STARTED, self._note, "ready")
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), self._note, "first step")
        trainer.add_event_handler(Events.EPOCH_STARTED(once=2), self._start)
        trainer.add_event_handler(Events.EPOCH_COMPLETED(once=2), self._stop)

    def _note(self, moment: str) -> None:
        self.figures[moment] = time.perf_counter()

    def _start(self, trainer: Engine) -> None:
        self._meter, self._step, self._waits = Meter(self._on_gpu), trainer.step, []
        trainer.step = self._watched_step if self._on_gpu else trainer.step

    def _watched_step(self, passes: list) -> torch.Tensor:
        """Counts the calls that make the host wait for the device."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            loss = self._step(passes)
            torch.cuda.set_sync_debug_mode("default")
        self._waits += [
            f"{one.filename}:{one.lineno}" for one in caught if "called a synchronizing" in str(one.message)
        ]
        return loss

    def _stop(self, trainer: Engine) -> None:
        self.figures.update(self._meter.stop(), precision=str(trainer.precision), loader=str(trainer.loader))
        if self._on_gpu:
            self.figures.update(host_waits=len(self._waits), host_waits_at=sorted(set(self._waits)))
        trainer.terminate()


def train(job: Job, name: str, data: str = "train", **settings: object) -> dict:
    """`seconds` and `busy` cover the whole second epoch, with its validation and checkpoint."""
    run, started = job.folder / name, time.perf_counter()
    probe = {
        "probe": {"_target_": "card.training.Probe", "planned_bytes": "$@setup::memory.peak_bytes"},
        "train#trainer#train_handlers": "$@train::handlers + [@probe]",
    }
    flags = {"output_dir": run, "device": job.device, **probe, **settings}
    main(["train", str(job.folder / data), *(f"--{flag}={value}" for flag, value in flags.items())])
    plan, figures = yaml.safe_load((run / "plan.yaml").read_text()), dict(Probe.figures)
    ready, first_step = figures.pop("ready"), figures.pop("first step")
    return {
        "samples_per_second": history(run, "samples_per_second")[1],
        "data_wait": history(run, "data_wait")[1],
        **figures,
        "seconds_to_prepare": ready - started,
        "seconds_of_first_step": first_step - ready,
        "patch": plan["recipe"].get("patch"),
        **{key: plan["training"][key] for key in ("batch_size", "steps_per_epoch")},
    }
