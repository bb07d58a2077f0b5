"""What prediction writes is read back by other people's tools."""

import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pydicom
import pytest
from nibabel.affines import apply_affine
from scipy import ndimage

from clinic_files import AXIAL, OBLIQUE, SAGITTAL, assert_same, read_masks, save_series, save_slicer
from commands import evaluate, predict, refusal, rows, train
from dicom_files import LPS
from phantoms import save, voxels
from tachyvox.case import Query
from tachyvox.formats import dicom_seg, rtstruct, slicer
from tachyvox.formats.delineations import Drawn
from tachyvox.layouts import find_cases
from tachyvox.phantom import make_phantom

SHAPE = (21, 21, 9)  # a frame's bits do not fill whole bytes
SQUARE = np.diag([1.1 / 0.8, 1, 1, 1])
GRIDS = {"axial": AXIAL @ SQUARE, "oblique": OBLIQUE @ SQUARE, "oblong pixels": SAGITTAL}
ALL = ["nifti", "seg_nrrd", "dicom_seg", "rtstruct"]


@pytest.fixture(scope="module", params=GRIDS)
def written(request, tmp_path_factory):
    """Ragged masks with holes and islands, which overlap; and an empty one."""
    folder, rng = tmp_path_factory.mktemp("written"), np.random.default_rng(1)
    masks = {name: ndimage.gaussian_filter(rng.normal(size=SHAPE), 1) > -0.03 for name in ("Lèvre", "Lung_L")}
    masks["Lung_L"][..., [0, 4]] = False
    masks["nothing"] = np.zeros(SHAPE, bool)
    series = save_series(folder / "ct", rng.integers(0, 99, SHAPE), GRIDS[request.param])
    source = find_cases([folder / "ct"], Query(False)).cases[0].images[0]
    drawn = [Drawn(name, 3 * n, "#20a0f0", mask.copy) for n, (name, mask) in enumerate(masks.items(), 1)]
    dicom_seg.write(folder / "seg.dcm", drawn, source)
    rtstruct.write(folder / "rs.dcm", drawn, source)
    slicer.write(folder / "ct.seg.nrrd", drawn, LPS @ series.affine)
    return SimpleNamespace(folder=folder, masks=masks, series=series)


def on_grid(points_mm, series):
    mask, indices = np.zeros(series.shape, bool), apply_affine(np.linalg.inv(series.affine), points_mm)
    assert np.allclose(indices, indices.round(), atol=0.01)
    mask[tuple(indices.round().astype(int).T)] = True
    return mask


def test_dcmqi_reads_the_segmentation(written, optional_packages, tmp_path):
    program = Path(pytest.importorskip("dcmqi").__file__).parent / "bin" / "segimage2itkimage"
    options = ["--inputDICOM", written.folder / "seg.dcm", "--outputDirectory", tmp_path, "--outputType", "nii"]
    subprocess.run([program, *options], check=True, timeout=60)
    described = [one for own in json.loads((tmp_path / "meta.json").read_text())["segmentAttributes"] for one in own]
    found = {}
    for one in described:
        image = nib.load(tmp_path / f"{one['labelID']}.nii.gz")
        points = apply_affine(LPS @ image.affine, np.argwhere(image.get_fdata()))
        found[one["SegmentLabel"]] = on_grid(points, written.series)
        assert one["SegmentAlgorithmType"] == "AUTOMATIC"
        assert np.allclose(one["recommendedDisplayRGBValue"], [0x20, 0xA0, 0xF0], atol=2)
    assert_same({"nothing": written.masks["nothing"], **found}, written.masks)


@pytest.mark.parametrize("written", ["axial", "oblique"], indirect=True)  # it mixes up the two sides of a pixel
def test_rt_utils_reads_the_structure_set(written, optional_packages):
    builder = pytest.importorskip("rt_utils").RTStructBuilder
    content = builder.create_from(str(written.folder / "ct"), str(written.folder / "rs.dcm"))
    assert content.get_roi_names() == list(written.masks)
    for name in ("Lèvre", "Lung_L"):
        assert np.array_equal(content.get_roi_mask_by_name(name).swapaxes(0, 1), written.masks[name])


