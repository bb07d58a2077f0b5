"""A trained model in memory, which takes one image at a time."""

import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nibabel as nib
import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike

from tachyvox.api.commands import OwnNetwork
from tachyvox.api.html import paragraphs, view
from tachyvox.api.inputs import unpacked, write_array, write_nibabel
from tachyvox.api.session import PathLike, Paths, called_from_python, given_settings
from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats.fastmri import read_reconstruction
from tachyvox.formats.images import read_image
from tachyvox.formats.listing import find_images
from tachyvox.launching import Invocation
from tachyvox.metrics.classification import PROBABILITY
from tachyvox.plan import Plan
from tachyvox.settings import CLASSIFICATION, RECONSTRUCTION
from tachyvox.studies.own_tables import read_as_written
from tachyvox.system.logs import log_levels

if TYPE_CHECKING:
    from torch import nn

    from tachyvox.workflows.trained import TrainedModel

ONLY_FOR_FILES = ("dataset_dir", "output_dir", "probabilities", "uncertainty", "nifti", "contact_sheet")


def load(model: Paths | None = None, *, network: OwnNetwork = None, **settings: Any) -> "Model":
    """`model` and the settings are those of `predict`, such as `mirror`, `keep_largest` or `device`."""
    with called_from_python():
        invocation = Invocation.of("inference", given_settings(settings, model=model))
        idle = [name for name in ONLY_FOR_FILES if name in invocation.settings.given()]
        if idle or invocation.processes > 1:
            raise UserError(f"{', '.join(idle) or 'More than one process'} is for predict, not for a loaded model.")
        from tachyvox.api.own_parts import applying_with
        from tachyvox.launching.here import nodes_of

        with applying_with(network, invocation), nodes_of("inference", invocation.arguments) as node:
            invocation.settings.require_task(node("trained").plan.task)
            return Model(node("trained"), node("network").eval(), invocation)


class Model:
    """From `load`. Calling it runs the inference workflow with this network, so it gives what `predict` writes."""

    def __init__(self, trained: "TrainedModel", network: "nn.Module", invocation: Invocation) -> None:
        self.network = network  # with its weights, on its device; for an ensemble, a list of modules
        self.plan: Plan = trained.plan
        self._trained, self._invocation = trained, invocation

    def __call__(
        self,
        image: PathLike | SpatialImage | ArrayLike,
        *,
        spacing: Sequence[float] | None = None,
        affine: ArrayLike | None = None,
    ) -> Any:
        """The labels on the image's own grid, the reconstructed slices, or each class's probability by its name.

        A nibabel image, or a volume's path, gives a nibabel image. Anything else gives an array.
        An array is (x, y, z[, channel]), a picture (rows, columns[, 3]), and k-space (slices[, coils], rows, columns).
        """
        is_path, is_nibabel = isinstance(image, str | os.PathLike), isinstance(image, SpatialImage)
        if (spacing is not None or affine is not None) and (is_path or is_nibabel or self.plan.task == RECONSTRUCTION):
            raise UserError("spacing and affine are for an image that is given as an array.")
        with called_from_python(), tempfile.TemporaryDirectory(prefix="tachyvox-") as name:
            folder = Path(name)
            if isinstance(image, str | os.PathLike):
                file = _one_scan(Path(image).expanduser().absolute())
            elif is_nibabel:
                file = write_nibabel(folder, image)
            else:
                array, own = unpacked(image, self.plan)
                file = write_array(
                    folder, array, self.plan, spacing, own if spacing is None and affine is None else affine
                )
            self._predict(file, folder / "output")
            return self._read(folder / "output", as_array=not (is_path or is_nibabel))

    def _predict(self, file: Path, folder: Path) -> None:
        own = {"dataset_dir": [str(file)], "output_dir": str(folder), "trained": self._trained, "network": self.network}
        with log_levels({"tachyvox": logging.WARNING}):
            replace(self._invocation, arguments={**self._invocation.arguments, **own}).run()

    def _read(self, folder: Path, as_array: bool) -> Any:
        if self.plan.task == CLASSIFICATION:
            (row,) = read_as_written(folder / "predictions.csv")
            return {name.removeprefix(PROBABILITY): cell for name, cell in row.items() if name.startswith(PROBABILITY)}
        if self.plan.task == RECONSTRUCTION:
            return read_reconstruction(_only(folder, "*.h5"))
        path = _only(folder, "*_seg.*")
        if path.name.lower().endswith((".nii", ".nii.gz")):
            stored: Any = nib.load(path, mmap=False)
            voxels = np.asanyarray(stored.dataobj)
            return _spatial(voxels) if as_array else type(stored)(voxels, stored.affine, stored.header)
        volume = read_image(Source(path))
        if volume.picture:
            return _spatial(np.moveaxis(volume.voxels[..., 0], 0, -1))
        return nib.Nifti1Image(volume.voxels[0], volume.affine)

    def __repr__(self) -> str:
        return f"Model({self.plan.task}, {self._trained.name})"

    def _repr_html_(self) -> str:
        return view(f"Model for {self.plan.task}: {self._trained.name}", paragraphs(self._trained.task.describe()))


def _one_scan(path: Path) -> Path:
    if path.suffix.lower() in (".csv", ".tsv") or (path.is_dir() and len(find_images(path)) != 1):
        raise UserError(f"{path} is not one scan. A loaded model takes a file or a DICOM series; use predict for more.")
    return path


def _only(folder: Path, pattern: str) -> Path:
    found = list(folder.rglob(pattern))
    if len(found) != 1:
        raise UserError("A loaded model takes a single scan; use predict for a dataset.")
    return found[0]


def _spatial(voxels: np.ndarray) -> np.ndarray:
    return voxels[..., 0] if voxels.shape[2:] == (1,) else voxels
