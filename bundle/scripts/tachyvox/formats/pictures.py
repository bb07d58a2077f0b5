"""Reads PNG, JPEG, TIFF and the like as images or masks, turned as a viewer shows them, and writes PNG."""

import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from tachyvox.case import Source
from tachyvox.formats.tiff_quirks import mend_byte_order, mended
from tachyvox.formats.volume import MAX_VALUES, Volume, as_picture, check_size
from tachyvox.system.atomic import atomic_path

logger = logging.getLogger(__name__)

COLOUR = 0x1000000  # added to a mask's 0xRRGGBB. Greys keep their value, so white is 255 in every file and blue is not.
BAND_ROWS = 32
QUARTER_TURNS = (5, 6, 7, 8)  # of EXIF's orientations
OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if np.little_endian else "16L"}
MAX_MASK_COLOURS = 256
WEBP_START_BYTES = 2**16  # a colour profile may come before the pixels
Image.MAX_IMAGE_PIXELS = MAX_VALUES  # Pillow's own limit is below the size of a stitched micrograph
KINDS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000")  # some others start programs, such as EPS
PAGES_CHECKED = 32
REDUCED_PAGE = 1  # a bit of TIFF's NewSubfileType
SIGNATURE = b"\x89PNG\r\n\x1a\n"
GREY, RGB = 0, 2
ROWS_AT_ONCE = 64