def test_slicerio_reads_the_segments(written, optional_packages):
    content = pytest.importorskip("slicerio").read_segmentation(str(written.folder / "ct.seg.nrrd"))
    found = {}
    for one in content["segments"]:
        points = np.argwhere(content["voxels"][one["layer"]] == one["labelValue"])
        found[one["name"]] = on_grid(apply_affine(content["ijkToLPS"], points), written.series)
        assert np.allclose(np.multiply(one["color"], 255), [0x20, 0xA0, 0xF0], atol=0.01)
    assert list(found)[1:] == list(written.masks)[1:]  # its NRRD library drops the letters beyond ASCII
    assert np.array_equal(list(found.values()), list(written.masks.values()))


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.parametrize("name, kind", [("seg.dcm", "Segmentation"), ("rs.dcm", "RTStructureSet")])
def test_dciodvfy_finds_no_error(name, kind, written):
    report = subprocess.run(["dciodvfy", written.folder / name], capture_output=True, errors="replace", timeout=60)
    lines = report.stderr.splitlines()
    assert kind in lines and not [line for line in lines if "Error" in line], report.stderr


@pytest.mark.parametrize("name", ["seg.dcm", "rs.dcm", "ct.seg.nrrd"])
def test_they_are_labels_again(name, written, tmp_path):
    shutil.copytree(written.folder / "ct", tmp_path / "ct")
    shutil.copy(written.folder / name, tmp_path)
    assert_same(
        read_masks(tmp_path)["ct"], {own: mask for own, mask in written.masks.items() if name != "rs.dcm" or mask.any()}
    )


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """A model of two overlapping structures, trained on an export; and its predictions in every format."""
    root = tmp_path_factory.mktemp("clinic")
    for seed in range(5):
        image, labels = make_phantom(seed, (24, 20, 12))
        save_series(root / "export" / f"p{seed}", image, OBLIQUE, patient=f"id{seed}")
        save_slicer(root / "export" / f"p{seed}.seg.nrrd", {"Organ": labels > 0, "=Lesion": labels == 2}, OBLIQUE)
    train(root / "export", root / "run", epochs=1, steps_per_epoch=150, fold="all")
    predict(root / "export", root / "out", model=root / "run", output_format=ALL)
    return root


def test_results_carry_the_patient_and_the_study_under_new_uids(clinic):
    image = pydicom.dcmread(next((clinic / "export" / "p3").iterdir()))
    segmentation, structures = (pydicom.dcmread(clinic / "out" / f"p3_{kind}.dcm") for kind in ("seg", "rtstruct"))
    for result in (segmentation, structures):
        for name in ("PatientID", "PatientName", "StudyInstanceUID", "AccessionNumber", "FrameOfReferenceUID"):
            assert result[name].value == image[name].value
    assert (
        len({uid for one in (image, segmentation, structures) for uid in (one.SeriesInstanceUID, one.SOPInstanceUID)})
        == 6
    )
    assert [(roi.ROIName, roi.ROIGenerationAlgorithm) for roi in structures.StructureSetROISequence] == [
        ("Organ", "AUTOMATIC"),
        ("=Lesion", "AUTOMATIC"),
    ]
    assert [roi.ROIDisplayColor for roi in structures.ROIContourSequence] == [[51, 102, 0], [51, 102, 51]]


def test_every_format_scores_alike_and_keeps_the_overlap(clinic, tmp_path):
    expected = evaluate(clinic / "export", tmp_path / "model", model=clinic / "run")["labels"]
    assert min(one["metrics"]["dice"]["mean"] for one in expected.values()) > 0.5
    for index, pattern in enumerate(["*.nii.gz", "*.seg.nrrd", "*_seg.dcm", "*_rtstruct.dcm", "*"]):
        (folder := tmp_path / str(index)).mkdir()
        for path in (clinic / "out").glob(pattern):
            shutil.copy(path, folder)
        assert evaluate(clinic / "export", tmp_path / f"{index} scores", predictions=folder)["labels"] == expected


