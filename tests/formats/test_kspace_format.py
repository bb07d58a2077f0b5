import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

from kspace_files import phantom_kspace, write_kspace_file
from tachyvox.errors import UserError
from tachyvox.formats.fastmri import (
    KspaceHeader,
    read_header,
    read_reconstruction,
    read_slice,
    read_target,
    write_reconstruction,
)

COLUMNS = (np.arange(32) % 4 == 0) | (np.abs(np.arange(32) - 16) < 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan é.1.h5"


def replace(path, name, data=None, **options):
    with h5py.File(path, "r+") as file:
        file.pop(name, None)
        file.create_dataset(name, data=data, **options)


def test_header_of_a_complete_file(path):
    target = write_kspace_file(path, 5, 3, (48, 36), (30, 20), padding=(4, 33), patient_id=np.bytes_("007"), max=9.0)
    target[0, 0, 0] = 1.0  # outside the centre square
    replace(path, "reconstruction_rss", target)
    assert read_header(path) == KspaceHeader(
        slices=5,
        coils=3,
        shape=(48, 36),
        crop=(30, 20),
        maximum=1.0,
        square_maximum=float(target[:, 5:25].max()),
        padding=(4, 33),
        has_mask=False,
        num_low_frequency=0,
        patient_id="007",
        acquisition="CORPD_FBK",
        pixel_size_mm=(0.5, 0.75),
        slice_thickness_mm=3.0,
    )


@pytest.mark.parametrize("coils", [1, 4])
def test_kspace_alone_is_enough(path, coils):
    omit = ("reconstruction_rss", "reconstruction_esc", "ismrmrd_header", "max", "patient_id", "acquisition")
    target = write_kspace_file(path, 3, coils, (33, 27), padding=(3, 25), omit=omit)
    header = read_header(path)
    assert (header.crop, header.padding, header.has_mask, header.patient_id) == ((33, 27), (0, 27), False, "")
    assert header.maximum == pytest.approx(target.max(), rel=1e-5)
    assert read_slice(path, 1).kspace.shape == (coils, 33, 27)
    np.testing.assert_allclose(read_slice(path, 1).target, target[1], atol=1e-11)
    np.testing.assert_allclose(read_target(path), target, atol=1e-11)


@pytest.mark.parametrize(
    "options", [{}, {"compression": "gzip"}, {"chunks": True}, {"dtype": ">c8"}, {"dtype": "complex128"}]
)
def test_any_storage_gives_the_same_slices(path, options):
    target, kspace = write_kspace_file(path), phantom_kspace()
    read_slice(path, 0)  # what is remembered of the file must not outlive its change
    replace(path, "kspace", 2 * kspace, **options)
    for index in range(3):
        sample = read_slice(path, index)
        assert (sample.kspace.dtype, sample.mask) == (np.complex64, None)
        np.testing.assert_array_equal(sample.kspace, 2 * kspace[index])
        np.testing.assert_array_equal(sample.target, target[index])


def test_a_file_with_a_user_block_is_read_from_the_right_place(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["kspace"] = phantom_kspace()
    np.testing.assert_array_equal(read_slice(path, 2).kspace, phantom_kspace()[2])


def test_single_coil_target_is_the_emulated_one(path):
    target = write_kspace_file(path, coils=1)
    replace(path, "reconstruction_rss", 2 * target)
    np.testing.assert_array_equal(read_target(path), target)


def test_kspace_narrower_than_its_target_is_cropped_square(path):
    write_kspace_file(path, shape=(48, 21))
    replace(path, "reconstruction_rss", np.ones((3, 32, 32), np.float32))
    assert read_header(path).crop == read_slice(path, 0).target.shape == (21, 21)


@pytest.mark.parametrize("omit", [(), ("mask",)])
@pytest.mark.parametrize("mask", [COLUMNS, np.random.default_rng(0).random((32, 32)) < 0.3], ids=["columns", "points"])
def test_undersampled_file_brings_its_mask_and_no_target(path, mask, omit):
    write_kspace_file(path, crop=(24, 20), mask=mask, omit=omit, num_low_frequency=5)
    header, sample = read_header(path), read_slice(path, 2)
    assert (header.has_mask, header.maximum, header.crop, header.num_low_frequency) == (True, None, (24, 20), 5)
    assert sample.target is None
    np.testing.assert_array_equal(sample.mask, mask)
    with pytest.raises(UserError, match="already undersampled"):
        read_target(path)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("kspace", {"data": np.ones((3, 4, 32, 32))}, "not complex"),
        ("kspace", {"data": np.ones((32, 32), np.complex64)}, "3 or 4 non-empty axes"),
        ("kspace", {"data": np.full((3, 4, 32, 32), np.nan, np.complex64)}, "slice 0 of 'kspace' holds NaN"),
        ("kspace", {"shape": (3, 64, 10**5, 10**5), "dtype": "c8", "chunks": (1, 1, 8, 8)}, "the limit is"),
        ("reconstruction_rss", {"data": np.ones((2, 32, 32))}, "has 2 slices and 'kspace' has 3"),
        ("mask", {"data": np.ones(31, bool)}, "does not fit"),
        ("ismrmrd_header", {"data": b"<unclosed>"}, "not valid XML"),
    ],
)
def test_bad_content_is_refused(path, name, options, cause):
    write_kspace_file(path)
    replace(path, name, **options)
    with pytest.raises(UserError, match=f"{path.name}.*{cause}"):
        read_header(path)


def test_bad_files_are_refused(path):
    write_kspace_file(path, omit=("kspace",))
    with pytest.raises(UserError, match="no 'kspace'"):
        read_header(path)
    write_kspace_file(path)
    read_slice(path, 0)
    for content in (path.read_bytes()[:-100], b"", b"text"):
        path.write_bytes(content)
        for read in (read_header, read_target, lambda path: read_slice(path, 0)):
            with pytest.raises(UserError, match=path.name):
                read(path)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forked_workers_read_the_same(path):
    target = write_kspace_file(path, slices=6)
    path.chmod(0o444)
    with ThreadPoolExecutor(3) as threads:
        samples = list(threads.map(read_slice, [path] * 6, range(6)))
    with multiprocessing.get_context("fork").Pool(2) as workers:
        samples += workers.starmap(read_slice, [(path, index) for index in range(6)])
    np.testing.assert_array_equal([sample.target for sample in samples], [*target, *target])


def test_submission_format(path):
    volume = np.random.default_rng(0).random((3, 9, 8))
    write_reconstruction(path, volume)
    assert list(path.parent.iterdir()) == [path]
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["reconstruction"], volume.astype(np.float32))
    replace(path, "reconstruction", volume[:, None])
    np.testing.assert_array_equal(read_reconstruction(path), volume.astype(np.float32))
