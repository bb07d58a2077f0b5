import nibabel as nib
import numpy as np
import pytest
from pydicom import uid

from dicom_series import AFFINE, NAMES, STORED, dataset, save, save_series
from tachyvox.errors import UserError
from tachyvox.formats.images import output_extension, read_image, source_files, write_image
from tachyvox.formats.listing import find_images


@pytest.mark.parametrize("compressed", [False, True])
def test_a_series_is_ordered_by_position_and_rescaled(tmp_path, compressed):
    save_series(tmp_path / "ct", compressed=compressed)
    (tmp_path / "ct" / "README").write_text("notes")
    assert list(find_images(tmp_path)) == list(find_images(tmp_path / "ct")) == ["ct"]
    source = find_images(tmp_path)["ct"]
    assert [path.name for path in source_files(source)] == NAMES
    volume = read_image(source)
    assert volume.voxels.dtype == np.int16
    np.testing.assert_array_equal(volume.voxels[0], STORED.T.astype(int) - 1024)
    np.testing.assert_allclose(volume.affine, AFFINE)


def test_each_slice_has_its_own_slope(tmp_path):
    slopes = (1, 0.5, 40, 1, 0.25)
    save_series(tmp_path / "ct", slopes=slopes)
    voxels = read_image(find_images(tmp_path)["ct"]).voxels
    assert voxels.dtype == np.float32
    np.testing.assert_array_equal(voxels[0], STORED.T * np.array(slopes) - 1024)


@pytest.mark.parametrize(("tilt_mm", "qform_code"), [(0, 1), (0.8, 0)])
def test_results_overlay_the_series_even_under_gantry_tilt(tmp_path, tilt_mm, qform_code):
    save_series(tmp_path / "ct", tilt_mm=tilt_mm)
    source = find_images(tmp_path)["ct"]
    assert output_extension(source) == ".nii.gz"
    write_image(tmp_path / "a.nii.gz", STORED.T, source)
    result = nib.load(tmp_path / "a.nii.gz")
    assert result.header["qform_code"] == qform_code
    np.testing.assert_array_equal(result.dataobj, STORED.T)
    for affine in (result.affine, read_image(source).affine):
        np.testing.assert_allclose(affine @ [0, 0, 4, 1], [-10, -20 - 4 * tilt_mm, 40, 1], atol=1e-5)


def test_each_series_in_a_folder_is_a_case_with_a_stable_name(tmp_path):
    save_series(tmp_path / "ct", SeriesNumber=2)
    save_series(tmp_path / "ct", "9", SeriesInstanceUID="1.2.4", SeriesNumber=2)
    before = find_images(tmp_path)
    assert [len(source.series) for source in before.values()] == [5, 5]
    assert all(name.startswith("ct_series2-") for name in before)
    save(tmp_path / "ct" / "xray.dcm", STORED[0])
    assert set(find_images(tmp_path)) == {*before, "ct/xray"}


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kept", [0, 140, 500, -20])
def test_a_damaged_last_slice_refuses_the_series(tmp_path, kept, compressed):
    save_series(tmp_path / "ct", compressed=compressed)
    path = tmp_path / "ct" / NAMES[-1]
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"ct.0: .*(truncated|empty)"):
        read_image(find_images(tmp_path)["ct"])


def test_a_missing_or_repeated_slice_refuses_the_series(tmp_path):
    save_series(tmp_path / "gap")
    (tmp_path / "gap" / NAMES[2]).unlink()
    save_series(tmp_path / "twice")
    save_series(tmp_path / "twice", "9")
    for name, cause in [("gap", "missing.*2.5 to 5 mm"), ("twice", "share a position")]:
        with pytest.raises(UserError, match=cause):
            read_image(find_images(tmp_path)[name])


def test_the_frames_of_one_file_are_ordered_by_position(tmp_path):
    order = [4, 3, 0, 1, 2]
    shared = dataset(
        PlaneOrientationSequence=[dataset(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelMeasuresSequence=[dataset(PixelSpacing=[0.5, 0.7], SliceThickness=1)],
        PixelValueTransformationSequence=[dataset(RescaleSlope=2, RescaleIntercept=-1024)],
    )
    frames = [dataset(PlanePositionSequence=[dataset(ImagePositionPatient=[10, 20, 30 + 2.5 * k])]) for k in order]
    save(
        tmp_path / "scan.dcm",
        STORED[order],
        SOPClassUID=uid.EnhancedCTImageStorage,
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=frames,
    )
    volume = read_image(find_images(tmp_path / "scan.dcm")["scan"])
    np.testing.assert_array_equal(volume.voxels[0], STORED.T.astype(int) * 2 - 1024)
    np.testing.assert_allclose(volume.affine, AFFINE)
