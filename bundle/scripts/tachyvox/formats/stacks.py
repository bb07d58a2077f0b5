"""Reads and writes a TIFF of several pages as a volume of (columns, rows, slices), which is also ITK's order."""

import math
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence
from PIL.ExifTags import Base as Tag

from tachyvox.case import Source
from tachyvox.formats.pictures import has_pages, is_preview, open_picture
from tachyvox.formats.refusal import reading
from tachyvox.formats.tiff_quirks import mend_byte_order, mended
from tachyvox.formats.volume import LPS_TO_RAS, MM_PER_UNIT, Volume, check_size, mm_per
from tachyvox.system.atomic import atomic_path

EXTENSIONS = (".tif", ".tiff")
MAX_PAGES = 2**14
UNCOMPRESSED = 1
UNNAMED_AXES = "its pages run along several axes, but it does not say which are slices; save it as ImageJ or OME-TIFF"


def claims(source: Source) -> bool:
    with open_picture(source.path) as image:
        return image.format == "TIFF" and has_pages(image)


def read(source: Source) -> Volume:
    """Channels and time points become channels. Time points alone are slices, as ImageJ's users often mean them."""
    with open_picture(source.path) as image:
        layout = read_layout(image)
        pages = _pages(image, source.path, math.prod(layout.counts.values()) if layout.counts else None)
    counts = layout.counts or {"C": 1, "Z": len(pages), "T": 1}
    by_axis = pages.reshape(*list(counts.values())[::-1], *pages.shape[1:])
    order = [list(counts)[::-1].index(axis) for axis in ("TCZ" if counts["Z"] > 1 else "ZCT")]
    voxels = by_axis.transpose(*order[:2], 5, 4, 3, order[2])
    affine = LPS_TO_RAS @ np.diag([*(source.voxel_size_mm or layout.spacing_mm), 1])
    sized = bool(source.voxel_size_mm) or layout.has_unit
    return Volume(voxels.reshape(-1, *voxels.shape[3:]), affine, placed=False, sized=sized, columns_first=True)


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    with reading(like.path), open_picture(like.path) as image:
        layout = read_layout(image)
    tags = imagej_tags(voxels.shape[2], like.voxel_size_mm or (layout.spacing_mm if layout.has_unit else ()))
    first, *rest = (Image.fromarray(np.ascontiguousarray(page)) for page in voxels.T)
    with atomic_path(path) as partial:
        # Compressed, since ImageJ takes the pages of an uncompressed stack to lie end to end, and Pillow's do not.
        first.save(partial, "TIFF", save_all=True, append_images=rest, tiffinfo=tags, compression="tiff_adobe_deflate")


def _pages(image: Any, path: Path, stated: int | None) -> np.ndarray:
    """(pages, rows, columns, colours). A palette is only a way to show the values."""
    numbers = [n for n, page in enumerate(islice(ImageSequence.Iterator(image), MAX_PAGES + 1)) if not is_preview(page)]
    count = len(numbers) if stated is None else stated
    if max(count, image.tell() + 1) > MAX_PAGES:
        raise ValueError(f"it has more pages than the limit of {MAX_PAGES:,}")
    image.seek(0)
    check_size((*image.size, count, len(image.getbands())))
    size, mode = image.size, image.mode
    if len(image.getbands()) > 1 and (mode not in ("RGB", "RGBA") or 16 in image.tag_v2[Tag.BitsPerSample]):
        raise ValueError("its pages are neither grey nor 8-bit RGB; save each colour as a channel")
    if len(numbers) == 1 < count and image.tag_v2.get(Tag.Compression, UNCOMPRESSED) == UNCOMPRESSED:
        return _pages_end_to_end(image, path, count)
    if len(numbers) != count:
        raise ValueError(f"it is truncated, or continues in other files: it has {len(numbers)} of its {count} pages")
    pages = np.empty(0)
    for index, number in enumerate(numbers):
        image.seek(number)
        if (image.size, image.mode) != (size, mode):
            raise ValueError(f"its page {number + 1} differs from the first in size or type, so it is not a stack")
        values = _values(image)
        if not index:
            pages = np.empty((count, *values.shape), values.dtype.newbyteorder("="))
        pages[index] = values
    image.seek(0)  # only the first page names the program that saved it
    return mended(pages, image, as_numbers=True)


def _values(page: Any) -> np.ndarray:
    mend_byte_order(page)
    return np.atleast_3d(np.asarray(page.convert("L") if page.mode == "1" else page))[..., :3]


