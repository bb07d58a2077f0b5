import h5py
import pytest
from PIL import Image

from kspace_files import write_kspace_file
from tachyvox.case import Query
from tachyvox.errors import UserError
from tachyvox.layouts import fastmri, find_cases

LABELLED, UNLABELLED = Query(labelled=True), Query(labelled=False)


def test_cases_of_a_flat_folder_include_damaged_files(tmp_path):
    write_kspace_file(tmp_path / "a.1.h5", patient_id="p1", acquisition="AXT2")
    write_kspace_file(tmp_path / "b.H5", coils=1, omit=("patient_id", "acquisition"))
    for name in ("broken.h5", "._a.1.h5", "notes.txt"):
        (tmp_path / name).write_text("text")
    cohort = find_cases([tmp_path], LABELLED)
    assert cohort.task == "reconstruction"
    assert [(case.name, case.subject, case.columns) for case in cohort.cases] == [
        ("a.1", "p1", {"acquisition": "AXT2"}),
        ("b", "b", {}),
        ("broken", "broken", {}),
    ]
    assert find_cases([tmp_path / "a.1.h5"], UNLABELLED).cases == cohort.cases[:1]


def test_folders_name_the_sets(tmp_path):
    for folder in ("multicoil_train", "multicoil_val", "multicoil_test_v2"):
        write_kspace_file(tmp_path / folder / "a.h5")
    assert [case.columns["set"] for case in find_cases([tmp_path], UNLABELLED).cases] == ["test", "train", "validation"]
    assert [case.name for case in find_cases([tmp_path], LABELLED).cases] == ["multicoil_train/a", "multicoil_val/a"]
    assert [case.name for case in find_cases([tmp_path / "multicoil_test_v2"], LABELLED).cases] == ["a"]


def test_single_and_multi_coil_folders_are_not_trained_together(tmp_path):
    write_kspace_file(tmp_path / "multicoil_train" / "a.h5")
    write_kspace_file(tmp_path / "singlecoil_train" / "a.h5", coils=1)
    with pytest.raises(UserError, match="mixes single-coil and multi-coil"):
        find_cases([tmp_path], LABELLED)
    assert len(find_cases([tmp_path], UNLABELLED).cases) == 2


def test_another_hdf5_file_beside_images_is_not_kspace(tmp_path):
    assert not fastmri.recognises(tmp_path)
    with h5py.File(tmp_path / "weights.h5", "w") as file:
        file["layer"] = [1.0]
    assert fastmri.recognises(tmp_path)  # so that the file is refused by name
    Image.new("L", (8, 8)).save(tmp_path / "picture.png")
    assert not fastmri.recognises(tmp_path)
