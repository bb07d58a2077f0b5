"""Reads and writes DICOM's RT Structure Set, in which each structure is a stack of contours."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from tachyvox import __version__
from tachyvox.case import Segment, Source
from tachyvox.formats import delineations, dicom
from tachyvox.formats.contours import filled, outlines
from tachyvox.formats.delineations import DESCRIPTION, MAKER, PATIENT_AND_STUDY, Drawn, Identity, nested
from tachyvox.formats.volume import LPS_TO_RAS, Volume, check_size
from tachyvox.system.atomic import atomic_path
from tachyvox.voxels import bounding_box

CONTOUR_DATA = 0x30060050
AREAS = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")  # the others are points and lines
ON_SLICE = 0.25  # slices
SAME_PLANE_MM = 0.1
LEAST_SKIPS, WIDEST_SKIP = 3, 5  # slices
MOST_OUTSIDE_SHARE = 0.01
STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"
ALSO_CARRIED = (
    *("StudyDescription", "IssuerOfPatientID", "PatientIdentityRemoved"),
    *("DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)


def describe(path: Path, undrawn: bool = False) -> tuple[list[Segment], Identity, bool]:
    """Returns the structures, the images they are of, and whether the set was approved.

    A planning system's template names structures that nobody then draws. Those are listed only if `undrawn`.
    """
    content = _read(path)
    described = {int(roi.ROINumber): roi for roi in content.StructureSetROISequence}
    segments, images, spaces = [], [], set()
    for roi in content.ROIContourSequence:
        if (contours := _areas(roi)) or undrawn:
            number, colour = int(roi.ReferencedROINumber), roi.get("ROIDisplayColor")
            shown = f"#{bytes(min(max(int(part), 0), 255) for part in colour).hex()}" if np.size(colour) == 3 else ""
            name, space = (described.get(number, {}).get(one) for one in ("ROIName", "ReferencedFrameOfReferenceUID"))
            segments.append(Segment(str(name or "").strip() or f"ROI {number}", path, number, colour=shown))
            images += [image for first in contours[:1] for image in nested(first, "ContourImageSequence")]
            spaces |= {space} if space and contours else set()
    if len(spaces) > 1:
        raise ValueError("its contours lie in several frames of reference; export a structure set for each series")
    frames = nested(content, "ReferencedFrameOfReferenceSequence")  # they may include scans that were only looked at
    frames = [frame for frame in frames if frame.get("FrameOfReferenceUID") in spaces] or frames
    series = [one for own in frames for one in nested(own, "RTReferencedStudySequence", "RTReferencedSeriesSequence")]
    images = images or [image for one in series for image in nested(one, "ContourImageSequence")]
    identity = Identity.of(
        [one.get("SeriesInstanceUID") for one in series],
        [image.get("ReferencedSOPInstanceUID") for image in images],
        list(spaces),
    )
    return segments, identity, content.get("ApprovalStatus") == "APPROVED"


def _read(path: Path) -> Any:
    content = delineations.read_whole(path)
    if "StructureSetROISequence" not in content or "ROIContourSequence" not in content:
        raise ValueError("it lacks its structures or their contours, so it is probably truncated")
    return content


def _areas(roi: Any) -> list[Any]:
    contours = nested(roi, "ContourSequence")
    return [one for one in contours if one.get("ContourGeometricType") in AREAS and CONTOUR_DATA in one]


def read(segments: Sequence[Segment], grid: Volume) -> Iterator[Volume]:
    """Yields the mask of each of one file's structures: the voxels whose centre lies within its contours."""
    content = _read(segments[0].path)
    for segment in segments:
        rois = (roi for roi in content.ROIContourSequence if int(roi.ReferencedROINumber) == segment.number)
        # As bytes: pydicom would make an object of each of millions of numbers. A repeated contour is no hole.
        texts = dict.fromkeys(one.get_item(CONTOUR_DATA).value for roi in rois for one in _areas(roi))
        contours = [np.array(text.strip(b" \0").split(b"\\"), float).reshape(-1, 3) for text in filter(None, texts)]
        if not all(np.isfinite(points).all() for points in contours):
            raise ValueError(f"the contours of '{segment.name}' have points that are no numbers")
        may_skip = content.get("Manufacturer") != MAKER
        yield _mask([points @ LPS_TO_RAS[:3, :3] for points in contours], grid, segment.name, may_skip)


