"""DICOM structure sets and segmentations give their true voxels, or are refused by name."""

import shutil

import numpy as np
import pydicom
import pytest
from nibabel.affines import apply_affine, from_matvec
from pydicom import uid

from clinic_files import (
    AXIAL,
    OBLIQUE,
    SAGITTAL,
    Series,
    assert_same,
    box,
    read_masks,
    save_segmentation,
    save_series,
    save_structure_set,
    square,
)
from dicom_files import dataset, save_dicom
from tachyvox.case import Query
from tachyvox.errors import UserError
from tachyvox.layouts import find_cases

SHAPE = (30, 27, 8)
ORGAN, CORE = box(SHAPE, 4, 20, range(1, 7)), box(SHAPE, (15, 6), (25, 9), [2, 5])
CONTOURS = {"organ": square(4, 20, range(1, 7)), "core": square((15, 6), (25, 9), [2, 5])}
TILTED = AXIAL + np.pad([[0, 0, 0], [0, 0, 0.9], [0, 0, 0]], (0, 1))
grids = pytest.mark.parametrize("affine", [AXIAL, OBLIQUE, SAGITTAL], ids=["axial", "oblique", "sagittal"])


@pytest.fixture
def series(tmp_path):
    return save_series(tmp_path / "ct")


@pytest.mark.parametrize("affine", [AXIAL, OBLIQUE, SAGITTAL, TILTED], ids=["axial", "oblique", "sagittal", "tilted"])
def test_contours_with_holes_islands_and_overlaps_give_their_voxels(affine, tmp_path):
    ring = square(2, 24, [3]) + square(6, 20, [3]) + square(10, 13, [3]) + square(25, 27, [3, 4]) + square(2, 24, [3])
    structures = {**CONTOURS, "ring": ring, "isocentre": [[(3, 3, 3)]], "never drawn": []}
    save_structure_set(tmp_path / "plans" / "RS1", save_series(tmp_path / "ct", affine=affine), structures)
    expected = box(SHAPE, 2, 24, [3]) & ~box(SHAPE, 6, 20, [3]) | box(SHAPE, 10, 13, [3]) | box(SHAPE, 25, 27, [3, 4])
    assert_same(read_masks(tmp_path)["ct"], {"core": CORE, "organ": ORGAN, "ring": expected})


def test_contours_on_other_planes_than_the_slices_are_resampled(tmp_path):
    fine = from_matvec(OBLIQUE[:3, :3] / [0.8, 1.1, 2.5], OBLIQUE[:3, 3])
    series = save_series(tmp_path / "mr", np.indices((40, 40, 40))[0], fine)
    centre, turns = apply_affine(fine, [20, 20, 20]), np.linspace(0, 2 * np.pi, 60)[:-1]
    rings = [(np.sqrt(15**2 - z**2), z) for z in np.arange(-14.5, 15)]
    ball = [centre + np.transpose([r * np.cos(turns), r * np.sin(turns), z + 0 * turns]) for r, z in rings]
    save_structure_set(tmp_path / "RS.dcm", Series(series.folder, series.images, np.eye(4), ()), {"ball": ball})
    found, true = read_masks(tmp_path)["mr"]["ball"], np.linalg.norm(np.indices((40, 40, 40)) - 20, axis=0) < 15
    assert 2 * (found & true).sum() / (found.sum() + true.sum()) > 0.98


def test_contours_on_every_third_slice_reach_to_the_next(tmp_path):
    series = save_series(tmp_path / "ct", np.indices((12, 12, 16))[0])
    save_structure_set(tmp_path / "RS.dcm", series, {"organ": square(2, 9, [3, 6, 9, 12])})
    assert_same(read_masks(tmp_path)["ct"], {"organ": box((12, 12, 16), 2, 9, range(2, 14))})


@grids
@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_segmentation_gives_its_voxels(kind, affine, tmp_path):
    masks = {"organ": ORGAN & ~CORE if kind == "LABELMAP" else ORGAN, "core": CORE, "empty": ORGAN & False}
    stored = {name: np.where(mask, 0.6, 0.2) if kind == "FRACTIONAL" else mask for name, mask in masks.items()}
    save_segmentation(tmp_path / "ct" / "seg.dcm", save_series(tmp_path / "ct", affine=affine), stored, kind)
    assert_same(read_masks(tmp_path)["ct"], masks)


