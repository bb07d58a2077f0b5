import numpy as np
import pytest

from tachyvox.metrics.lesions import lesion_scores

RATES = ["lesion_detection_rate", "lesion_false_discovery_rate"]


def row(text):
    return np.array([mark == "#" for mark in text]).reshape(-1, 1, 1)


def test_rates_by_hand():
    reference = row("####..####..####...........")
    predicted = row(".###....##.........###...#.")
    assert lesion_scores(predicted, reference, 3) == pytest.approx(
        {
            "lesion_detection_rate": 1 / 3,
            "lesion_false_discovery_rate": 3 / 4,
            "reference_lesions": 3,
            "predicted_lesions": 4,
            "found_lesions": 1,
            "false_lesions": 3,
        }
    )


@pytest.mark.parametrize(("predicted", "rates"), [(".##..", [1, 0]), ("#####", [1, 0]), ("..###", [0, 1])])
def test_a_small_lesion_counts_when_it_is_wholly_found(predicted, rates):
    scores = lesion_scores(row(predicted), row(".##.."), 3)
    assert [scores[name] for name in RATES] == rates


@pytest.mark.parametrize(("neighbour", "lesions"), [((1, 1, 0), 1), ((1, 1, 1), 2)])
def test_edges_connect_and_corners_do_not(neighbour, lesions):
    mask = np.zeros((3, 3, 3), bool)
    mask[0, 0, 0] = mask[neighbour] = True
    assert lesion_scores(mask, mask, 1)["reference_lesions"] == lesions


def test_more_lesions_than_16_bits_hold():
    reference = np.zeros((100, 100, 60), bool, order="F")
    reference[::2, ::2, ::2] = True
    predicted = reference.copy()
    predicted[80:] = False
    scores = lesion_scores(predicted, reference, 3)
    assert (scores["reference_lesions"], scores["found_lesions"], scores["false_lesions"]) == (75_000, 60_000, 0)


@pytest.mark.parametrize("min_overlap_voxels", [0, 3])
@pytest.mark.parametrize(
    ("predicted", "reference", "rates"),
    [("..", "..", [np.nan] * 2), ("..", "#.", [0, np.nan]), ("#.", "..", [np.nan, 1])],
)
def test_empty_masks(predicted, reference, rates, min_overlap_voxels):
    scores = lesion_scores(row(predicted), row(reference), min_overlap_voxels)
    np.testing.assert_equal([scores[name] for name in RATES], rates)
