"""Applying drawn augmentations to a batch, on the device that holds it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tachyvox.augment.intensity import add_noise, blur, change_contrast, change_gamma, lower_resolution
from tachyvox.augment.spatial import cut_patch


@torch.no_grad()
def augment(
    image: Tensor, label: Tensor, parameters: Mapping[str, Tensor], patch: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Float32 (batch, channels, *patch) images and their labels, from (batch, channels, *source) ones.

    An integer label keeps its type and values. A floating one becomes float32 and keeps its fractions, and its negative
    (ignored) values never blend into them. An empty label stays empty. The inputs are not changed.
    `parameters` are collated results of `draw`, left on the host so that choosing what to do never waits for a device.
    """
    images, labels = [], []
    # Sample by sample: each pays only for what it drew, and no kernel's rounding can depend on the rest of the batch.
    for sample, matrix in enumerate(parameters["matrix"]):
        planes, patch_label = cut_patch(image[sample], label[sample], matrix, patch)
        generator = torch.Generator(image.device).manual_seed(int(parameters["noise_seed"][sample]))
        drawn = zip(parameters["intensity"][sample].tolist(), parameters["resolution"][sample].tolist(), strict=True)
        images += [_change_values(plane, *values, generator) for plane, values in zip(planes, drawn, strict=True)]
        labels.append(patch_label)
    return torch.stack(images).unflatten(0, image.shape[:2]), torch.stack(labels)


def _change_values(
    plane: Tensor, intensity: Sequence[float], resolution: Sequence[Sequence[float]], generator: torch.Generator
) -> Tensor:
    noise, brightness, contrast, inverted_gamma, gamma = intensity
    blur_voxels, zoom = resolution
    if noise:
        plane = add_noise(plane, noise, generator)
    if any(blur_voxels):
        plane = blur(plane, blur_voxels)
    if brightness != 1:
        plane = plane * brightness
    if contrast != 1:
        plane = change_contrast(plane, contrast)
    if min(zoom) < 1:
        plane = lower_resolution(plane, zoom)
    if inverted_gamma != 1:
        plane = -change_gamma(-plane, inverted_gamma)
    if gamma != 1:
        plane = change_gamma(plane, gamma)
    return plane