def test_a_sparse_segmentation_is_not_stretched_by_a_slice_thickness(tmp_path):
    series = save_series(tmp_path / "ct", SliceThickness=7.5)
    path = save_segmentation(tmp_path / "seg.dcm", series, {"core": CORE})
    content = pydicom.dcmread(path)
    content.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].pop("SpacingBetweenSlices", None)
    content.save_as(path)
    assert_same(read_masks(tmp_path)["ct"], {"core": CORE})


def test_a_segmentation_for_each_structure_makes_one_label(series, tmp_path):
    save_segmentation(tmp_path / "a.dcm", series, {"organ": ORGAN})
    save_segmentation(tmp_path / "b.dcm", series, {"core": CORE}, transfer_syntax_uid=uid.ExplicitVRLittleEndian)
    assert_same(read_masks(tmp_path)["ct"], {"organ": ORGAN, "core": CORE})
    save_segmentation(tmp_path / "c.dcm", series, {"Core": ORGAN})
    with pytest.raises(UserError, match=r"b\.dcm and .*c\.dcm"):
        read_masks(tmp_path)


@pytest.mark.parametrize("folders", [("images/{}", "labels/{}"), ("imagesTr/{}", "labelsTr"), ("dump", "dump")])
def test_labels_go_to_the_series_that_they_refer_to_whatever_the_names(folders, tmp_path):
    images, labels = folders
    for own, other, name in (("a", "b", "organ"), ("b", "a", "core")):
        series = save_series(tmp_path / images.format(own), patient=name)
        save_structure_set(tmp_path / labels.format(other) / f"{other}.dcm", series, {name: CONTOURS[name]})
    masks, cases = read_masks(tmp_path), find_cases([tmp_path], Query(True)).cases
    by_patient = {case.subject: masks[case.name] for case in cases}
    assert_same(by_patient["organ"], {"organ": ORGAN, "core": None})
    assert_same(by_patient["core"], {"organ": None, "core": CORE})
    assert [case.name for case in find_cases([tmp_path], Query(False)).cases] == [case.name for case in cases]


def test_a_dose_grid_is_no_case(series, tmp_path):
    dose = {"Modality": "RTDOSE", "SOPClassUID": uid.RTDoseStorage, "ImagePositionPatient": [0, 0, 0]}
    save_dicom(series.folder / "RD.dcm", np.ones((3, 4, 5), np.uint16), GridFrameOffsetVector=[0, 2, 4], **dose)
    cohort = find_cases([tmp_path], Query(False))
    assert [case.name for case in cohort.cases] == ["ct"] and cohort.left_out == {"ct/RD.dcm": "a dose grid"}


@pytest.mark.parametrize("kept", [5, 7])
def test_a_series_in_two_folders_is_one_case(kept, series, tmp_path):
    (tmp_path / "rest").mkdir()
    for image in series.images[kept:]:
        shutil.move(image.filename, tmp_path / "rest")
    save_structure_set(tmp_path / "RS.dcm", series, CONTOURS)
    assert_same(read_masks(tmp_path)["ct"], {"organ": ORGAN, "core": CORE})


def _with_another_series_uid(content):
    study = content.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
    study.RTReferencedSeriesSequence[0].SeriesInstanceUID = "1.2.3"


@pytest.mark.parametrize(
    "change", [_with_another_series_uid, lambda one: one.pop("ReferencedFrameOfReferenceSequence")]
)
def test_the_slices_or_the_frame_of_reference_stand_in_for_the_series(change, series, tmp_path):
    save_series(tmp_path / "another")
    save_structure_set(tmp_path / "RS.dcm", series, CONTOURS, change=change)
    assert list(read_masks(tmp_path)) == ["ct"]


