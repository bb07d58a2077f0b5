"""Reads the header and the pixels of one DICOM file.

pydicom does most of it: ITK is slow to load, and hides each frame's own position.
"""

import re
import tempfile
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tachyvox.formats import itk_files
from tachyvox.formats.refusal import check_present, reading
from tachyvox.formats.volume import check_size

LONGEST_VALUE_READ = 1024  # bytes; pixels are left on disk
MAX_FRAMES = 100_000
UNDEFINED_LENGTH = 0xFFFFFFFF  # of compressed pixels, whose end pydicom has to find
PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
EXAMINATION = ("PatientID", "StudyInstanceUID", "Modality", "SeriesNumber", "EchoNumbers")
LOCALIZERS = re.compile(r"locali[sz]er|scout|topogram|surview", re.IGNORECASE)  # in a series' description
PROJECTIONS = re.compile("Radiography Image|X-Ray Image|Photograph|^VL ")  # in the names of SOP classes
IMAGE_PIXEL_GROUP, FIRST_TABLE = 0x0028, 0x0104  # the attributes before this one say how pixels are stored
INTEGER_TYPES = (np.uint8, np.uint16, np.int16, np.uint32, np.int32)


@dataclass(frozen=True)
class Header:
    """What a DICOM file says of its series, its geometry and its values."""

    path: Path
    series: tuple[str, ...]  # equal for the slices of one volume
    series_number: str
    stands_alone: bool  # a multi-frame file, a scout or a picture: a case by itself
    is_localizer: bool
    is_capture: bool  # a secondary capture, as screenshots and dose reports are
    is_dose: bool  # a radiotherapy plan's dose grid
    is_sized: bool
    is_activity: bool  # PET in Bq/ml
    examination: tuple[str, ...]  # equal for the slices of one volume, even if each was given a series of its own
    patient_id: str
    is_picture: bool  # one frame that is no slice through the patient
    obstacle: str  # why its pixels would be misread, and what to do; empty if nothing is in the way
    size: tuple[int, int, int]  # columns, rows, samples per pixel
    steps_mm: np.ndarray  # (frames, 2, 3): to the next column and the next row, in LPS
    positions_mm: np.ndarray  # (frames, 3)
    thickness_mm: float
    rescaling: np.ndarray  # (frames or 1, 2): slope and intercept

    @property
    def normal(self) -> np.ndarray:
        """Returns the unit vector at right angles to the first frame, in LPS."""
        return _normal(self.steps_mm[0])


def read_header(path: Path) -> Header | None:
    """Reads a file's header. Returns None for DICOM that is no image, such as a report or a treatment plan."""
    import pydicom

    check_present(path)
    with reading(path):
        content = pydicom.dcmread(path, defer_size=LONGEST_VALUE_READ, force=True)
        if element := next((name for name in PIXEL_ELEMENTS if name in content), None):
            _check_whole(content, element, path)
            return _describe(content, path)
        kind = content.file_meta.get("MediaStorageSOPClassUID") or content.get("SOPClassUID")
        if not kind or "Image" in kind.name or not (content.get("SeriesInstanceUID") or "Directory" in kind.name):
            raise ValueError("it holds no DICOM pixels, so it is truncated or not DICOM")
        return None


def _check_whole(content: Any, element: str, path: Path) -> None:
    pixels = content.get_item(element, keep_deferred=True)
    syntax = content.file_meta.get("TransferSyntaxUID")
    deflated = syntax and "Deflated" in syntax.name
    if not deflated and pixels.length != UNDEFINED_LENGTH and pixels.value_tell + pixels.length > path.stat().st_size:
        raise EOFError


def _describe(content: Any, path: Path) -> Header:
    frame_count = int(content.get("NumberOfFrames") or 1)
    if frame_count > MAX_FRAMES:
        raise ValueError(f"its header claims {frame_count} frames, and the limit is {MAX_FRAMES:,}")
    size = int(content.get("Columns") or 0), int(content.get("Rows") or 0), int(content.get("SamplesPerPixel") or 1)
    check_size((*size, frame_count))
    frames = (content.get("PerFrameFunctionalGroupsSequence") or [{}])[:frame_count]
    steps = np.array([frame_steps_mm(content, frame) for frame in frames])
    positions = [of_frame(content, frame, "PlanePositionSequence", "ImagePositionPatient") for frame in frames]
    positions_mm = np.array([position or (0, 0, 0) for position in positions], float)
    thickness_mm = _thickness_mm(content, frames[0])
    if len(frames) < frame_count or not positions[0]:  # the frames have no positions of their own
        offsets = content.get("GridFrameOffsetVector") if frame_count > 1 else None
        depths = np.array(offsets, float) - offsets[0] if offsets else np.arange(frame_count) * thickness_mm
        positions_mm = positions_mm[0] + np.outer(depths, _normal(steps[0]))
    kind = getattr(content.get("SOPClassUID"), "name", "")
    is_projection = PROJECTIONS.search(kind)
    is_localizer = "LOCALIZER" in str(content.get("ImageType"))
    is_localizer |= bool(LOCALIZERS.search(str(content.get("SeriesDescription") or "")))
    is_picture = frame_count == 1 and bool(is_projection or not positions[0])
    return Header(
        path=path,
        series=(str(content.get("SeriesInstanceUID", "")), str(content.get("EchoNumbers", ""))),
        series_number=str(content.get("SeriesNumber") or 0),
        stands_alone=frame_count > 1 or is_picture or "LOCALIZER" in str(content.get("ImageType")),
        is_localizer=is_localizer,
        is_capture="Secondary Capture" in kind,
        is_dose=content.get("Modality") == "RTDOSE",
        is_sized=bool(_pixel_spacing(content, frames[0])),
        is_activity=content.get("Units") == "BQML",
        examination=tuple(str(content.get(name, "")) for name in EXAMINATION),
        patient_id=str(content.get("PatientID") or "").strip(),
        is_picture=is_picture,
        obstacle=_obstacle(content),
        size=size,
        steps_mm=steps,
        positions_mm=positions_mm,
        thickness_mm=thickness_mm,
        rescaling=np.array([_rescale(content, frame) for frame in frames]),
    )


