"""What the description of a TIFF stack says of its pages, in ImageJ's, OME's and tifffile's words."""

import math
import re
from dataclasses import dataclass
from typing import Any

from PIL.ExifTags import Base as Tag

from tachyvox.formats.volume import MM_PER_UNIT, mm_per

UNNAMED_AXES = "its pages run along several axes, but it does not say which are slices; save it as ImageJ or OME-TIFF"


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
