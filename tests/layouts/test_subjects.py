"""One patient, one side: where subjects come from, and what a split and a score then do."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pydicom import uid

import faults
from commands import SHORT, evaluate, largest_difference, last_weights, refusal, rows, run, train
from dicom_files import save_dicom
from kspace_files import write_kspace_file
from phantoms import SHAPE, save, voxels, write_dataset
from tachyvox.case import Case, Cohort, Query, Source
from tachyvox.errors import UserError
from tachyvox.layouts import find_cases, subjects
from tachyvox.phantom import make_phantom

FRAMES = [f"patient{patient:03}_frame{frame:02}" for patient in range(1, 4) for frame in (1, 12)]


def write_nnunet(root, names=FRAMES, first=0):
    for seed, name in enumerate(names, first):
        image, labels = make_phantom(seed, SHAPE)
        save(root / "imagesTr" / f"{name}_0000.nii.gz", image)
        save(root / "labelsTr" / f"{name}.nii.gz", labels)
    return root


def subjects_in(root, **query):
    return [case.subject for case in find_cases([root], Query(True, **query)).cases]


def split_of(folder):
    return json.loads((folder / "split.json").read_text())


def count_subjects(form):
    """Of six people with two cases each. A person's two cases are together, or every case is alone."""
    names = [form.format(person, part) for person in range(1, 7) for part in (1, 2)]
    cases = tuple(Case(name, name, (Source(Path(name)),)) for name in names)
    found = [one.subject for one in subjects.with_subjects(Cohort("folders", "", (), cases), Query(True)).cases]
    assert len(set(found)) == 12 or found[::2] == found[1::2]
    return len(set(found))


@pytest.mark.parametrize(
    "form",
    [
        *("patient{:03}_frame{:02}", "train/patient{:05}/study{}/view1_frontal", "visit{1}/Pat-{0}", "P{:02}_{}"),
        *("sub-A{}_ses-{}_T1w", "case{}_day{}_slice_0001", "la_{:03}_slice{}", "person{}_bacteria_47{}", "p{}/t{}"),
        *("{:08}_00{}", "BraTS-GLI-{:05}-00{}", "site1/{:03}/img{}", "mouse_{}_week{}", "STS_{:03}/series{}/ct"),
        *("100{}_2020-0{}-15", "002_S_029{}_m0{}", "{0}{0}AB_frame{1}"),
    ],
)
def test_names_that_share_a_patient_are_grouped(form):
    assert count_subjects(form) == 6


@pytest.mark.parametrize(
    "form",
    [
        *("hippocampus_{}{}", "case_{}{}", "ISIC_00{}{}", "site{1}_scan{0}", "center{1}/scan{0}", "T{1}_scan0{0}"),
        *(
            "BraTS202{1}_0000{0}",
            "class{1}/frame_{0}",
            "patch_{}{}",
            "pt_{}{}",
            "ratio{}{}_x",
            "fold{1}/img{0}",
            "COVID19_CT_0{}{}",
            "LiTS1{1}_CT_{0}",
            "patient_2021_0{}{}",
            "case_2021_0{}{}",
        ),
    ],
)
def test_other_names_are_not(form):
    assert count_subjects(form) == 12


def test_a_patients_frames_stay_together_and_the_log_shows_how(tmp_path):
    folder = train(write_nnunet(tmp_path / "data"), tmp_path / "run")
    assert {name[:10] for name in split_of(folder)["train"]}.isdisjoint(n[:10] for n in split_of(folder)["validation"])
    log = (folder / "train.log").read_text()
    assert "6 cases of 3 subjects" in log
    assert "their names: patient001 has patient001_frame01, patient001_frame12" in log


def test_a_table_comes_before_a_pattern_and_a_pattern_before_the_names(tmp_path):
    root, pattern = write_nnunet(tmp_path), {"subject_pattern": r"frame(\d+)", "told": frozenset({"subject_pattern"})}
    assert subjects_in(root, **pattern) == ["01", "12"] * 3
    with pytest.raises(UserError, match=r"finds no subject in these names:\s+patient001_frame12"):
        subjects_in(root, **{**pattern, "subject_pattern": "frame(01)"})
    with pytest.raises(UserError, match="no regular expression"):
        subjects_in(root, subject_pattern="(")
    (root / "cases.csv").write_text(
        "case;Patient ID\n" + "".join(f"{name};00{n // 3}\n" for n, name in enumerate(FRAMES))
    )
    assert subjects_in(root, **pattern) == ["000"] * 3 + ["001"] * 3


