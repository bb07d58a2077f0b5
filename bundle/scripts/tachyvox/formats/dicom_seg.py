"""Reads and writes DICOM's Segmentation: a frame for each segment and slice, or a label map, without empty frames.

highdicom writes it. pydicom alone reads it, as highdicom turns down files that lack attributes of no concern here.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from tachyvox import __version__
from tachyvox.case import Segment, Source
from tachyvox.errors import UserError
from tachyvox.formats import delineations, dicom
from tachyvox.formats.delineations import DESCRIPTION, MAKER, Drawn, Identity, nested
from tachyvox.formats.dicom_files import MAX_FRAMES, decoded, frame_steps_mm, of_frame
from tachyvox.formats.volume import LPS_TO_RAS, Volume, check_size
from tachyvox.system.atomic import atomic_path
from tachyvox.voxels import bounding_box

ON_SLICE = 0.2  # voxels
SAME_PLANE_MM = 1e-2
SHARED = ("SeriesInstanceUID", "ImageOrientationPatient", "PixelSpacing")  # highdicom allows no rounding between slices


def describe(path: Path) -> tuple[list[Segment], Identity, bool]:
    """Returns the segments and the images they are of. Unlike a structure set, a segmentation is never approved."""
    content = delineations.read_whole(path, stop_before_pixels=True)
    if not content.get("SegmentSequence"):
        raise ValueError("it lacks its segments, so it is probably truncated")
    segments = []
    for place, one in enumerate(content.SegmentSequence, 1):
        number, name = int(one.get("SegmentNumber", place)), str(one.get("SegmentLabel") or "").strip()
        is_background = number == content.get("PixelPaddingValue", 0) or name.lower() == "background"
        if not (is_background and content.get("SegmentationType") == "LABELMAP"):
            segments.append(Segment(name or f"Segment {number}", path, number, number, _colour(one)))
    series = nested(content, "ReferencedSeriesSequence")
    series += nested(content, "StudiesContainingOtherReferencedInstancesSequence", "ReferencedSeriesSequence")
    images = [image for one in series for image in nested(one, "ReferencedInstanceSequence")]
    within_frames = "PerFrameFunctionalGroupsSequence", "DerivationImageSequence", "SourceImageSequence"
    identity = Identity.of(
        [one.get("SeriesInstanceUID") for one in series],
        [image.get("ReferencedSOPInstanceUID") for image in images or nested(content, *within_frames)],
        [content.get("FrameOfReferenceUID")],
    )
    return segments, identity, False


def _colour(segment: Any) -> str:
    from highdicom.color import CIELabColor

    if np.size(lab := segment.get("RecommendedDisplayCIELabValue")) != 3:
        return ""
    return f"#{bytes(CIELabColor.from_dicom_value(lab).to_rgb(clip=True)).hex()}"


def read(segments: Sequence[Segment], grid: Volume) -> Iterator[Volume]:
    """Yields the mask of each of one file's segments, in the box of its own frames. Fractions count from a half."""
    content = delineations.read_whole(segments[0].path)
    frames = nested(content, "PerFrameFunctionalGroupsSequence")
    if "PixelData" not in content or len(frames) != int(content.get("NumberOfFrames") or 1):
        raise ValueError("it lacks its pixels, or the place of each frame")
    if len(frames) > MAX_FRAMES:
        raise ValueError(f"it has {len(frames)} frames, and the limit is {MAX_FRAMES:,}")
    pixels, (affine, slices) = _frame_reader(content), _placed(content, frames, grid)
    owners = [of_frame(content, one, "SegmentIdentificationSequence", "ReferencedSegmentNumber") for one in frames]
    is_map = content.get("SegmentationType") == "LABELMAP"
    if not is_map and None in owners and len(content.SegmentSequence) > 1:
        raise ValueError("its frames do not say which segment they are of")
    least = (int(content.get("MaximumFractionalValue") or 1) + 1) // 2
    if least > 1 and all(pixels(index).max() <= 1 for index in range(len(frames))):
        least = 1  # a mask that was stored as fractions without being scaled
    for segment in segments:
        own = [index for index, owner in enumerate(owners) if is_map or (owner or segments[0].number) == segment.number]
        first, last = (end(slices[own], default=0) for end in (min, max))
        check_size((last - first + 1, content.Rows, content.Columns))
        mask = np.zeros((last - first + 1, content.Rows, content.Columns), bool)
        for index in own:
            mask[slices[index] - first] |= pixels(index) == segment.number if is_map else pixels(index) >= least
        yield Volume(mask.T.view(np.uint8)[None], affine @ from_matvec(np.eye(3), [0, 0, first]), columns_first=True)


def _frame_reader(content: Any) -> Callable[[int], np.ndarray]:
    """Returns what gives one frame. Single bits are unpacked only then: all at once they could fill gigabytes."""
    shape, syntax = (content.Rows, content.Columns), content.file_meta.get("TransferSyntaxUID")
    if content.BitsAllocated > 1 or (syntax and syntax.is_compressed):
        check_size((*shape, int(content.get("NumberOfFrames") or 1)))
        return decoded(content).reshape(-1, *shape).__getitem__
    packed, size = np.frombuffer(content.PixelData, np.uint8), shape[0] * shape[1]
    if 8 * len(packed) < size * int(content.get("NumberOfFrames") or 1):
        raise EOFError

    def frame(index: int) -> np.ndarray:
        start, spare = divmod(index * size, 8)  # a frame need not begin on a byte
        return np.unpackbits(packed[start:], count=spare + size, bitorder="little")[spare:].reshape(shape)

    return frame