def _pages_end_to_end(image: Any, path: Path, count: int) -> np.ndarray:
    """Beyond 4 GB ImageJ writes only the first page's header."""
    first = _values(image)
    stored = first.dtype.newbyteorder(">" if image.tag_v2.prefix == b"MM" else "<")
    values = np.fromfile(path, stored, count * first.size, offset=image.tag_v2[Tag.StripOffsets][0])
    if values.size < count * first.size:
        raise EOFError
    if values[: first.size].tobytes() != mended(first, image, as_numbers=True).astype(stored).tobytes():
        raise ValueError(f"it has 1 of its {count} pages")
    return values.reshape(count, *first.shape).astype(stored.newbyteorder("="), copy=False)


@dataclass(frozen=True)
class StackLayout:
    counts: dict[str, int]  # of channels C, slices Z and times T, fastest first; empty if the pages are slices
    spacing_mm: tuple[float, ...]  # from column to column, row to row and slice to slice
    has_unit: bool = False  # without one, the spacing gives only the voxels' proportions


def read_layout(image: Any) -> StackLayout:
    description = str(image.tag_v2.get(Tag.ImageDescription, ""))
    if description.startswith("ImageJ="):
        return _imagej(dict(re.findall(r"^(\w+)=(.*)", description, re.MULTILINE)), image)
    if pixels := re.findall(r"<(?:\w+:)?Pixels\s([^<>]*)", description):
        if len(pixels) > 1:
            raise ValueError(f"it holds {len(pixels)} images; save each in a file of its own")
        # Pillow decodes the description as Latin-1, and OME's is UTF-8.
        return _ome(dict(re.findall(r'\b(\w+)="([^"]*)"', pixels[0].encode("latin-1").decode(errors="replace"))), image)
    if shape := re.match(r'\{"shape": \[([\d, ]+)\]', description):
        page_axes = shape[1].split(",")[: -2 if len(image.getbands()) == 1 else -3]
        if sum(int(size) > 1 for size in page_axes) > 1:
            raise ValueError(UNNAMED_AXES)
    return StackLayout({}, (1.0, 1.0, 1.0))  # a resolution in dots per inch is for printing


def imagej_tags(slices: int, spacing_mm: tuple[float, ...]) -> dict[int, Any]:
    """In micrometres where millimetres would overflow TIFF's fractions, or be awkward to read."""
    if not spacing_mm:
        return {Tag.ImageDescription: f"ImageJ=1.11a\nimages={slices}\nslices={slices}\n"}
    unit = "micron" if min(spacing_mm) < 0.01 else "mm"
    width, height, depth = (step / MM_PER_UNIT[unit] for step in spacing_mm)
    return {
        Tag.ImageDescription: f"ImageJ=1.11a\nimages={slices}\nslices={slices}\nunit={unit}\nspacing={depth!r}\n",
        Tag.XResolution: 1 / width,
        Tag.YResolution: 1 / height,
        Tag.ResolutionUnit: 1,
    }


def _imagej(fields: dict[str, str], image: Any) -> StackLayout:
    counts = {
        axis: int(fields.get(name, 1)) for axis, name in zip("CZT", ("channels", "slices", "frames"), strict=True)
    }
    if math.prod(counts.values()) != int(fields.get("images", 0)):
        counts = {"C": 1, "Z": int(fields["images"]), "T": 1} if "images" in fields else {}
    steps = [1 / float(image.tag_v2.get(tag) or 1) for tag in (Tag.XResolution, Tag.YResolution)]
    steps.append(abs(float(fields.get("spacing", 1))) or 1)
    units = [mm_per(fields.get(name) or fields.get("unit", "")) for name in ("unit", "yunit", "zunit")]
    return StackLayout(counts, _in_mm(steps, units), bool(units[0]))


def _ome(fields: dict[str, str], image: Any) -> StackLayout:
    counts = {axis: int(fields.get(f"Size{axis}", 1)) for axis in fields.get("DimensionOrder", "XYZCT")[2:]}
    counts["C"] = max(1, counts["C"] // len(image.getbands()))  # OME counts a page's colours as channels
    names = ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ")
    units = [mm_per(fields.get(f"{name}Unit", "um")) if name in fields else None for name in names]
    return StackLayout(counts, _in_mm([float(fields.get(name, 1)) for name in names], units), bool(units[0]))


def _in_mm(steps: list[float], units: list[float | None]) -> tuple[float, ...]:
    return tuple(step * (unit or 1) for step, unit in zip(steps, units, strict=True))
