"""One real kernel runs the notebooks in docs/tutorial/, and then what only a kernel shows."""

import json
import os
import sys
from pathlib import Path

import pytest

from commands import TIMEOUT, largest_difference, weights

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial"


class Kernel:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT)

    def run(self, code, interrupt_at=None):
        """The cell's outputs, by kind."""

        def note(message):
            content = message["content"]
            kind = content.get("name", message["msg_type"])
            text = content.get("text") or "".join(content.get("traceback", content.get("data", {}).values()))
            if interrupt_at and interrupt_at in text and interrupt_at not in outputs.get(kind, ""):
                self.manager.interrupt_kernel()
            outputs[kind] = outputs.get(kind, "") + text

        outputs = {}
        self.client.execute_interactive(code, output_hook=note, timeout=TIMEOUT)
        return outputs

    def succeed(self, code):
        outputs = self.run(code)
        assert "error" not in outputs, outputs["error"]
        assert "Warning" not in outputs.get("stderr", "")
        return outputs


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder, optional = tmp_path_factory.mktemp("kernel"), str(Path(sys.prefix, "optional"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, optional])
        manager = pytest.importorskip("jupyter_client").KernelManager(connection_file=str(folder / "kernel.json"))
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), optional]))
        own = {"PYTHONPATH": paths, "TMPDIR": str(folder), "IPYTHONDIR": str(folder)}
        manager.start_kernel(cwd=folder, env={**os.environ, **own})
    started = None
    try:
        started = Kernel(manager)
        # MONAI would import every optional package there, in each process. Plain tracebacks need none of them.
        started.succeed(f"%xmode Plain\nimport sys; sys.path.remove({optional!r})")
        yield started
    finally:
        if started:
            started.client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("task", ["segmentation", "reconstruction", "classification"])
def test_the_notebook_runs_and_shows_tables_and_pictures(kernel, task):
    notebook = json.loads((TUTORIAL / f"{task}.ipynb").read_text())
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells)
    outputs = [kernel.succeed("".join(cell["source"])) for cell in cells]
    shown = "".join(output.get("execute_result", "") for output in outputs)
    assert "<table>" in shown and '<img src="data:image' in shown and "&lt;svg" in shown
    assert "Training" in "".join(output.get("display_data", "") for output in outputs)
    assert "Epoch 1: loss" in "".join(output.get("stdout", "") for output in outputs)


def test_an_interrupted_cell_continues_on_two_processes_with_an_own_loss(kernel, data, tmp_path):
    kernel.succeed(f"""
import os, signal, tachyvox
from monai.losses import DiceCELoss
state = lambda: (dict(os.environ), [signal.getsignal(number) for number in signal.valid_signals()])
def train(folder, **settings):
    loss, short = DiceCELoss(to_onehot_y=True, softmax=True), dict(epochs=3, steps_per_epoch=4, amp=False, device="cpu")
    return tachyvox.train({str(data)!r}, os.path.join({str(tmp_path)!r}, folder), loss=loss, **short, **settings)
train("whole")""")
    pausing = """
from unittest.mock import patch
from tachyvox.engine.trainer import SupervisedTrainer, stop_requested
def pause(trainer):
    print("Waiting", flush=True)
    stop_requested.wait(60)
with patch.object(SupervisedTrainer, "_seed_dropout", pause):
    train("parts")"""
    assert "Repeat the call to continue" in kernel.run(pausing, interrupt_at="Waiting")["error"]
    outputs = kernel.succeed("before = state(); run = train('parts', processes=2); assert state() == before")
    for line in ("Process 1 of 2", "Continuing the run", "Epoch 3"):
        assert outputs["stdout"].count(line) == 1
    assert largest_difference(weights(tmp_path / "parts"), weights(tmp_path / "whole")) < 0.01
