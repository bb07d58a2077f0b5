import gc
import logging
import os
import sys
from pathlib import Path

import pytest
import torch

from commands import train
from phantoms import write_dataset


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """No test touches the user's cache, or takes a scheduler's scratch folder for its own."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "PBS_", "LSB_", "LOCAL_SCRATCH"))]:
            patch.delenv(name)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # Tiny networks gain nothing from threads, and equal threads give equal bits in every process.
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        gc.freeze()  # or every collection would search all that the tests have imported
        yield


@pytest.fixture(autouse=True)
def fresh_log_level():
    """A workflow's logging.conf sets it for the whole process."""
    logging.getLogger("tachyvox").setLevel(logging.NOTSET)


@pytest.fixture
def optional_packages(monkeypatch):
    """`make test` keeps them out of the other tests' way: MONAI would import them in every process."""
    folder = str(Path(sys.prefix, "optional"))
    monkeypatch.setattr(sys, "path", [*sys.path, folder])
    monkeypatch.setenv("PYTHONPATH", folder, prepend=os.pathsep)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Shared, so only to be read."""
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def short_run(data, tmp_path_factory):
    """What a few steps with default settings give, for other runs to be compared with."""
    return train(data, tmp_path_factory.mktemp("short") / "run")


@pytest.fixture(scope="session")
def model(data, tmp_path_factory):
    """Trained for long enough to find the phantoms."""
    return train(data, tmp_path_factory.mktemp("model") / "run", epochs=2, steps_per_epoch=60)
