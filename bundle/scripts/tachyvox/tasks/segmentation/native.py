"""Brings probabilities back to a scan's own grid and decides there, a few rows at a time."""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from tachyvox.engine.procedure import require_finite
from tachyvox.errors import UserError
from tachyvox.tasks.segmentation.enlarging import LEAST_GROWTH, fill_enlarged, smoothed
from tachyvox.tasks.segmentation.labels import Labels
from tachyvox.tasks.segmentation.masks import Masks, likeliest, set_bits

CHUNK_VOXELS = 2**20


@dataclass(frozen=True)
class Prediction:
    masks: Masks
    probabilities: np.ndarray | None = None  # (classes, x, y, z), without the background
    entropy: np.ndarray | None = None  # (x, y, z), from 0 to 1

    @staticmethod
    def empty(
        labels: Labels, shape: Sequence[int], probabilities_in: Path | None = None, entropy: bool = False
    ) -> "Prediction":
        maps = None if probabilities_in is None else _on_disk((len(labels.classes), *shape), probabilities_in)
        return Prediction(Masks.empty(labels, shape), maps, np.zeros(shape, np.float16) if entropy else None)

    def fill(
        self, slabs: Iterable[torch.Tensor], rows: int, box: Sequence[slice], threshold: float | None = None
    ) -> "Prediction":
        """Stretches the slabs, which have `rows` rows in all, over `box`."""
        labels = self.masks.labels
        size = [axis.stop - axis.start for axis in box]
        only_winners = labels.exclusive and threshold is None and self.probabilities is None and self.entropy is None
        if rows == size[0] == 1:
            slabs = list(slabs)
            if size[1] >= LEAST_GROWTH * slabs[0].shape[2]:
                slabs = [smoothed(require_finite(slabs[0][:, 0].float()))[:, None]]
                if self.probabilities is None and self.entropy is None:
                    codes = self.masks.codes[:, box[0].start, box[1], box[2]]
                    fill_enlarged(codes, slabs[0][:, 0], lambda part: self._codes(part, threshold))
                    return self
        row = box[0].start
        for chunk in _rows_resized(
            map(require_finite, slabs), rows, size[0], max(1, CHUNK_VOXELS // (size[1] * size[2]))
        ):
            region = (..., slice(row, row + chunk.shape[1]), box[1], box[2])
            row += chunk.shape[1]
            if only_winners:
                self._decide_among_contenders(chunk, region, size[1:])
            else:
                self._decide(_plane_resized(chunk, size[1:]), region, threshold)
        return self

    def _decide_among_contenders(self, chunk: torch.Tensor, region: tuple, size: Sequence[int]) -> None:
        """A class that nowhere beats the background cannot win after interpolation, and most rows hold few classes."""
        contends = (chunk - chunk[0]).flatten(1).amax(dim=1) > 0
        contends[0] = True
        contenders = contends.nonzero()[:, 0]
        if len(contenders) > 1:
            winners = contenders.short()[likeliest(_plane_resized(chunk[contenders], size), None)]
            self.masks.codes[region] = winners.cpu().numpy()

    def _codes(self, probabilities: torch.Tensor, threshold: float | None) -> np.ndarray:
        if self.masks.labels.exclusive:
            return likeliest(probabilities, threshold).short().cpu().numpy()[None]
        codes = np.zeros((len(self.masks.codes), *probabilities.shape[1:]), np.uint8)
        set_bits(codes, (probabilities >= (threshold or 0.5)).cpu().numpy())
        return codes

    def _decide(self, chunk: torch.Tensor, region: tuple, threshold: float | None) -> None:
        exclusive = self.masks.labels.exclusive
        self.masks.codes[region] = self._codes(chunk, threshold)
        if self.probabilities is not None:
            self.probabilities[region] = chunk[int(exclusive) :].clamp(0, 1).half().cpu().numpy()
        if self.entropy is not None:
            self.entropy[region] = _entropy(chunk.clamp(0, 1), exclusive).half().cpu().numpy()


def rows_on_grid(slabs: Iterable[torch.Tensor], rows: int, shape: Sequence[int]) -> Iterator[torch.Tensor]:
    """The slabs, which have `rows` rows in all, as single rows of a volume of another shape."""
    return (_plane_resized(row, shape[1:]) for row in _rows_resized(slabs, rows, shape[0], 1))


def _on_disk(shape: tuple[int, ...], folder: Path) -> np.ndarray:
    """Zeros in a nameless file: the probabilities of many classes would not fit in RAM."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):  # or a full disk would end the process with a bus error
                os.posix_fallocate(file.fileno(), 0, 2 * math.prod(shape))
            return np.memmap(file, np.float16, "r+", shape=shape)
    except OSError as error:
        raise UserError(f"cannot hold its probabilities in {folder}: {error.strerror}.") from error


def _entropy(probabilities: torch.Tensor, exclusive: bool) -> torch.Tensor:
    """Of the distribution over exclusive classes; else of the least certain class."""
    if exclusive:
        return (torch.special.entr(probabilities).sum(dim=0) / math.log(len(probabilities))).clamp(max=1)
    return (torch.special.entr(probabilities) + torch.special.entr(1 - probabilities)).amax(dim=0) / math.log(2)


def _rows_resized(slabs: Iterable[torch.Tensor], rows: int, target: int, most: int) -> Iterator[torch.Tensor]:
    """Linear along the axis that the slabs arrive in, in chunks of at most `most` rows."""
    if rows == target:
        yield from (chunk for slab in slabs for chunk in slab.split(most, dim=1))
        return
    position = ((np.arange(target) + 0.5) * rows / target - 0.5).clip(0, rows - 1)
    below, above = np.floor(position).astype(int), np.ceil(position).astype(int)
    held, received, emitted = None, 0, 0
    for slab in slabs:
        held = slab if held is None else torch.cat([held[:, -1:], slab], dim=1)
        received += slab.shape[1]
        first, ready = received - held.shape[1], int(np.searchsorted(above, received))
        for start in range(emitted, ready, most):
            part = slice(start, min(start + most, ready))
            weight = torch.from_numpy(position[part] - below[part]).to(held)[:, None, None]
            yield torch.lerp(held[:, below[part] - first], held[:, above[part] - first], weight)
        emitted = ready


def _plane_resized(chunk: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    return chunk if list(chunk.shape[2:]) == list(size) else functional.interpolate(chunk, tuple(size), mode="bilinear")