def test_volumes_are_those_of_the_masks(clinic):
    table = rows(clinic / "out" / "volumes.csv")
    assert [(row["case"], row["subject"], row["label"]) for row in table[6:8]] == [
        ("p3", "id3", "Organ"),
        ("p3", "id3", "'=Lesion"),
    ]
    image = make_phantom(3, (24, 20, 12))[0].astype(np.int16)
    for row, name in zip(table[6:8], ("Organ", "Lesion"), strict=True):
        mask = voxels(clinic / "out" / f"p3_label-{name}_mask.nii.gz") > 0
        assert float(row["volume_ml"]) == pytest.approx(mask.sum() * 0.8 * 1.1 * 2.5 / 1000)
        assert int(row["parts"]) == ndimage.label(mask, ndimage.generate_binary_structure(3, 2))[1]
        assert float(row["mean_intensity"]) == pytest.approx(image[mask].mean())


def test_a_later_command_adds_formats_and_cases_and_keeps_the_rest(clinic, tmp_path):
    predict(clinic / "export" / "p0", tmp_path, model=clinic / "run", output_format="rtstruct")
    first = (tmp_path / "p0_rtstruct.dcm").read_bytes()
    predict(clinic / "export" / "p1", tmp_path, model=clinic / "run", output_format="rtstruct")
    predict(clinic / "export" / "p0", tmp_path, model=clinic / "run", output_format="rtstruct,seg_nrrd")
    assert sorted(path.name for path in tmp_path.glob("p*")) == ["p0.seg.nrrd", "p0_rtstruct.dcm", "p1_rtstruct.dcm"]
    assert (tmp_path / "p0_rtstruct.dcm").read_bytes() == first
    assert rows(tmp_path / "volumes.csv") == rows(clinic / "out" / "volumes.csv")[:4]


def test_dicom_results_are_refused_for_other_scans(clinic, tmp_path):
    scan = save(tmp_path / "plain.nii.gz", make_phantom(0, SHAPE)[0])
    message = refusal(predict, scan, tmp_path / "out", model=clinic / "run", output_format="nifti,dicom_seg")
    assert "not DICOM" in message and "plain" in message and not (tmp_path / "out").exists()


def test_numbered_predictions_are_not_matched_with_names_by_the_alphabet(tmp_path):
    labels = make_phantom(0, SHAPE)[1]
    for name, content in {
        "data/a/ct": labels,
        "data/a/masks/organ": labels == 1,
        "data/a/masks/cyst": labels == 2,
    }.items():
        save(tmp_path / f"{name}.nii.gz", content.astype(np.uint8))
    found = save(tmp_path / "found" / "a" / "ct.nii.gz", labels).parents[1]
    assert "--classes" in refusal(evaluate, tmp_path / "data", tmp_path / "scores", predictions=found)
    summary = evaluate(tmp_path / "data", tmp_path / "scores", predictions=found, classes="organ,cyst")
    assert summary["metrics"]["dice"]["mean"] == 1


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize("format", [dicom_seg, rtstruct])
def test_what_an_anonymizer_left_does_not_keep_a_result_from_being_written(format, tmp_path):
    odd = {"PatientSex": "X", "StudyDate": "00000000", "PatientName": "Anonymous", "SliceThickness": None}
    series = save_series(tmp_path / "ct", SpacingBetweenSlices=-2.5, **odd)
    mask, source = np.indices(series.shape).sum(axis=0) < 9, find_cases([tmp_path], Query(False)).cases[0].images[0]
    format.write(tmp_path / "result.dcm", [Drawn("organ", 1, "#ffffff", mask.copy)], source)
    assert_same(read_masks(tmp_path)["ct"], {"organ": mask})
    assert pydicom.dcmread(tmp_path / "result.dcm").PatientSex == ""


@pytest.mark.parametrize("format", [dicom_seg, rtstruct])
def test_parts_on_alternate_slices_and_rounded_orientations_come_back_as_they_were(format, tmp_path):
    series = save_series(tmp_path / "ct", each=lambda k: {"ImageOrientationPatient": [1, k * 1e-6, 0, 0, 1, 0]})
    mask, source = np.zeros(series.shape, bool), find_cases([tmp_path], Query(False)).cases[0].images[0]
    mask[3:6, 4:9, ::2] = True
    format.write(tmp_path / "result.dcm", [Drawn("organ", 1, "#ffffff", mask.copy)], source)
    assert_same(read_masks(tmp_path)["ct"], {"organ": mask})