def _obstacle(content: Any) -> str:
    if "MOSAIC" in str(content.get("ImageType")):
        return "it is a mosaic, with many slices in each picture; convert it with dcm2niix"
    if "SegmentSequence" in content:
        return "it is a DICOM segmentation, and no scan"
    return ""


def of_frame(content: Any, frame: Any, group: str, name: str) -> Any:
    """Returns an attribute of the frame, else of all frames, else of the file; None if none has it."""
    shared = content.get("SharedFunctionalGroupsSequence") or [{}]
    holders = (*(frame.get(group) or ()), *(shared[0].get(group) or ()), content)
    holders += tuple(content.get("DetectorInformationSequence") or ())  # where nuclear medicine keeps its geometry
    return next((holder.get(name) for holder in holders if holder.get(name) is not None), None)


def frame_steps_mm(content: Any, frame: Any) -> np.ndarray:
    """Returns the steps to a frame's next column and to its next row, in LPS."""
    directions = of_frame(content, frame, "PlaneOrientationSequence", "ImageOrientationPatient") or (1, 0, 0, 0, 1, 0)
    spacing = _pixel_spacing(content, frame)
    between_rows, between_columns = (float(step or 1) for step in spacing or (1, 1))
    return np.array(directions, float).reshape(2, 3) * [[between_columns], [between_rows]]


def _pixel_spacing(content: Any, frame: Any) -> Any:
    return of_frame(content, frame, "PixelMeasuresSequence", "PixelSpacing") or content.get("ImagerPixelSpacing")


def _thickness_mm(content: Any, frame: Any) -> float:
    measure = partial(of_frame, content, frame, "PixelMeasuresSequence")
    return float(measure("SpacingBetweenSlices") or measure("SliceThickness") or 1)


def _rescale(content: Any, frame: Any) -> tuple[float, float]:
    term = partial(of_frame, content, frame, "PixelValueTransformationSequence")
    return float(term("RescaleSlope") or 1), float(term("RescaleIntercept") or 0)


def _normal(steps_mm: np.ndarray) -> np.ndarray:
    normal = np.cross(*steps_mm)
    return normal / (np.linalg.norm(normal) or 1)


def read_frames(header: Header) -> np.ndarray:
    """Decodes and rescales a file's (channels, columns, rows, frames). Display windows, which clip, are not applied."""
    import pydicom

    with reading(header.path):
        content = pydicom.dcmread(header.path, force=True)
        columns, rows, samples = header.size
        stored = decoded(content)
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


def decoded(content: Any) -> np.ndarray:
    """Returns the stored values, by pydicom where it needs no further package: ITK takes seconds to load."""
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
    """Decodes a copy that holds only the pixels. Else ITK would invert only some, and rescale all frames alike."""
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
    words, word_type = table.LUTData, "<u2" if content.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
    entries = np.frombuffer(words, word_type) if isinstance(words, bytes) else np.ravel(words)
    values = entries.astype(np.uint16).take(stored.astype(np.int64) - first, mode="clip")
    return 2**bits - 1 - values if content.get("PhotometricInterpretation") == "MONOCHROME1" else values


def _stored_range(content: Any) -> tuple[int, int]:
    count = 2 ** int(content.get("BitsStored") or content.BitsAllocated)
    return (-count // 2, count // 2 - 1) if content.get("PixelRepresentation") else (0, count - 1)


def _rescaled(stored: np.ndarray, rescaling: np.ndarray, content: Any) -> np.ndarray:
    """Applies slopes and intercepts. The type fits all that could be stored, so that a series' slices share it."""
    slopes, intercepts = rescaling.T[..., None, None, None]
    if stored.dtype.kind == "f" or (rescaling % 1).any():
        return (stored * slopes + intercepts).astype(np.float32)
    if (rescaling == (1, 0)).all():
        values = stored.astype(np.int16) if stored.dtype == np.int8 else stored
    else:
        ends = np.multiply.outer(_stored_range(content), slopes) + intercepts
        lowest, highest = ends.min(), ends.max()
        fitting = (kind for kind in INTEGER_TYPES if np.iinfo(kind).min <= lowest <= highest <= np.iinfo(kind).max)
        values = (stored * slopes + intercepts).astype(next(fitting, np.float32))
    if values.dtype.kind != "f" and values.itemsize > 2 and values.min() >= -(2**15) and values.max() < 2**15:
        return values.astype(np.int16)
    return values
