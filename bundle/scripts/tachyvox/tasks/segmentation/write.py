"""The files that inference writes for a case."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from tachyvox.case import Case
from tachyvox.formats.images import is_picture, output_extension, write_image
from tachyvox.layouts.bids.derivatives import derivative_path, describe_derivatives
from tachyvox.outputs import Outputs
from tachyvox.settings import Settings
from tachyvox.system.atomic import write_json
from tachyvox.tasks.segmentation.native import Volumes
from tachyvox.tasks.segmentation.plan import LabelScheme
from tachyvox.tasks.segmentation.predict import Segmented


@dataclass(frozen=True)
class Output:
    """One of a case's files."""

    kind: Literal["dseg", "mask", "probseg", "uncertainty"]
    index: int = 0  # the class of a mask or a probability map

    def name(self, case: Case, labels: LabelScheme, bids: bool) -> str:
        """Returns the file's path below the output folder, without extension."""
        label = labels.classes[self.index].name if self.kind in ("mask", "probseg") else None
        if bids and self.kind == "uncertainty":
            return str(derivative_path(case, "probseg", desc="uncertainty"))
        if bids:
            return str(derivative_path(case, self.kind, label))
        if label is None:
            return f"{case.name}_{'seg' if self.kind == 'dseg' else self.kind}"
        names = [re.sub(r"([^\w+-]|_)+", "-", one.name).strip("-") for one in labels.classes]
        own = names[self.index]
        is_clear = own and [name.lower() for name in names].count(own.lower()) == 1
        return f"{case.name}_label-{own if is_clear else f'{own}-{self.index + 1}'.lstrip('-')}_{self.kind}"


@dataclass(frozen=True)
class SegmentationFiles:
    """The files that each case gets, for one model, one kind of dataset and one set of settings."""

    labels: LabelScheme
    is_bids: bool
    outputs: tuple[Output, ...]

    @staticmethod
    def of(labels: LabelScheme, is_bids: bool, settings: Settings) -> "SegmentationFiles":
        """Returns the files that these labels and settings call for."""
        classes, by_class = range(len(labels.classes)), labels.file_per_class or (is_bids and labels.soft)
        outputs = (
            *([] if by_class and is_bids else [Output("dseg")]),
            *(Output("mask", index) for index in classes if by_class),
            *(Output("probseg", index) for index in classes if settings.probabilities or labels.soft),
            *([Output("uncertainty")] if settings.uncertainty else []),
        )
        return SegmentationFiles(labels, is_bids, outputs)

    def describe_folder(self, outputs: Outputs) -> None:
        """Writes what belongs to a whole BIDS derivatives dataset."""
        if self.is_bids:
            names = {one.written: one.name for one in self.labels.classes}
            describe_derivatives(outputs, names if Output("dseg") in self.outputs else {})

    def names(self, case: Case) -> list[str]:
        """Returns the case's images, and then their sidecars."""
        stems = [output.name(case, self.labels, self.is_bids) for output in self.outputs]
        endings = [output_extension(case.images[0]), *([".json"] if case.sidecar else [])]
        return [stem + ending for ending in endings for stem in stems]

    def write(self, prediction: Segmented, case: Case, folder: Path) -> None:
        """Writes them all, on the grid of the case's first image."""
        assert prediction.geometry is not None
        names = self.names(case)
        for output, name in zip(self.outputs, names, strict=False):
            voxels = self._voxels(output, prediction.volumes, is_picture(case.images[0]))
            write_image(folder / name, prediction.geometry.in_file_order(voxels), case.images[0])
        for name in names[len(self.outputs) :]:
            write_json(folder / name, case.sidecar)

    def _voxels(self, output: Output, volumes: Volumes, picture: bool) -> np.ndarray:
        if output.kind == "dseg":
            return volumes.masks.painted()
        if output.kind == "mask":
            on = min(self.labels.classes[output.index].values[0], 255) if picture else 1
            return volumes.masks.plane(output.index) * np.uint8(on)
        if volumes.probabilities is None or output.kind == "uncertainty":
            return np.asarray(volumes.entropy, np.float32)
        return np.asarray(volumes.probabilities[output.index], np.float32)
