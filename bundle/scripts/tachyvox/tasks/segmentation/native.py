"""Brings probabilities back to a scan's own grid and decides there, a few rows at a time, into compact masks."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from tachyvox.augment.intensity import blur
from tachyvox.engine.precision import require_finite
from tachyvox.errors import UserError
from tachyvox.tasks.segmentation.cleanup import Cleanup, cleaned_classes
from tachyvox.tasks.segmentation.plan import LabelScheme

CHUNK_VOXELS = 2**20
CPU_CHUNK_SHARE = 1 / 16  # which fits its cache, and holds fewer classes

LEAST_GROWTH = 3
SMOOTHING_PIXELS = 0.7
ROUNDING_GROWTH = 3

Decide = Callable[[torch.Tensor], np.ndarray]  # from (classes, ...) probabilities to (bytes, ...) codes


@dataclass(frozen=True)
class Masks:
    """The masks of all classes in one scan, stored compactly."""

    codes: np.ndarray  # (1, x, y, z) class indices if the labels are exclusive; else (bytes, x, y, z), a bit per class
    labels: LabelScheme

    @staticmethod
    def empty(labels: LabelScheme, shape: Sequence[int]) -> "Masks":
        """Returns masks of this shape that hold only background."""
        if labels.exclusive:
            return Masks(np.zeros((1, *shape), labels.index_type), labels)
        return Masks(np.zeros((math.ceil(len(labels.classes) / 8), *shape), np.uint8), labels)

    def plane(self, index: int) -> np.ndarray:
        """Returns one class's mask."""
        if self.labels.exclusive:
            return self.codes[0] == index + 1
        return (self.codes[index // 8] & (1 << index % 8)) != 0

    def cleaned(self, each: Sequence[Cleanup], voxel_mm3: float) -> "Masks":
        """Returns the masks after each class's clean-up."""
        if not any(each):
            return self
        if self.labels.exclusive:
            return Masks(cleaned_classes(self.codes[0], each, voxel_mm3)[None], self.labels)
        cleaned = Masks.empty(self.labels, self.codes.shape[1:])
        set_bits(cleaned.codes, (one.mask(self.plane(index), voxel_mm3) for index, one in enumerate(each)))
        return cleaned

    def painted(self) -> np.ndarray:
        """Returns the user's own values. In overlaps, regions are painted in order, other classes largest first."""
        values = [0, *(one.written for one in self.labels.classes)]
        palette = np.array(values, np.promote_types(np.min_scalar_type(min(values)), np.min_scalar_type(max(values))))
        if self.labels.exclusive and values == list(range(len(values))):
            return self.codes[0].astype(palette.dtype, copy=False)
        if self.labels.exclusive and len(palette) == 2:
            return self.codes[0] * palette[1]  # many times quicker than looking each voxel up
        if self.labels.exclusive:
            # Row by row: at once, NumPy would widen every index to 8 bytes.
            return np.stack([palette[row] for row in self.codes[0]])
        order = list(range(len(self.labels.classes)))
        if self.labels.has_own_masks:
            order.sort(key=lambda index: -np.count_nonzero(self.plane(index)))
        painted = np.zeros(self.codes.shape[1:], palette.dtype)
        for index in order:
            np.copyto(painted, palette[index + 1], where=self.plane(index))
        return painted


def set_bits(codes: np.ndarray, planes: Iterable[np.ndarray]) -> None:
    """Marks each class's mask in the codes, a bit for each class."""
    for index, plane in enumerate(planes):
        codes[index // 8] |= plane.view(np.uint8) << index % 8


def likeliest(probabilities: torch.Tensor, threshold: float | None) -> np.ndarray:
    """Returns each voxel's exclusive class, 0 for background. With a threshold, the likeliest other that reaches it."""
    if not probabilities.is_cpu:
        best, index = probabilities[1:].max(dim=0)
        wins = best > probabilities[0] if threshold is None else best >= threshold
        return ((index + 1) * wins).short().cpu().numpy()
    planes = probabilities.float().numpy()  # class by class, NumPy is far quicker than torch's max with indices
    below = np.nextafter(np.float32(threshold or 0), np.float32(0))
    top = planes[0].copy() if threshold is None else np.full_like(planes[0], below)
    winners = np.zeros(top.shape, np.min_scalar_type(len(planes)))
    for number, plane in enumerate(planes[1:], 1):
        np.maximum(winners, (plane > top) * winners.dtype.type(number), out=winners)
        np.maximum(top, plane, out=top)
    return winners


def decided(labels: LabelScheme, probabilities: torch.Tensor, threshold: float | None) -> np.ndarray:
    """Returns the codes of `Masks` for (output channels, ...) probabilities."""
    if labels.exclusive:
        return likeliest(probabilities, threshold)[None]
    codes = Masks.empty(labels, probabilities.shape[1:]).codes
    set_bits(codes, (probabilities >= (threshold or 0.5)).cpu().numpy())
    return codes


@dataclass(frozen=True)
class Volumes:
    """The masks of one scan, and its probabilities and entropy if they are wanted."""

    masks: Masks
    probabilities: np.ndarray | None = None  # (classes, x, y, z), without the background
    entropy: np.ndarray | None = None  # (x, y, z), from 0 to 1

    @staticmethod
    def empty(
        labels: LabelScheme, shape: Sequence[int], probabilities_in: Path | None = None, entropy: bool = False
    ) -> "Volumes":
        """Returns blank volumes. Probabilities are kept only if there is a folder to hold them."""
        maps = None if probabilities_in is None else _on_disk((len(labels.classes), *shape), probabilities_in)
        return Volumes(Masks.empty(labels, shape), maps, np.zeros(shape, np.float16) if entropy else None)

    def fill(
        self, slabs: Iterable[torch.Tensor], rows: int, box: Sequence[slice], threshold: float | None = None
    ) -> "Volumes":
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
                    fill_enlarged(codes, slabs[0][:, 0], lambda part: decided(labels, part, threshold))
                    return self
        row, most = box[0].start, CHUNK_VOXELS / (size[1] * size[2])
        for chunk in _rows_resized(map(require_finite, slabs), rows, size[0], most):
            region = (..., slice(row, row + chunk.shape[1]), box[1], box[2])
            row += chunk.shape[1]
            if only_winners:
                self._decide_among_contenders(chunk, region, size[1:])
            else:
                self._decide(_plane_resized(chunk, size[1:]), region, threshold)
        return self

    def _decide_among_contenders(self, chunk: torch.Tensor, region: tuple, size: Sequence[int]) -> None:
        """Decides among the classes that beat the background somewhere: no other can win, and most rows hold few."""
        if chunk.is_cpu:
            planes = chunk.float().numpy()
            contenders = [0, *(index for index in range(1, len(planes)) if (planes[index] > planes[0]).any())]
        else:
            contenders = [0, *((chunk - chunk[0]).flatten(1).amax(dim=1) > 0).nonzero()[:, 0].tolist()]
        if len(contenders) > 1:
            winners = likeliest(_plane_resized(chunk[contenders], size), None)
            self.masks.codes[region] = np.array(contenders, self.masks.codes.dtype).take(winners)

    def _decide(self, chunk: torch.Tensor, region: tuple, threshold: float | None) -> None:
        exclusive = self.masks.labels.exclusive
        self.masks.codes[region] = decided(self.masks.labels, chunk, threshold)
        if self.probabilities is not None:
            self.probabilities[region] = chunk[int(exclusive) :].clamp(0, 1).half().cpu().numpy()
        if self.entropy is not None:
            self.entropy[region] = _entropy(chunk.clamp(0, 1), exclusive).half().cpu().numpy()


def rows_on_grid(slabs: Iterable[torch.Tensor], rows: int, shape: Sequence[int]) -> Iterator[torch.Tensor]:
    """Yields the slabs, which have `rows` rows in all, as single rows of a volume of another shape."""
    return (_plane_resized(row, shape[1:]) for row in _rows_resized(slabs, rows, shape[0], 1))


def _on_disk(shape: tuple[int, ...], folder: Path) -> np.ndarray:
    """Returns zeros in a nameless file: the probabilities of many classes would not fit in RAM."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):  # or a full disk would end the process with a bus error
                os.posix_fallocate(file.fileno(), 0, 2 * math.prod(shape))
            return np.memmap(file, np.float16, "r+", shape=shape)
    except OSError as error:
        raise UserError(f"cannot hold its probabilities in {folder}: {error.strerror}.") from error


def _entropy(probabilities: torch.Tensor, exclusive: bool) -> torch.Tensor:
    """Returns the entropy, from 0 to 1, of the distribution over exclusive classes; else of the least certain class."""
    if exclusive:
        return (torch.special.entr(probabilities).sum(dim=0) / math.log(len(probabilities))).clamp(max=1)
    return (torch.special.entr(probabilities) + torch.special.entr(1 - probabilities)).amax(dim=0) / math.log(2)


def _rows_resized(slabs: Iterable[torch.Tensor], rows: int, target: int, most: float) -> Iterator[torch.Tensor]:
    """Resizes linearly along the axis that the slabs arrive in, and yields chunks of at most `most` rows."""

    def rows_in(slab: torch.Tensor) -> int:
        return max(1, int(most * (CPU_CHUNK_SHARE if slab.is_cpu else 1)))

    if rows == target:
        yield from (chunk for slab in slabs for chunk in slab.split(rows_in(slab), dim=1))
        return
    position = ((np.arange(target) + 0.5) * rows / target - 0.5).clip(0, rows - 1)
    below, above = np.floor(position).astype(int), np.ceil(position).astype(int)
    held, received, emitted = None, 0, 0
    for slab in slabs:
        held = slab if held is None else torch.cat([held[:, -1:], slab], dim=1)
        received += slab.shape[1]
        first, ready = received - held.shape[1], int(np.searchsorted(above, received))
        for start in range(emitted, ready, rows_in(slab)):
            part = slice(start, min(start + rows_in(slab), ready))
            weight = torch.from_numpy(position[part] - below[part]).to(held)[:, None, None]
            yield held[:, below[part] - first].lerp_(held[:, above[part] - first], weight)
        emitted = ready


def _plane_resized(chunk: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    return chunk if list(chunk.shape[2:]) == list(size) else functional.interpolate(chunk, tuple(size), mode="bilinear")


def smoothed(probabilities: torch.Tensor) -> torch.Tensor:
    """Returns (classes, rows, columns) a few times finer. Merely stretched, a confident mask would show its pixels."""
    blurred = blur(probabilities, torch.full((len(probabilities), 2), SMOOTHING_PIXELS))
    return functional.interpolate(blurred[None], scale_factor=ROUNDING_GROWTH, mode="bicubic")[0].clamp_(0, 1)


def fill_enlarged(codes: np.ndarray, probabilities: torch.Tensor, decide: Decide) -> None:
    """Fills (bytes, rows, columns) codes as deciding on the bilinear enlargement would.

    Between four pixels that agree no other decision can arise, so only the other cells are interpolated.
    """
    padded = functional.pad(probabilities.cpu()[None], (0, 1, 0, 1), mode="replicate")[0]
    coarse = decide(padded)
    corner = coarse[:, :-1, :-1]
    differs = (corner != coarse[:, 1:, :-1]) | (corner != coarse[:, :-1, 1:]) | (corner != coarse[:, 1:, 1:])
    mixed = differs.any(axis=0)
    (tops, downs), (lefts, rights) = map(_cells, probabilities.shape[1:], codes.shape[1:])
    for top in np.unique(tops).tolist():
        band = slice(*np.searchsorted(tops, (top, top + 1)))
        codes[:, band] = corner[:, top].take(lefts, axis=1)[:, None]
        columns = np.flatnonzero(mixed[top, lefts])
        if len(columns):
            pair = padded[:, top : top + 2]
            across = torch.lerp(pair[..., lefts[columns]], pair[..., lefts[columns] + 1], rights[columns])
            codes[:, band, columns] = decide(torch.lerp(across[:, :1], across[:, 1:], downs[band, None]))


def _cells(size: int, target: int) -> tuple[np.ndarray, torch.Tensor]:
    """Returns, for each target pixel, the pixel before it and the weight of the next."""
    position = ((np.arange(target) + 0.5) * size / target - 0.5).clip(0, size - 1)
    return position.astype(int), torch.from_numpy(position % 1).float()
