"""PNG, TIFF, JPEG and BMP, turned as a viewer shows them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from tachyvox.atomic import atomic_path
from tachyvox.case import Source
from tachyvox.formats.png import write_png
from tachyvox.formats.volume import MAX_VALUES, Volume, check_size

logger = logging.getLogger(__name__)

Image.MAX_IMAGE_PIXELS = MAX_VALUES  # Pillow's own limit is below the size of a stitched micrograph
COLOUR = 0x1000000  # added to a mask's 0xRRGGBB. Greys keep their value, so white is 255 in every file and blue is not.
MAX_MASK_COLOURS = 256
BAND_ROWS = 32
PAGES_CHECKED = 32
REDUCED_PAGE = 1  # a bit of TIFF's NewSubfileType
QUARTER_TURNS = (5, 6, 7, 8)  # of EXIF's orientations
OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if np.little_endian else "16L"}


def read(source: Source, long_side: int | None = None) -> Volume:
    with _opened(source.path) as image:
        width, height = image.size
        if long_side:  # JPEG can skip most of its work at a half, a quarter or an eighth of its size
            image.draft(None, tuple(max(1, side * long_side // max(width, height)) for side in image.size))
        if image.size == (width, height):
            return _as_volume(_pixels(image, source.path), source)
        is_turned = image.getexif().get(Tag.Orientation) in QUARTER_TURNS
        full_shape = (width, height, 1) if is_turned else (height, width, 1)
        return replace(_as_volume(_pixels(image, source.path), source), full_shape=full_shape)


def read_labels(source: Source) -> Volume:
    with _opened(source.path) as image:
        if image.mode in ("P", "PA"):
            labels = _upright(image)[..., :1]
        elif image.format in ("JPEG", "MPO"):
            labels = _thresholded(_pixels(image, source.path))
            logger.info("%s: JPEG blurs a mask's values, so it is thresholded to 0 and 255.", source.path)
        else:
            labels = _one_value_per_colour(_pixels(image, source.path))
        if image.mode in ("LA", "RGBA") and np.ptp(labels) == 0 and np.ptp(np.asarray(image)[..., -1]) > 0:
            raise ValueError("the mask is drawn in transparency alone; save it as a grey picture")
    return _as_volume(labels, source)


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
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        try:
            image: Any = Image.open(file)
        except UnidentifiedImageError:
            raise ValueError("it is damaged, or not a kind of picture that can be read") from None
        check_size((*image.size, len(image.getbands())))
        if _is_stack(image):
            raise ValueError("it has several pages; save a stack as NIfTI or NRRD, or as a file per page")
        yield image


def _is_stack(image: Any) -> bool:
    """Whether a page follows the first that is more than a preview, which editors, cameras and slide scanners add."""
    if image.format != "TIFF":
        return image.format != "MPO" and getattr(image, "is_animated", False)
    if "\nimages=" in str(image.tag_v2.get(Tag.ImageDescription)).replace("\nimages=1\n", ""):
        return True  # ImageJ gives a large stack a single page header
    if not image.is_animated:
        return False
    pages = [page.getexif().get(Tag.NewSubfileType, 0) for page in islice(ImageSequence.Iterator(image), PAGES_CHECKED)]
    image.seek(0)
    return not all(kind & REDUCED_PAGE for kind in pages[1:])


def _upright(image: Any) -> np.ndarray:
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


def _pixels(image: Any, path: Path) -> np.ndarray:
    """(rows, columns, 1 or 3), without alpha."""
    if image.mode in ("RGB", "RGBA") and _has_16_bits(image):
        return _deep_colour(image, path)
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode in ("P", "PA"):
        image = image.convert("RGBA")
    elif len(image.getbands()) > 2 and image.mode not in ("RGB", "RGBA"):
        image = image.convert("RGB")
    pixels = _upright(image)
    return pixels[..., : 3 if pixels.shape[2] > 2 else 1].astype(pixels.dtype.newbyteorder("="), copy=False)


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
    high, low = _upright(image), _decoded_as(path, f"{bands};{OTHER_BYTE[order]}")
    return (high.astype(np.uint16) << 8 | low)[..., :3]


def _decoded_as(path: Path, layout: str) -> np.ndarray:
    with _opened(path) as image:
        image.tile = [
            tile._replace(args=layout if image.format == "PNG" else (layout, *tile.args[1:])) for tile in image.tile
        ]
        return _upright(image)


def _thresholded(pixels: np.ndarray) -> np.ndarray:
    from scipy.ndimage import binary_erosion

    brightness = pixels.max(axis=2)
    # Compression leaves greys along edges only; a grey area is a class of its own.
    has_grey_area = binary_erosion((brightness > 48) & (brightness < 208), np.ones((7, 7))).any()
    if has_grey_area or 0 < brightness.max() < 128:
        raise ValueError("a JPEG mask must be black and white, as JPEG blurs other values; save it as PNG")
    return (brightness[..., None] >= 128) * np.uint8(255)


def _one_value_per_colour(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2] == 1 or (pixels == pixels[..., :1]).all():
        return pixels[..., :1]
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    if Image.fromarray(pixels).getcolors(MAX_MASK_COLOURS) is None:
        raise ValueError(f"it has over {MAX_MASK_COLOURS} colours, so it is not a mask, or its edges were smoothed")
    red, green, blue = np.split(pixels.astype(np.int32), 3, axis=2)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def _as_volume(pixels: np.ndarray, source: Source) -> Volume:
    width_mm, height_mm = source.pixel_size_mm or (1.0, 1.0)
    return Volume(np.moveaxis(pixels, 2, 0)[..., None], np.diag([height_mm, width_mm, 1.0, 1.0]), picture=True)
