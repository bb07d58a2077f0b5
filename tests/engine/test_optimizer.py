import copy

import pytest
import torch

from tachyvox.engine.optimizer import AdamW, Muon, parameter_groups


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv3d(1, 32, (3, 3, 1)), torch.nn.Conv3d(32, 8, 3), torch.nn.Conv3d(8, 2, 1))


def with_gradients(module):
    torch.manual_seed(1)
    for weight in module.parameters():
        weight.grad = torch.randn_like(weight) * torch.logspace(-1, 0, len(weight)).view(-1, *[1] * (weight.ndim - 1))
    return module


@pytest.mark.parametrize("layer", [0, 1])
def test_an_inner_convolution_moves_alike_in_all_its_gradients_directions(layer):
    before, after = network(), with_gradients(network())
    left, _, right = torch.linalg.svd(after[layer].weight.grad.flatten(1), full_matrices=False)
    Muon(parameter_groups(after, orthogonal=True), lr=0.01).step()
    step = (before[layer].weight - after[layer].weight).detach().flatten(1)
    lengths = left.T @ step @ right.T / (0.01 * 0.2 * max(step.shape) ** 0.5)
    torch.testing.assert_close(lengths, torch.eye(len(lengths)), atol=0.35, rtol=0)


@pytest.mark.parametrize("orthogonal", [False, True])
def test_the_other_weights_move_as_under_adamw(orthogonal):
    ours, theirs = with_gradients(network()), with_gradients(network())
    Muon(parameter_groups(ours, orthogonal), 0.01, 0.1).step()
    AdamW(theirs.parameters(), 0.01, 0.1).step()
    differing = {name for name, weight in ours.state_dict().items() if not weight.equal(theirs.state_dict()[name])}
    assert differing == ({"0.weight", "1.weight"} if orthogonal else set())


def test_a_step_that_overflows_in_fp16_changes_nothing():
    module, scaler = network(), torch.amp.GradScaler("cpu")
    before, optimizer = copy.deepcopy(module.state_dict()), Muon(parameter_groups(module, orthogonal=True), 0.01)
    scaler.scale(module(torch.ones(1, 1, 6, 6, 6)).sum() * 1e38).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
