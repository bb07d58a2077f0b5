"""Geometry and intensity are what the file says."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch
import yaml
from monai.data import MetaTensor
from PIL import Image
from pydicom import uid

import tachyvox
from commands import evaluate, predict, rows, train
from dicom_files import LPS, dataset, save_dicom, save_slices
from phantoms import SHAPE, save
from tachyvox.case import Case, Query, Source
from tachyvox.data.disk_cache import file_signature
from tachyvox.errors import UserError
from tachyvox.formats.images import read_image, write_image
from tachyvox.formats.volume import mm_per
from tachyvox.layouts import find_cases
from tachyvox.phantom import make_phantom
from tachyvox.scans.reading import read_scan

IMAGE, LABELS = make_phantom(0, SHAPE)
IMAGE = IMAGE.clip(0).astype(np.uint16)
CUBE = np.pad(np.ones((8, 8, 8), np.uint8), ((2, 10), (5, 5), (4, 4)))


def label_beside(image, label):
    return read_scan(Case("a", "a", (Source(image),), ((Source(label),),))).labels[0][0]


def save_stack(path, volume):
    path.parent.mkdir(parents=True, exist_ok=True)
    first, *rest = (Image.fromarray(np.ascontiguousarray(page)) for page in volume.T)
    first.save(path, save_all=True, append_images=rest)


def save_unplaced(path, volume, spacing):
    if path.suffix == ".nrrd":
        header = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: {} {} {}\nencoding: raw\nspacings: {} {} {}\n\n"
    elif path.suffix == ".mha":
        header = "NDims = 3\nDimSize = {} {} {}\nElementSpacing = {} {} {}\n"
        header += "ElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
    else:
        image = (nib.AnalyzeImage if path.suffix == ".hdr" else nib.Nifti1Image)(volume, None)
        image.header.set_zooms(spacing)
        return nib.save(image, path)
    return path.write_bytes(header.format(*volume.shape, *spacing).encode() + volume.tobytes("F"))


@pytest.mark.parametrize("extension", [".nii", ".hdr", ".nrrd", ".mha"])
def test_a_label_without_a_position_is_paired_voxel_by_voxel_or_refused(tmp_path, extension):
    centred = np.diag([1.0, 1, 2, 1])
    centred[:3, 3] = -9.5, -8.5, -15  # where a made-up affine would overlap it
    image, label = save(tmp_path / "a.nii", IMAGE, centred), tmp_path / f"b{extension}"
    save_unplaced(label, CUBE, (1, 1, 2))
    assert np.array_equal(label_beside(image, label), CUBE)
    save_unplaced(label, CUBE, (2, 1, 1))
    with pytest.raises(UserError, match="another order"):
        label_beside(image, label)


def test_a_label_with_the_default_affine_or_a_class_outside_its_image_is_refused(tmp_path):
    image = save(tmp_path / "a.nii", IMAGE, nib.affines.from_matvec(np.eye(3), (1, 1, 1)))
    with pytest.raises(UserError, match="write by default"):
        label_beside(image, save(tmp_path / "b.nii", CUBE))
    larger = np.pad(CUBE, ((1, 9), (1, 0), (1, 0)))
    assert np.array_equal(label_beside(image, save(tmp_path / "b.nii", larger)), CUBE)
    larger[20:23, 5, 5] = 2
    with pytest.raises(UserError, match=r"6\d% of a class lies outside"):
        label_beside(image, save(tmp_path / "b.nii", larger))


def test_a_channel_that_barely_overlaps_is_refused_but_a_small_one_is_not(tmp_path):
    def channels(second, shift):
        files = (
            save(tmp_path / "a.nii", IMAGE),
            save(tmp_path / "b.nii", second, nib.affines.from_matvec(np.eye(3), shift)),
        )
        return len(read_scan(Case("a", "a", tuple(map(Source, files)))).image)

    assert channels(IMAGE[:4], (5, 0, 0)) == 2
    with pytest.raises(UserError, match="barely overlaps"):
        channels(IMAGE, (18, 0, 0))


def test_a_nifti_file_that_states_nothing_counts_voxels(tmp_path):
    for spacing, is_sized in (((1, 1, 1), False), ((1, 1, 2), True)):
        save_unplaced(tmp_path / "a.nii", CUBE, spacing)
        assert read_image(Source(tmp_path / "a.nii")).sized == is_sized


def test_gantry_tilt_counts_in_volumes_and_distances(tmp_path):
    cos, sin = np.cos(np.radians(30)), np.sin(np.radians(30))
    save_slices(tmp_path / "data/images/a", IMAGE, ImageOrientationPatient=[1, 0, 0, 0, round(cos, 6), round(-sin, 6)])
    affine = LPS @ [[1, 0, 0, 0], [0, cos, 0, 0], [0, -sin, 1, 0], [0, 0, 0, 1]]
    dots = np.zeros((2, *SHAPE), np.uint8)
    dots[0, 5, 5, 5] = dots[1, 5, 9, 9] = 2
    save(tmp_path / "data/labels/a.nii.gz", np.where(dots[0], 2, np.roll(CUBE, 8, 0)).astype(np.uint8), affine)
    save(tmp_path / "found/a.nii.gz", np.where(dots[1], 2, np.roll(CUBE, 8, 0)).astype(np.uint8), affine)
    evaluate(tmp_path / "data", tmp_path / "scores", predictions=tmp_path / "found")
    cube, dot = rows(tmp_path / "scores" / "metrics.csv")
    assert float(cube["reference_mm3"]) == pytest.approx(443.4, abs=0.1)
    assert float(dot["hd95"]) == pytest.approx(np.linalg.norm(affine[:3, :3] @ (0, 4, 4)), rel=1e-4)


def test_the_modality_lut_is_applied(tmp_path):
    table = dataset(ModalityLUTType="US")
    table.add_new("LUTDescriptor", "US", [4096, 0, 16])
    table.add_new("LUTData", "OW", np.arange(4095, -1, -1, dtype="<u2").tobytes())
    save_slices(tmp_path / "a", 4095 - IMAGE, ModalityLUTSequence=[table])
    (case,) = find_cases([tmp_path], Query(False)).cases
    assert np.array_equal(read_image(case.images[0]).voxels[0], IMAGE)


def test_a_tiff_stack_has_its_jsons_spacing_and_else_counts_voxels(tmp_path):
    root = tmp_path / "data"
    for index in range(2):
        save_stack(root / "imagesTr" / f"c{index}_0000.tif", IMAGE + index)
        save_stack(root / "labelsTr" / f"c{index}.tif", CUBE)
    summary = evaluate(root, tmp_path / "bare", predictions=root / "labelsTr")
    assert summary["unit"] == "voxels" and "Distances are in voxels" in (tmp_path / "bare" / "report.html").read_text()
    assert "mm" not in (tmp_path / "bare" / "metrics.csv").read_text()
    before = file_signature(find_cases([root], Query(True)).cases[0])
    for index in range(2):
        (root / "imagesTr" / f"c{index}.json").write_text(json.dumps({"spacing": [5, 0.5, 0.5]}))
    assert file_signature(find_cases([root], Query(True)).cases[0]) != before
    assert evaluate(root, tmp_path / "sized", predictions=root / "labelsTr")["unit"] == "mm"
    assert float(rows(tmp_path / "sized" / "metrics.csv")[0]["reference_mm3"]) == 640
    model = train(root, tmp_path / "run", epochs=1)
    assert yaml.safe_load((model / "plan.yaml").read_text())["recipe"]["typical_spacing_mm"] == [0.5, 0.5, 5]
    out = predict(root / "imagesTr", tmp_path / "out", model=model)
    assert read_image(Source(out / "c0_seg.tif")).spacing_mm == (0.5, 0.5, 5)


def test_units_however_they_are_spelt(tmp_path):
    micrometres = ["µm", "μm", "um", "Âµm", "Î¼m", "\ufffdm", r"\u00B5m", "&#181;m", "Microns", "micro metres"]
    assert {mm_per(unit) for unit in micrometres} == {1e-3}
    assert [mm_per(unit) for unit in ("inches", "Å", "cm", "pixels", "")] == [25.4, 1e-7, 10, None, None]
    with pytest.raises(ValueError, match="'furlong', is unknown"):
        mm_per("furlong")
    path = tmp_path / "a.mha"
    save_unplaced(path, CUBE, (2, 2, 4))
    path.write_bytes(b"DistanceUnits = um\n" + path.read_bytes())
    write_image(tmp_path / "b.mha", CUBE, Source(path))
    for one in (path, tmp_path / "b.mha"):
        assert read_image(Source(one)).spacing_mm == pytest.approx((0.002, 0.002, 0.004))


def test_itks_formats_under_names_that_are_not_utf_8(tmp_path):
    folder = tmp_path / "d\udce9"
    folder.mkdir()
    save_unplaced(folder / "caf\udce9.nrrd", CUBE, (1, 1, 1))
    write_image(folder / "caf\udce9_seg.nrrd", CUBE, Source(folder / "caf\udce9.nrrd"))
    assert np.array_equal(read_image(Source(folder / "caf\udce9_seg.nrrd")).voxels[0], CUBE)


@pytest.mark.parametrize("filled", [[4, 10], [3, 5, 6, 12], [7]])
def test_a_seg_without_its_empty_frames_lies_where_it_says(tmp_path, filled):
    mask = np.zeros(SHAPE, np.uint8)
    mask[4:9, 3:12, filled] = 1
    frames = [dataset(PlanePositionSequence=[dataset(ImagePositionPatient=[0, 0, index])]) for index in filled]
    seg = {"SOPClassUID": uid.SegmentationStorage, "SegmentSequence": [dataset()], "SpacingBetweenSlices": 1}
    save_slices(tmp_path / "data/images/a", IMAGE)
    pixels = mask[..., filled].T if len(filled) > 1 else mask[..., filled[0]].T
    save_dicom(tmp_path / "data/labels/a/seg.dcm", pixels, PerFrameFunctionalGroupsSequence=frames, **seg)
    save(tmp_path / "found/a.nii.gz", mask, LPS)
    assert evaluate(tmp_path / "data", tmp_path / "s", predictions=tmp_path / "found")["metrics"]["dice"]["mean"] == 1


ACROSS = {"ImagePositionPatient": [0, 0, 5], "ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}


@pytest.mark.parametrize(
    ("name", "attributes", "reason"),
    [
        ("a/x.dcm", {**ACROSS, "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "a localizer"),
        ("b/x.dcm", {**ACROSS, "SeriesInstanceUID": "1.9", "SeriesDescription": "AAHead_Scout"}, "a localizer"),
        ("a/x.dcm", {"SOPClassUID": uid.SecondaryCaptureImageStorage}, "a screenshot"),
        ("a/x.dcm", ACROSS, "no slice of its series"),
    ],
)
def test_localizers_and_screenshots_are_left_out(tmp_path, name, attributes, reason):
    save_slices(tmp_path / "images" / "a", IMAGE)
    save_dicom(tmp_path / "images" / name, IMAGE[..., 0].T, **attributes)
    save(tmp_path / "labels" / "a.nii.gz", CUBE, LPS)
    found = find_cases([tmp_path], Query(True))
    assert found.left_out == {f"images/{name}": reason}
    assert [read_scan(case).shape for case in found.cases] == [list(SHAPE)]


def test_slices_with_a_series_each_are_one_volume_unless_they_are_of_several_patients(tmp_path):
    save_slices(tmp_path / "one" / "a", IMAGE, lambda index: {"SeriesInstanceUID": f"1.2.{index}"})
    (case,) = find_cases([tmp_path / "one"], Query(False)).cases
    assert np.array_equal(read_image(case.images[0]).voxels[0], IMAGE)
    save_slices(tmp_path / "many", IMAGE, lambda index: {"SeriesInstanceUID": f"1.2.{index}", "PatientID": str(index)})
    assert len(find_cases([tmp_path / "many"], Query(False)).cases) == SHAPE[2]


def test_a_meta_tensor_is_placed_by_its_affine(model, tmp_path):
    affine, turned = (
        np.array([[0, 0, -1.5, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]),
        IMAGE[::-1].transpose(1, 2, 0),
    )
    segment = tachyvox.load(model, device="cpu", amp=False)
    expected = np.asarray(segment(save(tmp_path / "a.nii", turned, affine)).dataobj)
    tensor = MetaTensor(torch.tensor(turned.astype(np.float32)), torch.tensor(affine))
    assert expected.any() and not np.array_equal(segment(turned), expected)
    for given in (tensor, tensor[None]):
        assert np.array_equal(segment(given), expected)
