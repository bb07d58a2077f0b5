from math import log

import pytest
import torch

from tachyvox.errors import UserError
from tachyvox.networks.losses import ACTIVATIONS, LOSSES, SegmentationLoss, activate

every_loss = pytest.mark.parametrize("name", LOSSES)
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def planes(*rows):
    return torch.tensor(rows)[None, :, None]


def batch(activation, shape=(4, 6, 5)):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3, 3, *shape, generator=generator)
    if activation == "softmax":
        return logits, torch.randint(3, (3, 1, *shape), generator=generator, dtype=torch.uint8)
    return logits, torch.rand(logits.shape, generator=generator).sub(0.3).clamp_min(0)


def value_and_gradient(loss, logits, target):
    logits = logits.clone().requires_grad_()
    value = loss(logits, target)
    return value.detach(), torch.autograd.grad(value, logits)[0]


DICE = 1 - 2 * 1.4 / (1.8 + 2)
CE = -(log(0.8) + log(0.6) + log(0.7) + log(0.9)) / 4
FOCAL = -(0.04 * log(0.8) + 0.16 * log(0.6) + 0.09 * log(0.7) + 0.01 * log(0.9)) / 4
BY_HAND = {
    "dice": DICE,
    "ce": CE,
    "dice_ce": DICE + CE,
    "present_dice_ce": DICE + CE,
    "focal": FOCAL,
    "dice_focal": DICE + FOCAL,
    "tversky": 1 - 1.4 / (1.4 + 0.3 * 0.4 + 0.7 * 0.6),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_values_by_hand(name):
    foreground, target = planes([0.8, 0.6, 0.3, 0.1]), planes([1, 1, 0, 0])
    both = torch.cat([1 - foreground, foreground], 1).log()
    assert SegmentationLoss(name, "softmax")(both, target) == pytest.approx(BY_HAND[name], abs=1e-5)
    assert SegmentationLoss(name, "sigmoid")(foreground.logit(), target) == pytest.approx(BY_HAND[name], abs=1e-5)


def test_a_class_that_a_sample_lacks_does_not_thin_out_the_dice_of_the_present_ones():
    foreground, target = planes([0.8, 0.6, 0.3, 0.1]), planes([1, 1, 0, 0])
    logits = torch.cat([1 - foreground, foreground, foreground * 1e-9], 1).log()
    assert SegmentationLoss("present_dice_ce", "softmax")(logits, target) == pytest.approx(DICE + CE, abs=1e-5)


def test_adaptive_wing_by_hand():
    slope = 14 * 1.1 * 0.5**0.1 / (1 + 0.5**1.1)
    offset = 0.5 * slope - 14 * log(1 + 0.5**1.1)
    expected = (0 + 14 * log(1 + 0.25**1.6) + (slope * 1 - offset) + 0) / 4
    loss = SegmentationLoss("adaptive_wing", "relu")
    value, gradient = value_and_gradient(loss, planes([4.0, 1, -2, -1]), planes([1, 0.5, 1, 0]))
    assert value == pytest.approx(expected, rel=1e-5)
    assert gradient.isfinite().all()


@every_loss
@every_activation
@pytest.mark.parametrize("shape", [(4, 6, 5), (7, 6)])
def test_a_batch_is_the_mean_of_its_samples(name, activation, shape):
    logits, target = batch(activation, shape)
    target[0], target[1, :, :2] = 0, 3 if activation == "softmax" else -1
    loss = SegmentationLoss(name, activation, ignore=True)
    values, gradients = zip(*(value_and_gradient(loss, logits[[i]], target[[i]]) for i in range(3)), strict=True)
    torch.testing.assert_close(value_and_gradient(loss, logits, target), (sum(values) / 3, torch.cat(gradients) / 3))


@every_loss
@every_activation
def test_ignored_voxels_count_for_nothing(name, activation):
    logits, target = batch(activation)
    logits[:, 0, -1, 0, 0] = 5  # the ReLU's peak, among the voxels that count
    expected = SegmentationLoss(name, activation)(logits[:, :, 2:], target[:, :, 2:])
    loss, ignored = SegmentationLoss(name, activation, ignore=True), 3 if activation == "softmax" else -1
    target[:, :, :2] = ignored
    value, gradient = value_and_gradient(loss, logits, target)
    torch.testing.assert_close(value, expected)
    assert not gradient[:, :, :2].any()
    value, gradient = value_and_gradient(loss, logits, target.fill_(ignored))
    assert value == 0 and not gradient.any()


@every_loss
@every_activation
def test_autocast_and_memory_format_change_nothing(name, activation):
    logits, target = batch(activation)
    loss, logits = SegmentationLoss(name, activation), (logits * 50).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        value, gradient = value_and_gradient(loss, logits.contiguous(memory_format=torch.channels_last_3d), target)
    assert value.dtype == torch.float32 and value == loss(logits.float(), target)
    assert gradient.isfinite().all()


@every_loss
@every_activation
def test_no_value_is_read_on_the_host(name, activation):
    logits, target = (tensor.to("meta") for tensor in batch(activation))
    assert SegmentationLoss(name, activation, ignore=True)(logits, target).shape == ()


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_dice_pushes_an_absent_class_down(activation):
    logits, target = batch(activation, (16, 16, 16))
    _, gradient = value_and_gradient(
        SegmentationLoss("dice", activation), logits - 3 * torch.eye(3)[2, :, None, None, None], target * 0
    )
    assert gradient[:, 2].sum() > 0.01


def test_dice_is_lowest_at_the_fractions_themselves():
    target = planes([0.2, 0.6, 0.9])
    assert SegmentationLoss("dice", "sigmoid")(target.logit(), target) == pytest.approx(0, abs=1e-6)


def test_relu_does_not_scale_up_a_faint_response():
    assert activate(planes([1e-3, 0, -1]), "relu").max() == pytest.approx(1e-3)


def test_relu_is_normalized_per_sample():
    logits = torch.cat([planes([2.0, 1, -1]), planes([8.0, 2, 0]), planes([-1.0, 0, -3])]).half().requires_grad_()
    probabilities = activate(logits, "relu")
    assert probabilities.dtype == torch.float32
    assert probabilities.flatten(1).tolist() == [[1, 0.5, 0], [1, 0.25, 0], [0, 0, 0]]
    assert torch.autograd.grad(probabilities.sum(), logits)[0].isfinite().all()


@every_loss
def test_an_all_negative_relu_output_recovers(name):
    logits, target = torch.full((1, 1, 1, 4), -1.0, requires_grad=True), planes([1.0, 1, 0, 0])
    optimizer, loss = torch.optim.Rprop([logits], lr=0.1), SegmentationLoss(name, "relu")
    for _ in range(15):
        optimizer.zero_grad()
        loss(logits, target).backward()
        optimizer.step()
    torch.testing.assert_close(activate(logits, "relu"), target)


def test_mistakes_are_named():
    with pytest.raises(UserError, match="Did you mean 'dice_ce'"):
        SegmentationLoss("dicece", "softmax")
    with pytest.raises(UserError, match="Did you mean 'sigmoid'"):
        SegmentationLoss("dice", "sigmod")
    with pytest.raises(UserError, match="output channels"):
        SegmentationLoss("dice", "sigmoid")(*batch("softmax"))


@pytest.mark.parametrize("ignore", [False, True])
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["dice_ce", "present_dice_ce"])
def test_a_cpus_shortcut_gives_the_loss_and_gradient_of_the_plain_formula(name, seed, ignore):
    torch.manual_seed(seed)
    classes = 2 + 3 * seed
    logits = (5 * torch.randn(3, classes, 4, 6, 5)).to(memory_format=torch.channels_last_3d)
    target = torch.randint(classes + ignore, (3, 1, 4, 6, 5)).float()
    target[0], target[1] = classes * ignore, target[1] % 2  # nothing counts; most classes are absent
    loss = SegmentationLoss(name, "softmax", ignore)
    torch.testing.assert_close(
        value_and_gradient(loss, logits, target), value_and_gradient(loss.fusable, logits, target)
    )
