"""Lists and decodes the pages of a TIFF file.

tifffile reads the headers and most pixels. Pillow decodes what tifffile does not convert, or is slower at.
"""

import logging
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import TAGS
from PIL.ExifTags import Base as Tag

from tachyvox.formats.volume import MAX_VALUES, check_size, pillow_pixels

Image.MAX_IMAGE_PIXELS = MAX_VALUES  # Pillow's own limit is below the size of a stitched micrograph
logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # its notes on damaged files would come before our refusal

PAGES_CHECKED = 32
UNREADABLE = "it is truncated or damaged, or a TIFF of 64-bit or other unusual samples"
WHITE_IS_ZERO, GREY, RGB, PALETTE, YCBCR = 0, 1, 2, 3, 6  # photometric interpretations
UNCOMPRESSED, LZW, OLD_JPEG, JPEG, PACKBITS = 1, 5, 6, 7, 32773
PREMULTIPLIED = 1  # an extra sample that is alpha, by which the colours were multiplied
RARE_COMPRESSIONS = (2, 3, 4, OLD_JPEG, 32771, 32809)  # fax and ThunderScan too
GREY_TYPES = ("b1", "u2", "u4", "u8", "u12", "u16", "u32", "i8", "i16", "i32", "f32")  # kind and bits
TYPES = {WHITE_IS_ZERO: GREY_TYPES, GREY: GREY_TYPES, RGB: ("u8", "u16"), PALETTE: GREY_TYPES[:4], YCBCR: ("u8",)}
LIMITS = dict.fromkeys((256, 257, 259, 262, 277, 278, 317, 322, 323), 2**64) | {266: 2, 274: 8, 284: 2}  # by layout tag


def is_tiff(path: Path) -> bool:
    """Returns whether a file starts as a TIFF does, whatever its name."""
    with path.open("rb") as file:
        return file.read(2) in (b"II", b"MM")


@contextmanager
def open_tiff(path: Path) -> Iterator[Any]:
    """Yields the file as a `tifffile.TiffFile`, with only its first page's header read."""
    import tifffile

    with path.open("rb") as stream:
        try:
            file = tifffile.TiffFile(stream, is_lsm=False, is_ndpi=False, is_scanimage=False)  # else it loads all pages
            first = file.pages.first
        except Exception as error:  # its messages are about its internals
            raise ValueError(UNREADABLE) from error
        check_size((first.imagewidth, first.imagelength, first.samplesperpixel))
        if isinstance(text := first.tags.valueof(Tag.ImageDescription), bytes):  # tifffile ignores other encodings
            first.description = text.rstrip(b"\0").decode("latin-1")
        try:
            yield file
        except Image.UnidentifiedImageError:
            raise ValueError(UNREADABLE) from None
        except (RuntimeError, TypeError, struct.error, tifffile.TiffFileError) as error:  # from decoders, or our checks
            raise ValueError(f"it is truncated or damaged ({error})") from error


def all_pages(file: Any) -> Iterator[Any]:
    """Yields each page's header, and refuses a damaged one. tifffile would skip its tags, or end the list at it."""
    seen = set()
    for page in file.pages:
        if page.offset in seen or not _has_sound_tags(page):  # the chain may run in a loop
            raise RuntimeError(f"the header of page {page.index + 1} is cut off or invalid")
        seen.add(page.offset)
        yield page
    file.filehandle.seek(file.pages.next_page_offset)
    if any(file.filehandle.read(file.tiff.offsetsize)) or len(seen) < len(file.pages):
        raise RuntimeError(f"page {len(seen) + 1} is missing")


def is_stack(file: Any) -> bool:
    """Returns whether the file has a further page besides previews, which editors, cameras and slide scanners add."""
    if "\nimages=" in file.pages.first.description.replace("\nimages=1\n", ""):
        return True  # ImageJ gives a large stack a single page header
    return not all(page.is_reduced for page in islice(all_pages(file), 1, PAGES_CHECKED))


def palette(page: Any) -> np.ndarray | None:
    """Returns a page's palette as (colours, 3) bytes; None if it has none."""
    return (page.colormap.T >> 8).astype(np.uint8) if page.photometric == PALETTE else None


