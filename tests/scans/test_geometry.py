"""There and back: resampling, sliding windows and the return to a scan's own grid."""

import itertools

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.inferers import sliding_window_inference
from nibabel.orientations import apply_orientation
from scipy.spatial.transform import Rotation
from torch.nn import functional

from phantoms import save, voxels
from tachyvox.case import Case, Source
from tachyvox.formats.images import write_image
from tachyvox.scans.reading import read_scan, write_on_grid
from tachyvox.scans.resampling import resize, resize_indices
from tachyvox.tasks.segmentation import native, windows
from tachyvox.tasks.segmentation.native import Volumes
from tachyvox.tasks.segmentation.plan import LabelClass, LabelScheme, working_axes
from tachyvox.tasks.segmentation.preprocess import Geometry

seeded = settings(max_examples=40, deadline=None, derandomize=True)
shapes = st.tuples(*[st.integers(1, 14)] * 3)


def classes(count, activation="softmax"):
    return LabelScheme(tuple(LabelClass(str(value), (value,), value) for value in range(1, count + 1)), activation)


def noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@seeded
@given(shapes, shapes, st.sampled_from([0, 0.25, 0.5, 0.9]))
def test_windows_return_every_voxel_once_with_weights_that_sum_to_one(shape, window, overlap):
    volume = noise(1, 2, *shape)
    slabs = windows.SlidingWindowInferer(window, overlap)(volume, lambda batch: batch * 3)
    assert torch.allclose(torch.cat(list(slabs), dim=1), volume[0] * 3, atol=1e-5)


@seeded
@given(shapes, shapes, st.sampled_from([0, 0.5, 0.9]), st.integers(1, 3000), st.sampled_from([1, 2, 4]))
def test_grown_windows_stay_within_their_limit_and_return_every_voxel_once(shape, patch, overlap, most, multiple):
    patch, seen = tuple(side * multiple for side in patch), []
    inferer, volume = windows.SlidingWindowInferer(patch, overlap, most, [multiple] * 3), noise(1, 2, *shape)
    slabs = inferer(volume, lambda batch: seen.extend([batch.shape[2:]] * len(batch)) or batch * 3)
    assert torch.allclose(torch.cat(list(slabs), dim=1), volume[0] * 3, atol=1e-5)
    assert np.prod(seen[0]) <= max(most, np.prod(patch)) and not np.mod(seen, multiple).any()
    assert np.prod(seen, axis=1).sum() == inferer.voxels_passed(shape)


@pytest.mark.parametrize(("shape", "most_waste"), [((35, 51, 35), 1.5), ((120, 120, 70), 1.1), ((400, 400, 300), 1.6)])
def test_a_scan_passes_through_the_network_little_more_than_once(shape, most_waste):
    inferer = windows.SlidingWindowInferer((32, 48, 32), 0.5, 3_000_000, (8, 8, 8))
    assert inferer.voxels_passed(shape) <= most_waste * np.prod(shape)


def test_windows_blend_as_monais_do_also_in_half_precision(monkeypatch):
    def network(batch):  # depends on the window, so that the weights matter
        return batch * 0 + batch.mean((2, 3, 4), keepdim=True) + torch.linspace(0, 1, 8)

    volume = noise(1, 1, 16, 20, 12)
    expected = sliding_window_inference(volume, (8, 8, 8), 1, network, 0.5, "gaussian")[0]
    for limit in (2**30, 0):
        monkeypatch.setattr(windows, "FULL_PRECISION_BYTES", limit)
        blended = torch.cat(list(windows.SlidingWindowInferer((8, 8, 8))(volume, network)), dim=1)
        assert (blended - expected).abs().median() < 2e-3  # MONAI floors its weights, which shows at the faces


