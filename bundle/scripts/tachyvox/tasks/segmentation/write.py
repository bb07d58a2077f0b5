"""The files that inference writes for a case."""

import colorsys
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from tachyvox.case import Case
from tachyvox.errors import UserError, listing
from tachyvox.formats import dicom_seg, rtstruct, slicer
from tachyvox.formats.delineations import Drawn
from tachyvox.formats.images import is_picture, output_extension, write_image
from tachyvox.formats.nifti import write_with_affine
from tachyvox.layouts.bids.derivatives import derivative_path, describe_derivatives
from tachyvox.outputs import Outputs
from tachyvox.settings import OutputFormat, Settings
from tachyvox.system.atomic import write_json
from tachyvox.tasks.segmentation.native import Volumes
from tachyvox.tasks.segmentation.plan import LabelScheme, SegmentationPlan
from tachyvox.tasks.segmentation.predict import Segmented

NIFTI = ".nii.gz"
ENDINGS = {"seg_nrrd": slicer.EXTENSION, "dicom_seg": "_seg.dcm", "rtstruct": "_rtstruct.dcm"}
GOLDEN_TURN = 0.381966  # of the circle of hues, which keeps any number of colours apart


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
    formats: tuple[OutputFormat, ...]  # none for the one that follows the input's
    colours: tuple[str, ...]  # of each class

    @staticmethod
    def of(recipe: SegmentationPlan, is_bids: bool, settings: Settings) -> "SegmentationFiles":
        """Returns the files that this plan and these settings call for."""
        labels, formats = recipe.labels, tuple(dict.fromkeys(settings.output_format or ()))
        classes, by_class = range(len(labels.classes)), labels.has_own_masks or (is_bids and labels.soft)
        as_images = not formats or "nifti" in formats
        outputs = (
            *([Output("dseg")] if as_images and not (by_class and is_bids) else []),
            *(Output("mask", index) for index in classes if as_images and by_class),
            *(Output("probseg", index) for index in classes if settings.probabilities or labels.soft),
            *([Output("uncertainty")] if settings.uncertainty else []),
        )
        return SegmentationFiles(labels, is_bids, outputs, formats, tuple(_colour(recipe, index) for index in classes))

    def require_possible(self, cases: Sequence[Case]) -> None:
        """Refuses the formats that some of the scans' results cannot have."""
        if self.formats and (flat := [case.name for case in cases if is_picture(case.images[0])]):
            raise UserError(listing("output_format is for volumes, but these are 2D pictures, which get PNG:", flat))
        needing = [one for one in self.formats if one in ("dicom_seg", "rtstruct")]
        if needing and (others := [case.name for case in cases if not case.images[0].series]):
            heading = f"output_format {needing[0]} refers to the scan's DICOM images, but these scans are not DICOM:"
            raise UserError(listing(heading, others))

    def describe_folder(self, outputs: Outputs) -> None:
        """Writes what belongs to a whole BIDS derivatives dataset."""
        if self.is_bids:
            names = {one.written: one.name for one in self.labels.classes}
            describe_derivatives(outputs, names if Output("dseg") in self.outputs else {})

    def names(self, case: Case) -> list[str]:
        """Returns the case's images, their sidecars, and then its files of named structures."""
        stems = [output.name(case, self.labels, self.is_bids) for output in self.outputs]
        extension = NIFTI if "nifti" in self.formats else output_extension(case.images[0])
        endings = [extension, *([".json"] if case.sidecar else [])]
        named = (case.name + ENDINGS[one] for one in self.formats if one in ENDINGS)
        return [*(stem + ending for ending in endings for stem in stems), *named]

    def write(self, prediction: Segmented, case: Case, folder: Path) -> None:
        """Writes them all, on the grid of the case's first image."""
        assert prediction.geometry is not None and prediction.scan is not None
        names, image, in_file_order = self.names(case), case.images[0], prediction.geometry.in_file_order
        affine = np.array(prediction.scan.affine)
        is_converted = "nifti" in self.formats and output_extension(image) not in (NIFTI, ".nii")
        for output, name in zip(self.outputs, names, strict=False):
            voxels = in_file_order(self._voxels(output, prediction.volumes, is_picture(image)))
            if is_converted:
                write_with_affine(folder / name, voxels, affine)
            else:
                write_image(folder / name, voxels, image)
        for name in (name for name in names if name.endswith(".json")):
            write_json(folder / name, case.sidecar)
        structures = [
            Drawn(one.name, one.written, colour, partial(lambda index: in_file_order(prediction.plane(index)), index))
            for index, (one, colour) in enumerate(zip(self.labels.classes, self.colours, strict=True))
        ]
        if "seg_nrrd" in self.formats:
            slicer.write(folder / (case.name + ENDINGS["seg_nrrd"]), structures, affine)
        for format, write in (("dicom_seg", dicom_seg.write), ("rtstruct", rtstruct.write)):
            if format in self.formats:
                write(folder / (case.name + ENDINGS[format]), structures, image)

    def _voxels(self, output: Output, volumes: Volumes, picture: bool) -> np.ndarray:
        if output.kind == "dseg":
            return volumes.masks.painted()
        if output.kind == "mask":
            on = min(self.labels.classes[output.index].values[0], 255) if picture else 1
            return volumes.masks.plane(output.index) * np.uint8(on)
        if volumes.probabilities is None or output.kind == "uncertainty":
            return np.asarray(volumes.entropy, np.float32)
        return np.asarray(volumes.probabilities[output.index], np.float32)


def _colour(recipe: SegmentationPlan, index: int) -> str:
    """Returns a class's colour in the training labels, or else one of its own."""
    own = bytes(round(255 * part) for part in colorsys.hsv_to_rgb(index * GOLDEN_TURN % 1, 0.7, 0.95))
    return recipe.class_colours.get(recipe.labels.classes[index].name, f"#{own.hex()}")