def band_count(page: Any) -> int:
    """Returns how many of a pixel's samples are colours or alpha."""
    return max(1, page.samplesperpixel - page.extrasamples.count(0))


def read_pages(path: Path, pages: list[Any], as_labels: bool) -> np.ndarray:
    """Decodes pages of one size and type as (pages, rows, columns, bands), upright. A palette gives its indices.

    With `as_labels`, a white-is-zero file of ImageJ or tifffile is not inverted: they mark masks so for display alone.
    """
    page = pages[0]
    if page.photometric in (WHITE_IS_ZERO, GREY, PALETTE) and (0 in page.extrasamples or page.shaped[0] > 1):
        raise ValueError("its grey pixels have further samples; save each as a channel, or in a file of its own")
    spans = sorted({(0, 8), (page.parent.filehandle.size, math.inf)}.union(*map(_spans, pages)))
    if any(start + size > after for (start, size), (after, _) in pairwise(spans)):
        raise RuntimeError("its pixels lie beyond its end, or overlap other parts")
    by_pillow = not all(map(_is_common, pages)) or _pillow_is_faster(page)
    first = next(decoded := _decoded_by_pillow(path, pages) if by_pillow else map(_decoded, pages))
    values = first[None] if len(pages) == 1 else np.empty((len(pages), *first.shape), first.dtype.newbyteorder("="))
    for index, pixels in enumerate(chain([first], decoded) if len(pages) > 1 else decoded):
        values[index] = pixels
    return _as_shown(values, page, as_labels, is_inverted=by_pillow and values.itemsize == 1)


def read_end_to_end(page: Any, count: int) -> np.ndarray:
    """Reads `count` uncompressed pages that share one header, as ImageJ writes them beyond 4 GB."""
    if not (page.is_contiguous and _is_common(page)):
        raise ValueError(f"it has 1 of its {count} pages")
    file = page.parent
    if page.dataoffsets[0] + count * page.nbytes > file.filehandle.size:
        raise EOFError
    file.filehandle.seek(page.dataoffsets[0])
    values = file.filehandle.read_array(file.byteorder + page.dtype.char, count * page.size)
    return _as_shown(values.reshape(count, *page.shaped[2:]), page, as_labels=True)


def _has_sound_tags(page: Any) -> bool:
    """Returns whether all tags were read, no unknown one stands among the baseline's, and the layout's are valid."""
    tags, stream, form = page.tags.values(), page.parent.filehandle, page.parent.tiff
    stream.seek(page.offset)
    is_whole = stream.read(form.tagnosize) == struct.pack(form.tagnoformat, len(tags))
    layout = {(tag.code, tag.value if isinstance(tag.value, int) else math.inf) for tag in tags if tag.code in LIMITS}
    is_valid = is_whole and len(dict(layout)) == len(layout) and all(value <= LIMITS[code] for code, value in layout)
    odd = (at for at in range(1, len(tags) - 1) if tags[at].code not in TAGS and tags[at].name.isdigit())
    return is_valid and not any(tags[at - 1].code < tags[at + 1].code <= Tag.SampleFormat for at in odd)


