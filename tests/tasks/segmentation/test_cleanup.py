import numpy as np
import pytest

from tachyvox.settings import Settings
from tachyvox.tasks.segmentation.cleanup import Cleanup, Tuned, cleaned_classes, cleanups
from tachyvox.tasks.segmentation.cleanup_tuning import Objects, choose_cleanup

EVERYTHING = Cleanup(keep_largest=True, fill_holes=True, remove_small_mm3=2)


def picture(*rows):
    return np.array([[int(digit) for digit in row] for row in rows], np.uint8)[..., None]


def cleaned_alike(cleanup, indices, voxel_mm3):
    return cleaned_classes(indices, [cleanup] * 9, voxel_mm3)


def test_only_a_cleanup_that_does_something_is_true():
    assert not Cleanup()
    assert all([Cleanup(keep_largest=True), Cleanup(fill_holes=True), Cleanup(remove_small_mm3=0.5)])


def test_each_class_keeps_its_largest_object_and_the_input_is_unchanged():
    indices = picture("1101110300", "3000000033")
    assert np.array_equal(cleaned_alike(Cleanup(keep_largest=True), indices, 1), picture("0001110300", "0000000033"))
    assert np.array_equal(indices, picture("1101110300", "3000000033"))


@pytest.mark.parametrize(("voxel_mm3", "kept"), [(1.4, "10110111"), (np.float32(0.7), "00110111"), (0.1, "00000000")])
def test_small_objects_are_measured_in_cubic_millimetres(voxel_mm3, kept):
    cleaned = Cleanup(remove_small_mm3=1.4).mask(picture("10110111") > 0, voxel_mm3)
    assert cleaned.dtype == bool
    assert np.array_equal(cleaned, picture(kept))


def test_holes_in_a_picture_take_only_background():
    cleaned = cleaned_alike(Cleanup(fill_holes=True), picture("1111101", "1021101", "1111111"), 1)
    assert np.array_equal(cleaned, picture("1111101", "1121101", "1111111"))


def test_a_hole_in_nested_classes_goes_to_the_innermost():
    indices = picture("11111", "12221", "12021", "12221", "11111")
    assert cleaned_alike(Cleanup(fill_holes=True), indices, 1)[2, 2, 0] == 2


def test_a_removed_island_leaves_no_hole():
    cleaned = cleaned_alike(EVERYTHING, picture("22201", "21201", "22201"), 1)
    assert np.array_equal(cleaned, picture("22201", "22201", "22201"))


def test_in_a_volume_a_cavity_is_a_hole_and_a_ring_is_not():
    mask = np.zeros((5, 5, 9), bool)
    mask[1:4, 1:4, 1:4] = mask[1:4, 1:4, 6] = True
    mask[2, 2, [2, 6]] = False
    assert np.argwhere(Cleanup(fill_holes=True).mask(mask, 1) != mask).tolist() == [[2, 2, 2]]
    assert not Cleanup(fill_holes=True).mask(mask[:, :, 5:], 1)[2, 2, 1]


def test_an_empty_mask_stays_empty():
    assert not EVERYTHING.mask(np.zeros((4, 4, 4), bool), 1).any()


def test_each_class_can_have_its_own_cleanup():
    cleaned = cleaned_classes(picture("1101", "0000", "2202"), [Cleanup(), Cleanup(keep_largest=True)], 1)
    assert np.array_equal(cleaned, picture("1101", "0000", "2200"))


def test_an_ensemble_keeps_what_all_members_chose_and_settings_overrule_it():
    members = [
        Tuned({"liver": Cleanup(keep_largest=True), "cyst": Cleanup(True, False, 30)}),
        Tuned({"liver": Cleanup(keep_largest=True), "cyst": Cleanup(remove_small_mm3=10)}),
    ]
    classes, shared = ["liver", "cyst", "vessel"], members[0].shared_with(members[1])
    assert cleanups(Settings(), classes, shared) == [Cleanup(True), Cleanup(False, False, 10), Cleanup()]
    asked = Settings(keep_largest=False, remove_small_mm3=0, fill_holes=True)
    assert cleanups(asked, classes, shared) == [Cleanup(fill_holes=True)] * 3


def validated(labelled, found, stray):
    """A case in which objects of the sizes `found` are right, and those of the sizes `stray` are wrong."""
    return Objects(1.0, np.array(labelled), np.array([*found, *stray]), np.array([*found, *[0] * len(stray)]))


def trained_on(*labelled):
    return Objects(1.0, np.array(labelled))


ONE_ORGAN = [validated([1000], [950], [200, 3])] * 4


@pytest.mark.parametrize(
    ("cases", "chosen"),
    [
        (ONE_ORGAN + [trained_on(900)] * 8, Cleanup(keep_largest=True)),
        (ONE_ORGAN + [trained_on(900)] * 7 + [trained_on(900, 1)], Cleanup(keep_largest=True)),  # a speck in a label
        (ONE_ORGAN + [trained_on(1000)] * 7 + [trained_on(1000, 400)], Cleanup(remove_small_mm3=10)),  # a second tumour
        (ONE_ORGAN + [trained_on(1000, 4)] * 8, Cleanup()),  # tiny lesions beside a large one
        (ONE_ORGAN + [trained_on(900)] * 3, Cleanup()),  # too few to tell
        ([validated([1000], [950], [])] * 12, Cleanup()),  # nothing to gain
        ([validated([1000], [900], [500])] * 30 + [validated([1000], [400], [500])], Cleanup()),  # one case is lost
    ],
)
def test_a_cleanup_is_chosen_only_if_it_helps_and_would_spare_the_labels(cases, chosen):
    assert choose_cleanup(cases, sized=True) == chosen
