import math
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
import yaml
from scipy import ndimage
from torch.utils.data import default_collate

from tachyvox.augment import intensity
from tachyvox.augment.apply import augment
from tachyvox.augment.draw import draw, source_shape
from tachyvox.augment.recipe import Augmentation
from tachyvox.errors import UserError

OFF = Augmentation().scaled(0)
both_dimensions = pytest.mark.parametrize("patch", [(16, 21, 12), (25, 18)])


def fitted(recipe, patch):
    return replace(recipe, rotation_degrees=(30, 30, 30) if len(patch) == 3 else (180,))


def warping(patch):
    return fitted(replace(OFF, rotation_probability=1, scale_probability=1), patch)


def drawn(recipe, patch, seeds, spacing_mm=None, channels=1):
    spacing_mm = spacing_mm or [1] * len(patch)
    return default_collate([draw(recipe, np.random.default_rng(seed), patch, spacing_mm, channels) for seed in seeds])


def variants(recipe, image, label, patch, count=8, spacing_mm=None):
    image, label = (plane.expand(count, 1, *plane.shape) for plane in (image, label))
    images, labels = augment(image, label, drawn(recipe, patch, range(count), spacing_mm), patch)
    return images[:, 0], labels[:, 0]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def offsets(shape):
    return torch.stack(torch.meshgrid(*(torch.arange(size) - (size - 1) / 2 for size in shape), indexing="ij"), -1)


def test_strength_zero_is_a_centre_crop():
    recipe, image = Augmentation(mirror_axes=(0, 1, 2)).scaled(0), noise(8, 9, 6).half()
    images, labels = variants(recipe, image, image.abs(), (4, 5, 6))
    assert images.dtype == labels.dtype == torch.float32
    assert (images == image[2:6, 2:7]).all() and (labels == image[2:6, 2:7].abs()).all()
    assert source_shape(recipe, (4, 5, 6), (1, 1, 1)) == (4, 5, 6)


@both_dimensions
def test_image_and_label_follow_the_drawn_matrix(patch):
    recipe = replace(warping(patch), mirror_axes=(0, 1), mirror_probability=0.5)
    source = [size + 40 for size in patch]
    matrices = drawn(recipe, patch, range(8))["matrix"]
    for axis, size in enumerate(source):
        ramp = offsets(source)[..., axis] + (size - 1) / 2
        images, labels = variants(recipe, ramp, ramp.to(torch.int16), patch)
        expected = torch.stack([offsets(patch) @ matrix[axis] + (size - 1) / 2 for matrix in matrices])
        torch.testing.assert_close(images, expected, atol=1e-3, rtol=0)
        assert labels.dtype == torch.int16 and (labels - images).abs().max() <= 0.501


def test_a_marked_point_lands_in_one_place():
    patch, mark = (24, 24, 24), torch.zeros(32, 32, 32)
    mark[17:21, 11:15, 13:17] = 1
    recipe = replace(warping(patch), mirror_axes=(0, 1, 2), mirror_probability=0.5)
    images, labels = variants(recipe, mark, (mark * 41).byte(), patch)
    assert labels.unique().tolist() == [0, 41]
    in_image, in_label = (np.array([ndimage.center_of_mass(x) for x in xs.numpy()]) for xs in (images, labels))
    assert np.abs(in_image - in_label).max() < 0.3 and in_image.std(0).min() > 0.5


def test_a_sphere_stays_a_sphere_in_millimetres():
    patch, spacing_mm = (40, 24, 16), (0.5, 1, 1.5)
    recipe = replace(OFF, rotation_probability=1, rotation_degrees=(90, 90, 90))
    source_mm, patch_mm = (
        (offsets(shape) * torch.tensor(spacing_mm)).norm(dim=-1)
        for shape in (source_shape(recipe, patch, spacing_mm), patch)
    )
    images, labels = variants(recipe, source_mm, (source_mm < 7).byte(), patch, spacing_mm=spacing_mm)
    assert (images - patch_mm)[:, (patch_mm > 5) & (patch_mm < 9)].abs().max() < 0.1
    assert labels[:, patch_mm < 6].all() and not labels[:, patch_mm > 8].any()


