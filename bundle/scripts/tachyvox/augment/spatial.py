"""Cutting one (channels, ...) patch and its label out of a larger source, through an affine map."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

IGNORED = -1.0


def cut_patch(image: Tensor, label: Tensor, matrix: Tensor, patch: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A new float32 image and its label. `matrix`, on the host, takes offsets in the patch to offsets in the source."""
    rows = matrix.tolist()
    if all(abs(value) == (i == j) for i, row in enumerate(rows) for j, value in enumerate(row)):
        mirrored = [axis + 1 for axis, row in enumerate(rows) if row[axis] < 0]
        image, label = (_centre(planes, patch).flip(mirrored) for planes in (image, label))  # flip always copies
        return image.float(), label.float() if label.is_floating_point() else label
    sampler = _Sampler(rows, patch, image.shape[1:], image.device)
    if not label.is_floating_point():
        return sampler.linear(image), sampler.nearest(label)
    # Fractions are interpolated among the counted voxels alone; where the ignored ones weigh more, none is given.
    fractions, counted = sampler.linear(label.clamp_min(0)), sampler.linear(label >= 0)
    return sampler.linear(image), torch.where(counted >= 0.5, fractions / counted, IGNORED)


def _centre(planes: Tensor, patch: Sequence[int]) -> Tensor:
    for axis, size in enumerate(patch, 1):
        planes = planes.narrow(axis, (planes.shape[axis] - size) // 2, size)
    return planes


class _Sampler:
    """Reads sources at a patch's positions. Beyond a source its border repeats, so image and label still agree there.

    It finds the positions once for image and label, which on a CPU's small 3D patches is quicker than `grid_sample`.
    Unlike `affine_grid` it has no matrix product, which autocast or TF32 would make coarse.
    """

    def __init__(
        self, matrix: Sequence[Sequence[float]], patch: Sequence[int], source: Sequence[int], device: torch.device
    ) -> None:
        self.patch = patch
        self.corners = torch.zeros(math.prod(patch), dtype=torch.int32, device=device)  # flat, the lowest neighbours
        self.steps: list[tuple[int, Tensor]] = []  # per axis: the stride to the next neighbour, and its weight
        offsets = [torch.arange(size, device=device) - (size - 1) / 2 for size in patch]
        for axis, size in enumerate(source):
            positions = torch.full((), (size - 1) / 2, device=device)
            for factor, line in zip(matrix[axis], offsets, strict=True):
                positions = positions[..., None] + factor * line
            positions = positions.flatten().clamp_(0, size - 1)
            lower = positions.floor().clamp_max_(max(size - 2, 0))
            stride = math.prod(source[axis + 1 :])
            self.corners.add_(lower.int(), alpha=stride)
            if size > 1:
                self.steps.append((stride, positions.sub_(lower)))

    def nearest(self, planes: Tensor) -> Tensor:
        indices = self.corners.clone()
        for stride, weights in self.steps:
            indices.add_(weights.round().int(), alpha=stride)
        return torch.stack([plane.flatten().index_select(0, indices) for plane in planes]).unflatten(1, self.patch)

    def linear(self, planes: Tensor) -> Tensor:
        blended = [self._blend(plane.float().flatten(), self.steps) for plane in planes]
        return torch.stack(blended).unflatten(1, self.patch)

    def _blend(self, values: Tensor, steps: Sequence[tuple[int, Tensor]]) -> Tensor:
        if not steps:
            return values.index_select(0, self.corners)
        (stride, weights), *rest = steps
        return self._blend(values, rest).lerp_(self._blend(values[stride:], rest), weights)