@seeded
@given(shapes, shapes, st.integers(1, 5), st.sampled_from(["softmax", "sigmoid"]))
def test_slabs_restore_as_the_whole_volume_would(shape, target, rows, activation):
    logits = noise(11, *shape) * 9 - torch.arange(11)[:, None, None, None] * 0.4
    whole = logits.softmax(0) if activation == "softmax" else noise(11, *shape)
    expected = functional.interpolate(whole[None], target, mode="trilinear")[0]
    box = [slice(2, 2 + size) for size in target]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "CHUNK_VOXELS", 60)
        empty = Volumes.empty(classes(10 + (activation == "sigmoid"), activation), np.add(target, 3))
        masks = empty.fill(whole.split(rows, dim=1), shape[0], box).masks
    truth = expected.argmax(0) == 10 if activation == "softmax" else expected[9] >= 0.5
    assert np.array_equal(masks.plane(9), np.pad(truth.numpy(), [(2, 1)] * 3))
    if activation == "softmax":
        assert np.array_equal(masks.codes[0][tuple(box)], expected.argmax(0))


@seeded
@given(shapes, shapes)
def test_labels_resize_to_the_class_that_covers_most(shape, target):
    indices = (noise(*shape) * 4).to(torch.uint8)
    cover = functional.interpolate(
        functional.one_hot(indices.long(), 4).permute(3, 0, 1, 2)[None].float(), target, mode="trilinear"
    )[0]
    chosen = torch.from_numpy(resize_indices(indices.numpy(), target, ())).long()
    assert (cover.gather(0, chosen[None])[0] > cover.amax(0) - 5e-3).all()


def test_resizing_keeps_positions_averages_when_shrinking_and_never_blends_thick_slices():
    ramp = np.fromfunction(lambda x, y, z: x + 100 * (y % 2) + 1000 * z, (12, 24, 2), dtype=np.float32)
    resized = resize(ramp, (24, 6, 6), stepwise_axes=(2,))
    assert resized[1:-1, 2, 0] == pytest.approx((np.arange(1, 23) + 0.5) / 2 - 0.5 + 50, abs=1e-3)
    assert (resized[5, 2] // 1000).tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("slice_axis", [None, 0, 1, 2])
def test_every_orientation_returns_to_the_files_order(slice_axis):
    stored = np.arange(24).reshape(2, 3, 4)
    for order, flips in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        orientation = np.transpose([order, flips])
        geometry = Geometry((), (slice(None),) * 3, (), (), (), working_axes(slice_axis), orientation.tolist(), None)
        assert np.array_equal(geometry.in_file_order(geometry.cropped(apply_orientation(stored, orientation))), stored)


@seeded
@given(shapes, st.integers(0, 999), st.permutations(range(3)), st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_a_label_in_any_storage_order_returns_to_its_oblique_image(tmp_path_factory, shape, seed, order, flips):
    draw, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("oblique")
    axes = Rotation.from_rotvec(draw.normal(size=3)).as_matrix() * draw.uniform(0.3, 5, 3)
    affine, stored = nib.affines.from_matvec(axes, draw.normal(size=3) * 100), draw.integers(1, 9, shape, np.uint8)
    image = Source(save(folder / "image.nii", stored, affine))
    nib.load(image.path).as_reoriented(np.transpose([order, flips])).to_filename(folder / "label.nii")
    scan = read_scan(Case("a", "a", (image,), ((Source(folder / "label.nii"),),)))
    geometry = Geometry((), (slice(None),) * 3, (), (), (), working_axes(None), scan.orientation, None)
    write_image(folder / "result.nii", geometry.in_file_order(scan.labels[0][0]), image)
    assert np.array_equal(voxels(folder / "result.nii"), stored)
    assert np.array_equal(nib.load(folder / "result.nii").affine, nib.load(image.path).affine)


def test_voxels_that_lie_as_a_scan_does_are_written_as_its_file_lies(tmp_path):
    array, affine = np.arange(24, dtype=np.int16).reshape(2, 3, 4), np.diag([-1, 2, -3, 1])[[2, 0, 1, 3]]
    case = Case("a", "a", (Source(save(tmp_path / "a.nii.gz", array, affine)),))
    write_on_grid(tmp_path / "b.nii.gz", read_scan(case).image[0], case)
    written = nib.load(tmp_path / "b.nii.gz")
    assert np.array_equal(written.dataobj, array) and np.array_equal(written.affine, affine)
