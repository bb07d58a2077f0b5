import numpy as np
import pytest
from scipy import ndimage

from tachyvox.formats.contours import filled, outlines


@pytest.mark.parametrize("seed", range(30))
def test_any_mask_comes_back_from_its_outlines(seed):
    rng = np.random.default_rng(seed)
    noise = ndimage.gaussian_filter(rng.random((23, 31)), seed % 3 * 0.7)
    mask = np.pad(noise < np.quantile(noise, rng.uniform(0.2, 0.9)), 1)
    polygons = outlines(mask)
    assert np.array_equal(filled(polygons, mask.shape), mask)
    # Holes hang on their part's outline, so a reader that joins the polygons gets the same.
    assert len(polygons) == ndimage.label(mask)[1]
    assert np.array_equal(np.any([filled([one], mask.shape) for one in polygons], axis=0), mask)
    assert all(mask[tuple(one.round().astype(int).T)].all() for one in polygons)


def test_a_circle_holds_the_centres_within_its_radius():
    angles = np.linspace(0, 2 * np.pi, 2000, endpoint=False)
    circle = np.transpose([20.3 + 15.2 * np.sin(angles), 19.6 + 15.2 * np.cos(angles)])
    distances = np.hypot(*(np.indices((40, 40)).T - (20.3, 19.6)).T)
    assert np.array_equal(
        filled([circle], (40, 40))[abs(distances - 15.2) > 0.02], (distances < 15.2)[abs(distances - 15.2) > 0.02]
    )


def test_a_contour_through_the_border_pixels_includes_them():
    diamond = np.array([(1, 5), (5, 9), (9, 5), (5, 1)]) + 0.002
    square = np.array([(2.0, 2), (2, 7), (6, 7), (6, 2)])
    assert np.array_equal(filled([diamond], (11, 11)), abs(np.indices((11, 11)) - 5).sum(axis=0) <= 4)
    assert filled([square], (11, 11)).sum() == 5 * 6
