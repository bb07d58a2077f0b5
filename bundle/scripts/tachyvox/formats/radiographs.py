"""A DICOM picture with no place in the patient: a radiograph, a photograph or a screenshot. Results are PNG."""

import numpy as np

from tachyvox.case import Source
from tachyvox.formats.dicom_header import read_header
from tachyvox.formats.dicom_pixels import read_frames
from tachyvox.formats.volume import Volume, as_picture


def claims(source: Source) -> bool:
    header = read_header(source.series[0] if source.series else source.path) if len(source.series) < 2 else None
    return header is not None and header.is_picture


def read(source: Source) -> Volume:
    """Like any picture it is measured in pixels: the detector's spacing is not the patient's, and is often absent."""
    header = read_header(source.series[0] if source.series else source.path)
    if header is None:
        raise ValueError("it is DICOM, but not an image")
    return as_picture(np.ascontiguousarray(read_frames(header)[..., 0].T), source.pixel_size_mm)
