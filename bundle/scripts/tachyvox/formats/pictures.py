"""PNG, JPEG, TIFF and the like, turned as a viewer shows them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps
from PIL.ExifTags import Base as Tag

from tachyvox.case import Source
from tachyvox.formats.picture_files import has_pages, open_picture
from tachyvox.formats.png import write_png
from tachyvox.formats.tiff_quirks import mend_byte_order, mended
from tachyvox.formats.volume import Volume, as_picture
from tachyvox.system.atomic import atomic_path

COLOUR = 0x1000000  # added to a mask's 0xRRGGBB. Greys keep their value, so white is 255 in every file and blue is not.
BAND_ROWS = 32
QUARTER_TURNS = (5, 6, 7, 8)  # of EXIF's orientations
OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if np.little_endian else "16L"}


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
