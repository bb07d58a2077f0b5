import pytest
import torch

from tachyvox.networks.losses import LOSSES, SegmentationLoss
from tachyvox.networks.weak_labels import presumption_loss, with_guesses, without_unknown

TRUTH = torch.arange(4).repeat_interleave(100).view(1, 1, 20, 20).float()
UNKNOWN = torch.tensor([[False, True, True]])
LABEL = TRUTH * (TRUTH < 2)


def sure_of(indices):
    return 40 * torch.eq(indices, torch.arange(4).view(1, 4, 1, 1)).float() - 20


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("exclusive", [True, False])
def test_no_loss_minds_an_unknown_class_but_each_minds_a_known_one(name, exclusive):
    def cost(predicted):
        logits, target = sure_of(predicted), LABEL
        logits, target = (logits, target) if exclusive else (logits[:, 1:], sure_of(target)[:, 1:].gt(0).float())
        loss = SegmentationLoss(name, "softmax" if exclusive else "sigmoid")
        return loss(without_unknown(logits, UNKNOWN, exclusive), target).item()

    assert cost(TRUTH) == pytest.approx(cost(LABEL), abs=1e-5) and cost(TRUTH) < 1e-4
    assert cost(TRUTH.clamp_max(1)) > 0.05  # the known class, where it is not
    assert cost(TRUTH.where(TRUTH != 1, 2)) > 0.05  # an unknown one in its place


def test_the_background_gets_the_probability_of_the_unknown_classes():
    logits = torch.randn(2, 4, 5, 6, generator=torch.Generator().manual_seed(0))
    unknown = torch.tensor([[True, False, True], [False, False, False]])
    merged, (first, second) = without_unknown(logits, unknown, True).softmax(1), logits.softmax(1)
    assert torch.allclose(
        merged[0], torch.stack([first[[0, 1, 3]].sum(0), 0 * first[1], first[2], 0 * first[3]]), atol=1e-6
    )
    assert torch.allclose(merged[1], second)


def test_guesses_fill_only_the_background_and_only_with_what_may_be_guessed():
    predicted = TRUTH.clone()
    predicted[..., :3, :] = 1
    predicted[..., 5:7, :] = 2
    target, found = with_guesses(sure_of(predicted), LABEL, torch.tensor([[False, True, False]]), "softmax")
    assert torch.equal(target, TRUTH * (TRUTH < 3)) and found.tolist() == [[False, True, False]]


def test_a_speck_is_no_guess():
    target, found = with_guesses(sure_of(TRUTH)[..., :2], LABEL[..., :2], UNKNOWN, "softmax")
    assert torch.equal(target, LABEL[..., :2]) and not found.any()


def test_only_presumed_background_costs():
    assert presumption_loss(sure_of(TRUTH), TRUTH == 0, "softmax") < 1e-6
    assert presumption_loss(sure_of(TRUTH), TRUTH == 2, "softmax") > 1
