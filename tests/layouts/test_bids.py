"""The BIDS layout reads names, sidecars and tables only, so the images here are empty files."""

import json
from pathlib import Path

import pytest

from tachyvox.case import Case, Query
from tachyvox.errors import UserError
from tachyvox.layouts import find_cases
from tachyvox.layouts.bids.derivatives import derivative_path, describe_derivatives
from tachyvox.outputs import Outputs


def add(root, names, datatype="anat", text=""):
    for name in names.split():
        folders = [word for word in name.split("_") if word.startswith(("sub-", "ses-"))]
        path = root.joinpath(*folders, datatype, name if "." in name else f"{name}.nii.gz")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def dataset(root, images, labels="", datatype="anat"):
    add(root, images, datatype)
    add(root / "derivatives/manual", labels, datatype)
    return root


def read(root, labelled=True, **query):
    return find_cases([root], Query(labelled, **query))


def stems(sources):
    return [source.path.name.partition(".")[0] for source in sources]


def test_sessions_runs_and_tables(tmp_path, caplog):
    images = "sub-007_ses-a_run-1_T2w sub-007_ses-a_run-10_T2w sub-2_T1w"
    dataset(tmp_path, images, "sub-007_ses-a_run-1_T2w_seg-manual sub-2_T1w_seg-manual sub-3_T1w_seg-manual")
    (tmp_path / "participants.tsv").write_bytes(b"\xef\xbb\xbfParticipant_ID\tSite\r\n\r\n007\tB\r\n")
    (tmp_path / "sub-007/sub-007_sessions.tsv").write_text("session_id\tage\nses-a\t40\n")
    found = read(tmp_path)
    first, second = found.cases
    assert (found.layout, found.info.suffixes, found.info.channels) == ("bids", (("_seg-manual",),), ())
    assert (first.name, first.subject) == ("sub-007/ses-a/anat/sub-007_ses-a_run-1_T2w", "sub-007")
    assert first.columns == {
        **{"participant_id": "sub-007", "site": "B", "session_id": "ses-a", "age": "40"},
        **{"sub": "007", "ses": "a", "run": "1", "contrast": "T2w"},
    }
    assert second.columns == {"participant_id": "sub-2", "sub": "2", "contrast": "T1w"}
    assert len(caplog.records) == 1
    assert "run-10_T2w.nii.gz: no label" in caplog.text and "sub-3_T1w_seg-manual.nii.gz: no image" in caplog.text


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id\tsite\n1\tA\n", "participant_id"),
        ("participant_id\tx\n1\tA\nsub-1\tB\n", "sub-1"),
        ("participant_id\tx\n\tA\n", "no participant_id"),
    ],
)
def test_bad_participants_are_refused(tmp_path, table, message):
    (dataset(tmp_path, "sub-1_T1w") / "participants.tsv").write_text(table)
    with pytest.raises(UserError, match=message):
        read(tmp_path, labelled=False)


@pytest.mark.parametrize(
    ("label", "suffix"),
    [
        ("sub-1_run-1_T2w_seg", "_seg"),
        ("sub-1_run-1_T2w_label-SC_seg", "_label-SC_seg"),
        ("sub-1_run-1_label-SC_mask", "_label-SC_mask"),
        ("sub-1_run-1_desc-rater1_dseg", "_desc-rater1_dseg"),
        ("sub-1_run-1_desc-T2w_dseg", "_dseg"),
    ],
)
def test_label_styles(tmp_path, label, suffix):
    dataset(tmp_path, "sub-1_run-1_T2w sub-1_run-2_T2w sub-1_T2w", label)
    for asked in ((), ((suffix,),), ((suffix[1:],),)):
        found = read(tmp_path, label_suffix=asked)
        assert [stems(case.images + case.labels[0]) for case in found.cases] == [["sub-1_run-1_T2w", label]]
        assert found.info.suffixes == ((suffix,),)