@pytest.mark.parametrize("save, content", [(save_structure_set, CONTOURS), (save_segmentation, {"organ": ORGAN})])
def test_labels_whose_images_are_absent_are_refused(save, content, series, tmp_path):
    frame = {"FrameOfReferenceUID": series.images[0].FrameOfReferenceUID}
    save(tmp_path / "ct_seg.dcm", save_series(tmp_path / "gone", **frame), content)
    shutil.rmtree(tmp_path / "gone")
    with pytest.raises(UserError, match=r"ct_seg\.dcm: the images that it refers to"):
        read_masks(tmp_path)


@pytest.mark.parametrize("contours", [square(4, 20, range(9)), square(4, 20, [-1, 0]), square(20, 40, [3])])
def test_contours_that_leave_their_series_are_refused_unless_they_are_not_used(contours, series, tmp_path):
    save_structure_set(tmp_path / "RS.dcm", series, {"couch": contours, **CONTOURS})
    with pytest.raises(UserError, match=r"RS\.dcm: the contours of 'couch' leave the series"):
        read_masks(tmp_path)
    assert_same(read_masks(tmp_path, classes={"organ": ("organ",)})["ct"], {"organ": ORGAN})


def test_two_structure_sets_need_a_way_to_choose(series, tmp_path):
    first = save_structure_set(tmp_path / "first.dcm", series, CONTOURS)
    shutil.copy(first, tmp_path / "its copy.dcm")
    assert_same(read_masks(tmp_path)["ct"], {"organ": ORGAN, "core": CORE})
    others = {"Organ": CONTOURS["core"], "node": CONTOURS["core"]}
    save_structure_set(tmp_path / "second.dcm", series, others)
    with pytest.raises(UserError, match=r"ct: .*first\.dcm and .*second\.dcm"):
        read_masks(tmp_path)
    assert_same(read_masks(tmp_path, classes={"core": (), "node": ()})["ct"], {"core": CORE, "node": CORE})
    save_structure_set(tmp_path / "second.dcm", series, others, ApprovalStatus="APPROVED")
    assert_same(read_masks(tmp_path)["ct"], {"Organ": CORE, "node": CORE})


@pytest.mark.parametrize("share", [0.5, 0.8, 0.97])
@pytest.mark.parametrize("save, content", [(save_structure_set, CONTOURS), (save_segmentation, {"organ": ORGAN})])
def test_a_truncated_file_is_refused(save, content, share, series, tmp_path):
    path = save(tmp_path / "cut.dcm", series, content)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match=r"cut\.dcm"):
        read_masks(tmp_path)


def test_a_scan_that_was_only_looked_at_gets_no_contours(series, tmp_path):
    other = save_series(tmp_path / "mr").images[0]

    def with_both(content):
        (frame,) = content.ReferencedFrameOfReferenceSequence
        frame.FrameOfReferenceUID = series.images[0].FrameOfReferenceUID
        study = dataset(RTReferencedSeriesSequence=[dataset(SeriesInstanceUID=other.SeriesInstanceUID)])
        content.ReferencedFrameOfReferenceSequence.append(
            dataset(FrameOfReferenceUID=other.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        )

    save_structure_set(tmp_path / "RS.1.2.Planning CT", series, CONTOURS, change=with_both)
    assert list(read_masks(tmp_path)) == ["ct"]


def test_an_archives_table_may_list_the_structure_sets_too(series, tmp_path):
    save_structure_set(tmp_path / "rs" / "1-1.dcm", series, CONTOURS)
    (tmp_path / "metadata.csv").write_text("Subject ID,Modality,File Location\nL1,CT,./ct\nL1,RTSTRUCT,./rs\n")
    assert [(case.name, case.subject) for case in find_cases([tmp_path], Query(True)).cases] == [("ct", "L1")]


def test_two_raters_segmentations_without_names_are_refused(series, tmp_path):
    for name, mask in {"a": ORGAN, "b": CORE}.items():
        save_segmentation(tmp_path / f"{name}.dcm", series, {"Segment 1": mask})
    with pytest.raises(UserError, match=r"a\.dcm and .*b\.dcm"):
        read_masks(tmp_path)
    save_segmentation(tmp_path / "b.dcm", series, {"Segment 2": CORE})
    assert_same(read_masks(tmp_path)["ct"], {"Segment 1": ORGAN, "Segment 2": CORE})
