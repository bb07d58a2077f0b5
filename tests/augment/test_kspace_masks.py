from typing import get_args

import numpy as np
import pytest

from tachyvox.augment.undersampling import MASK_TYPES, draw_mask, file_rng
from tachyvox.errors import UserError
from tachyvox.settings import MaskType

# From fastmri 0.3.0 with accelerations 4 and 8 and centre fractions 0.08 and 0.04.
KNEE_64 = {
    "random": [2, 4, 9, 22, 24, 31, 32, 33, 51, 55, 57, 60],
    "equispaced": [4, 12, 20, 28, 31, 32, 33, 36, 44, 52, 60],
    "equispaced_fraction": [11, 23, 31, 32, 33, 35, 48, 60],
    "magic": [1, 9, 17, 25, 31, 32, 33, 37, 45, 53, 61],
    "magic_fraction": [4, 17, 31, 32, 33, 45, 58],
}
BRAIN_75 = {
    "random": [2, 6, 11, 15, 23, 28, 31, 35, 36, 37, 38, 39, 40, 44, 48, 52, 58, 66, 74],
    "equispaced": [0, 4, 8, 12, 16, 20, 24, 28, 32, 35, 36, 37, 38, 39, 40, 44, 48, 52, 56, 60, 64, 68, 72],
    "equispaced_fraction": [0, 5, 11, 16, 22, 27, 32, 35, 36, 37, 38, 39, 40, 43, 49, 54, 60, 65, 70],
    "magic": [2, 6, 10, 14, 18, 22, 26, 30, 34, 35, 36, 37, 38, 39, 40, 42, 46, 50, 54, 58, 62, 66, 70, 74],
    "magic_fraction": [4, 10, 16, 22, 28, 34, 35, 36, 37, 38, 39, 40, 44, 50, 56, 62, 68, 74],
}


@pytest.mark.parametrize("mask_type", MASK_TYPES)
@pytest.mark.parametrize(
    ("name", "columns", "lines", "expected"),
    [("val/file1000001.h5", 64, 3, KNEE_64), ("file_brain_AXT2_200_2000057.h5", 75, 6, BRAIN_75)],
)
def test_masks_equal_fastmris(mask_type, name, columns, lines, expected):
    mask, centre_lines = draw_mask(columns, mask_type, [4, 8], [0.08, 0.04], file_rng(name))
    assert (mask.dtype, mask.shape, centre_lines) == (bool, (columns,), lines)
    assert np.flatnonzero(mask).tolist() == expected[mask_type]


@pytest.mark.parametrize(
    ("mask_type", "accelerations", "fractions", "message"),
    [
        ("equispace", [4], [0.08], "Did you mean 'equispaced'"),
        ("random", [4, 8], [0.08], "in pairs"),
        ("random", [0], [0.08], "accelerations must be"),
        ("random", [4], [8], "center_fractions must be"),
        ("random", [4, 16], [0.08, 0.08], "leaves no others at acceleration 16"),
        ("equispaced_fraction", [4], [0.25], "leaves no others"),
        ("magic_fraction", [4], [0.25], "leaves no others"),
        ("equispaced", [2.5], [0.08], "whole accelerations"),
    ],
)
def test_impossible_settings_are_refused_whichever_pair_is_drawn(mask_type, accelerations, fractions, message):
    for seed in range(4):
        with pytest.raises(UserError, match=message):
            draw_mask(96, mask_type, accelerations, fractions, np.random.RandomState(seed))


def test_the_setting_offers_every_mask_type():
    assert set(get_args(MaskType)) == set(MASK_TYPES)