def test_a_subject_without_a_row_is_noted(tmp_path, caplog):
    (dataset(tmp_path, "sub-01_T1w") / "participants.tsv").write_text("participant_id\tsite\n1\tA\n")
    caplog.set_level("INFO")
    assert "site" not in read(tmp_path, labelled=False).cases[0].columns
    assert "participants.tsv: sub-01" in caplog.text


def test_classes_and_raters(tmp_path):
    labels = "sub-1_T2w_a sub-1_T2w_b sub-1_T2w_lesion sub-2_T2w_b sub-2_T2w_lesion sub-3_T2w_a"
    dataset(tmp_path, "sub-1_T2w sub-2_T2w sub-3_T2w", labels)
    found = read(tmp_path, label_suffix=(("b", "a"), ("lesion",)))
    assert [[stems(raters) for raters in case.labels] for case in found.cases] == [
        [["sub-1_T2w_b", "sub-1_T2w_a"], ["sub-1_T2w_lesion"]],
        [["sub-2_T2w_b"], ["sub-2_T2w_lesion"]],
    ]
    for asked in ((), (("a",), ("leison",))):
        with pytest.raises(UserError, match=r"_a \(2 of 3 images\)\n  _b .*\n  _lesion"):
            read(tmp_path, label_suffix=asked)


def test_ambiguous_labels(tmp_path):
    dataset(tmp_path, "sub-1_T1w sub-1_T2w", "sub-1_dseg")
    with pytest.raises(UserError, match=r"Set contrasts.*\n.*T1w, T2w"):
        read(tmp_path)
    assert len(read(tmp_path, contrasts=("T2w",)).cases) == 1
    add(tmp_path / "derivatives/other", "sub-1_dseg")
    with pytest.raises(UserError, match="PIPELINE/_dseg"):
        read(tmp_path, contrasts=("T2w",))
    (case,) = read(tmp_path, contrasts=("T2w",), label_suffix=(("other/dseg",),)).cases
    assert case.labels[0][0].path == tmp_path / "derivatives/other/sub-1/anat/sub-1_dseg.nii.gz"


def test_contrasts_as_channels(tmp_path, caplog):
    dataset(tmp_path, "sub-1_T1w sub-1_T2w sub-1_FLAIR sub-2_T1w", "sub-1_T1w_seg sub-2_T1w_seg")
    found = read(tmp_path, contrasts=("T2w", "T1w"), multichannel=True)
    assert [stems(case.images + case.labels[0]) for case in found.cases] == [
        ["sub-1_T2w", "sub-1_T1w", "sub-1_T1w_seg"]
    ]
    assert found.info.channels == ("T2w", "T1w") and "sub-2_T1w.nii.gz: no T2w" in caplog.text
    assert [len(c.images) for c in read(tmp_path, False, contrasts=("T2w", "T1w"), multichannel=True).cases] == [2, 1]
    for query in ({"multichannel": True}, {"contrasts": ("T2",)}):
        with pytest.raises(UserError, match=r"T1w \(2 images\)"):
            read(tmp_path, **query)


def test_pixel_size_is_inherited_also_below_the_root(tmp_path):
    dataset(tmp_path, "sub-1_sample-a_SEM.png sub-1_sample-b_SEM.ome.tif sub-1_sample-a_photo.jpg", datatype="micr")
    with pytest.raises(UserError, match=r"PixelSize.*\n.*sample-a_SEM.png"):
        read(tmp_path, labelled=False)
    (tmp_path / "SEM.json").write_text('{"PixelSize": [1, 2], "PixelSizeUnits": "um"}')
    (tmp_path / "TEM.json").write_text('{"PixelSizeUnits": "nm"}')
    (tmp_path / "samples.tsv").write_text("sample_id\tparticipant_id\tkind\nsample-b\tsub-1\ttissue\n")
    add(tmp_path, "sub-1_sample-b_SEM.json", "micr", '{"PixelSize": [4, 8, 9]}')
    for path in (tmp_path, tmp_path / "sub-1", tmp_path / "sub-1/micr"):
        assert [c.images[0].pixel_size_mm for c in read(path, False).cases] == [(0.001, 0.002), (0.004, 0.008)]
    (case,) = read(tmp_path / "sub-1/micr/sub-1_sample-b_SEM.ome.tif", False).cases
    assert (case.name, case.columns["kind"]) == ("sub-1/micr/sub-1_sample-b_SEM", "tissue")
    assert case.images[0].pixel_size_mm == (0.004, 0.008)


