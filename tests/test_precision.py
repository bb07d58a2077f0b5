import pytest
import torch
from torch import nn

from tachyvox.distributed import Group
from tachyvox.engine.parallel import ParallelNetwork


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
