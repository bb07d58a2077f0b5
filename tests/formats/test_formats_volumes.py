import gc
import gzip
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest

from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats.images import output_extension, read_image, read_labels, source_files, write_image
from volume_files import AFFINE, NRRD, VOXELS, save

NAMES = ["a.nii", "a.nii.gz", "a.mgz", "a.mgh", "a.nrrd", "a.nhdr", "a.mha", "a.mhd", "zipped.mha", "zipped.mhd"]


def saved(image, path):
    nib.save(image, path)
    return Source(path)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("rename", [str, str.upper])
def test_every_format_gives_the_same_scan_and_takes_a_result(tmp_path, name, rename):
    source = Source(save(tmp_path / name).path.rename(tmp_path / rename(name)))
    volume = read_image(source)
    gc.collect()
    assert volume.voxels.dtype == np.int16
    assert volume.spacing_mm == pytest.approx((0.5, 2, 3))
    np.testing.assert_array_equal(volume.voxels[0], VOXELS)
    np.testing.assert_allclose(volume.affine, AFFINE, atol=1e-5)
    output = tmp_path / "out" / f"é 1.5_seg{output_extension(source)}"
    for dtype, order in zip((np.uint8, np.int8, np.uint16, np.uint32, np.int64, np.float32), "CF" * 3, strict=True):
        write_image(output, (VOXELS % 100).astype(dtype, order=order), source)
        result = read_labels(Source(output))
        np.testing.assert_array_equal(result.voxels[0], VOXELS % 100)
        np.testing.assert_allclose(result.affine, AFFINE, atol=1e-5)
    assert set(output.parent.iterdir()) == set(source_files(Source(output)))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kept", [0, 0.02, 0.6, 0.95])
def test_truncated_files_are_refused(tmp_path, name, kept):
    source = save(tmp_path / name)
    path = source_files(source)[-1]
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(UserError, match=r"Cannot read .*(truncated|empty|whole)"):
        read_image(source)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.mgz", "zipped.mha"])
def test_a_flipped_bit_in_compressed_data_is_refused(tmp_path, name):
    source = save(tmp_path / name)
    content = bytearray(source.path.read_bytes())
    content[-200] ^= 4
    source.path.write_bytes(content)
    with pytest.raises(UserError, match=r"damaged|truncated"):
        read_image(source)


def test_oversized_headers_are_refused(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    (tmp_path / "a.nrrd").write_text(NRRD.replace("9 10 11", "30000 30000 30000") + "\nxx")
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match=r"30000×30000×30000.*limit"):
            read_image(Source(path))


def test_absent_content_is_named(tmp_path):
    (tmp_path / "link.nii.gz").symlink_to("../.git/annex/objects/xx")
    (tmp_path / "pointer.nii.gz").write_text("/annex/objects/SHA256E-s1--00.nii.gz\n")
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match=f"{path.name}.*datalad get"):
            read_image(Source(path))


def test_complex_voxels_flat_affines_and_several_label_channels_are_refused(tmp_path):
    with pytest.raises(UserError, match="complex"):
        read_image(saved(nib.Nifti1Image(VOXELS.astype(np.complex64), AFFINE), tmp_path / "a.nii"))
    flat = nib.Nifti1Image(VOXELS, None)
    flat.header.set_sform(np.diag([1, 1, 0, 1]), 1)
    with pytest.raises(UserError, match="degenerate"):
        read_image(saved(flat, tmp_path / "b.nii"))
    with pytest.raises(UserError, match="2 channels"):
        read_labels(saved(nib.Nifti1Image(np.stack([VOXELS] * 2, -1), AFFINE), tmp_path / "c.nii"))


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize(
    ("shape", "channels", "written"),
    [
        ((4, 5), 1, (4, 5)),
        ((4, 5, 6, 1), 1, (4, 5, 6, 1)),
        ((4, 5, 6, 2), 2, (4, 5, 6)),
        ((4, 5, 6, 1, 3), 3, (4, 5, 6)),
    ],
)
def test_nifti_results_keep_the_geometry_and_nothing_else(tmp_path, kind, shape, channels, written):
    stored = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    image = kind(stored, AFFINE, kind.header_class(endianness=">"), dtype=np.int16)
    image.set_qform(AFFINE, 1)
    image.set_sform(AFFINE, 4)
    image.header.set_slope_inter(0.5, 7)
    image.header.set_xyzt_units("micron")
    image.header["cal_max"] = 900
    image.header.extensions.append(nib.nifti1.Nifti1Extension(6, b"a comment"))
    source = saved(image, tmp_path / "a.nii.gz")
    volume = read_image(source)
    assert volume.voxels.dtype == np.float32
    assert volume.spacing_mm == pytest.approx((0.0005, 0.002, 0.003))
    np.testing.assert_array_equal(np.moveaxis(volume.voxels, 0, -1), stored.reshape(*volume.shape, channels) / 2 + 7)
    write_image(tmp_path / "b.nii.gz", (volume.voxels[0] > 10).astype(np.uint8), source)
    result = nib.load(tmp_path / "b.nii.gz")
    header = result.header
    assert (type(result), result.shape, result.get_data_dtype()) == (kind, written, np.uint8)
    assert (header["qform_code"], header["sform_code"], header.get_xyzt_units()[0]) == (1, 4, "micron")
    assert (header["cal_max"], len(header.extensions)) == (0, 0)
    np.testing.assert_array_equal(header.get_qform(), nib.load(source.path).header.get_qform())
    np.testing.assert_array_equal(result.affine, nib.load(source.path).affine)
    np.testing.assert_array_equal(result.get_fdata().squeeze(), volume.voxels[0].squeeze() > 10)