def _mask(contours: list[np.ndarray], grid: Volume, name: str, may_skip: bool) -> Volume:
    """Fills contours in RAS millimetres. If `may_skip`, those on every second slice or so reach to each other."""
    if not contours:
        return Volume(np.zeros((1, 1, 1, 1), np.uint8), grid.affine)
    to_grid = np.linalg.inv(grid.affine)
    points = [apply_affine(to_grid, one) for one in contours]
    for across in (2, 1, 0):
        if all(abs(one[:, across] - one[0, across].round()).max() <= ON_SLICE for one in points):
            axes = [*(axis for axis in range(3) if axis != across), across]
            slices, shape = np.unique([round(one[0, across]) for one in points]), np.take(grid.shape, axes)
            mask, corner = _stacked([one[:, axes] for one in points])
            within = np.count_nonzero(mask[tuple(map(slice, (-corner).clip(0), (shape - corner).clip(0)))])
            if within < (1 - MOST_OUTSIDE_SHARE) * np.count_nonzero(mask) or slices[0] < 0 or slices[-1] >= shape[2]:
                raise ValueError(
                    f"the contours of '{name}' leave the series. Export all its slices, or leave the structure out "
                    "with --classes"
                )
            gaps = np.diff(slices)
            if may_skip and len(gaps) >= LEAST_SKIPS and 1 < gaps.min() == gaps.max() <= WIDEST_SKIP:
                break
            return Volume(mask[None], grid.affine[:, [*axes, 3]] @ from_matvec(np.eye(3), corner))
    affine = _own_planes(contours, grid, name)
    mask, corner = _stacked([apply_affine(np.linalg.inv(affine), one) for one in contours])
    return Volume(mask[None], affine @ from_matvec(np.eye(3), corner))


def _stacked(contours: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Fills contours whose third coordinate counts slices. Returns the box that holds them, and its first voxel."""
    every = np.concatenate(contours)
    corner = np.floor(every.min(axis=0)).astype(int)
    shape = np.ceil(every.max(axis=0)).astype(int) - corner + 1
    check_size(shape)
    by_slice = defaultdict(list)
    for points in contours:
        by_slice[round(points[0, 2]) - corner[2]].append(points[:, :2] - corner[:2])
    mask = np.zeros((shape[2], *shape[:2]), np.uint8)
    for index, polygons in by_slice.items():
        mask[index] = filled(polygons, shape[:2])
    return np.moveaxis(mask, 0, 2), corner


def _own_planes(contours: list[np.ndarray], grid: Volume, name: str) -> np.ndarray:
    """Returns the affine of a grid for contours that do not follow the image's slices. Each reaches to the next."""
    flat = np.concatenate([one - one.mean(axis=0) for one in contours])
    *plane, normal = np.linalg.svd(flat, full_matrices=False)[2]
    depths = np.sort([one[0] @ normal for one in contours])
    gaps = np.diff(depths)[np.diff(depths) > SAME_PLANE_MM]
    step = gaps.min() if len(gaps) else abs(normal @ grid.affine[:3, :3]).max()
    step = gaps.sum() / (gaps / step).round().sum() if len(gaps) else step
    planes = (depths - depths[0]) / step
    if abs(flat @ normal).max() > ON_SLICE * step or abs(planes - planes.round()).max() > ON_SLICE:
        raise ValueError(f"the contours of '{name}' lie neither on the image's slices nor on evenly spaced planes")
    fine = min(grid.spacing_mm) / 2
    return from_matvec(np.column_stack([plane[0] * fine, plane[1] * fine, normal * step]), normal * depths[0])


def write(path: Path, structures: Sequence[Drawn], like: Source) -> None:
    """Writes an unapproved structure set for a DICOM volume, with a new series of its own."""
    from pydicom import FileMetaDataset, uid

    images, (affine, slice_of_frame) = delineations.source_images(like), dicom.grid_of(like)
    first, now = images[0], datetime.now()
    frames = [(image, number) for image in images for number in range(1, int(image.get("NumberOfFrames") or 1) + 1)]
    references = [_reference(*frames[index]) for index in np.argsort(slice_of_frame)]
    numbered = list(enumerate(structures, 1))
    content = _item(
        SpecificCharacterSet=delineations.UTF_8,
        SOPClassUID=delineations.STRUCTURE_SET,
        SOPInstanceUID=uid.generate_uid(None),
        **{name: first.get(name) for name in (*PATIENT_AND_STUDY, *ALSO_CARRIED) if name in first},
        StudyInstanceUID=first.StudyInstanceUID,
        FrameOfReferenceUID=first.FrameOfReferenceUID,
        Modality="RTSTRUCT",
        SeriesInstanceUID=uid.generate_uid(None),
        SeriesNumber=delineations.SERIES_NUMBER + 1,
        SeriesDescription=DESCRIPTION,
        InstanceNumber=1,
        OperatorsName="",
        Manufacturer=MAKER,
        ManufacturerModelName=MAKER,
        SoftwareVersions=__version__,
        StructureSetLabel=MAKER,
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[_frame_of_reference(images)],
        StructureSetROISequence=[
            _item(
                ROINumber=number,
                ROIName=one.dicom_name,
                ReferencedFrameOfReferenceUID=first.FrameOfReferenceUID,
                ROIGenerationAlgorithm="AUTOMATIC",
                ROIGenerationDescription=DESCRIPTION,
            )
            for number, one in numbered
        ],
        ROIContourSequence=[_contoured(number, one, LPS_TO_RAS @ affine, references) for number, one in numbered],
        RTROIObservationsSequence=[
            _item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType="", ROIInterpreter="")
            for number, _ in numbered
        ],
    )
    content.file_meta = FileMetaDataset()
    content.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian  # the explicit one limits a contour to 64 kB
    with atomic_path(path) as partial:
        content.save_as(partial, enforce_file_format=True)