def read(source: Source, long_side: int | None = None) -> Volume:
    with single_picture(source.path) as image:
        width, height = image.size
        if source.keeps_alpha and image.mode in ("LA", "RGBA"):
            if _has_16_bits(image):
                raise ValueError("its alpha is a channel of 16 bits; save each channel as a file of its own")
            return as_picture(upright(image), source.pixel_size_mm)
        if long_side:  # JPEG can skip most of its work at a half, a quarter or an eighth of its size
            image.draft(None, tuple(max(1, side * long_side // max(width, height)) for side in image.size))
        if image.size == (width, height):
            return as_picture(visible_pixels(image, source.path), source.pixel_size_mm)
        is_turned = image.getexif().get(Tag.Orientation) in QUARTER_TURNS
        full_shape = (width, height, 1) if is_turned else (height, width, 1)
        return replace(as_picture(visible_pixels(image, source.path), source.pixel_size_mm), full_shape=full_shape)


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    (pixels,) = np.moveaxis(voxels, 2, 0)
    if pixels.dtype.kind == "f":
        pixels = np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
    elif pixels.dtype != np.uint8:
        pixels = _narrowed(pixels)
    with atomic_path(path) as partial:
        write_png(partial, pixels)


def _narrowed(pixels: np.ndarray) -> np.ndarray:
    if pixels.min() < 0 or 0xFFFF < pixels.max() < COLOUR or pixels.max() >= 2 * COLOUR:
        raise ValueError(f"A PNG cannot hold values from {pixels.min()} to {pixels.max()}.")
    if pixels.max() >= COLOUR:
        pixels = np.where(pixels < COLOUR, pixels * 0x010101, pixels)
        return np.stack([(pixels >> shift).astype(np.uint8) for shift in (16, 8, 0)], axis=-1)
    return pixels.astype(np.uint16 if pixels.max() > 0xFF else np.uint8)


@contextmanager
def single_picture(path: Path) -> Iterator[Any]:
    with open_picture(path) as image:
        if has_pages(image):
            raise ValueError("it has several pages or frames; save a stack as TIFF, or each as a file of its own")
        mend_byte_order(image)
        yield image


def upright(image: Any) -> np.ndarray:
    """(rows, columns, bands)."""
    ImageOps.exif_transpose(image, in_place=True)
    # In bands: for a whole picture Pillow builds two more copies, which takes three times as long.
    pixels = np.empty_like(
        np.asarray(image.crop((0, 0, 1, 1))), shape=(image.height, image.width, len(image.getbands()))
    )
    for top in range(0, image.height, BAND_ROWS):
        band = image.crop((0, top, image.width, min(top + BAND_ROWS, image.height)))
        pixels[top : top + BAND_ROWS] = np.atleast_3d(np.asarray(band))
    return pixels


def visible_pixels(image: Any, path: Path, as_numbers: bool = False) -> np.ndarray:
    """(rows, columns, 1 or 3), without alpha."""
    if image.mode in ("RGB", "RGBA") and _has_16_bits(image):
        return _deep_colour(image, path)
    pixels = upright(_as_grey_or_rgb(image))
    pixels = pixels[..., : 3 if pixels.shape[2] > 2 else 1].astype(pixels.dtype.newbyteorder("="), copy=False)
    return mended(pixels, image, as_numbers)


def _as_grey_or_rgb(image: Any) -> Any:
    if image.mode == "1":
        return image.convert("L")
    if image.mode in ("P", "PA"):
        return image.convert("RGBA")
    return image.convert("RGB") if len(image.getbands()) > 2 and image.mode not in ("RGB", "RGBA") else image


def _has_16_bits(image: Any) -> bool:
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(Tag.BitsPerSample, ())
    return image.format == "PNG" and image.tile[0].args.endswith(";16B")


def _deep_colour(image: Any, path: Path) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour. Decoding again in the other byte order gives the low one."""
    if image.format == "TIFF" and image.tag_v2.get(Tag.PlanarConfiguration) == 2:
        raise ValueError("its 16-bit colours are stored plane by plane; save it interleaved, or as PNG")
    layout = image.tile[0].args if image.format == "PNG" else image.tile[0].args[0]
    bands, order = layout.split(";")
    if bands == "LA":  # its four bytes, unpacked as they are
        return _decoded_as(path, "RGBA").view(">u2")[..., :1].astype(np.uint16)
    high, low = upright(image), _decoded_as(path, f"{bands};{OTHER_BYTE[order]}")
    return (high.astype(np.uint16) << 8 | low)[..., :3]


def _decoded_as(path: Path, layout: str) -> np.ndarray:
    with single_picture(path) as image:
        image.tile = [
            tile._replace(args=layout if image.format == "PNG" else (layout, *tile.args[1:])) for tile in image.tile
        ]
        return upright(image)


def read_mask(source: Source) -> Volume:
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


@contextmanager
def open_picture(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        try:
            image: Any = Image.open(file, formats=KINDS)
        except UnidentifiedImageError:
            file.seek(0)
            kind = "a TIFF of 64-bit or other unusual samples" if file.read(2) in (b"II", b"MM") else "no picture"
            raise ValueError(f"it is truncated or damaged, or {kind}") from None
        check_size((*image.size, len(image.getbands())))
        yield image


def has_pages(image: Any) -> bool:
    """Whether a page follows the first that is more than a preview, which editors, cameras and slide scanners add."""
    if image.format != "TIFF":
        return image.format != "MPO" and getattr(image, "is_animated", False)
    if "\nimages=" in str(image.tag_v2.get(Tag.ImageDescription)).replace("\nimages=1\n", ""):
        return True  # ImageJ gives a large stack a single page header
    if not image.is_animated:
        return False
    previews = [is_preview(page) for page in islice(ImageSequence.Iterator(image), PAGES_CHECKED)]
    image.seek(0)
    return not all(previews[1:])


def is_preview(page: Any) -> bool:
    return bool(page.tag_v2.get(Tag.NewSubfileType, 0) & REDUCED_PAGE)


def write_png(path: Path, pixels: np.ndarray) -> None:
    """(rows, columns) or (rows, columns, 3), of 8 or 16 unsigned bits."""
    header = struct.pack(
        ">IIBB3x", pixels.shape[1], len(pixels), 8 * pixels.itemsize, RGB if pixels.ndim == 3 else GREY
    )
    compressor, parts = isal_zlib.compressobj(1), []
    for start in range(0, len(pixels), ROWS_AT_ONCE):
        band = np.ascontiguousarray(pixels[start : start + ROWS_AT_ONCE], pixels.dtype.newbyteorder(">"))
        rows = np.pad(band.reshape(len(band), -1).view(np.uint8), ((0, 0), (1, 0)))  # each begins with its filter: 0
        parts.append(compressor.compress(rows.data))
    data = b"".join([*parts, compressor.flush()])
    path.write_bytes(SIGNATURE + _chunk(b"IHDR", header) + _chunk(b"IDAT", data) + _chunk(b"IEND", b""))


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", isal_zlib.crc32(kind + data))
