"""What passes between the benchmark and a contender's process."""

import json
import os
import time
from pathlib import Path

STARTED, RESULT = "BENCH_STARTED", "BENCH_RESULT"  # environment variables


def command_seconds() -> float:
    """Since this process was started, so with Python's start and all imports."""
    return time.time() - float(os.environ[STARTED])


def report(result: dict) -> None:
    Path(os.environ[RESULT]).write_text(json.dumps(result))
