import math

import numpy as np
import pytest
import torch

from tachyvox.crop import square_crop
from tachyvox.errors import UserError
from tachyvox.metrics.reconstruction import slice_sums, volume_scores
from tachyvox.networks.reconstruction import SsimLoss


@pytest.fixture
def volumes():
    """Slices of unequal brightness, and the brightest voxel outside the centre square."""
    rng = np.random.RandomState(0)
    target = (rng.rand(3, 31, 20) * np.array([0.2, 0.5, 1])[:, None, None] * 1e-5).astype(np.float32)
    target[0, 0, 0] = 5e-5
    return (target * (1 + 0.3 * rng.randn(3, 31, 20))).astype(np.float32), target


def scores(prediction, target):
    data_range = float(square_crop(target).max())
    return volume_scores([slice_sums(*pair, data_range) for pair in zip(prediction, target, strict=True)], data_range)


def test_scores_equal_fastmris(volumes):
    prediction, target = volumes
    expected = pytest.approx({"nmse": 0.086360484, "psnr": 18.88290433, "ssim": 0.86258961}, rel=1e-6)  # 0.3.0
    assert scores(prediction, target) == expected
    assert scores(square_crop(prediction), target) == expected


def test_loss_equals_fastmris_also_under_autocast(volumes):
    prediction, target = (torch.from_numpy(volume / volumes[1].max()) for volume in volumes)
    with torch.autocast("cpu", torch.bfloat16):
        assert SsimLoss()(prediction, target).item() == pytest.approx(0.09110737, rel=1e-5)


def test_perfect_empty_and_small_volumes(volumes):
    prediction, target = volumes
    assert scores(target, target) == pytest.approx({"nmse": 0, "psnr": math.inf, "ssim": 1})
    assert all(map(math.isnan, scores(prediction, 0 * target).values()))
    with pytest.raises(UserError, match="does not cover"):
        scores(prediction[:, :19], target)
    with pytest.raises(UserError, match="7×7"):
        scores(prediction[:, :6], target[:, :6])
