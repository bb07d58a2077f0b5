"""Runs tachyvox as a user would: in this process where that shows the same, else as real processes."""

import csv
import json
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch

from tachyvox.cli import main

TIMEOUT = 180
SHORT = {"epochs": 2, "steps_per_epoch": 3, "amp": False, "device": "cpu"}


def arguments(command, *positional, **settings):
    texts = {name: value if isinstance(value, str | os.PathLike) else repr(value) for name, value in settings.items()}
    return [command, *map(str, positional), *(f"--{name}={text}" for name, text in texts.items())]


def run(command, *positional, **settings):
    main(arguments(command, *positional, **settings))


def train(data, folder, **settings):
    run("train", data, output_dir=folder, **{**SHORT, **settings})
    return folder


def predict(data, folder, **settings):
    run("predict", data, output_dir=folder, **{"amp": False, "device": "cpu", **settings})
    return folder


def evaluate(data, folder, **settings):
    run("evaluate", data, output_dir=folder, **{"amp": False, "device": "cpu", **settings})
    return json.loads((folder / "summary.json").read_text())


def refusal(action, *positional, **settings):
    """The message with which the action exits with status 2."""
    with pytest.raises(SystemExit) as exit:
        action(*positional, **settings)
    assert exit.value.code == 2, exit.value.__cause__
    return str(exit.value.__cause__)


class Process:
    """A command in a session of its own, whose output is gathered in `output`."""

    def __init__(self, *command, cwd=None, **environment):
        paths = os.pathsep.join([os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])])  # noqa: PTH120
        self.popen = subprocess.Popen(
            [sys.executable, *map(str, command)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=cwd,
            env={**os.environ, "PYTHONPATH": paths, **environment},
            start_new_session=True,
        )

    def wait_for(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert self.popen.poll() is None, self.finish().output
            if time.monotonic() > deadline:
                self.finish(timeout=0)
            time.sleep(0.02)

    def family(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def finish(self, timeout=TIMEOUT):
        """Returns only when every process that holds the output's pipe has ended."""
        try:
            self.output, _ = self.popen.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            for process in [*self.family(), self.popen]:
                process.kill()
            pytest.fail(f"The command did not end:\n{self.popen.communicate(timeout=30)[0]}")
        self.status = self.popen.returncode
        return self

    def succeed(self):
        assert self.finish().status == 0, self.output
        return self


def start(command, *positional, **settings):
    return Process("-m", "tachyvox", *arguments(command, *positional, **settings))


def launch(command, *positional, **settings):
    return start(command, *positional, **settings).succeed()


def weights(folder):
    return torch.load(folder / "models" / "model.pt", weights_only=True)


def last_weights(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)["network"]


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max((first[name].double() - second[name].double()).abs().max().item() for name in first)


def rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def column(path, name):
    return [float(row[name]) for row in rows(path)]
