"""Segments one scan on its own grid, with one model or an ensemble, as inference and evaluation both do."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from tachyvox.case import Case
from tachyvox.data.preprocessed import Preprocessed
from tachyvox.engine.procedure import DeviceNetwork
from tachyvox.scans.reading import Scan, read_aloud, read_scan
from tachyvox.settings import Settings
from tachyvox.tasks.segmentation.cleanup import Cleanup
from tachyvox.tasks.segmentation.native import Masks, Prediction, rows_on_grid
from tachyvox.tasks.segmentation.plan import SegmentationPlan
from tachyvox.tasks.segmentation.predict import probabilities, views
from tachyvox.tasks.segmentation.preprocess import Geometry, Preprocess

logger = logging.getLogger(__name__)


class Segmenter:
    def __init__(self, recipes: Sequence[SegmentationPlan], settings: Settings, cleanups: Sequence[Cleanup]) -> None:
        """Takes a recipe for each member of the model, alike in labels, axes and framing; and each class's clean-up."""
        self._recipes, self.labels, self.settings = recipes, recipes[0].labels, settings
        self._views = [views(recipe, settings.mirror, settings.uncertainty) for recipe in recipes]
        self._cleanups = cleanups
        if settings.mirror and max(map(len, self._views)) == 1:
            logger.warning("mirror has no effect: training mirrored no axis, since the labels have sides.")

    def read(self, case: Case, aloud: bool = True) -> Scan:
        return (read_aloud if aloud else read_scan)(case, max(recipe.long_side or 0 for recipe in self._recipes))

    def prepare(self, scan: Scan, case: Case) -> Preprocessed:
        """The first member's `image` and `geometry`, the `others`' images, and the scan's `traits`."""
        if not scan.sized and self._recipes[0].typical_spacing_mm and self._recipes[0].framing == "patches":
            logger.warning("%s has no pixel size, and is taken to have that of the training pictures.", case.name)
        preparations = [Preprocess.of(recipe) for recipe in self._recipes]
        prepared = {one: one.image(scan, case.name) for one in set(preparations)}
        (image, geometry), *others = (prepared[one] for one in preparations)
        meta = {"geometry": geometry, "others": [image for image, _ in others], "traits": scan.traits()}
        return Preprocessed({"image": image}, meta)

    def predict(self, entry: Preprocessed, model: DeviceNetwork, probabilities_in: Path | None = None) -> Prediction:
        geometry: Geometry = entry.meta["geometry"]
        prediction = Prediction.empty(self.labels, geometry.shape, probabilities_in, self.settings.uncertainty)
        slabs = self._probabilities(entry, model)
        return prediction.fill(slabs, geometry.prepared_shape[0], geometry.box, self.settings.threshold)

    def cleaned(self, masks: Masks, geometry: Geometry) -> Masks:
        return masks.cleaned(self._cleanups, geometry.grid.voxel_volume)

    def _probabilities(self, entry: Preprocessed, model: DeviceNetwork) -> Iterable[torch.Tensor]:
        """The members advance together, a row at a time, so that none holds a whole volume."""
        images = [entry.arrays["image"], *entry.meta["others"]]
        each = [
            probabilities(*member) for member in zip(images, self._recipes, model.members, self._views, strict=True)
        ]
        if len(each) == 1:
            return each[0]
        rows = (
            rows_on_grid(slabs, image.shape[1], images[0].shape[1:]) for slabs, image in zip(each, images, strict=True)
        )
        return (torch.stack([part.to(row[0].device) for part in row]).mean(0) for row in zip(*rows, strict=True))
