"""Makes DICOM series with structure sets and segmentations, and Slicer's files, without the code under test."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from nibabel.affines import apply_affine, from_matvec
from nibabel.orientations import apply_orientation, axcodes2ornt, ornt_transform
from pydicom import FileMetaDataset, uid
from scipy.spatial.transform import Rotation

from dicom_files import LPS, dataset
from tachyvox.case import Query
from tachyvox.layouts import find_cases
from tachyvox.scans.reading import read_scan

AXIAL = from_matvec(np.diag([0.8, 1.1, 2.5]), [-30, 12, 100])  # from (column, row, slice) to LPS
OBLIQUE = from_matvec(Rotation.from_euler("xyz", [25, -15, 40], True).as_matrix() @ AXIAL[:3, :3], [-30, 12, 100])
SAGITTAL = from_matvec(np.array([[0, 0, -2.5], [0.8, 0, 0], [0, -1.1, 0]]), [5, -40, 60])


@dataclass
class Series:
    folder: Path
    images: list
    affine: np.ndarray
    shape: tuple


def numbers(values):
    return [f"{value:.8g}" for value in np.ravel(np.round(values, 7))]


def save(content, path):
    content.file_meta = getattr(content, "file_meta", FileMetaDataset())
    content.file_meta.setdefault("TransferSyntaxUID", uid.ExplicitVRLittleEndian)
    path.parent.mkdir(parents=True, exist_ok=True)
    content.save_as(path, enforce_file_format=True)
    return path


def save_series(folder, voxels=None, affine=AXIAL, patient="P1", each=lambda index: {}, **attributes):
    """Saves (columns, rows, slices) as a CT whose file names are not in the slices' order."""
    voxels = np.random.default_rng(0).integers(0, 99, (30, 27, 8)) if voxels is None else voxels
    spacing, images = np.linalg.norm(affine[:3, :3], axis=0), []
    shared = {
        **{name: uid.generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")},
        **{"SpecificCharacterSet": "ISO_IR 100", "SOPClassUID": uid.CTImageStorage, "Modality": "CT"},
        **{"PatientID": patient, "PatientName": "Tëst^Phantom", "PatientSex": "O", "PatientBirthDate": ""},
        **{"StudyDate": "20200102", "StudyTime": "101500", "StudyID": "7", "AccessionNumber": "A1", "SeriesNumber": 2},
        "ImageOrientationPatient": numbers((affine[:3, :2] / spacing[:2]).T),
        "PixelSpacing": numbers(spacing[1::-1]),
        "SliceThickness": numbers(spacing[2])[0],
    }
    for index, plane in enumerate(voxels.T):
        image = dataset(**shared, ImagePositionPatient=numbers(apply_affine(affine, [0, 0, index])))
        image.file_meta = FileMetaDataset()
        image.set_pixel_data(np.ascontiguousarray(plane, np.int16), "MONOCHROME2", 16)
        image.update({"InstanceNumber": index + 1, **attributes, **each(index)})
        images.append(pydicom.dcmread(save(image, folder / f"{image.SOPInstanceUID}.dcm")))
    return Series(folder, images, affine, voxels.shape)


def square(low, high, slices):
    """Contours along the outer edges of the voxels from `low` up to, but without, `high`."""
    (left, top), (right, bottom) = np.broadcast_to(low, 2) - 0.5, np.broadcast_to(high, 2) - 0.5
    return [[(left, top, k), (right, top, k), (right, bottom, k), (left, bottom, k)] for k in slices]


def box(shape, low, high, slices):
    mask = np.zeros(shape, bool)
    (left, top), (right, bottom) = np.broadcast_to(low, 2), np.broadcast_to(high, 2)
    mask[left:right, top:bottom, list(slices)] = True
    return mask


def save_structure_set(path, series, structures, colour=(255, 128, 0), change=lambda content: None, **attributes):
    """`structures` has each name's polygons, in voxels."""
    first = series.images[0]
    images = [dataset(ReferencedSOPInstanceUID=image.SOPInstanceUID) for image in series.images]
    referred = dataset(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=images)
    content = dataset(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            dataset(RTReferencedStudySequence=[dataset(RTReferencedSeriesSequence=[referred])])
        ],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        **attributes,
    )
    for number, (name, polygons) in enumerate(structures.items(), 11):
        frame = {"ReferencedFrameOfReferenceUID": first.FrameOfReferenceUID}
        content.StructureSetROISequence.append(dataset(ROINumber=number, ROIName=name, **frame))
        contours = [
            dataset(
                ContourGeometricType="CLOSED_PLANAR" if len(points) > 1 else "POINT",
                ContourData=numbers(apply_affine(series.affine, points).round(3)),
            )
            for points in polygons
        ]
        roi = dataset(ReferencedROINumber=number, ROIDisplayColor=list(colour), ContourSequence=contours)
        content.ROIContourSequence.insert(0, roi)
    change(content)
    return save(content, path)


def save_segmentation(path, series, masks, kind="BINARY", **options):
    import highdicom
    from pydicom.sr.coding import Code

    tissue = Code("85756007", "SCT", "Tissue")
    segments = [highdicom.seg.SegmentDescription(n, name, tissue, tissue, "MANUAL") for n, name in enumerate(masks, 1)]
    pixels = np.stack([mask.T for mask in masks.values()], -1).astype(np.float32 if kind == "FRACTIONAL" else np.uint8)
    rest = uid.generate_uid(), 9, uid.generate_uid(), 1, "test", "test", "1", "1"
    return save(highdicom.seg.Segmentation(series.images, pixels, kind, segments, *rest, **options), path)


def save_slicer(path, masks, affine=LPS):
    """A layer for each mask, cut to the box that holds them all. `affine` leads to LPS."""
    points = np.argwhere(np.any(list(masks.values()), axis=0))
    low, high = points.min(axis=0), points.max(axis=0) + 1
    layers = np.stack([mask[tuple(map(slice, low, high))] for mask in masks.values()]).astype(np.uint8)
    *steps, origin = (f"({','.join(numbers(one))})" for one in (*affine[:3, :3].T, apply_affine(affine, low)))
    lines = [
        *("NRRD0004", "type: uchar", "dimension: 4", "space: left-posterior-superior", "encoding: raw"),
        *(f"sizes: {' '.join(map(str, layers.shape))}", "kinds: list domain domain domain"),
        *(f"space directions: none {' '.join(steps)}", f"space origin: {origin}"),
    ]
    for n, name in enumerate(masks):
        lines += [f"Segment{n}_Name:={name}", f"Segment{n}_Layer:={n}", f"Segment{n}_LabelValue:=1"]
        lines += [f"Segment{n}_Color:=0.2 0.4 {n / 5}"]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join([*lines, "", ""]).encode() + layers.tobytes("F"))
    return path


def read_masks(*roots, **query):
    """Each case's classes as tachyvox reads them, in the axis order of the image's file; None for an unknown one."""
    told = frozenset(query)
    cohort, cases = find_cases(roots, Query(True, told=told, **query)), {}
    for case in cohort.cases:
        scan, unknown = read_scan(case), case.labels[0][0].unknown_values
        back = ornt_transform(axcodes2ornt("RAS"), np.array(scan.orientation))
        layers = np.array([apply_orientation(layer, back) for (layer,) in scan.labels])
        named = cohort.info.labels.items()
        cases[case.name] = {
            name: None if value in unknown else (layers == value).any(axis=0) for name, (value,) in named
        }
    return cases


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, mask in expected.items():
        assert found[name] is None if mask is None else np.array_equal(found[name], mask), name