def test_rgb_nifti_gives_three_channels(tmp_path):
    colours = np.random.default_rng(0).integers(0, 255, (4, 5, 6, 3), np.uint8)
    packed = colours.view([("R", "u1"), ("G", "u1"), ("B", "u1")])[..., 0]
    volume = read_image(saved(nib.Nifti1Image(packed, AFFINE), tmp_path / "a.nii"))
    np.testing.assert_array_equal(volume.voxels, np.moveaxis(colours, 3, 0))


@pytest.mark.parametrize(("shift_mm", "warnings"), [(1e-3, 0), (5, 1)])
def test_a_conflict_of_qform_and_sform_is_noted_once(tmp_path, caplog, shift_mm, warnings):
    image = nib.Nifti1Image(VOXELS, AFFINE)
    image.set_qform(nib.affines.from_matvec(AFFINE[:3, :3], AFFINE[:3, 3] + shift_mm), 1)
    source = saved(image, tmp_path / "a.nii")
    for _ in range(2):
        np.testing.assert_allclose(read_image(source).affine, AFFINE, atol=1e-5)
    assert caplog.text.count("disagree") == warnings


def test_a_gzipped_scan_costs_its_own_size(tmp_path):
    source = saved(nib.Nifti1Image(np.zeros((256, 256, 256), np.int16), AFFINE), tmp_path / "a.nii.gz")
    tracemalloc.start()
    size = read_image(source).voxels.nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * size


def test_itk_vectors_and_fourth_axes_are_channels(tmp_path):
    channels = np.stack([VOXELS, VOXELS + 1])
    header = NRRD.replace("dimension: 3", "dimension: 4").replace("sizes:", "sizes: 2")
    header = header.replace("directions:", "directions: none").replace("kinds:", "kinds: list")
    (tmp_path / "a.nrrd").write_bytes(header.encode() + b"\n" + channels.astype(">i2").tobytes("F"))
    header = "NDims = 4\nDimSize = 9 10 11 2\nElementSpacing = 0.5 2 3 1\nBinaryDataByteOrderMSB = False\n"
    header += "ElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    (tmp_path / "a.mha").write_bytes(header.encode() + np.moveaxis(channels, 0, 3).astype("<i2").tobytes("F"))
    for name in ("a.nrrd", "a.mha"):
        np.testing.assert_array_equal(read_image(Source(tmp_path / name)).voxels, channels)
        write_image(tmp_path / "out" / name, VOXELS, Source(tmp_path / name))
        assert read_labels(Source(tmp_path / "out" / name)).spacing_mm == pytest.approx((0.5, 2, 3))


def test_threads_read_at_once(tmp_path):
    sources = [save(tmp_path / name) for name in ("a.nii.gz", "a.nrrd", "zipped.mha")] * 8
    with ThreadPoolExecutor(4) as pool:
        assert all((volume.voxels[0] == VOXELS).all() for volume in pool.map(read_image, sources))
