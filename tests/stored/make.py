"""Stores what today's release writes, for later ones to open.

    PYTHONPATH=tests/support python tests/stored/make.py NAME


Run it whenever a format's version is raised, and keep the earlier folders as they are.
"""

import platform
import sys
from pathlib import Path
from unittest import mock

import pytest

from commands import predict, run, train
from kspace_files import write_kspace_file
from phantoms import write_dataset
from stored_runs import SETTINGS
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.phantom import write_classes
from tachyvox.system.signals import stop_requested


def step_then_stop(trainer, passes, step=SupervisedTrainer.step):
    if trainer.progress.steps == 3:
        stop_requested.set()
    return step(trainer, passes)


def main(folder):
    folder.mkdir()
    write_dataset(folder / "segmentation/data", cases=3, shape=(12, 12, 8))
    write_classes(folder / "classification/data", range(6), (16, 16))
    for seed in range(2):
        write_kspace_file(folder / f"reconstruction/data/{seed}.h5", slices=1, coils=2, seed=seed)
    for task, settings in SETTINGS.items():
        data = folder / task / "data"
        with mock.patch.object(SupervisedTrainer, "step", step_then_stop), pytest.raises(SystemExit):
            train(data, folder / task / "stopped", **settings)
        predict(data, folder / task / "predictions", model=train(data, folder / task / "finished", **settings))
    run("pack", folder / "segmentation/finished", output=folder / "segmentation/bundle.zip")
    forget_this_machine(folder)


def forget_this_machine(folder):
    for pattern in ("train.log", "report.html", ".tachyvox-*"):
        for path in folder.rglob(pattern):
            path.unlink()
    for path in folder.rglob("run.json"):
        path.write_text(path.read_text().replace(f"{folder}/", "").replace(platform.platform(), platform.system()))


if __name__ == "__main__":
    main(Path(__file__).absolute().with_name(sys.argv[1]))
