"""A picture as a mask: one whole value for each pixel."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tachyvox.case import Source
from tachyvox.formats.picture_files import has_pages, open_picture
from tachyvox.formats.pictures import COLOUR, single_picture, upright, visible_pixels
from tachyvox.formats.volume import Volume, as_picture

logger = logging.getLogger(__name__)

MAX_MASK_COLOURS = 256
WEBP_START_BYTES = 2**16  # a colour profile may come before the pixels


def read(source: Source) -> Volume:
    with single_picture(source.path) as image:
        if image.mode in ("P", "PA") and image.format != "GIF":  # GIF's encoders renumber the palette, file by file
            labels = upright(image)[..., :1]
        elif _is_lossy(image, source.path):
            labels = _thresholded(visible_pixels(image, source.path))
            logger.info("%s: lossy compression blurs a mask's values, so it is thresholded to 0 and 255.", source.path)
        else:
            labels = _one_value_per_colour(visible_pixels(image, source.path, as_numbers=True))
        if image.mode in ("LA", "RGBA"):
            labels = _without_hidden(labels, np.asarray(image.getchannel("A")))
    return as_picture(labels, source.pixel_size_mm)


def colours(path: Path) -> list[int] | None:
    """Returns the colour of each index of a palette mask; nothing for a mask in colour, and None for a grey one."""
    with open_picture(path) as image:
        if image.mode in ("P", "PA") and image.format != "GIF" and not has_pages(image):
            return _colour_values(np.reshape(image.getpalette(), (-1, 3)))[:, 0].tolist()
        return [] if image.mode in ("P", "RGB", "RGBA") and not has_pages(image) else None


def _is_lossy(image: Any, path: Path) -> bool:
    if image.format == "WEBP":
        with path.open("rb") as file:
            return b"VP8L" not in file.read(WEBP_START_BYTES)
    return image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression"))


def _without_hidden(labels: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    """Editors leave any colour under the clear part of a layer."""
    if np.ptp(opacity) == 0:
        return labels
    shown = np.where(opacity[..., None] > 0, labels, 0)
    if np.ptp(labels) == 0 or not shown.any():
        raise ValueError("the mask is drawn in transparency alone; save it as a grey picture")
    return shown


def _thresholded(pixels: np.ndarray) -> np.ndarray:
    from scipy.ndimage import binary_erosion

    brightness = pixels.max(axis=2)
    # Compression leaves greys along edges only; a grey area is a class of its own.
    has_grey_area = binary_erosion((brightness > 48) & (brightness < 208), np.ones((7, 7))).any()
    if has_grey_area or 0 < brightness.max() < 128:
        raise ValueError("a JPEG or other lossy mask must be black and white, as other values blur; save it as PNG")
    return (brightness[..., None] >= 128) * np.uint8(255)


def _one_value_per_colour(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2] == 1 or (pixels == pixels[..., :1]).all():
        return pixels[..., :1]
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    if Image.fromarray(pixels).getcolors(MAX_MASK_COLOURS) is None:
        raise ValueError(f"it has over {MAX_MASK_COLOURS} colours, so it is not a mask, or its edges were smoothed")
    return _colour_values(pixels)


def _colour_values(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = np.split(pixels.astype(np.int32), 3, axis=-1)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)
