import math

import numpy as np
import pytest

from tachyvox.metrics.overlap import dice, overlap_scores
from tachyvox.metrics.surface import surface_scores
from tachyvox.voxels import bounding_box


def ball(shape, centre, radius):
    return np.linalg.norm(np.indices(shape).T - centre, axis=-1).transpose() <= radius


def block(*box, shape=(10, 10, 10)):
    mask = np.zeros(shape, bool)
    mask[tuple(slice(*limits) for limits in box)] = True
    return mask


EMPTY = np.zeros((10, 10, 10), bool)
CUBE = block((2, 4), (2, 4), (2, 4))


def test_overlap_by_hand():
    scores = overlap_scores(block((3, 6), (2, 4), (2, 4)), CUBE, voxel_mm3=0.5)
    assert scores == pytest.approx(
        {
            "dice": 0.4,
            "jaccard": 0.25,
            "thresholded_jaccard": 0.0,
            "precision": 1 / 3,
            "recall": 0.5,
            "volume_difference": 0.5,
            "predicted_mm3": 6,
            "reference_mm3": 4,
        }
    )


def test_overlap_of_empty_masks():
    assert math.isnan(dice(EMPTY, EMPTY))
    assert dice(EMPTY, CUBE) == dice(CUBE, EMPTY) == 0
    missed, invented = overlap_scores(EMPTY, CUBE, 1), overlap_scores(CUBE, EMPTY, 1)
    assert (missed["recall"], missed["volume_difference"], invented["precision"]) == (0, -1, 0)
    assert np.isnan([missed["precision"], invented["recall"], invented["volume_difference"]]).all()


@pytest.mark.parametrize("order", "CF")
def test_the_box_holds_both_masks(order):
    masks = [np.asarray(mask, order=order) for mask in (CUBE, block((7, 8), (0, 1), (3, 10)))]
    assert bounding_box(*masks) == (slice(2, 8), slice(0, 4), slice(2, 10))


def test_masks_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match="differ in shape"):
        dice(CUBE, CUBE[:, :, :1])


@pytest.mark.parametrize(
    ("shape", "predicted", "reference", "spacing_mm", "hd95", "surface_dice"),
    [
        ((20, 24, 16), ((9, 10, 7), 6), ((11, 13, 11), 7), (0.8, 1.1, 2.5), 8.412114, 0.3425),
        ((30, 40, 1), ((12, 15, 0), 9), ((15, 19, 0), 12), (0.5, 0.7, 1), 4.887740, 0.544643),
    ],
)
def test_surface_scores_equal_those_of_monai(shape, predicted, reference, spacing_mm, hd95, surface_dice):
    """The values are MONAI 1.6.2's, which was given the picture as a 2D array."""
    scores = surface_scores(ball(shape, *predicted), ball(shape, *reference), spacing_mm, tolerance_mm=2)
    assert scores == pytest.approx({"hd95": hd95, "surface_dice": surface_dice}, abs=1e-5)


def test_a_distance_of_exactly_the_tolerance_is_within_it():
    spacing_mm = np.float32([0.1, 1, 1])
    scores = surface_scores(block((5, 6), (0, 9), (0, 9)), block((2, 3), (0, 9), (0, 9)), spacing_mm, 0.3)
    assert scores == pytest.approx({"hd95": 0.3, "surface_dice": 1})


def test_surfaces_of_empty_masks():
    assert np.isnan(list(surface_scores(EMPTY, EMPTY, (1, 2, 2), 1).values())).all()
    for masks in [(EMPTY, CUBE), (CUBE, EMPTY)]:
        assert surface_scores(*masks, (1, 2, 2), 1) == pytest.approx({"hd95": 30, "surface_dice": 0})
    picture = np.ones((3, 4, 1), bool)
    assert surface_scores(~picture, picture, (0.001, 0.001, 1), 1)["hd95"] == pytest.approx(0.005)


def test_the_order_of_axes_in_memory_changes_nothing():
    masks = ball((20, 24, 16), (9, 10, 7), 6), ball((20, 24, 16), (11, 13, 11), 7)
    rolled = masks[0].transpose(1, 2, 0).copy().transpose(2, 0, 1)
    assert surface_scores(rolled, masks[1].copy(), (1, 2, 3), 2) == surface_scores(*masks, (1, 2, 3), 2)
