"""Puts the masks of many structures into few label maps, the layers, in which they may overlap and fit in memory."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tachyvox.formats.volume import ordered
from tachyvox.voxels import Box, bounding_box

Mask = tuple[int, np.ndarray]  # a label value, and where it is


@dataclass(frozen=True)
class PackedMask:
    """A mask as the bits of its box."""

    box: Box
    bits: np.ndarray
    voxels: int

    @staticmethod
    def of(mask: np.ndarray) -> "PackedMask":
        """Returns a mask, packed."""
        box = bounding_box(mask)
        part = ordered(mask[box], "C")
        return PackedMask(box, np.packbits(part), int(np.count_nonzero(part)))

    def unpacked(self) -> np.ndarray:
        """Returns the mask within its box."""
        shape = [axis.stop - axis.start for axis in self.box]
        return np.unpackbits(self.bits, count=math.prod(shape)).reshape(shape).view(bool)


def layered(masks: Iterable[Mask], shape: Sequence[int], ignore: int) -> list[np.ndarray]:
    """Returns the layers. Masks of one value are joined, and a smaller class lies above a larger one that it overlaps.

    Only the first layer holds `ignore`: under the masks of that value, and if a mask has the value 0, outside all.
    """
    packed: dict[int, PackedMask] = {}
    for value, mask in masks:
        if earlier := packed.get(value):
            mask = mask.copy()
            mask[earlier.box] |= earlier.unpacked()
        packed[value] = PackedMask.of(mask)
    layers = [np.zeros(shape, np.min_scalar_type(max([ignore, *packed])))]
    background, ignored = packed.pop(0, None), packed.pop(ignore, None)
    for value, one in sorted(packed.items(), key=lambda item: (-item[1].voxels, item[0])):
        mask = one.unpacked()
        level = next((n for n in range(len(layers), 0, -1) if np.logical_and(layers[n - 1][one.box], mask).any()), 0)
        layers += [np.zeros(shape, layers[0].dtype)] if level == len(layers) else []
        np.copyto(layers[level][one.box], value, where=mask)
    if background:
        unmarked = ~np.any(layers, axis=0)
        unmarked[background.box] &= ~background.unpacked()
        layers[0][unmarked] = ignore
    if ignored:
        for level, layer in enumerate(layers):
            layer[ignored.box][ignored.unpacked()] = 0 if level else ignore
    return layers
