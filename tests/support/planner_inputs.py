"""What a planner is given for imagined datasets."""

import numpy as np

from tachyvox.case import DatasetInfo
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.settings import Settings
from tachyvox.tasks.segmentation.fingerprint import SegmentationStats, Structure
from tachyvox.tasks.segmentation.task import Segmentation

MIDDLE = (0.5, 0.5, 0.5)


def planner_input(
    shape, spacing, device="cpu", centres=(MIDDLE,), thickness=60.0, low=0.0, names=(), processes=1, **settings
):
    found = SegmentationStats(
        content_hash="",
        image_hash="",
        shape=shape,
        filled_share=1,
        spacing_mm=spacing,
        picture=False,
        sized=True,
        ranges=((low, 1500.0),),
        intensities=(tuple(np.linspace(-100, 300, 100)),),
        values=(tuple(range(1, len(centres) + 1)),),
        fractions=(),
        overlap_share=0,
        raters=1,
        structures=tuple(
            Structure(0, value, centre, (0.01,) * 3, (thickness,) * 3) for value, centre in enumerate(centres, 1)
        ),
    )
    info = DatasetInfo(labels={name: (value,) for value, name in enumerate(names, 1)})
    cases = {str(index): found for index in range(40)}
    return PlannerInput(Settings(**settings), info, cases, {}, device, processes)


def planned(*scans, **settings):
    return Segmentation(Segmentation.make_plan(planner_input(*scans, **settings)))
