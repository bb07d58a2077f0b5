"""Runs the code that is meant for GPUs on torch's `meta` device, whose tensors have shapes but no values.

Reading a value fails there, where on a GPU it would make the host wait. `OneDevice` catches the other slips.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ignite.engine import Events
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from commands import train
from kspace_files import write_kspace_file
from phantoms import write_dataset
from photograph_files import lesion, write_photographs
from planner_inputs import planned
from tachyvox.distributed import Group
from tachyvox.distributed.devices import Hardware
from tachyvox.engine.precision import DeviceNetwork, Precision
from tachyvox.phantom import write_classes
from tachyvox.tasks.segmentation.predict import probabilities, views

META = torch.device("meta")
COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)


class OneDevice(TorchDispatchMode):
    """Notes the operations that mix devices, and the copies to the device for which the host would wait."""

    def __init__(self):
        super().__init__()
        self.slips, self.operations = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [one for one in tree_leaves((args, kwargs, result)) if isinstance(one, torch.Tensor)]
        on_host = [one for one in tensors if one.is_cpu and (one.ndim or func in COPIES)]  # a scalar is an argument
        if any(one.is_meta for one in tensors):
            self.operations += 1
            if on_host and not (func in COPIES and ((kwargs or {}).get("non_blocking") or args[2:] == (True,))):
                self.slips.append(str(func))
        return result


class WatchSteps:
    """Takes a few steps when the run starts, and then leaves it."""

    def attach(self, trainer):
        trainer.add_event_handler(Events.STARTED, self.step)

    def step(self, trainer):
        for passes in list(trainer.loader):
            with OneDevice() as watch:
                trainer.step(passes)
            assert not watch.slips and watch.operations > 100
        raise SystemExit("watched")


def on_meta():
    return Group(META, common_hardware=Hardware(torch.float32, 16 * 2**30))


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    """torch has neither autocast nor a random generator for this device."""
    monkeypatch.setattr(
        "tachyvox.augment.intensity.torch",
        SimpleNamespace(**{**vars(torch), "Generator": lambda device: torch.Generator()}),
    )
    monkeypatch.setattr(Precision, "autocast", lambda self: nullcontext())


def write_kspace(folder):
    for seed in range(2):
        write_kspace_file(folder / f"{seed}.h5", seed=seed)


JOBS = {
    "volumes": (write_dataset, {"augmentation": 100}),
    "soft slices": (write_dataset, {"augmentation": 100, "spatial_dims": 2, "soft_labels": True}),
    "photographs": (lambda folder: write_photographs(folder, map(lesion, range(3))), {"augmentation": 100}),
    "classes": (lambda folder: write_classes(folder, range(9), (24, 24, 24)), {"augmentation": 100}),
    "varnet": (write_kspace, {"network_def#cascades": 1}),
    "reconstruction unet": (write_kspace, {"architecture": "unet"}),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_step_with_its_augmentation_never_waits_for_the_device(job, tmp_path):
    write, settings = JOBS[job]
    write(tmp_path / "data")
    nodes = {
        "group": {"_target_": "test_meta_device.on_meta"},
        "optimizer": {"_target_": "torch.optim.SGD", "params": "$@network.parameters()"},  # nothing is fused on meta
        "train#trainer#train_handlers": [{"_target_": "test_meta_device.WatchSteps"}],
    }
    with pytest.raises(SystemExit, match="watched"):
        train(tmp_path / "data", tmp_path / "run", steps_per_epoch=2, batch_size=2, **settings, **nodes)


@pytest.mark.parametrize("settings", [{"patch_size": (16,)}, {"patch_size": (16,), "spatial_dims": 2}])
def test_the_sliding_window_waits_only_for_the_scan_itself(settings):
    task = planned((40, 30, 12), (1, 1, 1), "gpu", **settings)
    model = DeviceNetwork(task.network().to(META).eval(), task.inferer(), Precision(META, torch.float32))
    seen = views(task.recipe, mirror=True, uncertainty=True)[:2]
    with torch.no_grad(), OneDevice() as watch:
        slabs = list(probabilities(np.zeros((1, 40, 30, 12), np.float16), task.recipe, model, seen))
    assert torch.cat(slabs, 1).shape == (2, 40, 30, 12) and watch.slips == ["aten._to_copy.default"]


@pytest.mark.parametrize(
    "slip",
    [
        lambda one: one.item(),
        lambda one: one[one > 0],
        lambda one: one[torch.tensor([0])],
        lambda one: torch.ones(1).to(one),
    ],
)
def test_the_watch_catches_each_kind_of_slip(slip):
    with pytest.raises((RuntimeError, AssertionError)):
        with OneDevice() as watch:
            slip(torch.ones(1, device=META))
        assert not watch.slips
