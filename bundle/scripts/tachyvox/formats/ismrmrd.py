"""The few facts that reconstruction needs from an ISMRMRD header, the XML in a fastMRI file."""

import math
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np

NAMESPACE = "http://www.ismrm.org/ISMRMRD"
ON_A_GRID = ("cartesian", "epi")
INTERPOLATED = 1.05
_LIMITS = "encodingLimits/kspace_encoding_step_1"


@dataclass(frozen=True)
class Encoding:
    """Whatever a header leaves out is None."""

    image_shape: tuple[int, int] | None = None
    padding: tuple[int, int] | None = None
    pixel_size_mm: tuple[float, float] | None = None
    slice_thickness_mm: float | None = None
    unstored: tuple[int, int] = (0, 0)  # the columns before and after the stored ones, as with partial Fourier
    coils: int = 0


def parse_encoding(xml: bytes, rows: int, columns: int) -> Encoding:
    """Raises ValueError for a damaged header. `rows` and `columns` are those of the stored k-space."""
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError as error:
        raise ValueError(f"its ismrmrd_header is not valid XML ({error})") from error

    def number(path: str) -> float:
        value = float(root.findtext("/".join(f"{{*}}{tag}" for tag in f"encoding/{path}".split("/"))) or 0)
        return value if 0 < value < math.inf else 0

    if (trajectory := (root.findtext("{*}encoding/{*}trajectory") or "cartesian").strip()) not in ON_A_GRID:
        raise ValueError(f"its trajectory is {trajectory[:20]}, and only Cartesian k-space can be reconstructed")
    height, width, depth = (int(number(f"reconSpace/matrixSize/{axis}")) for axis in "xyz")
    height_mm, width_mm, depth_mm = (number(f"reconSpace/fieldOfView_mm/{axis}") for axis in "xyz")
    encoded = tuple(int(number(f"encodedSpace/matrixSize/{axis}")) for axis in "xy")
    if encoded == (columns, rows) and rows != columns:
        raise ValueError(f"its header says {columns}×{rows}, so the last two axes of 'kspace' seem to be swapped")
    centre, last = (int(number(f"{_LIMITS}/{name}")) for name in ("center", "maximum"))
    first = encoded[1] // 2 - centre
    end = first + last + 1
    lacks_lines = centre > 0 and first >= 0 and columns == last + 1 < encoded[1] <= 4 * columns and end <= encoded[1]
    unstored = (first, encoded[1] - end) if lacks_lines else (0, 0)
    columns += sum(unstored)
    # Limits that were never filled in, or that describe k-space before someone resized it, would hide real lines.
    limits_apply = encoded[1] == columns and first < columns // 2 < end

    shape = (height, width) if height and width else None
    pixel_mm = (height_mm / height, width_mm / width) if all((height, width, height_mm, width_mm)) else None
    own_mm = tuple(number(f"encodedSpace/fieldOfView_mm/{axis}") / size for axis, size in (("x", rows), ("y", columns)))
    if pixel_mm and all(own_mm) and encoded == (rows, columns) and max(np.divide(own_mm, pixel_mm)) > INTERPOLATED:
        # The scanner would have interpolated. Our image has the pixels that were measured.
        pixel_mm = own_mm[0], own_mm[1]
        shape = shape if width > columns else (round(height_mm / own_mm[0]), round(width_mm / own_mm[1]))
    coils = int(root.findtext("{*}acquisitionSystemInformation/{*}receiverChannels") or 0)
    padding = (max(first, 0), min(end, columns)) if limits_apply else None
    return Encoding(shape, padding, pixel_mm, depth_mm / max(depth, 1) or None, unstored, coils)


def header_xml(shape: tuple[int, int], pixel_size_mm: tuple[float, float], slice_thickness_mm: float) -> bytes:
    """The header of a fully sampled Cartesian scan without oversampling."""
    height, width = shape
    space = (
        f"<matrixSize><x>{height}</x><y>{width}</y><z>1</z></matrixSize><fieldOfView_mm>"
        f"<x>{height * pixel_size_mm[0]}</x><y>{width * pixel_size_mm[1]}</y><z>{slice_thickness_mm}</z>"
        "</fieldOfView_mm>"
    )
    return (
        f'<?xml version="1.0" encoding="utf-8"?><ismrmrdHeader xmlns="{NAMESPACE}"><encoding>'
        f"<encodedSpace>{space}</encodedSpace><reconSpace>{space}</reconSpace>"
        "<encodingLimits><kspace_encoding_step_1>"
        f"<minimum>0</minimum><maximum>{width - 1}</maximum><center>{width // 2}</center>"
        "</kspace_encoding_step_1></encodingLimits><trajectory>cartesian</trajectory></encoding></ismrmrdHeader>"
    ).encode()
