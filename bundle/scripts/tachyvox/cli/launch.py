"""Starts several processes through torchrun, and passes on their real status."""

import json
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from tachyvox.distributed.lifeline import INTERRUPTION, OUTCOME_VARIABLE, Failure, describe_death
from tachyvox.distributed.startup import require_gpus
from tachyvox.errors import BAD_INPUT_STATUS
from tachyvox.machine import usable_cores
from tachyvox.signals import stop_requested


def launch(workflow: str, values: dict[str, Any], processes: int, gpu_ids: Sequence[int] | None) -> None:
    """This process becomes torchrun's agent, so that killing it ends the others too."""
    if gpu_ids:
        require_gpus(gpu_ids, torch.cuda.device_count())
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    if hasattr(signal, "SIGUSR1"):  # it would kill torchrun, and leave the processes behind
        signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGTERM))
    with tempfile.TemporaryDirectory(prefix="tachyvox-") as folder:
        args_file, outcome_file = Path(folder, "settings.json"), Path(folder, "outcome.json")
        args_file.write_text(json.dumps(values))
        os.environ[OUTCOME_VARIABLE] = str(outcome_file)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // processes)))
        os.environ["PYTHONWARNINGS"] = ",".join(
            filter(None, [os.environ.get("PYTHONWARNINGS"), "ignore:parsing config_file"])
        )
        options = ["--standalone", "--local_addr=127.0.0.1", f"--nproc_per_node={processes}", f"--log_dir={folder}"]
        command = ["-m", "monai.bundle", "run", workflow, "--args_file", str(args_file)]
        failure = INTERRUPTION if stop_requested.is_set() else _run([*options, *command], processes)
        if failure is None:
            return
        if outcome_file.exists():
            reported = Failure(**json.loads(outcome_file.read_text()))
            # torchrun stops the others when one is killed, and they then report a signal.
            if reported != INTERRUPTION or failure == INTERRUPTION or failure.status == INTERRUPTION.status:
                if reported.status not in (BAD_INPUT_STATUS, INTERRUPTION.status):
                    print(f"Error: {reported.message.splitlines()[0]}", file=sys.stderr)
                raise SystemExit(reported.status)
    print(failure.message, file=sys.stderr)
    raise SystemExit(failure.status)


def _run(arguments: list[str], processes: int) -> Failure | None:
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except SignalException:
        return INTERRUPTION
    except ChildFailedError as error:
        rank, first = error.get_first_failure()
        how = f"was killed by {first.signal_name()}" if first.exitcode < 0 else f"ended with status {first.exitcode}"
        return Failure(max(first.exitcode, 1), describe_death(rank, processes, how))
    return None
