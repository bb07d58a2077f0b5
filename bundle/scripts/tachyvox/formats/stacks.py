"""Reads and writes a TIFF of several pages as a volume of (columns, rows, slices), which is also ITK's order."""

import math
import re
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tachyvox.case import Source
from tachyvox.formats import tiff
from tachyvox.formats.refusal import reading
from tachyvox.formats.volume import LPS_TO_RAS, MM_PER_UNIT, Volume, check_size, mm_per, ordered
from tachyvox.system.atomic import atomic_path

EXTENSIONS = (".tif", ".tiff")
MAX_PAGES = 2**14
UNNAMED_AXES = "its pages run along several axes, but it does not say which are slices; save it as ImageJ or OME-TIFF"


class _Layout(NamedTuple):
    counts: dict[str, int]  # of channels C, slices Z and times T, fastest first; empty if the pages are slices
    steps: list[float]  # from column to column, row to row and slice to slice
    units_mm: list[float | None]  # without them, the steps give only the voxels' proportions

    @property
    def spacing_mm(self) -> tuple[float, ...]:
        """Returns the steps in millimetres."""
        return tuple(step * (unit or 1) for step, unit in zip(self.steps, self.units_mm, strict=True))


def claims(source: Source) -> bool:
    """Returns whether a file is a TIFF stack, and not a single picture."""
    with tiff.open_tiff(source.path) as file:
        return tiff.is_stack(file)


def read(source: Source) -> Volume:
    """Reads a stack, with time points as further channels. Time points alone are slices, as is usual in ImageJ."""
    with tiff.open_tiff(source.path) as file:
        layout = _layout(file)
        pages = _pages(file, source.path, math.prod(layout.counts.values()) if layout.counts else None)[..., :3]
    counts = layout.counts or {"C": 1, "Z": len(pages), "T": 1}
    by_axis = pages.reshape(*list(counts.values())[::-1], *pages.shape[1:])
    order = [list(counts)[::-1].index(axis) for axis in ("TCZ" if counts["Z"] > 1 else "ZCT")]
    voxels = by_axis.transpose(*order[:2], 5, 4, 3, order[2])
    affine = LPS_TO_RAS @ np.diag([*(source.voxel_size_mm or layout.spacing_mm), 1])
    sized = bool(source.voxel_size_mm or layout.units_mm[0])
    return Volume(voxels.reshape(-1, *voxels.shape[3:]), affine, placed=False, sized=sized, columns_first=True)


def write(path: Path, voxels: np.ndarray, like: Source) -> None:
    """Writes a compressed ImageJ stack with the voxel size of `like`."""
    import tifffile

    with reading(like.path), tiff.open_tiff(like.path) as file:
        layout = _layout(file)
    fields: dict[str, Any] = {}
    options: dict[str, Any] = {"photometric": "minisblack", "compression": "zlib", "metadata": None}
    if spacing_mm := like.voxel_size_mm or (layout.spacing_mm if layout.units_mm[0] else ()):
        unit = "micron" if min(spacing_mm) < 0.01 else "mm"  # tiny millimetres would overflow TIFF's fractions
        width, height, depth = (step / MM_PER_UNIT[unit] for step in spacing_mm)
        fields = {"unit": unit, "spacing": depth}
        options |= {"resolution": (1 / width, 1 / height), "resolutionunit": "none"}
    widest = np.dtype(np.float32 if voxels.dtype.kind == "f" else np.int32)
    pages = ordered(voxels, "F", voxels.dtype if voxels.dtype in (np.uint8, np.uint16) else widest).T
    description = tifffile.imagej_description(pages.shape, "ZYX", **fields)  # `imagej=True` would refuse int32
    with atomic_path(path) as partial, partial.open("wb") as stream:
        tifffile.imwrite(stream, pages, description=description, **options)


def _pages(file: Any, path: Path, stated: int | None) -> np.ndarray:
    """Returns (pages, rows, columns, bands). tifffile's `series` would pad missing pages, and open other files."""
    first, listed = file.pages.first, list(islice(tiff.all_pages(file), MAX_PAGES + 1))
    pages = [page for page in listed if not page.is_reduced]
    count = len(pages) if stated is None else stated
    if max(count, len(listed)) > MAX_PAGES:
        raise ValueError(f"it has more pages than the limit of {MAX_PAGES:,}")
    check_size((first.imagewidth, first.imagelength, count, tiff.band_count(first)))
    if tiff.band_count(first) > 1 and (first.photometric not in (tiff.RGB, tiff.YCBCR) or first.bitspersample != 8):
        raise ValueError("its pages are neither grey nor 8-bit RGB; save each colour as a channel")
    if len(pages) == 1 < count and first.compression == tiff.UNCOMPRESSED:
        return tiff.read_end_to_end(first, count)
    if len(pages) != count:
        raise ValueError(f"it is truncated, or continues in other files: it has {len(pages)} of its {count} pages")
    kind = attrgetter("imagelength", "imagewidth", "samplesperpixel", "dtype", "photometric")
    if odd := [page.index + 1 for page in pages if kind(page) != kind(first)]:
        raise ValueError(f"its page {odd[0]} differs from the first in size or type, so it is not a stack")
    return tiff.read_pages(path, pages, as_labels=True)


def _layout(file: Any) -> _Layout:
    """Returns what the description says of the pages, in ImageJ's, OME's or tifffile's words."""
    page = file.pages.first
    if page.description.startswith("ImageJ="):
        return _imagej_layout(file.imagej_metadata, page)
    if re.search(r"<(\w+:)?OME\s", page.description) and "OME>" not in page.description:
        raise ValueError("its OME description is truncated or damaged")
    if len(pixels := re.findall(r"<(?:\w+:)?Pixels\s([^<>]*)", page.description)) > 1:
        raise ValueError(f"it holds {len(pixels)} images; save each in a file of its own")
    if pixels:
        return _ome_layout(dict(re.findall(r'\b(\w+)="([^"]*)"', pixels[0])), page)
    shape = re.match(r'\{"shape": \[([\d, ]+)\]', page.description)
    if shape and sum(int(size) > 1 for size in shape[1].split(",")[: -len(page.shape)]) > 1:
        raise ValueError(UNNAMED_AXES)
    return _Layout({}, [1.0] * 3, [None] * 3)  # a resolution in dots per inch is for printing


def _imagej_layout(fields: dict[str, Any], page: Any) -> _Layout:
    counts = {axis: int(fields.get(name, 1)) for axis, name in (("C", "channels"), ("Z", "slices"), ("T", "frames"))}
    if math.prod(counts.values()) != int(fields.get("images", 0)):
        counts = {"C": 1, "Z": int(fields["images"]), "T": 1} if "images" in fields else {}
    resolutions = (page.tags.valueof(name, (1, 1)) for name in ("XResolution", "YResolution"))
    steps = [length / pixels if pixels else 1.0 for pixels, length in resolutions]
    units = [mm_per(str(fields.get(name) or fields.get("unit", ""))) for name in ("unit", "yunit", "zunit")]
    return _Layout(counts, [*steps, abs(float(fields.get("spacing", 1))) or 1], units)


def _ome_layout(fields: dict[str, str], page: Any) -> _Layout:
    counts = {axis: int(fields.get(f"Size{axis}", 1)) for axis in fields.get("DimensionOrder", "XYZCT")[2:]}
    counts["C"] = max(1, counts["C"] // tiff.band_count(page))  # OME counts a page's colours as channels
    names = ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ")
    units = [mm_per(fields.get(f"{name}Unit", "um")) if name in fields else None for name in names]
    return _Layout(counts, [float(fields.get(name, 1)) for name in names], units)
