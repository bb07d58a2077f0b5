"""The few facts that reconstruction needs from an ISMRMRD header, the XML in a fastMRI file."""

import math
from dataclasses import dataclass
from xml.etree import ElementTree

NAMESPACE = "http://www.ismrm.org/ISMRMRD"
_LIMITS = "encodingLimits/kspace_encoding_step_1"


@dataclass(frozen=True)
class Encoding:
    """Whatever a header leaves out is None."""

    image_shape: tuple[int, int] | None = None
    padding: tuple[int, int] | None = None
    pixel_size_mm: tuple[float, float] | None = None
    slice_thickness_mm: float | None = None


def parse_encoding(xml: bytes, columns: int) -> Encoding:
    """Raises ValueError for a damaged header. `columns` is the width of the stored k-space."""
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError as error:
        raise ValueError(f"its ismrmrd_header is not valid XML ({error})") from error

    def number(path: str) -> float:
        value = float(root.findtext("/".join(f"{{*}}{tag}" for tag in f"encoding/{path}".split("/"))) or 0)
        return value if 0 < value < math.inf else 0

    height, width, depth = (int(number(f"reconSpace/matrixSize/{axis}")) for axis in "xyz")
    height_mm, width_mm, depth_mm = (number(f"reconSpace/fieldOfView_mm/{axis}") for axis in "xyz")
    first = columns // 2 - int(number(f"{_LIMITS}/center"))
    end = first + int(number(f"{_LIMITS}/maximum")) + 1
    # Limits that were never filled in, or that describe k-space before someone resized it, would hide real lines.
    limits_apply = number("encodedSpace/matrixSize/y") == columns and first < columns // 2 < end
    return Encoding(
        image_shape=(height, width) if height and width else None,
        padding=(max(first, 0), min(end, columns)) if limits_apply else None,
        pixel_size_mm=(height_mm / height, width_mm / width) if all((height, width, height_mm, width_mm)) else None,
        slice_thickness_mm=depth_mm / max(depth, 1) or None,
    )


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