def _placed(content: Any, frames: Sequence[Any], grid: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Returns an affine for the frames, and each one's slice in it."""
    steps = frame_steps_mm(content, frames[0]) @ LPS_TO_RAS[:3, :3]
    stated = [of_frame(content, one, "PlanePositionSequence", "ImagePositionPatient") for one in frames]
    if not (all(stated) or grid.picture):
        raise ValueError("its frames have no position")
    positions, normal = np.array([one or (0, 0, 0) for one in stated], float) @ LPS_TO_RAS[:3, :3], np.cross(*steps)
    normal /= np.linalg.norm(normal)
    depths = (positions - positions[0]) @ normal
    gaps = np.diff(np.sort(depths))
    gaps = gaps[gaps > SAME_PLANE_MM]
    between, thick = (
        of_frame(content, frames[0], "PixelMeasuresSequence", name)
        for name in ("SpacingBetweenSlices", "SliceThickness")
    )
    # The image's own step comes first, as a slice's thickness need not be its distance from the next.
    across = max(grid.affine[:3, :3].T, key=lambda step: abs(step @ normal) / np.linalg.norm(step))
    own = abs(float(between or 0)) or (gaps.min() if len(gaps) > 2 and np.ptp(gaps) < SAME_PLANE_MM else 0)
    is_wider = own > (1 + ON_SLICE) * abs(across @ normal) and (between or abs(float(thick or 0) / own - 1) < ON_SLICE)
    is_coarser = is_wider and len(nested(frames[0], "DerivationImageSequence", "SourceImageSequence")) != 1
    lengths = [abs(float(length)) for length in (between, thick, *np.sort(gaps)[:1]) if length]
    for step in (*([] if is_coarser else [across]), *(normal * length for length in lengths)):
        affine = from_matvec(np.column_stack([*steps, step]), positions[0])
        voxels = apply_affine(np.linalg.inv(affine), positions)
        slices = voxels[:, 2].round()
        if abs(voxels - np.outer(slices, [0, 0, 1])).max() <= ON_SLICE:
            return affine, slices.astype(int)
    raise ValueError("its frames do not lie on one grid of evenly spaced slices")


def write(path: Path, structures: Sequence[Drawn], like: Source) -> None:
    """Writes a binary segmentation of a DICOM volume, with a new series of its own. Segments may overlap."""
    import highdicom

    warnings.filterwarnings("ignore", module="highdicom")  # it remarks on the scans' own attributes, such as names
    images, (affine, slice_of_frame) = delineations.source_images(like), dicom.grid_of(like)
    distance_mm = f"{abs(np.linalg.det(affine)) / np.linalg.norm(np.cross(*affine[:3, :2].T)):.8g}"
    for image in images:
        image.decode()
        image.SpecificCharacterSet = delineations.UTF_8  # which the result takes over, for the structures' names
        image.update({name: images[0].get(name) for name in SHARED if name in images[0]})
        image.SliceThickness, image.SpacingBetweenSlices = image.get("SliceThickness") or distance_mm, distance_mm
    try:
        content = highdicom.seg.Segmentation(
            images,
            _pixels(structures, slice_of_frame),
            "BINARY",
            [_description(number, one) for number, one in enumerate(structures, 1)],
            series_instance_uid=highdicom.UID(),
            series_number=delineations.SERIES_NUMBER,
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer=MAKER,
            manufacturer_model_name=MAKER,
            software_versions=__version__,
            device_serial_number="none",
            series_description=DESCRIPTION,
        )
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise UserError(f"No DICOM segmentation can be made for {like.path}: {error}") from error
    with atomic_path(path) as partial:
        content.save_as(partial)


def _pixels(structures: Sequence[Drawn], slice_of_frame: np.ndarray) -> np.ndarray:
    """Returns (frames, rows, columns) of the segments' numbers; or, if they overlap, a last axis with a mask each."""
    numbers = np.zeros(structures[0].mask().shape[::-1], np.min_scalar_type(len(structures)))
    for number, one in enumerate(structures, 1):
        mask = one.mask().T
        box = bounding_box(mask)
        if numbers[box][mask[box]].any():
            break
        numbers[box][mask[box]] = number
    else:
        return numbers[slice_of_frame]
    masks = np.zeros((len(structures), *numbers.shape), np.uint8)  # only the pages that are written take memory
    for own, one in zip(masks, structures, strict=True):
        mask = one.mask().T[slice_of_frame]
        box = bounding_box(mask)
        own[box] = mask[box]
    return np.moveaxis(masks, 0, -1)


def _description(number: int, structure: Drawn) -> Any:
    import highdicom
    from pydicom.sr.coding import Code

    tissue = Code("85756007", "SCT", "Tissue")  # a name does not say which coded anatomy it means
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=structure.dicom_name,
        segmented_property_category=tissue,
        segmented_property_type=tissue,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            MAKER, Code("123110", "DCM", "Artificial Intelligence"), __version__
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*structure.rgb),
    )
