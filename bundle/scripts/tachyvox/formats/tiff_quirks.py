"""Where Pillow's values differ from a TIFF page's. Any other kind of picture passes unchanged."""

from typing import Any

import numpy as np
from PIL.ExifTags import Base as Tag

WHITE_IS_ZERO = 0
UNSIGNED, SIGNED = 1, 2
NATIVE_LAYOUTS = {"F;32BF": "F;32NF", "I;16BS": "I;16NS", "I;32BS": "I;32NS"}


def mend_byte_order(page: Any) -> None:
    """Before decoding. libtiff swaps the bytes of a compressed page, and Pillow would swap some types again."""
    page.tile = [
        tile._replace(args=(NATIVE_LAYOUTS[tile.args[0]], *tile.args[1:]))
        if tile.codec_name == "libtiff" and tile.args[0] in NATIVE_LAYOUTS
        else tile
        for tile in page.tile
    ]


def mended(values: np.ndarray, page: Any, as_numbers: bool) -> np.ndarray:
    """Pillow has neither int8 nor uint32, and inverts a white-is-zero page only up to 8 bits.

    `as_numbers` keeps what ImageJ and tifffile store. Both mark masks as white-is-zero, for display alone.
    """
    if page.format != "TIFF" or len(page.getbands()) > 1:
        return values
    tags = page.tag_v2
    kind = (values.dtype, tags.get(Tag.SampleFormat, (UNSIGNED,))[0])
    if kind == (np.uint8, SIGNED) and values.max() > np.iinfo(np.int8).max:
        return values.view(np.int8)
    if kind == (np.int32, UNSIGNED) and values.min() < 0:
        return values.view(np.uint32)
    if tags.get(Tag.PhotometricInterpretation) != WHITE_IS_ZERO or values.dtype.kind != "u":
        return values
    makers = (str(tags.get(tag)) for tag in (Tag.ImageDescription, Tag.Software))
    is_for_display = as_numbers and any(maker.startswith(("ImageJ=", "tifffile")) for maker in makers)
    return ~values if is_for_display == (values.itemsize == 1) else values
