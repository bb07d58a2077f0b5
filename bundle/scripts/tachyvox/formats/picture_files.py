"""Opens a picture's file without decoding it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageSequence, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from tachyvox.formats.volume import MAX_VALUES, check_size

Image.MAX_IMAGE_PIXELS = MAX_VALUES  # Pillow's own limit is below the size of a stitched micrograph
KINDS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000")  # some others start programs, such as EPS
PAGES_CHECKED = 32
REDUCED_PAGE = 1  # a bit of TIFF's NewSubfileType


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