def test_a_table_gives_k_space_its_subjects(tmp_path):
    for name in "ab":
        write_kspace_file(tmp_path / f"{name}.h5", slices=1)
    (tmp_path / "cases.csv").write_text("file,patient\na.h5,X\nb.h5,X\n")
    assert subjects_in(tmp_path) == ["X", "X"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("case,patient\ncase_0,A\n", r"gives no patient.*\s+case_1"),
        ("case,patient\ncase_0,A\ncase_1,NA\n", r"gives no patient.*\s+case_1"),
        ("case,patient\ncase_0,M\xfcller\ncase_1,B\n".encode("latin-1"), "not UTF-8"),
        ("case,patient\ncase_0,A\ncase_1,B\n".encode("utf-16"), "not UTF-8"),
        ("case,patient\ncase_0,A,3\ncase_1,B\n", "has 3 cells"),
        ("volume,Patient No.\nscan0,A\nscan1,B\n", "none of these cases"),
        ("case,patient\nscan0,A\nscan1,B\n", "none of these cases"),
    ],
)
@pytest.mark.parametrize(
    "write", [lambda root: write_dataset(root, 2), lambda root: write_nnunet(root, ["case_0", "case_1"])]
)
def test_a_patient_table_that_cannot_do_its_job_is_refused(tmp_path, write, content, message):
    (write(tmp_path) / "info.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        subjects_in(tmp_path)


def test_other_tables_are_in_nobodys_way_but_a_workbook_of_patients_is(tmp_path):
    root = write_dataset(tmp_path, 2)
    (root / "notes.csv").write_bytes(b"scanner,\xb5T\n1,2,3\n")
    (root / "clinical.csv").write_text("patient,age\nA,50\n")
    assert subjects_in(root) == ["case_0", "case_1"]
    with zipfile.ZipFile(root / "list.xlsx", "w") as book:
        book.writestr("xl/sharedStrings.xml", "<t>case</t><t>patient</t><t>case_0</t>")
    with pytest.raises(UserError, match="Save it as CSV"):
        subjects_in(root)


@pytest.mark.parametrize(("id_of", "count"), [(lambda patient: f"P{patient}", 4), (lambda patient: "Anonymous", 8)])
def test_dicom_gives_its_patient_id(tmp_path, id_of, count):
    for index in range(8):
        path, pixels = tmp_path / "ab"[index // 4] / f"IM{index}.dcm", np.full((8, 8), index, np.uint16)
        save_dicom(path, pixels, SOPClassUID=uid.ComputedRadiographyImageStorage, PatientID=id_of(index // 2))
    assert len(set(subjects_in(tmp_path))) == count


def test_one_id_for_many_scans_is_an_anonymizers(tmp_path):
    for index in range(10):
        save_dicom(tmp_path / "ab"[index % 2] / f"{index}.dcm", np.ones((8, 8), np.uint16), PatientID="12345")
    assert len(set(subjects_in(tmp_path))) == 10


def test_a_classs_folder_is_no_subject_and_unlabeled_is_no_class(tmp_path):
    for name in ("pT1/a", "pT1/b", "pT2/a", "pT2/b", "unlabeled/a"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (8, 8)).save(tmp_path / f"{name}.png")
    found = find_cases([tmp_path], Query(True))
    assert (found.info.classes, list(found.left_out)) == (("pT1", "pT2"), ["unlabeled/a.png"])
    assert len({case.subject for case in found.cases}) == 4


@pytest.mark.parametrize("column", ["Patient #", "Patient No.", "patient_identifier", "animal_id"])
def test_a_patient_column_however_it_is_headed(tmp_path, column):
    (write_dataset(tmp_path, 2) / "t.csv").write_text(f"case,{column}\ncase_0,p00\ncase_1,P00\n")
    assert subjects_in(tmp_path) == ["P00", "P00"]


def test_a_table_of_lesions_does_not_part_a_patient(tmp_path):
    names = ["patient1_a", "patient1_b", "other", "more"]
    lines = [f"{name},L{lesion}" for name, lesion in zip(names, (1, 2, 2, 3), strict=True)]
    (write_nnunet(tmp_path, names) / "lesions.csv").write_text("\n".join(["case,lesion_id", *lines]))
    assert subjects_in(tmp_path) == ["L3", "patient1", "patient1", "patient1"]
    assert len(set(subjects_in(tmp_path, subject_pattern=".+"))) == 4


def test_marks_for_uncertain_and_missing_are_no_classes_and_patients_stay_together(tmp_path):
    names = [f"train/patient{index // 2:05}/study{index % 2 + 1}/view1_frontal.png" for index in range(8)]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / name)
    cells = ["1.0", "0.0", "1.0", "0.0", "-1.0", "", "NA", "uncertain"]
    (tmp_path / "train.csv").write_text("Path,Pneumonia\n" + "\n".join(map(",".join, zip(names, cells, strict=True))))
    found = find_cases([tmp_path], Query(True, task="classification", class_column=("Pneumonia",)))
    assert found.info.classes == ("0", "1")
    assert [case.subject for case in found.cases] == ["patient00000"] * 2 + ["patient00001"] * 2
    assert found.left_out == dict.fromkeys(names[4:], "no class")
    (tmp_path / "train.csv").write_text(
        "Path,label\n" + "\n".join(f"{name},{(-1) ** n}" for n, name in enumerate(names))
    )
    assert find_cases([tmp_path], Query(True)).info.classes == ("-1", "1")


def test_a_stored_run_keeps_a_split_that_parts_patients(tmp_path, monkeypatch, capsys):
    data = write_nnunet(tmp_path / "data")
    with monkeypatch.context() as patch:
        patch.setattr(subjects, "_by_names", lambda cases: {})
        folder = train(data, tmp_path / "run", epochs=1, folds=6)
    before = split_of(folder)
    train(data, folder, folds=6)
    assert split_of(folder) == before and len(before["validation"]) == 1 and len(rows(folder / "history.csv")) == 2
    assert "has these subjects on both sides" in capsys.readouterr().err
    write_nnunet(data, ["patient009_frame01"], first=9)
    assert "patient009_frame01 is new" in refusal(train, data, folder, folds=6, epochs=3)


def test_a_copy_of_a_scored_image_is_not_trained_on_and_is_listed(tmp_path):
    data = write_dataset(tmp_path / "data", 3)
    for part in ("images", "labels"):
        save(data / part / "copy.nii.gz", voxels(data / part / "case_0.nii.gz").astype(np.float64))
    shutil.copy(data / "images" / "case_1.nii.gz", data / "images" / "bare.nii.gz")
    (tmp_path / "split.json").write_text(json.dumps({"train": ["copy", "case_1", "case_2"], "validation": ["case_0"]}))
    folder = train(data, tmp_path / "run", split=tmp_path / "split.json", epochs=1)
    assert split_of(folder)["train"] == ["case_1", "case_2"]
    left_out = {"images/bare.nii.gz": "no label", "copy": "a copy of case_0, which is scored"}
    assert json.loads((folder / "run.json").read_text())["left_out"] == left_out
    assert "images/bare.nii.gz" in (folder / "report.html").read_text()
    train(data, folder, split=tmp_path / "split.json")  # and it continues
    assert evaluate(data, tmp_path / "scores", model=folder)["left_out"] == {"images/bare.nii.gz": "no label"}
    assert "images/bare.nii.gz" in (tmp_path / "scores" / "report.html").read_text()


def test_fine_tuning_validates_only_on_what_the_model_has_not_seen(data, short_run, tmp_path):
    tuned = train(data, tmp_path / "tuned", model=short_run, fold=1, epochs=1)
    assert split_of(tuned)["validation"]
    assert set(split_of(tuned)["validation"]).isdisjoint(split_of(short_run)["train"])


def test_the_headline_leaves_out_the_patients_that_were_trained_on(tmp_path):
    folder = train(write_nnunet(tmp_path / "data", FRAMES[::2]), tmp_path / "run", fold="all")
    test = write_nnunet(tmp_path / "test", [FRAMES[1], "patient008_frame01", "patient009_frame01"], first=10)
    summary = evaluate(test, tmp_path / "scores", model=folder)
    table = rows(tmp_path / "scores" / "metrics.csv")
    assert summary["in_training"] == [FRAMES[1]] == sorted({row["case"] for row in table if row["in_training"] == "1"})
    assert (summary["cases"], summary["with_cases_in_training"]["cases"]) == (2, 3)
    clean = [float(row["dice"]) for row in table if row["in_training"] == "0"]
    assert summary["metrics"]["dice"]["mean"] == pytest.approx(np.mean(clean))
    run("compare", tmp_path / "scores", tmp_path / "scores", output_dir=tmp_path / "compared")
    assert rows(tmp_path / "compared" / "comparison.csv")[0]["cases"] == "2"
    summary = evaluate(tmp_path / "data", tmp_path / "all", model=folder)
    assert summary["cases"] == 3 and "There are no others" in summary["warnings"][0]


def test_crossval_scores_the_last_weights_and_pools_only_the_same_data(tmp_path):
    data, folder = write_dataset(tmp_path / "data", 2), tmp_path / "cv"
    settings = {**SHORT, **faults.WORSENING, "output_dir": folder, "folds": 2}
    run("crossval", data, fold=0, **settings)
    fold = folder / "fold_0"
    best, scored = (torch.load(fold / "models" / name) for name in ("model.pt", "last.pt"))
    assert largest_difference(scored, last_weights(fold)) == 0 < largest_difference(scored, best)
    again = evaluate(data, tmp_path / "again", model=fold / "models" / "last.pt", subset="validation")
    assert json.loads((fold / "validation" / "summary.json").read_text())["metrics"] == again["metrics"]
    save(data / "labels" / "case_0.nii.gz", make_phantom(7, SHAPE)[1])
    assert "case_0 differs between the dataset and fold_0" in refusal(run, "crossval", data, fold=1, **settings)


def test_a_stored_crossval_keeps_folds_that_part_patients(tmp_path, monkeypatch):
    data, settings = write_nnunet(tmp_path / "data", FRAMES[:2]), {**SHORT, "epochs": 1, "output_dir": tmp_path / "cv"}
    with monkeypatch.context() as patch:
        patch.setattr(subjects, "_by_names", lambda cases: {})
        run("crossval", data, fold=0, **settings)
    run("crossval", data, **settings)
    summary = json.loads((tmp_path / "cv" / "summary.json").read_text())
    assert summary["cases"] == 2 and "part some subjects" in summary["warnings"][0]
