"""The commands that take training's settings, and go through its start without leaving a run."""

import tempfile
from pathlib import Path
from typing import Any

from tachyvox.launching import Invocation

PROFILE_HELP = "It takes train's settings, fills the cache as train would, and writes nothing else."
CHECK_HELP = "It takes train's settings. With --output_dir FOLDER it also draws the labels over their images."


def check(given: dict[str, Any]) -> None:
    Invocation.of("training", {**given, "job::_target_": "tachyvox.workflows.checking.CheckingJob"}).run()


def profile(given: dict[str, Any]) -> None:
    job = "tachyvox.workflows.profiling.ProfilingJob"
    with tempfile.TemporaryDirectory(prefix="tachyvox-") as folder:
        Invocation.of("training", {**given, "output_dir": str(Path(folder, "run")), "job::_target_": job}).run()
