"""Cutting one (channels, ...) patch and its label out of a larger source, through an affine map."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

IGNORED = -1.0


def cut_patch(image: Tensor, label: Tensor, matrix: Tensor, patch: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A new float32 image and its label. `matrix`, on the host, takes offsets in the patch to offsets in the source."""
    rows = matrix.tolist()
    if all(abs(value) == (i == j) for i, row in enumerate(rows) for j, value in enumerate(row)):
        mirrored = [axis + 1 for axis, row in enumerate(rows) if row[axis] < 0]
        image, label = (_centre(planes, patch).flip(mirrored) for planes in (image, label))  # flip always copies
        return image.float(), label.float() if label.is_floating_point() else label
    grid = _grid(matrix.to(image.device, non_blocking=True), patch, image.shape[1:])
    if label.is_floating_point():
        return _sample_with_fractions(image.float(), label.float(), grid)
    return _sample(image.float(), grid, "bilinear"), _sample(label.float(), grid, "nearest").to(label.dtype)


def _centre(planes: Tensor, patch: Sequence[int]) -> Tensor:
    for axis, size in enumerate(patch, 1):
        planes = planes.narrow(axis, (planes.shape[axis] - size) // 2, size)
    return planes


def _grid(matrix: Tensor, patch: Sequence[int], source: Sequence[int]) -> Tensor:
    """Where each voxel lies in the source, as `grid_sample` wants it: from -1 to 1, last axis first.

    A sum of lines is quicker than `affine_grid`, whose matrix product autocast or TF32 would also make coarse.
    """
    steps = torch.stack([row * (2 / size) for row, size in zip(matrix, source, strict=True)][::-1])
    grid = steps.new_zeros(len(patch))
    for axis, size in enumerate(patch):
        offsets = torch.arange(size, device=matrix.device) - (size - 1) / 2
        grid = grid[..., None] + steps[:, axis].reshape(-1, *[1] * (axis + 1)) * offsets
    return grid.movedim(0, -1)


def _sample(planes: Tensor, grid: Tensor, mode: str) -> Tensor:
    """Beyond the source its border repeats, so that image and label still agree there."""
    # The CPU's threads share only the batch axis, so a volume is sampled as a batch of its slices.
    grids = grid[:, None] if planes.ndim == 4 else grid[None]
    sources = planes.expand(len(grids), *planes.shape)
    sampled = functional.grid_sample(sources, grids, mode, padding_mode="border", align_corners=False)
    return sampled.transpose(0, 1).reshape(len(planes), *grid.shape[:-1])


def _sample_with_fractions(image: Tensor, label: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Interpolate a label among its counted voxels alone; where the ignored ones weigh more, it is ignored."""
    planes = torch.cat([image, label.clamp_min(0), (label >= 0).float()])
    image, fractions, counted = _sample(planes, grid, "bilinear").split([len(image), len(label), len(label)])
    return image, torch.where(counted >= 0.5, fractions / counted, IGNORED)
