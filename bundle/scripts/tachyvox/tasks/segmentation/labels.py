"""How the values in a user's label files become the network's classes, and the other way round."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tachyvox.case import DatasetInfo
from tachyvox.errors import UserError

MASK_VALUES = frozenset({1, 255})


@dataclass(frozen=True)
class LabelClass:
    name: str
    values: tuple[int, ...]  # the label values that it is made of
    written: int  # the value that predictions carry


@dataclass(frozen=True)
class Labels:
    classes: tuple[LabelClass, ...]  # without the background
    activation: Literal["softmax", "sigmoid", "relu"] = "softmax"  # the last two let classes overlap
    file_per_class: bool = False
    soft: bool = False
    ignore: int | None = None

    def __post_init__(self) -> None:
        if not self.classes or not all(one.values for one in self.classes):
            raise UserError("The plan's labels need at least one class, and each class a value.")
        if self.soft and self.exclusive:
            raise UserError("The plan's labels are soft, so their activation must be relu or sigmoid.")

    @property
    def exclusive(self) -> bool:
        return self.activation == "softmax"

    @property
    def out_channels(self) -> int:
        return len(self.classes) + self.exclusive

    @property
    def index_type(self) -> type:
        """Holds each output channel's index, and one more for ignored voxels."""
        return np.uint8 if self.out_channels < 256 else np.int16

    @property
    def are_masks(self) -> bool:
        """Whether a file says only how much of one class each voxel is."""
        return self.file_per_class or len(self.classes) == 1

    @property
    def info(self) -> DatasetInfo:
        return DatasetInfo(labels={} if self.file_per_class else {one.name: one.values for one in self.classes})

    def unknown(self, values: Iterable[int]) -> list[int]:
        """Among a file's values. A mask is a mask whether it was saved with 1 or 255."""
        values = set(values) - {0, self.ignore}
        if self.file_per_class or (self.are_masks and (self.soft or (len(values) == 1 and values <= MASK_VALUES))):
            return []
        return sorted(values.difference(*(one.values for one in self.classes)))

    def planes(self, files: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """For each class, where it is: booleans, or fractions from a file that has them."""
        for index, one in enumerate(self.classes):
            file = files[index if self.file_per_class else 0]
            if not self.are_masks:
                yield np.isin(file, one.values) if len(one.values) > 1 else file == one.values[0]
            elif file.dtype.kind == "f":
                yield file.clip(0, 1)
            elif self.soft and self.ignore is None and file.max() > 1:
                yield file.astype(np.float32) / max(*one.values, int(file.max()))
            else:
                yield file != 0 if self.ignore is None else (file != 0) & (file != self.ignore)

    def hard_planes(self, files: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        return (plane if plane.dtype == bool else plane >= 0.5 for plane in self.planes(files))

    def indices(self, files: Sequence[np.ndarray]) -> np.ndarray:
        """Each voxel's output channel; `out_channels` where it is ignored. For exclusive classes."""
        indices: np.ndarray = np.zeros(files[0].shape, self.index_type)
        for index, plane in enumerate(self.hard_planes(files), 1):
            np.copyto(indices, index, where=plane)
        if self.ignore is not None:
            np.copyto(indices, self.out_channels, where=files[0] == self.ignore)
        return indices
