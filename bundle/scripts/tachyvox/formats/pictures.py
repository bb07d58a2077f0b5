"""Reads PNG, JPEG, TIFF and the like as images or masks, turned as a viewer shows them, and writes PNG."""

import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from tachyvox.case import Source
from tachyvox.formats import tiff
from tachyvox.formats.volume import Volume, as_picture, check_size, pillow_pixels
from tachyvox.system.atomic import atomic_path

logger = logging.getLogger(__name__)

KINDS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "PPM", "JPEG2000")  # some others start programs, such as EPS
COLOUR = 0x1000000  # added to a mask's 0xRRGGBB. Greys keep their value, so white is 255 in every file and blue is not.
MAX_MASK_COLOURS = 256
WITH_ALPHA = (2, 4)  # counts of bands whose last is alpha
QUARTER_TURNS = (5, 6, 7, 8)  # of EXIF's orientations
WEBP_START_BYTES = 2**16  # a colour profile may come before the pixels
PNG_ROWS_AT_ONCE = 64
SEVERAL_PAGES = "it has several pages or frames; save a stack as TIFF, or each as a file of its own"


class _Decoded(NamedTuple):
    bands: np.ndarray  # (rows, columns, 1 to 4): grey, RGB or a mask's palette indices, and perhaps alpha
    is_lossy: bool = False
    full_shape: tuple[int, int, int] | None = None  # if decoded at a reduced scale

    @property
    def visible(self) -> np.ndarray:
        """Returns the bands without alpha."""
        return self.bands[..., : 3 if self.bands.shape[2] > 2 else 1]


def read(source: Source, long_side: int | None = None) -> Volume:
    """Reads a picture. With `long_side` a JPEG may come at a reduced scale, of at least that many pixels."""
    picture = _decode(source.path, as_labels=False, long_side=long_side)
    if source.keeps_alpha and picture.bands.shape[2] in WITH_ALPHA and picture.bands.itemsize > 1:
        raise ValueError("its alpha is a channel of 16 bits; save each channel as a file of its own")
    volume = as_picture(picture.bands if source.keeps_alpha else picture.visible, source.pixel_size_mm)
    return replace(volume, full_shape=picture.full_shape)


def read_mask(source: Source) -> Volume:
    """Reads a picture as labels, with one whole value for each pixel."""
    picture = _decode(source.path, as_labels=True)
    if picture.is_lossy:
        labels = _thresholded(picture.visible)
        logger.info("%s: lossy compression blurs a mask's values, so it is thresholded to 0 and 255.", source.path)
    else:
        labels = _one_value_per_colour(picture.visible)
    if picture.bands.shape[2] in WITH_ALPHA:
        opacity = picture.bands[..., -1]
        labels = _without_hidden(labels, opacity >> 8 if opacity.itemsize > 1 else opacity)
    return as_picture(labels, source.pixel_size_mm)


def colours(path: Path) -> list[int] | None:
    """Returns the colour of each index of a palette mask; nothing for a mask in colour, and None for a grey one."""
    if tiff.is_tiff(path):
        with tiff.open_tiff(path) as file:
            if tiff.is_stack(file):
                return None
            page = file.pages.first
            palette, is_colour = tiff.palette(page), page.photometric in (tiff.RGB, tiff.YCBCR) and len(page.shape) > 2
    else:
        with _open(path) as image:
            palette = np.reshape(image.getpalette(), (-1, 3)) if _is_indexed(image) else None
            is_colour = image.mode in ("P", "RGB", "RGBA")
    if palette is not None:
        return _colour_values(palette)[:, 0].tolist()
    return [] if is_colour else None


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    """Writes (rows, columns, 1) as PNG. Floats from 0 to 1 become greys, and 0x1RRGGBB becomes a colour."""
    (pixels,) = np.moveaxis(voxels, 2, 0)
    if pixels.dtype.kind == "f":
        pixels = np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
    elif pixels.dtype != np.uint8:
        pixels = in_png_type(pixels)
    with atomic_path(path) as partial:
        write_png(partial, pixels)


def write_png(path: Path, pixels: np.ndarray) -> None:
    """Writes grey or RGB of 8 or 16 bits. With unfiltered rows a mask is ten times quicker than by Pillow."""
    colour_type = 2 if pixels.ndim == 3 else 0
    header = struct.pack(">IIBB3x", pixels.shape[1], len(pixels), 8 * pixels.itemsize, colour_type)
    compressor, parts = isal_zlib.compressobj(1), []
    for start in range(0, len(pixels), PNG_ROWS_AT_ONCE):
        band = np.ascontiguousarray(pixels[start : start + PNG_ROWS_AT_ONCE], pixels.dtype.newbyteorder(">"))
        rows = np.pad(band.reshape(len(band), -1).view(np.uint8), ((0, 0), (1, 0)))  # each begins with its filter: 0
        parts.append(compressor.compress(rows.data))
    chunks = b"IHDR" + header, b"".join([b"IDAT", *parts, compressor.flush()]), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", isal_zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"".join([b"\x89PNG\r\n\x1a\n", *framed]))