def _item(**attributes: Any) -> Any:
    from pydicom import Dataset

    item: Any = Dataset()
    item.update(attributes)
    return item


def _reference(image: Any, frame: int = 0) -> Any:
    numbered = {"ReferencedFrameNumber": frame} if frame and int(image.get("NumberOfFrames") or 1) > 1 else {}
    return _item(ReferencedSOPClassUID=image.SOPClassUID, ReferencedSOPInstanceUID=image.SOPInstanceUID, **numbered)


def _frame_of_reference(images: Sequence[Any]) -> Any:
    first, by_series = images[0], defaultdict(list)
    for image in images:
        by_series[image.SeriesInstanceUID].append(_reference(image))
    study = _item(
        ReferencedSOPClassUID=STUDY_CLASS,
        ReferencedSOPInstanceUID=first.StudyInstanceUID,
        RTReferencedSeriesSequence=[
            _item(SeriesInstanceUID=uid, ContourImageSequence=own) for uid, own in by_series.items()
        ],
    )
    return _item(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[study])


def _contoured(number: int, structure: Drawn, to_patient: np.ndarray, references: Sequence[Any]) -> Any:
    mask, contours = structure.mask(), []
    columns, rows, slices = bounding_box(mask)
    for index in range(slices.start, slices.stop):
        for polygon in outlines(mask[columns, rows, index]):
            voxels = np.column_stack([np.add(polygon, (columns.start, rows.start)), np.full(len(polygon), index)])
            contours.append(_contour(apply_affine(to_patient, voxels), references[index]))
    drawn = {"ContourSequence": contours} if contours else {}
    return _item(ReferencedROINumber=number, ROIDisplayColor=structure.rgb, **drawn)


def _contour(points_mm: np.ndarray, image: Any) -> Any:
    from pydicom import DataElement

    text = "\\".join(map("{:.9g}".format, points_mm.round(5).ravel().tolist()))
    contour = _item(ContourImageSequence=[image], ContourGeometricType=AREAS[0], NumberOfContourPoints=len(points_mm))
    # As bytes again. The encoding is implicit, so the file does not show this type.
    contour.add(DataElement(CONTOUR_DATA, "OB", (text + " " * (len(text) % 2)).encode()))
    return contour
