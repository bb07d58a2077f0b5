from itertools import permutations

import numpy as np
import pytest

from tachyvox.formats.volume import ordered


@pytest.mark.parametrize("shape", [(3, 4, 5), (3, 4, 1), (1, 1, 4)])
@pytest.mark.parametrize("order", "CF")
def test_any_layout_keeps_its_values(shape, order):
    for axes in permutations(range(3)):
        turned = np.arange(np.prod(shape), dtype=np.int16).reshape(shape).transpose(axes)
        for voxels in (turned, turned[::-1], turned[:, :, ::-2]):
            result = ordered(voxels, order, np.dtype(">f4"))
            assert result.flags[order] and result.dtype == ">f4"
            assert np.array_equal(result, voxels)
