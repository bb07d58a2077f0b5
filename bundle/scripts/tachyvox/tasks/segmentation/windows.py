"""Sliding-window inference that hands over each row of the volume as soon as no later window touches it.

MONAI's inferer holds every class's probability for the whole volume, which for a large CT is many gigabytes.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from torch.nn import functional

CPU_BATCH_VOXELS, GPU_BATCH_VOXELS = 2**18, 2**22
RING_SHARE = 0.45  # of a GPU, for the weights, scans and rings of all an ensemble's members together
FULL_PRECISION_BYTES = 2**30
SLAB_VALUES = 2**22


class SlidingWindowInferer(Inferer):
    """Blends windows of `roi_size`. With `most_voxels` they grow to that, in `multiples`, and keep their overlap.

    That is for a network whose output at a voxel depends only on its surroundings. Most scans then take one pass.
    """

    def __init__(
        self, roi_size: Sequence[int], overlap: float = 0.5, most_voxels: int = 0, multiples: Sequence[int] = (1, 1, 1)
    ) -> None:
        self.roi_size, self.overlap = tuple(roi_size), float(overlap)
        self.most_voxels, self.multiples = most_voxels, tuple(multiples)

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> Iterator[torch.Tensor]:
        """Yields the blended output for (1, channels, x, y, z) in order, as slabs of (classes, some rows, y, z)."""
        shape = inputs.shape[2:]
        window = self.window_for(shape)
        before = [max(0, side - size) // 2 for side, size in zip(window, shape, strict=True)]
        after = [max(0, side - size) - pad for side, size, pad in zip(window, shape, before, strict=True)]
        if any(after):
            inputs = functional.pad(inputs, [pad for axis in (2, 1, 0) for pad in (before[axis], after[axis])])
        row = -before[0]
        for slab in self._blend(inputs[0], network, window):
            rows = slice(max(0, -row), max(0, shape[0] - row))
            kept = slab[:, rows, before[1] : before[1] + shape[1], before[2] : before[2] + shape[2]]
            row += slab.shape[1]
            if kept.numel():
                yield kept

    def window_for(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the window that covers `shape` in the fewest pieces, cutting the axis that is most patches long."""
        least, counts = np.array(self.roi_size), np.ones(3)
        while self.most_voxels > least.prod():
            sides = np.ceil((shape + (counts - 1) * least * self.overlap) / counts / self.multiples) * self.multiples
            if (window := np.maximum(sides, least)).prod() <= self.most_voxels:
                return tuple(map(int, window))
            counts[(window / least).argmax()] += 1
        return self.roi_size

    def voxels_passed(self, shape: Sequence[int]) -> int:
        """Returns how many voxels go through the network for a volume of this shape."""
        window = self.window_for(shape)
        return math.prod(window) * math.prod(map(self._count, shape, window, self.roi_size))

    def _count(self, size: int, window: int, patch: int) -> int:
        return math.ceil(max(0, size - window) / max(1, window - patch + patch * (1 - self.overlap))) + 1

    def _blend(self, volume: torch.Tensor, network: Callable, window: tuple[int, ...]) -> Iterator[torch.Tensor]:
        """Yields the finished rows. The rows under way are a ring, one window deep."""
        shape, depth = volume.shape[1:], window[0]
        if self.most_voxels and shape == window:
            (output,) = network(volume[None].float())
            yield from output.split(max(1, SLAB_VALUES // output[:, 0].numel()), dim=1)
            return
        weights = [self._weights(*axis, volume.device) for axis in zip(shape, window, self.roi_size, strict=True)]
        starts = list(itertools.product(*weights))
        size = max(1, (CPU_BATCH_VOXELS if volume.is_cpu else GPU_BATCH_VOXELS) // math.prod(window))
        ring, done = None, 0
        for batch in (starts[first : first + size] for first in range(0, len(starts), size)):
            if ring is not None:  # before the network runs: an ensemble's other members go on while this one waits
                yield from _drain(ring, done, batch[0][0])
                done = batch[0][0]
            windows = (volume[(slice(None), *map(slice, start, np.add(start, window)))] for start in batch)
            for (x, y, z), output in zip(batch, network(torch.stack(list(windows)).float()), strict=True):
                if ring is None:
                    ring = _ring((len(output), depth, *shape[1:]), output.device)
                yield from _drain(ring, done, x)
                done = x
                _add(ring, output * (weights[0][x][:, None, None] * weights[1][y][:, None] * weights[2][z]), x, y, z)
            del output
        assert ring is not None
        yield from _drain(ring, done, shape[0])

    def _weights(self, size: int, window: int, patch: int, device: torch.device) -> dict[int, torch.Tensor]:
        """Returns a Gaussian for each start along an axis, over the sum of all. A window's weight is their product."""
        starts = np.linspace(0, size - window, self._count(size, window, patch)).round().astype(int).tolist()
        gaussian = torch.exp(-0.5 * ((torch.arange(window) - (window - 1) / 2) / (window / 8)) ** 2)
        total = torch.zeros(size)
        for start in starts:
            total[start : start + window] += gaussian
        return {start: (gaussian / total[start : start + window]).to(device, non_blocking=True) for start in starts}


def _ring(shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """Returns zeros on the device; on the host if a GPU would be left too little for the network."""
    dtype = torch.float32 if 4 * math.prod(shape) <= FULL_PRECISION_BYTES else torch.float16
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        room = RING_SHARE * total * torch.cuda.get_per_process_memory_fraction(device)
        if torch.cuda.memory_allocated(device) + dtype.itemsize * math.prod(shape) > room:
            device = torch.device("cpu")
    return torch.zeros(shape, dtype=dtype, device=device)


def _add(ring: torch.Tensor, window: torch.Tensor, x: int, y: int, z: int) -> None:
    _, depth, rows, columns = window.shape
    region, turn, window = ring[:, :, y : y + rows, z : z + columns], x % depth, window.to(ring.device)
    region[:, turn:] += window[:, : depth - turn]
    region[:, :turn] += window[:, depth - turn :]


def _drain(ring: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    depth, most = ring.shape[1], max(1, SLAB_VALUES // ring[:, 0].numel())
    while start < stop:
        rows = ring[:, start % depth : start % depth + min(most, stop - start)]
        yield rows.to(torch.float32, copy=True)
        rows.zero_()
        start += rows.shape[1]
