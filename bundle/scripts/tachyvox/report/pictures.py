"""Small views of a scan, cut out while it is in memory and drawn as JPEGs only when a page is written."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor
from scipy import ndimage

from tachyvox.records import Count

SIDE = 384  # the most pixels that are kept along an axis
THUMBNAIL_SIDE = 192
LINES_ACROSS = 96  # a picture is as wide as so many outlines
DASH_LINES = 4  # a dash is as long as so many are wide
HEAT = ((0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164))  # ever lighter, so it prints in grey


@dataclass(frozen=True)
class Pen:
    """How an outline is drawn, and its name in the legend."""

    name: str
    colour: str
    dashed: bool = False
    order: int = 0  # in the legend


class Outline(NamedTuple):
    """A mask whose edge is drawn over a picture."""

    pen: Pen
    mask: np.ndarray


@dataclass(frozen=True)
class Panel:
    """One picture that is yet to be drawn, with its outlines."""

    pixels: np.ndarray  # (1 or 3, rows, columns), of any type
    aspect: float  # width over height, in the world
    title: str = ""
    edges: str = ""  # the directions at the left, right, top and bottom, a letter each
    outlines: Sequence[Outline] = ()  # their masks cover the same area, on any grid
    window: tuple[float, float] | None = None  # the values shown as black and white; else nearly all are spanned
    heat: bool = False  # in colours from black through red to white, as for an error
    side: int = SIDE  # of the drawn picture


@dataclass(frozen=True)
class Example:
    """A case in a gallery."""

    case: str
    caption: str
    panels: Sequence[Panel]


class Plane(NamedTuple):
    """An anatomical plane's name, and the directions at its edges."""

    title: str
    edges: str


PLANES = (Plane("sagittal", "APSI"), Plane("coronal", "RLSI"), Plane("axial", "RLAP"))


def scan_panels(image: np.ndarray, spacing_mm: Sequence[float], picture: bool, side: int = SIDE) -> list[Panel]:
    """Returns a picture's panel, or a volume's three planes. `image` is (channels, x, y, z), as a `Scan` holds it."""
    extent = [size * step for size, step in zip(image.shape[1:], spacing_mm, strict=False)]
    if picture:
        return [picture_panel(image[..., 0], extent[1] / extent[0], side=side)]
    return plane_panels(image[0], extent, side=side)


def picture_panel(
    image: np.ndarray, aspect: float | None = None, outlines: Sequence[Outline] = (), side: int = SIDE
) -> Panel:
    """Returns the panel of (channels, rows, columns), unturned. Three channels are colours; else the first is shown."""
    pixels = thinned(image if len(image) == 3 else image[:1], 2 * side)  # drawing averages them down
    small = [Outline(pen, thinned(mask, side)) for pen, mask in outlines]
    window = (0, 255) if pixels.dtype == np.uint8 and len(pixels) == 3 else None
    return Panel(pixels, aspect or image.shape[2] / image.shape[1], outlines=small, window=window, side=side)


def plane_panels(
    volume: np.ndarray,
    extent_mm: Sequence[float],
    through: Sequence[float] = (0.5, 0.5, 0.5),
    outlines: Callable[[int], Sequence[Outline]] = lambda axis: (),
    side: int = SIDE,
) -> list[Panel]:
    """Returns three planes of an (x, y, z) volume in RAS order, `through` a point given from 0 to 1 along each axis.

    `outlines(axis)` gives masks that were `cut` across that axis. A plane that is only a line is left out.
    """
    return [
        slice_panel(plane, axis, np.delete(extent_mm, axis).tolist(), outlines(axis), side)
        for axis in (2, 1, 0)
        if min((plane := cut(volume, axis, through)).shape) > 1
    ]


def slice_panel(
    plane: np.ndarray, axis: int, extent_mm: Sequence[float], outlines: Sequence[Outline] = (), side: int = SIDE
) -> Panel:
    """Turns a plane that was cut across `axis` of a RAS volume, and its outlines, the way radiologists read it.

    The patient's right, or the front of a sagittal plane, is on the left. `extent_mm` is along the plane's two axes.
    """

    def turned(array: np.ndarray) -> np.ndarray:
        return thinned(array.T[::-1, ::-1], side)

    masks = [Outline(pen, turned(mask)) for pen, mask in outlines]
    return Panel(turned(plane)[None], extent_mm[0] / extent_mm[1], *PLANES[axis], masks, side=side)


def cut(volume: np.ndarray, axis: int, through: Sequence[float]) -> np.ndarray:
    """Returns a view of the plane across one of the last three axes, `through` a point from 0 to 1 along each."""
    planes = np.moveaxis(volume, axis - 3, 0)
    return planes[min(int(through[axis] * len(planes)), len(planes) - 1)]


def thinned(array: np.ndarray, side: int) -> np.ndarray:
    """Returns a copy with at most `side` evenly spread samples along each of the last two axes. It reads only those."""
    if max(array.shape[-2:]) <= side:
        return array.copy()
    rows, columns = (((np.arange(min(n, side)) + 0.5) * n / min(n, side)).astype(int) for n in array.shape[-2:])
    return array[..., rows[:, None], columns]


@dataclass(frozen=True)
class Drawn:
    """A panel as a JPEG that a page can hold."""

    jpeg: str  # in base 64
    width: int
    height: int
    title: str
    edges: str
    side: Count

    @property
    def address(self) -> str:
        return f"data:image/jpeg;base64,{self.jpeg}"


@dataclass(frozen=True)
class Card:
    """An example once it is drawn. It holds only plain values, so it can be stored."""

    case: str
    caption: str
    pictures: tuple[Drawn, ...]
    pens: tuple[Pen, ...]

    @staticmethod
    def of(example: Example) -> "Card":
        """Draws the example."""
        pens = dict.fromkeys(outline.pen for panel in example.panels for outline in panel.outlines)
        return Card(example.case, example.caption, tuple(map(drawn, example.panels)), tuple(pens))


def drawn(panel: Panel) -> Drawn:
    """Draws a panel and its outlines as a JPEG, whose size is bounded however ragged they are."""
    width, height = (max(1, round(panel.side * min(1, ratio))) for ratio in (panel.aspect, 1 / panel.aspect))
    canvas = np.array(Image.fromarray(_colours(panel)).resize((width, height), Image.Resampling.BICUBIC))
    lines = [_line(outline, width, height, max(1, panel.side // LINES_ACROSS)) for outline in panel.outlines]
    if lines:  # a dark rim, so that they show on any ground
        canvas[ndimage.binary_dilation(np.any(lines, axis=0))] //= 3
    for outline, line in zip(panel.outlines, lines, strict=True):
        canvas[line] = ImageColor.getrgb(outline.pen.colour)
    file = io.BytesIO()
    Image.fromarray(canvas).save(file, "JPEG", quality=88, subsampling=0)
    return Drawn(base64.b64encode(file.getvalue()).decode(), width, height, panel.title, panel.edges, panel.side)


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