@pytest.mark.parametrize("warp_probability", [0, 1])
def test_only_mirror_axes_are_mirrored(warp_probability):
    recipe = replace(OFF, mirror_axes=(1,), mirror_probability=0.5, rotation_probability=warp_probability)
    for axis in range(3):
        ramp = offsets((12, 12, 12))[..., axis]
        for result in variants(recipe, ramp, ramp + 6, (6, 6, 6), count=16):
            rising = result.diff(dim=axis + 1).mean((1, 2, 3)) > 0
            assert set(rising.tolist()) == ({True, False} if axis == 1 else {True})


def test_flat_axes_are_never_mixed():
    patch, spacing_mm = (20, 20, 6), (1, 1, 5)
    recipe = Augmentation(rotation_degrees=(0, 0, 180), flat_axes=(2,), noise_range=(0, 0)).scaled(10)
    source = source_shape(recipe, patch, spacing_mm)
    assert source == (30, 30, 6)
    stripes = (torch.arange(6) % 2).expand(source)
    images, labels = variants(
        replace(recipe, brightness_probability=0, contrast_probability=0),
        stripes.float(),
        stripes,
        patch,
        spacing_mm=spacing_mm,
    )
    assert (labels == stripes[0, 0]).all() and (images - stripes[0, 0]).abs().max() < 0.01


@pytest.mark.parametrize(
    ("patch", "spacing_mm"), [((32, 48, 32), (1, 1, 1)), ((97, 80, 9), (1, 1, 3)), ((64, 33), (1, 1))]
)
def test_the_source_is_modestly_larger_with_equal_margins(patch, spacing_mm):
    source = source_shape(fitted(Augmentation(), patch), patch, spacing_mm)
    assert all(outer > inner and (outer - inner) % 2 == 0 for outer, inner in zip(source, patch, strict=True))
    assert 2 < math.prod(source) / math.prod(patch) <= 2.5


@both_dimensions
def test_fractions_survive_and_never_blend_with_ignored_voxels(patch):
    ramp = offsets(patch)[..., 0]
    images, labels = variants(warping(patch), (ramp > 0).float(), (ramp > 0).half(), patch)
    torch.testing.assert_close(labels, images)
    assert ((labels > 0.1) & (labels < 0.9)).any() and labels.max() <= 1

    images, labels = variants(warping(patch), (ramp > 0).float(), torch.where(ramp > 0, 0.3, -1), patch)
    assert (labels[images < 0.49] == -1).all() and (labels[images > 0.51] > 0).all()
    assert ((labels == -1) | ((labels - 0.3).abs() < 1e-6)).all()