def in_png_type(pixels: np.ndarray) -> np.ndarray:
    """Returns labels as 8 or 16 bits of grey, or as RGB if their values are colours."""
    if pixels.min() < 0 or 0xFFFF < pixels.max() < COLOUR or pixels.max() >= 2 * COLOUR:
        raise ValueError(f"A PNG cannot hold values from {pixels.min()} to {pixels.max()}.")
    if pixels.max() >= COLOUR:
        pixels = np.where(pixels < COLOUR, pixels * 0x010101, pixels)
        return np.stack([(pixels >> shift).astype(np.uint8) for shift in (16, 8, 0)], axis=-1)
    return pixels.astype(np.uint16 if pixels.max() > 0xFF else np.uint8)


def _decode(path: Path, as_labels: bool, long_side: int | None = None) -> _Decoded:
    if tiff.is_tiff(path):
        return _decode_tiff(path, as_labels)
    with _open(path) as image:
        if as_labels and _is_indexed(image):
            return _Decoded(_upright(image)[..., :1])
        if image.format == "PNG" and image.mode in ("RGB", "RGBA") and image.tile[0].args.endswith(";16B"):
            return _Decoded(_deep_colour(image, path))
        (width, height), full_shape = image.size, None
        if long_side:  # JPEG can skip most of its work at a half, a quarter or an eighth of its size
            image.draft(None, tuple(max(1, side * long_side // max(width, height)) for side in image.size))
        if image.size != (width, height):
            is_turned = image.getexif().get(Tag.Orientation) in QUARTER_TURNS
            full_shape = (width, height, 1) if is_turned else (height, width, 1)
        return _Decoded(_bands(image), is_lossy=as_labels and _is_lossy(image, path), full_shape=full_shape)


def _decode_tiff(path: Path, as_labels: bool) -> _Decoded:
    with tiff.open_tiff(path) as file:
        if tiff.is_stack(file):
            raise ValueError(SEVERAL_PAGES)
        page = file.pages.first
        palette, is_lossy = tiff.palette(page), page.compression in (tiff.OLD_JPEG, tiff.JPEG)
        (bands,) = tiff.read_pages(path, [page], as_labels and not is_lossy)
    if palette is not None:
        bands = bands[..., :1] if as_labels else palette.take(bands[..., 0], axis=0)
    is_turned = min(bands.strides) < 0  # torch takes no such view
    return _Decoded(bands.copy() if is_turned else bands, is_lossy=is_lossy and palette is None)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        try:
            image: Any = Image.open(file, formats=KINDS)
        except Image.UnidentifiedImageError:
            raise ValueError("it is truncated or damaged, or no picture") from None
        check_size((*image.size, len(image.getbands())))
        if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO is a camera's JPEG with a preview
            raise ValueError(SEVERAL_PAGES)
        yield image


def _is_indexed(image: Any) -> bool:
    return image.mode in ("P", "PA") and image.format != "GIF"  # GIF's encoders renumber the palette, file by file


def _bands(image: Any) -> np.ndarray:
    if image.mode in ("P", "PA"):
        return _upright(image.convert("RGBA"))[..., :3]
    if image.mode == "1" or (len(image.getbands()) > 2 and image.mode not in ("RGB", "RGBA")):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return _upright(image)


def _upright(image: Any) -> np.ndarray:
    """Returns (rows, columns, bands), turned as EXIF says."""
    ImageOps.exif_transpose(image, in_place=True)
    return pillow_pixels(image)


def _deep_colour(image: Any, path: Path) -> np.ndarray:
    """Decodes a PNG of 16-bit colour. Pillow keeps only the high bytes; the other byte order gives the low ones."""
    bands = image.tile[0].args.removesuffix(";16B")
    with _open(path) as again:
        again.tile = [tile._replace(args="RGBA" if bands == "LA" else f"{bands};16L") for tile in again.tile]
        other = _upright(again)
    if bands == "LA":  # its four bytes, unpacked as they are
        return other.view(">u2").astype(np.uint16)
    return _upright(image).astype(np.uint16) << 8 | other


def _is_lossy(image: Any, path: Path) -> bool:
    if image.format == "WEBP":
        with path.open("rb") as file:
            return b"VP8L" not in file.read(WEBP_START_BYTES)
    return image.format in ("JPEG", "MPO")


def _without_hidden(labels: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    """Sets transparent pixels to 0, since editors leave any colour under them."""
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
