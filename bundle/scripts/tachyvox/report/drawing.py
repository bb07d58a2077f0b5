"""Turns a panel into a JPEG, whose size is bounded however ragged its outlines are."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor
from scipy import ndimage

from tachyvox.report.pictures import Outline, Panel

LINES_ACROSS = 96  # a picture is as wide as so many outlines
DASH_LINES = 4  # a dash is as long as so many are wide
HEAT = ((0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164))  # ever lighter, so it prints in grey


class Drawn(NamedTuple):
    address: str  # a data URL
    width: int
    height: int


def drawn(panel: Panel) -> Drawn:
    width, height = (max(1, round(panel.side * min(1, ratio))) for ratio in (panel.aspect, 1 / panel.aspect))
    canvas = np.array(Image.fromarray(_colours(panel)).resize((width, height), Image.Resampling.BICUBIC))
    lines = [_line(outline, width, height, max(1, panel.side // LINES_ACROSS)) for outline in panel.outlines]
    if lines:  # a dark rim, so that they show on any ground
        canvas[ndimage.binary_dilation(np.any(lines, axis=0))] //= 3
    for outline, line in zip(panel.outlines, lines, strict=True):
        canvas[line] = ImageColor.getrgb(outline.pen.colour)
    file = io.BytesIO()
    Image.fromarray(canvas).save(file, "JPEG", quality=88, subsampling=0)
    return Drawn(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}", width, height)


def _colours(panel: Panel) -> np.ndarray:
    """(rows, columns, 3) bytes."""
    values = np.nan_to_num(panel.pixels.astype(np.float32))
    low, high = panel.window or np.percentile(values, [0.5, 99.5])
    if high <= low:  # nearly all is background
        low, high = values.min(), values.max()
    levels = ((values - low) / ((high - low) or 1)).clip(0, 1)
    if panel.heat:
        ramps = [np.interp(levels[0], np.linspace(0, 1, len(HEAT)), ramp) for ramp in zip(*HEAT, strict=True)]
        return np.stack(ramps, axis=-1).astype(np.uint8)
    return np.rint(255 * np.broadcast_to(levels, (3, *levels.shape[1:]))).astype(np.uint8).transpose(1, 2, 0)


def _line(outline: Outline, width: int, height: int, thickness: int) -> np.ndarray:
    """Just inside the mask. Dashes let a line show that lies under them."""
    mask = np.asarray(Image.fromarray(outline.mask).resize((width, height), Image.Resampling.NEAREST), bool)
    line = mask & ~ndimage.binary_erosion(mask, iterations=thickness)
    dash = DASH_LINES * thickness
    if not outline.pen.dashed or line.sum() < 2 * dash * thickness:  # a speck could fall wholly into a gap
        return line
    rows, columns = np.ogrid[:height, :width]
    return line & ((3 * rows + 4 * columns) // (2 * dash) % 3 > 0)
