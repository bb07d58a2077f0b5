"""Nobody's work is overwritten, and our own results are never taken for data."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from commands import evaluate, largest_difference, predict, refusal, rows, run, train, weights
from phantoms import SHAPE, save, voxels, write_dataset
from tachyvox import outputs
from tachyvox.case import Query
from tachyvox.errors import UserError
from tachyvox.layouts import find_cases
from tachyvox.outputs import FolderLock, Outputs
from tachyvox.phantom import make_phantom

THEIRS = b"a colleague's work\n"


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for index in range(6):
        (root / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(0, 255, (16, 16), np.uint8)
        Image.fromarray(pixels).save(root / "data" / "ab"[index % 2] / f"{index}.png")
    return root / "data", train(root / "data", root / "run", epochs=1)


def correct(path):
    """As a viewer might: the time stays, to show that only the content counts."""
    status, mask = path.stat(), voxels(path).copy()
    mask[0, 0, 0] = 2
    save(path, mask)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return path.read_bytes()


def test_a_corrected_mask_survives_every_prediction(data, model, short_run, tmp_path):
    mask = predict(data, tmp_path, model=model) / "case_0_seg.nii.gz"
    corrected = correct(mask)
    predict(data, tmp_path, model=model)
    predict(data, tmp_path, model=model, probabilities=True)
    assert (tmp_path / "case_0_label-1_probseg.nii.gz").is_file()
    for change in ({"model": short_run}, {"model": model, "threshold": 0.3}):
        assert f"{mask}: edited since" in refusal(predict, data, tmp_path, **change)
    assert mask.read_bytes() == corrected


def test_two_models_never_mix(data, model, short_run, tmp_path):
    predict(data, tmp_path, model=model, probabilities=True)
    assert "would not all replace" in refusal(predict, data / "images" / "case_0.nii.gz", tmp_path, model=short_run)
    predict(data, tmp_path, model=short_run)
    assert not list(tmp_path.glob("*probseg*"))


def test_another_patients_scan_of_the_same_name_is_refused_but_a_moved_one_is_not(model, pictures, tmp_path):
    for seed, patient in enumerate(("p1", "p2")):
        save(tmp_path / patient / "t1.nii.gz", make_phantom(seed, SHAPE)[0])
        shutil.copy(pictures[0] / "ab"[seed] / f"{seed}.png", tmp_path / patient / "t1.png")
    for name, own in (("t1.nii.gz", model), ("t1.png", pictures[1])):
        out = predict(tmp_path / "p1" / name, tmp_path / f"out{len(name)}", model=own)
        assert f"made from {tmp_path / 'p1' / name}" in refusal(predict, tmp_path / "p2" / name, out, model=own)
        predict(shutil.move(tmp_path / "p1" / name, tmp_path), out, model=own)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("evaluate", name) for name in ("metrics.csv", "summary.json", "report.html")),
        *(("pack", "model.zip"), ("export", "model.ts"), ("export", "model.ts.json"), ("compare", "comparison.csv")),
        *(("check", "labels.html"), ("train", "report.html"), ("predict", "contact_sheet.html")),
    ],
)
def test_a_command_replaces_its_own_file_and_nobody_elses(command, name, data, short_run, tmp_path):
    out, applied = tmp_path / "out", {"model": short_run, "device": "cpu"}
    (tmp_path / "m.csv").write_text("case,label,dice\na,1,0.5\nb,1,0.6\n")
    action = {
        "evaluate": lambda: evaluate(data, out, subset="validation", **applied),
        "predict": lambda: predict(data / "images" / "case_0.nii.gz", out, contact_sheet=True, **applied),
        "pack": lambda: run("pack", short_run, output=out / "model.zip"),
        "export": lambda: run("export", short_run, output=out / "model.ts"),
        "compare": lambda: run("compare", tmp_path / "m.csv", tmp_path / "m.csv", output_dir=out),
        "check": lambda: run("check", data, output_dir=out, device="cpu"),
        "train": lambda: train(data, out, epochs=next(epochs)),
    }[command]
    epochs = iter(range(1, 9))
    out.mkdir()
    (out / name).write_bytes(THEIRS)
    assert f"{out / name}: not ours" in refusal(action)
    assert (out / name).read_bytes() == THEIRS
    (out / name).unlink()
    action()
    action()
    (out / name).write_bytes(THEIRS)
    assert f"{out / name}: edited" in refusal(action)
    assert (out / name).read_bytes() == THEIRS


def test_a_plan_that_lies_where_the_runs_own_goes_is_kept(data, short_run, tmp_path):
    (tmp_path / "plan.yaml").write_text("# why I chose this\n" + (short_run / "plan.yaml").read_text())
    train(data, tmp_path, plan=tmp_path / "plan.yaml", epochs=1)
    assert (tmp_path / "plan.given.yaml").read_text().startswith("# why I chose this")


def test_notes_in_a_runs_history_are_not_lost_by_extending_it(data, short_run, tmp_path):
    history = shutil.copytree(short_run, tmp_path / "run") / "history.csv"
    history.write_text(history.read_text().replace("\n", ",mine\n"))
    assert "history.csv was edited" in refusal(train, data, history.parent, epochs=3)


@pytest.mark.parametrize("action", [predict, evaluate])
def test_two_commands_cannot_share_a_folder(action, data, model, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "LOCK_SECONDS", 0)
    lock = FolderLock(tmp_path)
    lock.take()
    assert "Another run is using" in refusal(action, data, tmp_path, model=model)


def test_our_predictions_are_neither_labels_nor_scans_until_someone_corrects_them(model, tmp_path):
    save(tmp_path / "d" / "a.nii.gz", make_phantom(0, SHAPE)[0])
    for _ in range(2):
        predict(tmp_path / "d", tmp_path / "d", model=model, probabilities=True)
    assert [case.name for case in find_cases([tmp_path / "d"], Query(False)).cases] == ["a"]
    assert "results that tachyvox wrote" in refusal(evaluate, tmp_path / "d", tmp_path / "scores", model=model)
    assert "is a result of tachyvox" in refusal(predict, tmp_path / "d" / "a_seg.nii.gz", tmp_path / "o", model=model)
    renamed = (tmp_path / "d" / "a_seg.nii.gz").rename(tmp_path / "d" / "a_mask.nii.gz")
    assert "results that tachyvox wrote" in refusal(evaluate, tmp_path / "d", tmp_path / "scores", model=model)
    correct(renamed)
    assert evaluate(tmp_path / "d", tmp_path / "scores", model=model)["cases"] == 1


def test_predictions_among_bids_derivatives_are_no_labels_and_have_their_sidecars(model, tmp_path):
    scan = save(tmp_path / "sub-01" / "anat" / "sub-01_space-own_res-2_T1w.nii.gz", make_phantom(0, SHAPE)[0])
    scan.with_name("sub-01_space-own_res-2_T1w.json").write_text('{"Resolution": "2 mm", "EchoTime": 1}')
    out = predict(tmp_path, tmp_path / "derivatives" / "tachyvox", model=model)
    sidecar = json.loads((out / "sub-01" / "anat" / "sub-01_space-own_res-2_desc-T1w_dseg.json").read_text())
    assert sidecar == {"Resolution": "2 mm", "SpatialReference": f"sub-01/anat/{scan.name}"}
    with pytest.raises(UserError, match="results that tachyvox wrote"):
        find_cases([tmp_path], Query(True))


def test_an_unreadable_picture_costs_a_classifier_only_its_own_row(pictures, tmp_path):
    data = shutil.copytree(pictures[0], tmp_path / "data")
    (data / "a" / "0.png").write_bytes(b"no picture")
    assert "0.png" in refusal(predict, data, tmp_path / "out", model=pictures[1])
    assert len(rows(tmp_path / "out" / "predictions.csv")) == 5
    (row,) = rows(tmp_path / "out" / "left_out.csv")
    assert row["name"] == "a/0" and str(tmp_path) not in row["reason"]


def test_what_the_first_release_predicted_is_kept_and_never_replaced(data, model, short_run, tmp_path):
    from tachyvox.data.disk_cache import file_signature
    from tachyvox.draws import digest
    from tachyvox.workflows.trained import open_models

    scan = data / "images" / "case_0.nii.gz"
    (case,) = find_cases([scan], Query(False)).cases
    origin = digest(digest(open_models([str(model)]).content_hash, {"amp": False}, {}), file_signature(case))
    entry = {"format_version": 1, "origin": origin, "files": ["case_0_seg.nii.gz"], "flags": []}
    (tmp_path / ".tachyvox-predictions").write_text(json.dumps(entry))
    (tmp_path / "case_0_seg.nii.gz").write_bytes(THEIRS)
    predict(scan, tmp_path, model=model)
    assert "from tachyvox 0.1.0" in refusal(predict, scan, tmp_path, model=short_run)
    assert (tmp_path / "case_0_seg.nii.gz").read_bytes() == THEIRS


def test_a_strangers_ledger_reaches_nothing_outside_its_folder(tmp_path):
    with Outputs(tmp_path / "out", "evaluate").writing() as folder:
        (folder / "a").write_bytes(THEIRS)
    ledger = tmp_path / "out" / outputs.LEDGER
    ledger.write_text(ledger.read_text().replace('"a"', '"../b"'))
    (tmp_path / "b").write_bytes(THEIRS)
    assert Outputs(tmp_path / "out", "evaluate").names == []


def test_names_that_are_not_utf_8_and_classes_in_other_scripts(tmp_path):
    data, name = write_dataset(tmp_path / "data", 2), os.fsdecode(b"caf\xe9")
    for part in ("images", "labels"):
        (data / part / "case_0.nii.gz").rename(data / part / f"{name}.nii.gz")
    (data / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "肝臓 1": 1, "脾臓 1": 2}}))
    folder = train(data, tmp_path / "run", epochs=1)
    train(data, folder)
    predict(data, tmp_path / "out", model=folder, probabilities=True)
    assert (tmp_path / "out" / f"{name}_label-肝臓-1_probseg.nii.gz").is_file()
    assert evaluate(data, tmp_path / "scores", predictions=tmp_path / "out")["cases"] == 2


def test_handlers_of_ones_own_leave_the_run_whole_and_monais_prints_the_loss(data, short_run, tmp_path, capsys):
    handler = {"_target_": "StatsHandler", "name": "own", "tag_name": "train_loss"}
    handler["output_transform"] = "$monai.handlers.from_engine(['loss'], first=True)"
    folder = train(data, tmp_path / "run", **{"train#handlers": [handler]})
    assert largest_difference(weights(folder), weights(short_run)) == 0
    assert capsys.readouterr().out.count("train_loss: ") == 6


def test_a_handler_replaces_the_trainers_own_of_its_kind_and_may_end_the_run(data, short_run, tmp_path):
    history = {"_target_": "tachyvox.engine.handlers.History", "validator": "@validate::evaluator"}
    schedule = {"_target_": "tachyvox.engine.handlers.LearningRateSchedule", "decay": 0}
    folder = train(data, tmp_path / "run", **{"train#handlers": [history, schedule]})
    assert len(rows(folder / "history.csv")) == 2 and largest_difference(weights(folder), weights(short_run)) > 0
    folder = train(data, tmp_path / "ended", **{"train#handlers": [{"_target_": "faults.EndsTheRun"}]})
    assert [row["step"] for row in rows(folder / "history.csv")] == ["2"] and weights(folder)
