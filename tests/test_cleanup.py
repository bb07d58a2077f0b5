import numpy as np
import pytest

from tachyvox.tasks.segmentation.cleanup import Cleanup

EVERYTHING = Cleanup(keep_largest=True, fill_holes=True, remove_small_mm3=2)


def picture(*rows):
    return np.array([[int(digit) for digit in row] for row in rows], np.uint8)[..., None]


def test_only_a_cleanup_that_does_something_is_true():
    assert not Cleanup()
    assert all([Cleanup(keep_largest=True), Cleanup(fill_holes=True), Cleanup(remove_small_mm3=0.5)])


def test_each_class_keeps_its_largest_object_and_the_input_is_unchanged():
    indices = picture("1101110300", "3000000033")
    assert np.array_equal(Cleanup(keep_largest=True).classes(indices, 1), picture("0001110300", "0000000033"))
    assert np.array_equal(indices, picture("1101110300", "3000000033"))


@pytest.mark.parametrize(("voxel_mm3", "kept"), [(1.4, "10110111"), (np.float32(0.7), "00110111"), (0.1, "00000000")])
def test_small_objects_are_measured_in_cubic_millimetres(voxel_mm3, kept):
    cleaned = Cleanup(remove_small_mm3=1.4).mask(picture("10110111") > 0, voxel_mm3)
    assert cleaned.dtype == bool
    assert np.array_equal(cleaned, picture(kept))


def test_holes_in_a_picture_take_only_background():
    cleaned = Cleanup(fill_holes=True).classes(picture("1111101", "1021101", "1111111"), 1)
    assert np.array_equal(cleaned, picture("1111101", "1121101", "1111111"))


def test_a_hole_in_nested_classes_goes_to_the_innermost():
    indices = picture("11111", "12221", "12021", "12221", "11111")
    assert Cleanup(fill_holes=True).classes(indices, 1)[2, 2, 0] == 2


def test_a_removed_island_leaves_no_hole():
    cleaned = EVERYTHING.classes(picture("22201", "21201", "22201"), 1)
    assert np.array_equal(cleaned, picture("22201", "22201", "22201"))


def test_in_a_volume_a_cavity_is_a_hole_and_a_ring_is_not():
    mask = np.zeros((5, 5, 9), bool)
    mask[1:4, 1:4, 1:4] = mask[1:4, 1:4, 6] = True
    mask[2, 2, [2, 6]] = False
    assert np.argwhere(Cleanup(fill_holes=True).mask(mask, 1) != mask).tolist() == [[2, 2, 2]]
    assert not Cleanup(fill_holes=True).mask(mask[:, :, 5:], 1)[2, 2, 1]


def test_an_empty_mask_stays_empty():
    assert not EVERYTHING.mask(np.zeros((4, 4, 4), bool), 1).any()
