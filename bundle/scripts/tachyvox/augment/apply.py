"""Applies drawn augmentations to a batch, on the device that holds it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tachyvox.augment import intensity
from tachyvox.augment.spatial import cut_patches

Label = TypeVar("Label", Tensor, None)


@torch.no_grad()
def augment(
    image: Tensor, label: Label, parameters: Mapping[str, Tensor], patch: Sequence[int]
) -> tuple[Tensor, Label]:
    """Returns augmented float32 (batch, channels, *patch) images and their labels, if any, cut from larger sources.

    An integer label keeps its type and values. A floating one becomes float32 and keeps its fractions, and its negative
    (ignored) values never blend into them. An empty label stays empty. The inputs are not changed.
    `parameters` are collated results of `draw`, left on the host so that choosing what to do never waits for a device.
    """
    planes = image[:, :0].byte() if label is None else label
    # A GPU wants few, large kernels. A CPU is quickest on what fits its cache, and each sample pays for what it drew.
    size = 1 if image.is_cpu else len(image)
    images = image.new_empty(*image.shape[:2], *patch, dtype=torch.float32)
    labels = planes.new_empty(*planes.shape[:2], *patch, dtype=torch.float32 if planes.is_floating_point() else None)
    for start in range(0, len(image), size):
        part = slice(start, start + size)
        drawn = {name: values[part] for name, values in parameters.items()}
        images[part], labels[part] = cut_patches(image[part], planes[part], drawn["matrix"], patch)
        _change_values(images[part], drawn)
    return (images, None) if label is None else (images, labels)


def _change_values(images: Tensor, drawn: Mapping[str, Tensor]) -> None:
    if "colour" in drawn:
        images.copy_(intensity.change_colour(images, drawn["colour"]))
    planes = images.flatten(0, 1)
    # Most samples draw few of these. NumPy finds that out several times sooner than torch.
    noise, brightness, contrast, inverted_gamma, gamma = drawn["intensity"].numpy().reshape(len(planes), -1).T
    sigmas, zoom = drawn["resolution"].numpy().reshape(len(planes), 2, -1).swapaxes(0, 1)
    seeds = (drawn["noise_seed"].numpy()[:, None] ^ np.arange(images.shape[1])).ravel()
    _change(planes, noise != 0, intensity.add_noise, noise, seeds)
    _change(planes, sigmas.any(1), intensity.blur, sigmas)
    _change(planes, brightness != 1, intensity.change_brightness, brightness)
    _change(planes, contrast != 1, intensity.change_contrast, contrast)
    _change(planes, (zoom < 1).any(1), intensity.lower_resolution, zoom)
    _change(planes, inverted_gamma != 1, intensity.change_inverted_gamma, inverted_gamma)
    _change(planes, gamma != 1, intensity.change_gamma, gamma)


def _change(planes: Tensor, drew_it: np.ndarray, change: Callable[..., Tensor], *amounts: np.ndarray) -> None:
    (chosen,) = drew_it.nonzero()
    if not len(chosen):
        return
    own = [torch.from_numpy(one[chosen]) for one in amounts]
    if len(chosen) == len(planes):
        planes.copy_(change(planes, *own))
    else:
        rows = torch.from_numpy(chosen).to(planes.device, non_blocking=True)
        planes.index_copy_(0, rows, change(planes.index_select(0, rows), *own))
