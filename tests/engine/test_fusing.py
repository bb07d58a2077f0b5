"""What torch.compile traces, on the CPU and without generating kernels. test_gpu.py runs the real ones."""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from commands import largest_difference, last_weights, train
from tachyvox.engine import kernels


@pytest.fixture
def compile_with(monkeypatch):
    monkeypatch.setattr(kernels, "LEAST_VALUES", 20_000)
    counters.clear()
    yield lambda backend: monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset()


def test_compiled_training_has_whole_graphs_and_gives_the_same_weights(
    compile_with, data, short_run, tmp_path, monkeypatch
):
    monkeypatch.setattr("tachyvox.networks.losses.is_fake", lambda logits: True)  # takes a GPU's way through the loss
    compile_with("aot_eager")
    run = train(data, tmp_path, compile=True, recompute=True)
    assert counters["stats"]["unique_graphs"] >= 3 and not counters["graph_break"]
    assert largest_difference(last_weights(run), last_weights(short_run)) < 1e-4


def test_training_goes_on_where_nothing_can_be_compiled(compile_with, data, short_run, tmp_path):
    def without_compiler(graph, inputs):
        raise RuntimeError("Failed to find C compiler.")

    compile_with(without_compiler)
    run = train(data, tmp_path, compile=True)
    assert (run / "train.log").read_text().count("Failed to find C compiler") == 1
    assert largest_difference(last_weights(run), last_weights(short_run)) == 0
