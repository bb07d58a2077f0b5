import copy
import itertools
from pathlib import Path

import pytest
import torch
from torch import nn

from commands import Process
from tachyvox.distributed import Group
from tachyvox.engine.parallel import ParallelNetwork
from tachyvox.engine.precision import channels_last


@pytest.mark.parametrize(
    ("kernel", "stride", "shape"), [(3, 1, (2, 6, 6)), (3, 2, (6, 1, 6)), (5, 1, (4, 6, 6)), (3, 1, (3, 3, 3))]
)
def test_bf16_gradients_are_right_on_volumes_thinner_than_the_kernel(kernel, stride, shape):
    torch.manual_seed(0)
    convolution, volume = nn.Conv3d(32, 16, kernel, stride, kernel // 2), torch.randn(2, 32, *shape)
    (exact,) = torch.autograd.grad(convolution(volume).square().sum(), convolution.weight)
    with torch.autocast("cpu", torch.bfloat16):
        output = ParallelNetwork(convolution, Group(torch.device("cpu")))(volume)
    (mixed,) = torch.autograd.grad(output.float().square().sum(), convolution.weight)
    assert (mixed - exact).norm() < 0.02 * exact.norm()


def compare_every_kind_with_float64():
    torch.manual_seed(0)
    kinds = itertools.product(
        (1, 2, 3), ("", "Transpose"), (1, 2, 3), ((1, 1, 1), (2, 2, 2), (3, 3, 3), (1, 2, 1)), (0, 1)
    )
    for (dimensions, transpose, kernel, stride, padding), (inputs, outputs, groups) in itertools.product(
        kinds, [(1, 8, 1), (2, 16, 1), (3, 5, 1), (4, 8, 1), (7, 16, 1), (16, 2, 1), (6, 4, 2), (3, 3, 3)]
    ):
        kind = getattr(nn, f"Conv{transpose}{dimensions}d")
        convolution = kind(inputs, outputs, kernel, stride[:dimensions], padding, groups=groups)
        in_float64 = copy.deepcopy(convolution).double()
        as_trained = ParallelNetwork(convolution, Group(torch.device("cpu")))
        shapes = [[(2, 24)], [(2, 24, 18)], [(2, 6, 6, 6), (1, 6, 6, 6), (1, 7, 5, 6), (1, 3, 4, 4)]][dimensions - 1]
        for samples, *shape in shapes:
            volume = torch.randn(samples, inputs, *shape)
            exact, found = gradients(in_float64, volume.double()), gradients(as_trained, channels_last(volume))
            assert exact[0].shape == found[0].shape, convolution
            assert all((a - b).norm() < 1e-4 * a.norm() for a, b in zip(exact, found, strict=True)), convolution


def gradients(network, volume):
    output = network(volume.requires_grad_())
    return output, *torch.autograd.grad(output.square().sum(), [volume, *network.parameters()])


@pytest.mark.parametrize("instructions", ["AVX2", "ALL"])
def test_every_kind_of_convolution_has_the_gradients_of_float64(instructions):
    code = "import test_precision; test_precision.compare_every_kind_with_float64()"
    Process("-c", code, cwd=Path(__file__).parent, ONEDNN_MAX_CPU_ISA=instructions).succeed()
