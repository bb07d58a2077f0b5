"""Cuts (batch, channels, ...) patches and their labels out of larger sources, through an affine map each."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

IGNORED = -1.0
SLAB_VOXELS = 2**16


def cut_patches(image: Tensor, label: Tensor, matrices: Tensor, patch: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns the patches and their labels, perhaps as views. `matrices`, on the host, map patch to source offsets."""
    if len(matrices) == 1 and torch.equal(matrices[0].abs(), torch.eye(len(patch))):
        mirrored = [axis for axis, sign in enumerate(matrices[0].diagonal().tolist(), 2) if sign < 0]
        return _centre(image, patch, mirrored), _centre(label, patch, mirrored)
    matrices = matrices.to(image.device, non_blocking=True)
    rows, *others = (torch.arange(size, device=image.device) - (size - 1) / 2 for size in patch)
    # On a CPU in slabs, whose part of the source stays in the core's cache for all eight neighbours.
    slabs = rows.split(max(1, SLAB_VOXELS // math.prod(patch[1:]))) if image.is_cpu else [rows]
    samplers = (_Sampler(matrices, [slab, *others], image.shape[2:]) for slab in slabs)
    if label.is_floating_point():
        fractions, counted = label.clamp_min(0), label >= 0
        parts = [(one.linear(image), _among_counted(one.linear(fractions), one.linear(counted))) for one in samplers]
    else:
        parts = [(one.linear(image), one.nearest(label)) for one in samplers]
    images, labels = (torch.cat(each, 2) if len(each) > 1 else each[0] for each in zip(*parts, strict=True))
    return images, labels


def _among_counted(fractions: Tensor, counted: Tensor) -> Tensor:
    """Returns the fractions as interpolated among counted voxels alone; IGNORED where the ignored ones weigh more."""
    return torch.where(counted >= 0.5, fractions / counted, IGNORED)


def _centre(planes: Tensor, patch: Sequence[int], mirrored: list[int]) -> Tensor:
    for axis, size in enumerate(patch, 2):
        planes = planes.narrow(axis, (planes.shape[axis] - size) // 2, size)
    return planes.flip(mirrored) if mirrored else planes


class _Sampler:
    """Reads sources at the patches' positions. Beyond a source its border repeats, so image and label agree there.

    It finds the positions once for image and label, which on a CPU is quicker than `grid_sample`.
    Unlike `affine_grid` it has no matrix product, which autocast or TF32 would make coarse.
    """

    def __init__(self, matrices: Tensor, offsets: Sequence[Tensor], source: Sequence[int]) -> None:
        """Finds the positions. `offsets` count from the patch's centre, along each of its axes."""
        count, device, patch = len(matrices), matrices.device, [len(line) for line in offsets]
        self.shape = (count, *patch)
        index_type = torch.int32 if count * math.prod(source) < 2**31 else torch.int64
        starts = torch.arange(count, dtype=index_type, device=device) * math.prod(source)
        self.corners = starts[:, None].expand(count, math.prod(patch)).clone().flatten()  # the lowest neighbours
        self.steps: list[tuple[int, Tensor]] = []  # per axis: the stride to the next neighbour, and its weight
        for axis, size in enumerate(source):
            positions = torch.full((count,), (size - 1) / 2, device=device)
            for factors, line in zip(matrices[:, axis].T, offsets, strict=True):
                positions = positions[..., None] + factors.view(-1, *[1] * positions.ndim) * line
            positions = positions.flatten().clamp_(0, size - 1)
            lower = positions.floor().clamp_max_(max(size - 2, 0))
            stride = math.prod(source[axis + 1 :])
            self.corners.add_(lower.int(), alpha=stride)
            if size > 1:
                self.steps.append((stride, positions.sub_(lower)))

    def nearest(self, planes: Tensor) -> Tensor:
        if not planes.shape[1]:
            return planes.new_empty(len(planes), 0, *self.shape[1:])
        indices = self.corners.clone()
        for stride, weights in self.steps:
            indices.add_(weights.round().int(), alpha=stride)
        return self._stacked([channel.flatten().index_select(0, indices) for channel in planes.unbind(1)])

    def linear(self, planes: Tensor) -> Tensor:
        return self._stacked([self._blend(channel.flatten(), self.steps) for channel in planes.unbind(1)])

    def _stacked(self, channels: list[Tensor]) -> Tensor:
        shaped = [channel.view(self.shape) for channel in channels]
        return torch.stack(shaped, 1) if len(shaped) > 1 else shaped[0][:, None]

    def _blend(self, values: Tensor, steps: Sequence[tuple[int, Tensor]]) -> Tensor:
        if not steps:
            return values.index_select(0, self.corners).float()
        (stride, weights), *rest = steps
        return self._blend(values, rest).lerp_(self._blend(values[stride:], rest), weights)
