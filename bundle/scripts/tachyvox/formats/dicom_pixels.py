"""One DICOM file's values: decoded, coloured or inverted as a viewer shows them, and rescaled frame by frame."""

import tempfile
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np

from tachyvox.formats import itk_files
from tachyvox.formats.dicom_header import Header
from tachyvox.formats.refusal import reading

IMAGE_PIXEL_GROUP, FIRST_TABLE = 0x0028, 0x0104  # the attributes before this one say how pixels are stored
INTEGER_TYPES = (np.uint8, np.uint16, np.int16, np.uint32, np.int32)


def read_frames(header: Header) -> np.ndarray:
    """(channels, columns, rows, frames). Display windows are not applied: they would clip the values."""
    import pydicom

    with reading(header.path):
        content = pydicom.dcmread(header.path, force=True)
        columns, rows, samples = header.size
        stored = _decoded(content)
        if stored.size != len(header.positions_mm) * rows * columns * samples:
            raise ValueError("its pixels do not have the size that its header states")
        stored = stored.reshape(-1, rows, columns, samples)
        if content.get("PhotometricInterpretation") == "PALETTE COLOR":
            return _coloured(stored[..., 0], content).T
        if content.get("ModalityLUTSequence"):
            return _looked_up(stored, content).T
        if content.get("PhotometricInterpretation") == "MONOCHROME1":
            stored = sum(_stored_range(content)) - stored
        return _rescaled(stored, header.rescaling, content).T


def _decoded(content: Any) -> np.ndarray:
    """pydicom where it needs no further package, since ITK takes seconds to load and reads one file at a time."""
    from pydicom import uid

    if "TransferSyntaxUID" not in content.file_meta:  # a file from before the standard had a preamble
        content.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    syntax = content.file_meta.TransferSyntaxUID
    if syntax in uid.MPEGTransferSyntaxes:
        raise ValueError("it is a video; save its frames as pictures")
    if syntax.is_compressed and syntax not in (uid.RLELossless, uid.JPEGBaseline8Bit):
        return _decoded_by_itk(content)
    stored = content.pixel_array
    return stored.astype(stored.dtype.newbyteorder("="), copy=False)


def _decoded_by_itk(content: Any) -> np.ndarray:
    """ITK gets the pixels alone. Else it would invert only some, and rescale every frame by one slope."""
    from pydicom import Dataset, uid

    bare = Dataset({tag: copy(content[tag]) for tag in content.keys() if _describes_storage(tag)})  # noqa: SIM118
    bare.file_meta, bare["PixelData"] = content.file_meta, content["PixelData"]
    bare.SOPClassUID, bare.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1"
    if bare.get("SamplesPerPixel", 1) == 1:
        bare.PhotometricInterpretation = "MONOCHROME2"
    with tempfile.TemporaryDirectory() as folder:
        bare.save_as(Path(folder, "pixels.dcm"), enforce_file_format=True)
        return itk_files.read("GDCM", Path(folder, "pixels.dcm")).voxels.T


def _describes_storage(tag: Any) -> bool:
    return tag.group == IMAGE_PIXEL_GROUP and tag.element < FIRST_TABLE and not 0x0011 < tag.element < 0x0100


def _coloured(indices: np.ndarray, content: Any) -> np.ndarray:
    from pydicom.pixels import apply_color_lut

    colours = apply_color_lut(indices, content)[..., :3]
    return (colours >> 8 * (colours.itemsize - indices.itemsize)).astype(np.uint8) if indices.itemsize == 1 else colours


def _looked_up(stored: np.ndarray, content: Any) -> np.ndarray:
    """Applies the Modality LUT, which stands in the place of a slope and an intercept."""
    table = content.ModalityLUTSequence[0]
    _, first, bits = table.LUTDescriptor
    is_little_endian = content.file_meta.TransferSyntaxUID.is_little_endian
    words = table.LUTData
    entries = (
        np.frombuffer(words, "<u2" if is_little_endian else ">u2") if isinstance(words, bytes) else np.ravel(words)
    )
    values = entries.astype(np.uint16).take(stored.astype(np.int64) - first, mode="clip")
    return 2**bits - 1 - values if content.get("PhotometricInterpretation") == "MONOCHROME1" else values


def _stored_range(content: Any) -> tuple[int, int]:
    count = 2 ** int(content.get("BitsStored") or content.BitsAllocated)
    return (-count // 2, count // 2 - 1) if content.get("PixelRepresentation") else (0, count - 1)


def _rescaled(stored: np.ndarray, rescaling: np.ndarray, content: Any) -> np.ndarray:
    """Whole values get the narrowest type for all that could be stored, so that a series' slices have the same."""
    slopes, intercepts = rescaling.T[..., None, None, None]
    if stored.dtype.kind == "f" or (rescaling % 1).any():
        return (stored * slopes + intercepts).astype(np.float32)
    if (rescaling == (1, 0)).all():
        values = stored.astype(np.int16) if stored.dtype == np.int8 else stored
    else:
        ends = np.multiply.outer(_stored_range(content), slopes) + intercepts
        fitting = (
            kind for kind in INTEGER_TYPES if np.iinfo(kind).min <= ends.min() <= ends.max() <= np.iinfo(kind).max
        )
        values = (stored * slopes + intercepts).astype(next(fitting, np.float32))
    if values.dtype.kind != "f" and values.itemsize > 2 and values.min() >= -(2**15) and values.max() < 2**15:
        return values.astype(np.int16)
    return values
