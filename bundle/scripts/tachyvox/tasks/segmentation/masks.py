"""A segmentation in a byte or two per voxel, whether or not its classes may overlap."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tachyvox.tasks.segmentation.cleanup import Cleanup, cleaned_classes
from tachyvox.tasks.segmentation.labels import Labels


@dataclass(frozen=True)
class Masks:
    codes: np.ndarray  # (1, x, y, z) class indices if the labels are exclusive; else (bytes, x, y, z), a bit per class
    labels: Labels

    @staticmethod
    def empty(labels: Labels, shape: Sequence[int]) -> "Masks":
        if labels.exclusive:
            return Masks(np.zeros((1, *shape), labels.index_type), labels)
        return Masks(np.zeros((math.ceil(len(labels.classes) / 8), *shape), np.uint8), labels)

    def plane(self, index: int) -> np.ndarray:
        if self.labels.exclusive:
            return self.codes[0] == index + 1
        return (self.codes[index // 8] & (1 << index % 8)) != 0

    def cleaned(self, each: Sequence[Cleanup], voxel_mm3: float) -> "Masks":
        if not any(each):
            return self
        if self.labels.exclusive:
            return Masks(cleaned_classes(self.codes[0], each, voxel_mm3)[None], self.labels)
        cleaned = Masks.empty(self.labels, self.codes.shape[1:])
        set_bits(cleaned.codes, (one.mask(self.plane(index), voxel_mm3) for index, one in enumerate(each)))
        return cleaned

    def painted(self) -> np.ndarray:
        """The user's own values. Where classes overlap, regions go in their order, and other classes largest first."""
        values = [0, *(one.written for one in self.labels.classes)]
        palette = np.array(values, np.promote_types(np.min_scalar_type(min(values)), np.min_scalar_type(max(values))))
        if self.labels.exclusive and len(palette) == 2:
            return self.codes[0] * palette[1]  # many times quicker than looking each voxel up
        if self.labels.exclusive:
            return np.stack(
                [palette[row] for row in self.codes[0]]
            )  # at once, NumPy would widen every index to 8 bytes
        order = list(range(len(self.labels.classes)))
        if self.labels.file_per_class:
            order.sort(key=lambda index: -np.count_nonzero(self.plane(index)))
        painted = np.zeros(self.codes.shape[1:], palette.dtype)
        for index in order:
            np.copyto(painted, palette[index + 1], where=self.plane(index))
        return painted


def set_bits(codes: np.ndarray, planes: Iterable[np.ndarray]) -> None:
    for index, plane in enumerate(planes):
        codes[index // 8] |= plane.view(np.uint8) << index % 8


def likeliest(probabilities: torch.Tensor, threshold: float | None) -> torch.Tensor:
    """Among exclusive classes, the background first. With a threshold, the likeliest other class that reaches it."""
    if len(probabilities) == 1:
        return torch.zeros_like(probabilities[0], dtype=torch.long)
    best, index = probabilities[1:].max(dim=0)
    return (index + 1) * (best > probabilities[0] if threshold is None else best >= threshold)
