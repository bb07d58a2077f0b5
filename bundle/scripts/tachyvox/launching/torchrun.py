"""Starts several processes through torchrun, shows their output, and passes on their real status."""

import json
import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn, TextIO

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from tachyvox.distributed.devices import count_gpus, require_gpus
from tachyvox.distributed.lifeline import INTERRUPTION, OUTCOME_VARIABLE, Failure, describe_death
from tachyvox.distributed.startup import require_platform_for
from tachyvox.errors import BAD_INPUT_STATUS, Interrupted, UserError
from tachyvox.launching.restoring import process_restored
from tachyvox.system.logs import in_notebook, log_levels
from tachyvox.system.machine import usable_cores
from tachyvox.system.signals import stop_requested

TORCHRUN_LOGGERS = ("torch.distributed", "torch.distributed.elastic.agent.server.api")  # the second sets its own level
CAUSES = {BAD_INPUT_STATUS: UserError, INTERRUPTION.status: Interrupted}

POLL_SECONDS = 0.2


def run_in_processes(
    workflow: str, arguments: Mapping[str, Any], processes: int, gpu_ids: Sequence[int] | None
) -> None:
    """Runs a workflow under torchrun. This process becomes torchrun's agent, so that killing it ends the others too."""
    require_platform_for(processes)
    if gpu_ids:
        require_gpus(gpu_ids, count_gpus())
    quiet = log_levels(dict.fromkeys(TORCHRUN_LOGGERS, logging.CRITICAL))
    with process_restored(), quiet, tempfile.TemporaryDirectory(prefix="tachyvox-") as folder:
        args_file, outcome_file = Path(folder, "settings.json"), Path(folder, "outcome.json")
        args_file.write_text(_as_json(arguments))
        _prepare_process(processes, outcome_file)
        options = ["--standalone", "--local_addr=127.0.0.1", f"--nproc_per_node={processes}", f"--log_dir={folder}"]
        command = ["-m", "tachyvox.launching.worker", "run", workflow, "--args_file", str(args_file)]
        with relaying_output(Path(folder)) as redirection:
            failure = INTERRUPTION if stop_requested.is_set() else _run([*options, *redirection, *command], processes)
        if failure is not None:
            _exit(failure, Failure(**json.loads(outcome_file.read_text())) if outcome_file.exists() else None)


def _as_json(arguments: Mapping[str, Any]) -> str:
    def as_text(value: Any) -> str:
        if isinstance(value, Path):
            return str(value)
        kind = type(value).__name__
        raise UserError(f"A {kind} cannot be sent to several processes. Give a node with a _target_ instead.")

    return json.dumps(arguments, default=as_text)


def _prepare_process(processes: int, outcome_file: Path) -> None:
    if hasattr(signal, "SIGUSR1") and threading.current_thread() is threading.main_thread():
        # It would kill torchrun, and leave the processes behind.
        signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGTERM))
    os.environ[OUTCOME_VARIABLE] = str(outcome_file)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // processes)))
    filters = [os.environ.get("PYTHONWARNINGS"), "ignore:parsing config_file"]
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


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


def _exit(seen: Failure, reported: Failure | None) -> NoReturn:
    """Exits with the real failure. Where one process was killed, the others' reports of a signal do not count."""
    if reported is None or (reported == INTERRUPTION and seen.status != INTERRUPTION.status):
        failure = seen
        print(failure.message, file=sys.stderr)
    else:
        failure = reported
        if failure.status not in CAUSES:
            print(f"Error: {failure.message.splitlines()[0]}", file=sys.stderr)
    raise SystemExit(failure.status) from CAUSES.get(failure.status, RuntimeError)(failure.message)


@contextmanager
def relaying_output(log_dir: Path) -> Iterator[list[str]]:
    """Yields the options that make torchrun write to files below `log_dir`; none outside a notebook."""
    if not in_notebook():
        yield []
        return
    ended = threading.Event()
    thread = threading.Thread(target=_follow, args=(log_dir, ended), name="relay", daemon=True)
    thread.start()
    try:
        yield ["--redirects=3"]
    finally:
        ended.set()
        thread.join()


def _follow(log_dir: Path, ended: threading.Event) -> None:
    files: dict[Path, TextIO] = {}
    with ExitStack() as stack:
        is_last_round = False
        while not is_last_round:
            is_last_round = ended.wait(POLL_SECONDS)
            for path in sorted(log_dir.rglob("std*.log"), reverse=True):
                if path not in files:
                    files[path] = stack.enter_context(path.open(errors="replace"))
                if text := files[path].read():
                    print(text, end="", file=sys.stdout if path.stem == "stdout" else sys.stderr, flush=True)
