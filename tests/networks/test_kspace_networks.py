from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from kspace_files import centred, phantom_kspace, rss_image
from tachyvox.errors import UserError
from tachyvox.networks.reconstruction import ReconstructionUNet, SsimLoss, ZeroFilled
from tachyvox.networks.varnet import VarNet, centre_band

LEARNED = {"unet": partial(ReconstructionUNet, 4, 2), "varnet": partial(VarNet, 2, 4, 2, 2, 1)}
each_learned = pytest.mark.parametrize("kind", LEARNED)
each_kind = pytest.mark.parametrize("kind", [*LEARNED, "zero_filled"])


@pytest.fixture(autouse=True)
def one_thread():
    """Tensors this small only make threads wait for each other, badly so on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def untrained(kind):
    torch.manual_seed(0)
    return LEARNED.get(kind, ZeroFilled)()


def perturbed(kind):
    """As after training: no layer is zero any more."""
    network = untrained(kind)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return network


def batch(samples=2, coils=3, shape=(21, 19)):
    mask = np.random.default_rng(0).random((samples, shape[1])) < 0.3
    mask[:, max(shape[1] // 2 - 2, 0) : shape[1] // 2 + 3] = True
    kspace = phantom_kspace(samples, coils, shape, unit=1.0) * mask[:, None, None]
    return torch.from_numpy(kspace), torch.from_numpy(mask), torch.zeros(samples, dtype=torch.int64)


def assert_alike(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@each_kind
@pytest.mark.parametrize(("shape", "crop"), [((21, 19), (12, 15)), ((32, 24), (17, 17))])
def test_networks_start_as_zero_filling(kind, shape, crop):
    kspace, *rest = batch(shape=shape)
    assert_alike(untrained(kind)(kspace, *rest, crop), torch.from_numpy(rss_image(kspace.numpy(), crop)), 1e-5)


@pytest.mark.parametrize("shape", [(21, 19), (16, 20)])
@pytest.mark.parametrize("points", [False, True])
@torch.no_grad()
def test_varnet_follows_the_published_update_in_kspace(shape, points):
    network, (measured, mask, lines) = perturbed("varnet"), batch(1, shape=shape)
    if points:
        mask = mask[:, None] & (torch.rand(1, *shape) < 0.8)
        mask[:, 6:13, 8:12] = True
        measured = measured * mask
    measured = measured / measured.abs().square().mean().sqrt()
    seen = []
    network.sensitivities.register_forward_hook(lambda module, inputs, maps: seen.append(maps.numpy()))
    result = network(measured, mask, lines, shape)

    maps, kspace = seen[0], measured.numpy()
    np.testing.assert_allclose(np.median(np.linalg.norm(maps, axis=1)), 1, atol=1e-3)
    for cascade in network.cascades:
        image = (centred(np.fft.ifft2, kspace) * maps.conj()).sum(axis=1)
        correction = centred(np.fft.fft2, maps * cascade.unet(torch.from_numpy(image).cfloat()).numpy())
        kspace = kspace - cascade.consistency.item() * mask.numpy() * (kspace - measured.numpy()) - correction
    assert_alike(result, torch.from_numpy(rss_image(kspace)))


@each_kind
@pytest.mark.parametrize("unit", [1e-25, 1e-7, 1e4])
def test_units_do_not_matter(kind, unit):
    network, (kspace, *rest) = perturbed(kind), batch()
    assert_alike(network(kspace * unit, *rest, (15, 15)) / unit, network(kspace, *rest, (15, 15)))


@each_learned
def test_samples_are_independent(kind):
    network, (kspace, mask, _) = perturbed(kind), batch()
    inputs = (kspace, mask, torch.tensor([0, 3]))
    alone = [network(*(part[index : index + 1] for part in inputs), (15, 15)) for index in range(2)]
    assert_alike(network(*inputs, (15, 15)), torch.cat(alone))


@each_learned
@pytest.mark.parametrize(("coils", "shape"), [(1, (1, 1)), (1, (16, 16)), (2, (3, 2)), (5, (9, 37))])
def test_any_size_gives_every_parameter_a_gradient(kind, coils, shape):
    network = perturbed(kind)
    image = network(*batch(1, coils, shape), shape)
    image.square().sum().backward()
    assert image.shape == (1, *shape)
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("make", [partial(ReconstructionUNet, 2, 4), partial(VarNet, 2, 2, 4, 2, 4)])
def test_empty_slices_and_dead_coils_give_finite_gradients(make):
    network, (kspace, *rest) = make(), batch()
    for name, parameter in network.named_parameters():
        if "head" in name:
            nn.init.constant_(parameter, 0.1)
    kspace[0] = kspace[1, 0] = 0
    image = network(kspace, *rest, (15, 15))
    SsimLoss()(image, torch.full_like(image, 0.5)).backward()
    assert not image[0].any()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@each_learned
def test_autocast_narrows_only_the_convolutions(kind):
    (kspace, *rest), network, dtypes = batch(), untrained(kind), set()
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        image = network(kspace * 1e-7, *rest, (15, 15))
    image.sum().backward()
    assert (dtypes, image.dtype) == ({torch.bfloat16}, torch.float32)
    assert_alike(image, ZeroFilled()(kspace * 1e-7, *rest, (15, 15)), 1e-5)


@each_kind
def test_no_value_is_read_back_from_the_device(kind):
    image = untrained(kind).to("meta")(*(part.to("meta") for part in batch()), (15, 15))
    assert image.shape == (2, 15, 15)


def test_published_sizes_have_the_published_parameter_counts():
    with torch.device("meta"):
        counts = [sum(p.numel() for p in network.parameters()) for network in (VarNet(), ReconstructionUNet())]
    assert counts == [29_936_966, 7_756_097]


def test_each_sample_has_its_own_centre():
    rows = ["1000111001", "0011111110", "1111111111", "0100010010", "1111111111"]
    mask = torch.tensor([[digit == "1" for digit in row] for row in rows])
    bands = ["".join(map(str, row)) for row in centre_band(mask, torch.tensor([0, 0, 0, 0, 3])).int().tolist()]
    assert bands == ["0000110000", "0011111100", "1111111111", "0000010000", "0000111000"]


@each_learned
def test_a_few_steps_beat_zero_filling(kind):
    network, inputs = untrained(kind), (*batch(shape=(24, 24)), (24, 24))
    target = torch.from_numpy(rss_image(phantom_kspace(2, 3, (24, 24), unit=1.0)))
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(25):
        optimizer.zero_grad()
        SsimLoss()(network(*inputs), target).backward()
        optimizer.step()
    assert SsimLoss()(network(*inputs), target) < 0.8 * SsimLoss()(ZeroFilled()(*inputs), target)


@pytest.mark.parametrize("setting", [{"cascades": 0}, {"filters": 2.5}, {"sensitivity_poolings": -1}])
def test_bad_sizes_are_refused(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        VarNet(**setting)
