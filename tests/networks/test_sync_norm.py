"""In a group of one, against torch's batch norm. test_processes.py shows that larger groups agree."""

import copy

import pytest
import torch
import torch.distributed as dist

from tachyvox.engine.precision import channels_last
from tachyvox.networks.sync_norm import synchronize_norms


@pytest.fixture
def group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.06)])
@pytest.mark.parametrize("affine", [True, False])
def test_outputs_gradients_and_statistics_are_torchs(dtype, tolerance, affine, group_of_one):
    torch.manual_seed(0)
    theirs = torch.nn.BatchNorm3d(4, affine=affine)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    (ours,) = synchronize_norms(copy.deepcopy(theirs), dist.all_reduce)
    features, upstream = (channels_last(torch.randn(3, 4, 5, 6, 7) * 2 + shift).to(dtype) for shift in (3, 0.5))

    def results(norm):
        inputs = features.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            output = norm(inputs)
        return output, *torch.autograd.grad(output, [inputs, *norm.parameters()], upstream), *norm.buffers()

    torch.testing.assert_close(results(ours), results(theirs), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("upstream_layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_single_sample_has_the_right_gradients_in_any_layout(layout, upstream_layout):
    """FSDP2 hands a module a view of its input, which changes the stride of a batch of one."""
    torch.manual_seed(0)
    theirs = torch.nn.BatchNorm2d(24)
    (ours,) = synchronize_norms(copy.deepcopy(theirs), lambda sums: None)
    features, upstream = torch.randn(2, 1, 24, 16, 16)

    def gradients(norm, inputs, upstream):
        inputs = inputs.view_as(inputs.requires_grad_())
        return torch.autograd.grad(norm(inputs), [inputs, *norm.parameters()], upstream)

    found = gradients(ours, features.clone(memory_format=layout), upstream.clone(memory_format=upstream_layout))
    torch.testing.assert_close(found, gradients(theirs, features.clone(), upstream), atol=1e-4, rtol=1e-4)
