"""Segments one scan on its own grid, as inference and evaluation both do."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from tachyvox.case import Case
from tachyvox.data.entries import Entry
from tachyvox.engine.procedure import Model
from tachyvox.settings import Settings
from tachyvox.tasks.segmentation.cleanup import Cleanup
from tachyvox.tasks.segmentation.masks import Masks
from tachyvox.tasks.segmentation.native import Prediction
from tachyvox.tasks.segmentation.predictor import probabilities, views
from tachyvox.tasks.segmentation.preparation import Geometry, Preparation
from tachyvox.tasks.segmentation.recipe import Recipe
from tachyvox.tasks.segmentation.scans import Scan, read_scan

logger = logging.getLogger(__name__)


class Segmenter:
    def __init__(self, recipe: Recipe, settings: Settings) -> None:
        self.recipe, self.settings = recipe, settings
        self._views = views(recipe, settings.mirror, settings.uncertainty)
        self._cleanup = cleanup_of(settings)
        if settings.mirror and len(self._views) == 1:
            logger.warning("mirror has no effect: training mirrored no axis, since the labels have sides.")

    def prepare(self, scan: Scan, case: Case) -> Entry:
        if not scan.sized and self.recipe.typical_spacing_mm:
            logger.warning("%s has no pixel size, and is taken to have that of the training pictures.", case.name)
        image, geometry = Preparation.of(self.recipe).image(scan, case.name)
        return Entry({"image": image}, {"geometry": geometry})

    def predict(self, entry: Entry, model: Model, probabilities_in: Path | None = None) -> Prediction:
        geometry: Geometry = entry.meta["geometry"]
        slabs = probabilities(entry.arrays["image"], self.recipe, model, self._views)
        prediction = Prediction.empty(self.recipe.labels, geometry.shape, probabilities_in, self.settings.uncertainty)
        return prediction.fill(slabs, geometry.prepared_shape[0], geometry.box, self.settings.threshold)

    def cleaned(self, masks: Masks, geometry: Geometry) -> Masks:
        return masks.cleaned(self._cleanup, math.prod(geometry.spacing_mm))


def cleanup_of(settings: Settings) -> Cleanup:
    return Cleanup(bool(settings.keep_largest), bool(settings.fill_holes), settings.remove_small_mm3 or 0)


def read_aloud(case: Case, with_labels: bool = True) -> Scan:
    """Reads a scan, and logs its notes."""
    scan = read_scan(case if with_labels else replace(case, labels=()))
    for note in scan.notes:
        logger.warning(note)
    return scan