@both_dimensions
@pytest.mark.parametrize("label_type", [torch.uint8, torch.float16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sample_does_not_depend_on_its_batch_autocast_or_global_state(patch, label_type, device):
    recipe = fitted(Augmentation(mirror_axes=(0, 1)).scaled(3), patch)
    image = noise(12, 2, *source_shape(recipe, patch, [1] * len(patch))).to(device)
    label, before, state = image.abs().to(label_type), image.clone(), torch.get_rng_state()
    together = augment(image, label, drawn(recipe, patch, range(12), channels=2), patch)
    assert together[0].shape == (12, 2, *patch)
    for chosen in [[11, 3, 7], *([sample] for sample in range(12))]:
        with torch.autocast(device):
            apart = augment(image[chosen], label[chosen], drawn(recipe, patch, chosen, channels=2), patch)
        for part, whole in zip(apart, together, strict=True):  # a GPU sums a whole batch at once, in another order
            torch.testing.assert_close(part, whole[chosen], atol=1e-4 * (device == "cuda"), rtol=0)
    assert torch.equal(image, before) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "name", ["noise", "blur", "brightness", "contrast", "low_resolution", "inverted_gamma", "gamma"]
)
def test_an_intensity_change_comes_as_often_as_asked_and_spares_the_label(name):
    image = noise(12, 12, 12)
    images, labels = variants(replace(OFF, **{f"{name}_probability": 0.6}), image, image.abs(), image.shape, count=200)
    share = (images != image).flatten(1).any(1).float().mean()
    assert share == pytest.approx(0.3 if name in ("blur", "low_resolution") else 0.6, abs=0.1)
    assert (labels == image.abs()).all()


def test_a_constant_patch_stays_constant():
    recipe = replace(Augmentation().scaled(10), noise_probability=0, brightness_probability=0)
    images, _ = variants(recipe, torch.full((9, 9, 1), -2.5), torch.zeros(9, 9, 1), (9, 9, 1))
    torch.testing.assert_close(images, torch.full_like(images, -2.5), atol=1e-4, rtol=0)


def changed(change, plane, *amounts):
    return change(plane[None], *(torch.tensor([amount]) for amount in amounts))[0]


@pytest.mark.gpu
@both_dimensions
def test_a_gpu_augments_as_a_cpu_does(patch):
    recipe = replace(
        fitted(Augmentation(mirror_axes=(0, 1)).scaled(3), patch), noise_probability=0, colour_probability=1
    )
    image = noise(12, 3, *source_shape(recipe, patch, [1] * len(patch)))
    parameters = drawn(recipe, patch, range(12), channels=3)
    on_cpu, on_gpu = (augment(planes, planes.abs(), parameters, patch) for planes in (image, image.cuda()))
    torch.testing.assert_close(on_gpu, on_cpu, atol=2e-3, rtol=0, check_device=False)


def test_colours_change_alike_over_a_whole_picture_that_needs_no_label():
    image = torch.tensor([0.8, -0.2, -0.5])[None, :, None, None].expand(100, 3, 6, 5)
    parameters = drawn(fitted(replace(OFF, colour_probability=0.7), (6, 5)), (6, 5), range(100), channels=3)
    images, labels = augment(image, None, parameters, (6, 5))
    assert labels is None and (images == images[..., :1, :1]).all()
    shifts = (images - image)[..., 0, 0].abs().amax(1)
    assert (shifts > 1e-6).float().mean() == pytest.approx(0.7, abs=0.12) and 0.3 < shifts.max() < 2


def test_intensity_values():
    plane = noise(20, 24, 9) * 2 + 1
    expected = ndimage.gaussian_filter(plane.numpy(), (0.6, 1, 0), mode="nearest", truncate=3)
    np.testing.assert_allclose(changed(intensity.blur, plane, (0.6, 1, 0)), expected, atol=1e-5)

    curved, power = changed(intensity.change_gamma, plane, 1.5), (plane - plane.min()) ** 1.5
    expected = (power - power.mean()) / power.std() * plane.std() + plane.mean()
    torch.testing.assert_close(curved, expected, atol=1e-4, rtol=0)

    assert changed(intensity.change_contrast, torch.tensor([[0.0, 1, 3, 4]]), 1.5).tolist() == [[0, 0.5, 3.5, 4]]
    assert changed(intensity.lower_resolution, torch.tensor([[0.0, 2, 4, 6]]), (1, 0.5)).tolist() == [[1, 2, 4, 5]]
    assert (changed(intensity.add_noise, plane, 0.1, 7) - plane).std() == pytest.approx(0.1, rel=0.05)


def test_a_recipe_survives_yaml():
    recipe = Augmentation(mirror_axes=(0, 2), flat_axes=(2,)).scaled(4)
    assert Augmentation(**yaml.safe_load(yaml.safe_dump(asdict(recipe)))) == recipe
    assert (recipe.noise_probability, recipe.gamma_probability, recipe.mirror_probability) == (0.4, 1, 0.5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("blur_probability", 20),
        ("noise_probability", "often"),
        ("scale_range", [1.4, 0.7]),
        ("gamma_range", [0, 1]),
        ("mirror_axes", 0),
        ("mirror_axes", [3]),
        ("flat_axes", [0.5]),
        ("rotation_degrees", [30]),
    ],
)
def test_a_bad_recipe_is_refused_by_name(name, value):
    with pytest.raises(UserError, match=name):
        source_shape(Augmentation(**{name: value}), (8, 8, 8), (1, 1, 1))


@both_dimensions
def test_resampling_equals_scipy_up_to_the_border_and_beyond(patch):
    image, middle = noise(*patch), (np.array(patch) - 1) / 2
    label = (image * 1e9).long()
    images, labels = variants(warping(patch), image, label, patch, count=1)
    matrix = drawn(warping(patch), patch, [0])["matrix"][0].double().numpy()
    linear, nearest = (
        ndimage.affine_transform(plane.numpy(), matrix, middle - matrix @ middle, order=order, mode="nearest")
        for plane, order in [(image, 1), (label, 0)]
    )
    np.testing.assert_allclose(images[0], linear, atol=1e-4)
    np.testing.assert_array_equal(labels[0], nearest)
