import h5py
import nibabel
import numpy as np
import pytest

from kspace_files import centred, rss_image
from tachyvox.errors import UserError
from tachyvox.formats.fastmri import read_header, read_slice, read_target
from tachyvox.simulate import simulate


def write_scan(path, binary=False):
    """Six slices across the second axis, of which the first is empty."""
    voxels = np.random.default_rng(0).uniform(100, 900, (24, 6, 20)).astype(np.float32)
    voxels[:, 0] = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(np.sign(voxels) if binary else voxels, np.diag([1, 4, 1.5, 1])), path)
    return np.moveaxis(voxels, 1, 0)[1:]


@pytest.mark.parametrize(("coils", "key"), [(1, "reconstruction_esc"), (4, "reconstruction_rss")])
def test_without_noise_the_target_is_the_scan(tmp_path, coils, key):
    scan = write_scan(tmp_path / "scans/site/a.nii.gz")
    [path] = simulate(tmp_path / "scans", tmp_path / "out", coils=coils, noise=0)
    header, target = read_header(path), read_target(path)
    assert (path.name, header.slices, header.coils, header.padding) == ("site_a.h5", 5, coils, (0, 20))
    assert (header.pixel_size_mm, header.slice_thickness_mm, header.has_mask) == ((1, 1.5), 4, False)
    assert 1e-5 < header.maximum < 1e-4
    np.testing.assert_allclose(target / target.max(), scan / scan.max(), atol=1e-5)
    with h5py.File(path) as file:
        assert (file["kspace"].ndim, file.attrs["max"]) == (3 if coils == 1 else 4, header.maximum)
        np.testing.assert_allclose(file[key][2], rss_image(read_slice(path, 2).kspace), rtol=1e-4)
    images = centred(np.fft.ifft2, read_slice(path, 2).kspace)
    assert np.angle(images[0] / images[0, 12, 10]).std() > 0.1


def test_size_slices_noise_and_seed(tmp_path):
    write_scan(tmp_path / "a.nii")

    def kspace(folder, **options):
        [path] = simulate(tmp_path / "a.nii", tmp_path / folder, size=32, slices=2, **options)
        assert (read_header(path).slices, read_header(path).pixel_size_mm) == (2, (0.75, 0.75))
        return read_slice(path, 1).kspace

    first = kspace("first", noise=0.1)
    assert first.shape == (8, 32, 32)
    assert np.array_equal(first, kspace("again", noise=0.1))
    assert not np.array_equal(first, kspace("other", noise=0.1, seed=1))
    assert (first - kspace("clean", noise=0)).std() == pytest.approx(0.1 * 2e-5, rel=0.05)


def test_masks_are_left_out_and_nothing_is_overwritten(tmp_path, caplog):
    write_scan(tmp_path / "scans/a.nii")
    write_scan(tmp_path / "scans/a_seg.nii", binary=True)
    write_scan(tmp_path / "scans/outline.nii", binary=True)
    caplog.set_level("INFO", "tachyvox")
    assert simulate(tmp_path / "scans", tmp_path / "out") == [tmp_path / "out/a.h5"]
    assert "a_seg" in caplog.text and "outline" in caplog.text
    with pytest.raises(UserError, match=r"(?s)exist.*a\.h5"):
        simulate(tmp_path / "scans", tmp_path / "out")


def test_a_bad_volume_leaves_no_partial_dataset(tmp_path):
    write_scan(tmp_path / "scans/a.nii")
    (tmp_path / "scans/b.nii").write_text("damaged")
    with pytest.raises(UserError, match=r"b\.nii"):
        simulate(tmp_path / "scans", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("setting", [{"coils": 0}, {"size": 4}, {"size": 10**6}, {"slices": "all"}, {"noise": -1}])
def test_bad_settings_are_refused(tmp_path, setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        simulate(tmp_path, tmp_path / "out", **setting)
