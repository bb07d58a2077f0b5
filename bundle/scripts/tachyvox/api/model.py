"""A trained model in memory, which takes one image at a time."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from markupsafe import Markup
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike

from tachyvox.api.commands import OwnNetwork
from tachyvox.api.own_parts import applying_with
from tachyvox.api.results import view
from tachyvox.api.session import PathLike, Paths, called_from_python, given_settings
from tachyvox.case import Case
from tachyvox.engine.precision import DeviceNetwork, Precision
from tachyvox.errors import UserError
from tachyvox.formats.listing import find_scans
from tachyvox.launching.here import nodes_of
from tachyvox.launching.invocation import Invocation
from tachyvox.models.predictor import Predictor
from tachyvox.plan import Plan
from tachyvox.scans.arrays import GivenImage
from tachyvox.workflows.cohort import find_cohort, query_for

ONLY_FOR_FILES = ("dataset_dir", "output_dir", "probabilities", "uncertainty", "nifti", "contact_sheet")


def load(model: Paths | None = None, *, network: OwnNetwork = None, **settings: Any) -> "Model":
    """Opens a model. `model` and the settings are those of `predict`, such as `mirror`, `keep_largest` or `device`."""
    with called_from_python():
        invocation = Invocation.of("inference", given_settings(settings, model=model))
        idle = [name for name in ONLY_FOR_FILES if name in invocation.settings.given()]
        if idle or invocation.processes > 1:
            raise UserError(f"{', '.join(idle) or 'More than one process'} is for predict, not for a loaded model.")
        with applying_with(network, invocation), nodes_of("inference", invocation.arguments) as node:
            predictor, precision = node("setup::predictor"), Precision.of(node("group"), invocation.settings.amp)
            return Model(
                node("trained").name, predictor, DeviceNetwork(node("network").eval(), node("inferer"), precision)
            )


class Model:
    """From `load`. Calling it gives what `predict` would write, without writing anything."""

    def __init__(self, name: str, predictor: Predictor, on_device: DeviceNetwork) -> None:
        self.network = on_device.network  # with its weights, on its device; for an ensemble, a list of modules
        self.plan: Plan = predictor.task.plan
        self._name, self._predictor, self._on_device = name, predictor, on_device

    def __call__(
        self,
        image: PathLike | SpatialImage | ArrayLike,
        *,
        spacing: Sequence[float] | None = None,
        affine: ArrayLike | None = None,
        quality: bool = False,
    ) -> Any:
        """Returns the labels on the image's own grid, the reconstructed slices, or each class's probability by name.

        A nibabel image, or a volume's path, gives a nibabel image. Anything else gives an array.
        An array is (x, y, z[, channel]), a picture (rows, columns[, 3]), and k-space (slices[, coils], rows, columns).
        With `quality`, it returns a pair: the result, and its row of quality.csv as a dict.
        """
        given, network = GivenImage(image, spacing, affine), replace(self._on_device, network=self.network)
        if given.is_placed and isinstance(image, str | os.PathLike | SpatialImage):
            raise UserError("spacing and affine are for an image that is given as an array.")
        with called_from_python():
            if isinstance(image, str | os.PathLike):
                case = self._case_at(Path(image).expanduser().absolute())
                given = GivenImage(case.images[0].path)
                scan, prediction, judged = self._predictor(lambda task: task.read(case, task.long_side), network)
            else:
                scan, prediction, judged = self._predictor(lambda task: task.scan_from(given), network)
            result = self._predictor.task.result(prediction, scan, given)
        return (result, {**judged.figures, "reason": judged.reason}) if quality else result

    def _case_at(self, path: Path) -> Case:
        task = self._predictor.task
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        if path.suffix.lower() in (".csv", ".tsv") or (path.is_dir() and len(find_scans(path)) != 1):
            raise UserError(
                f"{path} is not one scan. A loaded model takes a file or a DICOM series; use predict for more."
            )
        cohort = find_cohort([path], query_for(task.settings, False, task))
        if cohort.task != self.plan.task:
            raise UserError(f"The model {self._name} is for {self.plan.task}, but {path} is for {cohort.task}.")
        if len(cohort.cases) != 1:
            raise UserError("A loaded model takes a single scan; use predict for a dataset.")
        return replace(cohort.cases[0], labels=())

    def __repr__(self) -> str:
        return f"Model({self.plan.task}, {self._name})"

    def _repr_html_(self) -> str:
        lines = map(Markup("<p>{}</p>").format, self._predictor.task.describe())
        return view(f"Model for {self.plan.task}: {self._name}", *lines)
