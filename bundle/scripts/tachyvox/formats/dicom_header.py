"""What a DICOM file says of itself. pydicom reads it: ITK is slow to load, and hides each frame's own position."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tachyvox.formats.refusal import check_present, reading
from tachyvox.formats.volume import check_size

LONGEST_VALUE_READ = 1024  # bytes; pixels are left on disk
MAX_FRAMES = 100_000
UNDEFINED_LENGTH = 0xFFFFFFFF  # of compressed pixels, whose end pydicom has to find
PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
EXAMINATION = ("PatientID", "StudyInstanceUID", "Modality", "SeriesNumber", "EchoNumbers")
LOCALIZERS = re.compile(r"locali[sz]er|scout|topogram|surview", re.IGNORECASE)  # in a series' description
PROJECTIONS = re.compile("Radiography Image|X-Ray Image|Photograph|^VL ")  # in the names of SOP classes


@dataclass(frozen=True)
class Header:
    path: Path
    series: tuple[str, ...]  # equal for the slices of one volume
    series_number: str
    stands_alone: bool  # a multi-frame file, a scout or a picture: a case by itself
    is_localizer: bool
    is_capture: bool  # a secondary capture, as screenshots and dose reports are
    is_segmentation: bool  # which may lack its empty frames
    is_sized: bool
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
        return _normal(self.steps_mm[0])


def read_header(path: Path) -> Header | None:
    """None for DICOM that is no image, such as a report or a treatment plan."""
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
    deflated = "Deflated" in _encoding(content)
    if not deflated and pixels.length != UNDEFINED_LENGTH and pixels.value_tell + pixels.length > path.stat().st_size:
        raise EOFError


def _describe(content: Any, path: Path) -> Header:
    frame_count = int(content.get("NumberOfFrames") or 1)
    if frame_count > MAX_FRAMES:
        raise ValueError(f"its header claims {frame_count} frames, and the limit is {MAX_FRAMES:,}")
    size = int(content.get("Columns") or 0), int(content.get("Rows") or 0), int(content.get("SamplesPerPixel") or 1)
    check_size((*size, frame_count))
    frames = (content.get("PerFrameFunctionalGroupsSequence") or [{}])[:frame_count]
    steps = np.array([_steps_mm(content, frame) for frame in frames])
    positions = [_of_frame(content, frame, "PlanePositionSequence", "ImagePositionPatient") for frame in frames]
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
        is_segmentation="SegmentSequence" in content,
        is_sized=bool(_pixel_spacing(content, frames[0])),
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


def _encoding(content: Any) -> str:
    syntax = content.file_meta.get("TransferSyntaxUID")
    return syntax.name if syntax else ""


def _obstacle(content: Any) -> str:
    if "MOSAIC" in str(content.get("ImageType")):
        return "it is a mosaic, with many slices in each picture; convert it with dcm2niix"
    if len(content.get("SegmentSequence") or ()) > 1 and content.get("SegmentationType") != "LABELMAP":
        return "it is a DICOM segmentation with frames for several segments; export it as a label map"
    return ""


def _of_frame(content: Any, frame: Any, group: str, name: str) -> Any:
    """An attribute of the frame, else of all frames, else of the file; None if none has it."""
    shared = content.get("SharedFunctionalGroupsSequence") or [{}]
    holders = (*(frame.get(group) or ()), *(shared[0].get(group) or ()), content)
    holders += tuple(content.get("DetectorInformationSequence") or ())  # where nuclear medicine keeps its geometry
    return next((holder.get(name) for holder in holders if holder.get(name) is not None), None)


def _steps_mm(content: Any, frame: Any) -> np.ndarray:
    directions = _of_frame(content, frame, "PlaneOrientationSequence", "ImageOrientationPatient") or (1, 0, 0, 0, 1, 0)
    spacing = _pixel_spacing(content, frame)
    between_rows, between_columns = (float(step or 1) for step in spacing or (1, 1))
    return np.array(directions, float).reshape(2, 3) * [[between_columns], [between_rows]]


def _pixel_spacing(content: Any, frame: Any) -> Any:
    return _of_frame(content, frame, "PixelMeasuresSequence", "PixelSpacing") or content.get("ImagerPixelSpacing")


def _thickness_mm(content: Any, frame: Any) -> float:
    between, thickness = (
        _of_frame(content, frame, "PixelMeasuresSequence", name) for name in ("SpacingBetweenSlices", "SliceThickness")
    )
    return float(between or thickness or 1)


def _rescale(content: Any, frame: Any) -> tuple[float, float]:
    slope, intercept = (
        _of_frame(content, frame, "PixelValueTransformationSequence", name)
        for name in ("RescaleSlope", "RescaleIntercept")
    )
    return float(slope or 1), float(intercept or 0)


def _normal(steps_mm: np.ndarray) -> np.ndarray:
    normal = np.cross(*steps_mm)
    return normal / (np.linalg.norm(normal) or 1)
