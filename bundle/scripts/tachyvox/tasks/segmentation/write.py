"""The files that inference writes for a case."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from tachyvox.case import Case, Cohort
from tachyvox.data.preprocessed import Preprocessed
from tachyvox.engine.inference import Writer
from tachyvox.engine.procedure import DeviceNetwork
from tachyvox.formats.images import is_picture, output_extension, write_image
from tachyvox.layouts.bids.derivatives import derivative_path, describe_derivatives
from tachyvox.outputs import Outputs
from tachyvox.report.pictures import Example
from tachyvox.settings import Settings
from tachyvox.system.atomic import write_json
from tachyvox.tasks.segmentation.labels import Labels
from tachyvox.tasks.segmentation.native import Masks, Prediction
from tachyvox.tasks.segmentation.pictures import Backdrop, prediction_panels
from tachyvox.tasks.segmentation.preprocess import Geometry
from tachyvox.tasks.segmentation.segmenter import Segmenter


@dataclass(frozen=True)
class Output:
    kind: Literal["dseg", "mask", "probseg", "uncertainty"]
    index: int = 0  # the class of a mask or a probability map

    def name(self, case: Case, labels: Labels, bids: bool) -> str:
        """Below the output folder, without extension."""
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


class Segmented(NamedTuple):
    result: Prediction
    masks: Masks
    geometry: Geometry
    backdrop: Backdrop | None  # only for a contact sheet, as it holds on to the image


class SegmentationWriter(Writer):
    def __init__(self, segmenter: Segmenter, cohort: Cohort, settings: Settings) -> None:
        labels = self._labels = segmenter.labels
        self._segmenter, self._folder = segmenter, settings.output
        self.facts = {"labels": labels.info.labels}
        self._pictured = settings.contact_sheet
        self._bids = cohort.layout == "bids"
        self._soft = settings.probabilities or labels.soft
        classes = range(len(labels.classes))
        by_class = labels.file_per_class or (self._bids and labels.soft)
        self._outputs = [
            *([] if by_class and self._bids else [Output("dseg")]),
            *(Output("mask", index) for index in classes if by_class),
            *(Output("probseg", index) for index in classes if self._soft),
            *([Output("uncertainty")] if settings.uncertainty else []),
        ]

    def begin(self, outputs: Outputs) -> None:
        if self._bids:
            names = {one.written: one.name for one in self._labels.classes}
            describe_derivatives(outputs, names if Output("dseg") in self._outputs else {})

    def names(self, case: Case) -> list[str]:
        stems = [output.name(case, self._labels, self._bids) for output in self._outputs]
        endings = [output_extension(case.images[0]), *([".json"] if case.sidecar else [])]
        return [stem + ending for ending in endings for stem in stems]

    def load(self, case: Case) -> Preprocessed:
        scan = self._segmenter.read(replace(case, labels=()))
        entry = self._segmenter.prepare(scan, case)
        backdrop = Backdrop.prepared(entry, scan) if self._pictured else None
        return Preprocessed(entry.arrays, {**entry.meta, "backdrop": backdrop})

    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> Segmented:
        result = self._segmenter.predict(entry, model, self._folder if self._soft else None)
        return Segmented(result, result.masks, entry.meta["geometry"], entry.meta["backdrop"])

    def refined(self, prediction: Segmented) -> Segmented:
        return prediction._replace(masks=self._segmenter.cleaned(prediction.masks, prediction.geometry))

    def is_empty(self, prediction: Segmented) -> bool:
        return not prediction.masks.codes.any()

    def example(self, case: Case, prediction: Segmented) -> Example:
        assert prediction.backdrop is not None
        return Example(case.name, "", prediction_panels(prediction.masks, prediction.backdrop))

    def write(self, case: Case, prediction: Segmented, folder: Path) -> None:
        (result, masks, geometry, _), names = prediction, self.names(case)
        for output, name in zip(self._outputs, names, strict=False):
            voxels = self._voxels(output, masks, result, is_picture(case.images[0]))
            write_image(folder / name, geometry.in_file_order(voxels), case.images[0])
        for name in names[len(self._outputs) :]:
            write_json(folder / name, case.sidecar)

    def _voxels(self, output: Output, masks: Masks, result: Prediction, picture: bool) -> np.ndarray:
        if output.kind == "dseg":
            return masks.painted()
        if output.kind == "mask":
            on = min(self._labels.classes[output.index].values[0], 255) if picture else 1
            return masks.plane(output.index) * np.uint8(on)
        fractions = (
            result.entropy
            if result.probabilities is None or output.kind == "uncertainty"
            else result.probabilities[output.index]
        )
        return np.asarray(fractions, np.float32)
