"""Measures each predicted structure, for volumes.csv."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tachyvox.metrics.lesions import components
from tachyvox.report.scores import Row
from tachyvox.scans.resampling import nearest
from tachyvox.tasks.segmentation.predict import Segmented
from tachyvox.voxels import bounding_box

VOLUMES_FILE = "volumes.csv"


def volume_rows(prediction: Segmented, channels: Sequence[str]) -> list[Row]:
    """Returns a row for each class. A size is None where the scan's file gives no unit of length for it."""
    scan, geometry, masks = prediction.scan, prediction.geometry, prediction.volumes.masks
    assert scan is not None and geometry is not None
    images, grid = [channel.transpose(geometry.axes) for channel in scan.image], geometry.grid
    marked = bounding_box(*masks.codes) if not scan.is_shrunk else (slice(None),) * 3
    within = replace(masks, codes=masks.codes[(slice(None), *marked)])
    rows = []
    for index, one in enumerate(masks.labels.classes):
        mask = within.plane(index)
        sizes = components(mask)[1]
        voxels = int(sizes.sum())
        mask = nearest(mask, images[0].shape, range(3)) if scan.is_shrunk else mask
        box = bounding_box(mask)
        means = [float(image[marked][box][mask[box]].mean(dtype=float)) if mask[box].size else None for image in images]
        names = channels if len({*channels}) == len(means) else [str(number) for number in range(len(means))]
        area = {"area_mm2": voxels * math.prod(scan.spacing_mm[:2])} if scan.picture and scan.sized else {}
        rows.append(
            {
                "label": one.name,
                "volume_ml": voxels * grid.voxel_volume / 1000 if scan.in_mm and not scan.picture else None,
                **area,
                "voxels": voxels,
                "parts": len(sizes),
                "mean_intensity": means[0],
                **{f"mean_intensity_{name}": mean for name, mean in zip(names, means, strict=True) if len(means) > 1},
            }
        )
    return rows
