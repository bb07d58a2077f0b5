"""What reports show of a reconstruction."""

from collections.abc import Sequence

import numpy as np

from tachyvox.crop import centre_crop, square_crop
from tachyvox.formats.fastmri import KspaceHeader
from tachyvox.report.pictures import SIDE, THUMBNAIL_SIDE, Panel, thinned

ERROR_GAIN = 5


def comparison_panels(image: np.ndarray, target: np.ndarray, header: KspaceHeader) -> list[Panel]:
    """The square that is scored. All three share one scale, so a wrong brightness shows."""
    target = square_crop(target)
    image = centre_crop(image, (len(target), len(target)))
    white = float(np.percentile(target, 99.8)) or header.square_maximum or 1.0
    return [
        _panel(image, header, "reconstruction", white),
        _panel(target, header, "target", white),
        _panel(np.abs(image - target), header, f"error ×{ERROR_GAIN}", white / ERROR_GAIN, heat=True),
    ]


def volume_panels(volume: np.ndarray, header: KspaceHeader) -> list[Panel]:
    """Up to three slices, for a contact sheet."""
    slices: Sequence[int] = sorted({len(volume) * quarter // 4 for quarter in (1, 2, 3)})
    white = float(np.percentile(volume[slices], 99.8))
    return [_panel(volume[index], header, f"slice {index}", white, side=THUMBNAIL_SIDE) for index in slices]


def _panel(
    image: np.ndarray, header: KspaceHeader, title: str, white: float, heat: bool = False, side: int = SIDE
) -> Panel:
    height, width = np.multiply(image.shape, header.pixel_size_mm or 1)
    return Panel(thinned(image, side)[None], width / height, title, window=(0, white), heat=heat, side=side)