def _spans(page: Any) -> list[tuple[int, int]]:
    """Returns the start and size of a page's header and strips. Refuses strips that decoders would pad or cut."""
    starts, sizes, rows = page.dataoffsets, page.databytecounts, page.imagelength
    fits = page.is_contiguous or (len(starts) == len(sizes) == math.prod(page.chunked) and all(sizes))
    if page.compression in RARE_COMPRESSIONS:  # their sizes are often unstated
        sizes, fits = [1] * len(starts), bool(starts)
    elif page.is_contiguous:  # its size may be unstated or padded, but not that of wider or compressed rows
        excess, starts, sizes = (sum(sizes) or page.nbytes) - page.nbytes, starts[:1], [page.nbytes]
        is_padding = excess > 0 and (excess % rows or not excess % (page.nbytes // rows))
        fits = not excess or (is_padding and Tag.Compression in page.tags)
    parts = page.parent.filehandle.read_segments(starts, sizes) if page.compression == JPEG else ()
    if not (fits and all(part.rfind(b"\xff\xd9") > 0 for part, _ in parts)):  # JPEG's end marker
        raise RuntimeError(f"the pixels of page {page.index + 1} do not fit its header")
    return [(page.offset, len(page.tags) * page.parent.tiff.tagsize), *zip(starts, sizes, strict=True)]


def _is_common(page: Any) -> bool:
    """Returns whether a page is plain grey, palette or RGB, whose stored values need no conversion."""
    if page.dtype is None or f"{page.dtype.kind}{page.bitspersample}" not in TYPES.get(page.photometric, ()):
        return False
    if page.compression in RARE_COMPRESSIONS or page.imagedepth > 1:
        return False
    if page.photometric == YCBCR:
        return page.compression == JPEG and page.shaped[-1] == 3
    return band_count(page) in (3, 4) if page.photometric == RGB else page.samplesperpixel == 1


def _pillow_is_faster(page: Any) -> bool:
    """Returns whether a page is LZW, PackBits or turned, which Pillow does twice as fast, and of a type it reads."""
    stored = page.dtype.newbyteorder(page.parent.byteorder)
    is_exact = stored.itemsize == 1 or (band_count(page) == 1 and stored.str in ("<u2", ">u2", "<i2", "<i4", "<f4"))
    is_slow = page.compression in (LZW, PACKBITS) or page.tags.valueof(Tag.Orientation, 1) != 1
    return is_slow and is_exact and page.dtype != np.int8


def _decoded(page: Any) -> np.ndarray:
    if page.planarconfig == 2 and page.bitspersample == 16 and band_count(page) > 1:
        raise ValueError("its 16-bit colours are stored plane by plane; save it interleaved, or as PNG")
    check_size(page.chunks)
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # cases are already read side by side
    pixels = (planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2))[..., : band_count(page)]
    if page.bitspersample < 8:
        pixels = pixels * np.uint8(1 if page.photometric == PALETTE else 255 // (2**page.bitspersample - 1))
    elif page.extrasamples[:1] == (PREMULTIPLIED,) and pixels.shape[2] == 4:
        white, alpha = np.uint32(np.iinfo(pixels.dtype).max), pixels[..., 3:]
        if alpha.min() < white:
            pixels[..., :3] = np.minimum(pixels[..., :3] * white // alpha.clip(1), white) * (alpha > 0)
    orientation = page.tags.valueof(Tag.Orientation)
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _decoded_by_pillow(path: Path, pages: list[Any]) -> Iterator[np.ndarray]:
    with path.open("rb") as file, Image.open(file, formats=["TIFF"]) as image:
        for page in pages:
            image.seek(page.index)
            mode = {"1": "L", "CMYK": "RGB", "YCbCr": "RGB", "LAB": "RGB"}.get(image.mode)
            shown = image.convert(mode) if mode else image
            pixels = pillow_pixels(shown) if len(pages) == 1 else np.atleast_3d(np.asarray(shown))  # quicker when small
            yield pixels[..., :1] if image.mode == "La" else pixels


def _as_shown(values: np.ndarray, page: Any, as_labels: bool, is_inverted: bool = False) -> np.ndarray:
    """Inverts white-is-zero values, and gives integers the types that any other picture has, where they fit."""
    if values.dtype == np.int8 and values.min() >= 0:
        return values.view(np.uint8)
    if values.dtype == np.int16 or (values.dtype == np.uint32 and values.max() < 2**31):
        return values.astype(np.int32)
    is_stated = Tag.PhotometricInterpretation in page.tags
    if page.photometric != WHITE_IS_ZERO or values.dtype not in (np.uint8, np.uint16 if is_stated else np.uint8):
        return values
    first = page.parent.pages.first  # only it names the program that saved the file
    is_marked = any(maker.startswith(("ImageJ=", "tifffile")) for maker in (first.description, first.software))
    return ~values if (as_labels and is_marked and is_stated) == is_inverted else values