def test_inference_takes_raw_scans_only(tmp_path, monkeypatch):
    dataset(tmp_path, "sub-1_ct sub-1_ct_seg sub-1_mask sub-2_ct", "sub-1_ct_seg sub-3_ct", "ct")
    add(tmp_path / "sourcedata", "sub-4_ct")
    found = read(tmp_path, labelled=False)
    assert [(case.name, case.labels) for case in found.cases] == [("sub-1/ct/sub-1_ct", ()), ("sub-2/ct/sub-2_ct", ())]
    assert found.info.channels == ("CT",)
    monkeypatch.chdir(tmp_path / "sub-2")
    assert [case.name for case in read(Path(), labelled=False).cases] == ["sub-2/ct/sub-2_ct"]


def test_a_subject_in_two_roots_is_one_subject(tmp_path):
    roots = [dataset(tmp_path / name, "sub-1_T1w", "sub-1_T1w_seg") for name in "ab"]
    cases = find_cases(roots, Query(True)).cases
    assert [(c.name, c.subject) for c in cases] == [(f"{name}/sub-1/anat/sub-1_T1w", "sub-1") for name in "ab"]
    assert len({derivative_path(case, "dseg") for case in cases}) == 2


@pytest.mark.parametrize(
    ("stem", "arguments", "expected"),
    [
        ("sub-1_T2w", ("dseg",), "sub-1_desc-T2w_dseg"),
        ("sub-1_run-2_acq-x_T1w", ("mask", "côte gauche"), "sub-1_acq-x_run-2_label-coteGauche_desc-T1w_mask"),
        ("sub-1_desc-pre_T2w", ("probseg", "C1-2", "entropy"), "sub-1_label-C1+2_desc-pre+T2w+entropy_probseg"),
        ("sub-1_T2w", ("mask", "../肝"), "sub-1_label-u809d_desc-T2w_mask"),
    ],
)
def test_derivative_names(stem, arguments, expected):
    assert str(derivative_path(Case(f"sub-1/anat/{stem}", "sub-1", ()), *arguments)) == f"sub-1/anat/{expected}"


def test_outputs_read_back_as_labels(tmp_path):
    dataset(tmp_path, "sub-1_T1w sub-1_T2w sub-1_desc-pre_T2w sub-1_ses-a_run-1_T2w")
    output, cases = tmp_path / "derivatives/tachyvox", read(tmp_path, labelled=False).cases
    for _ in range(2):
        describe_derivatives(Outputs(output, "predict"), {2: "grey matter", 0: "background", 1: "cord"})
    for suffix, arguments in {"label-cord_mask": ("mask", "cord"), "dseg": ("dseg",)}.items():
        paths = [output / f"{derivative_path(case, *arguments)}.nii.gz" for case in cases]
        add(output, " ".join(path.name for path in paths))
        found = read(tmp_path, label_suffix=((suffix,),))
        assert [case.labels[0][0].path for case in found.cases] == paths and len(set(paths)) == 4
    assert found.info.labels == {"cord": (1,), "grey matter": (2,)}
    description = json.loads((output / "dataset_description.json").read_text())
    assert (description["DatasetType"], description["GeneratedBy"][0]["Name"]) == ("derivative", "tachyvox")


def test_another_datasets_description_is_kept(tmp_path):
    (tmp_path / "dataset_description.json").write_text('{"Name": "raw"}')
    with pytest.raises(UserError, match="did not make"):
        describe_derivatives(Outputs(tmp_path, "predict"), {1: "cord"})
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"Name": "raw"}']
