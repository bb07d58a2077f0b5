"""Handlers and nodes that tests put into a run through overrides. FAULT in the environment says what goes wrong."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from ignite.engine import Events

from tachyvox.data import datasets
from tachyvox.distributed import lifeline
from tachyvox.workflows.loops import validation_loop

NODE = {"fault": {"_target_": "faults.Fault"}}
WORSENING = {"validate#loop#_target_": "faults.worsening"}
PREPROCESS = {"_target_": "tachyvox.tasks.base.Preprocess", "task": "@setup::task", "disk": "$@setup::fingerprint.disk"}


def in_training():
    return {"train#trainer#train_handlers": "$@train::handlers + [@fault]", **NODE}


def in_validation():
    return {"validate#evaluator#val_handlers": "$@validate::handlers + [@fault]", **NODE}


def in_inference():
    return {"evaluator#val_handlers": "$@handlers + [@fault]", **NODE}


class Fault:
    """FAULT=ACTION:RANK:COUNT acts in that process, after that many of the engine's iterations in this session."""

    def __init__(self):
        self.action, self.rank, self.count = os.environ.get("FAULT", "none:0:0").split(":")
        self.seen = 0

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.act)

    def act(self, engine):
        self.seen += 1
        if (self.seen, engine.group.rank) != (int(self.count), int(self.rank)):
            return
        if self.action == "raise":
            raise ZeroDivisionError("a bug in one process")
        if self.action == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if self.action == "wait":
            Path(os.environ["FAULT_MARK"]).touch()
            time.sleep(3)
            return
        os.kill(os.getpid(), getattr(signal, self.action))
        time.sleep(0.05)  # lets the handler run before the next iteration


def worsening(task, items):
    scores = iter([0.9, 0.5])
    return replace(validation_loop(task, items), conclude=lambda results, notes: {"dice": next(scores)})


class NanLoss(torch.nn.Module):
    def forward(self, logits, target):
        return logits.mean() * float("nan")


class HangingLoss(torch.nn.Module):
    """Process 1 never returns from it, but keeps its pulse. The group gives up in seconds, not in twenty minutes."""

    def __init__(self, rank):
        super().__init__()
        self.seconds, lifeline.PULSES_IN_EXCHANGE = 1000 * rank, 4

    def forward(self, logits, target):
        time.sleep(self.seconds)
        return logits.mean()


class TinyNetwork(torch.nn.Sequential):
    def __init__(self, width, out_channels=3):
        super().__init__(
            torch.nn.Conv3d(1, width, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv3d(width, out_channels, 1)
        )


class NoteCases:
    """Wraps the dataset's transform, and appends the process and the case to a file each time one is prepared."""

    def __init__(self, transform, path):
        self.transform, self.path = transform, path

    def __call__(self, item):
        with Path(self.path).open("a") as file:
            file.write(f"{os.environ.get('RANK', 0)} {item.case.name}\n")
        return self.transform(item)

    def __repr__(self):
        return repr(self.transform)


def noting_cases(path):
    return {"train#preprocessing": {"_target_": "faults.NoteCases", "transform": PREPROCESS, "path": str(path)}}


def noted_cases(path):
    return [tuple(line.split()) for line in path.read_text().splitlines()]


def starting_cold(**arguments):
    datasets.DEFERRED_BYTES = 0
    return datasets.PersistentDataset(**arguments)


def slowed(cut):
    return lambda entry, rng: time.sleep(0.05) or cut(entry, rng)


class EndsTheRun:
    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), engine.terminate)


class GlobalNoise:
    """A transform as people write them, which knows nothing of MONAI's seeding."""

    def __call__(self, sample):
        return {**sample, "image": sample["image"] + torch.randn_like(sample["image"]) * np.random.rand()}
