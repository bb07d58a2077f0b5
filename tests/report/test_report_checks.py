"""What comes with the reports: odd scans, the warning of leaks, a run's record, and the seconds of each stage."""

import json
import random
import re
import shutil

import numpy as np
import pytest
import yaml

from commands import evaluate, predict, rows, train
from phantoms import save, voxels, write_dataset
from tachyvox.engine.notes import Lowest
from tachyvox.planning.fingerprint import trait_ranges
from tachyvox.quality.header import oddities
from tachyvox.system.redaction import without_secrets


def split_of(run):
    return json.loads((run / "split.json").read_text())


def pictures(run):
    return re.findall(r'<img src="(.*?)"', (run / "report.html").read_text())


def rewrite_record(run, **changes):
    (run / "run.json").write_text(json.dumps({**json.loads((run / "run.json").read_text()), **changes}))


def test_the_worst_few_do_not_depend_on_the_order_or_on_the_processes():
    offers = [(f"case {n % 40}", (n * 7 % 23) / 23, n) for n in range(200)] + [("empty", float("nan"), 0)]
    expected = list({case: None for _, case in sorted((score, case) for case, score, _ in offers[:-1])})[:8]
    kept = []
    for processes in (1, 3):
        random.Random(processes).shuffle(offers)
        shares, drawn = [Lowest(8) for _ in range(processes)], []
        for turn, (case, score, part) in enumerate(offers):
            shares[turn % processes].offer(case, score, lambda: drawn.append(1) or (case, part), part)  # noqa: B023
        for other in shares[1:]:
            shares[0].merge(other)
        kept.append(shares[0].examples)
        assert len(drawn) < 45 * processes
    assert kept[0] == kept[1]
    assert [case for case, _ in kept[0]] == expected


@pytest.mark.parametrize(
    ("trained", "scan", "odd"),
    [
        ([(5, 120), (40, 3000)], (9000, 60_000), []),  # MRI, whose scale is arbitrary
        ([(5, 300), (9, 340)], (700, 32_000), ["high"]),
        ([(5, 300), (9, 340)], (-1000, 400), ["low"]),
        ([(-1024, 300), (-1000, 500)], (-3024, 700), []),  # CT, padded otherwise
        ([(-1024, 300), (-1000, 500)], (0, 1400), ["low"]),
        ([(-1024, 300), (-1000, 500)], (0, 1), ["low", "high"]),
        ([(-1024, -50), (-1000, 90)], (-1000, 200), []),
    ],
)
def test_which_intensities_are_unlike_training(trained, scan, odd):
    names = ("low intensity", "high intensity")
    ranges = trait_ranges(dict(zip(names, one, strict=True)) for one in trained)
    assert [phrase.split()[0] for phrase in oddities(ranges, dict(zip(names, scan, strict=True)))] == odd


def test_inference_names_odd_scans_and_empty_predictions_also_when_repeated(model, tmp_path, capsys):
    scans, out = write_dataset(tmp_path / "data", cases=2, first=20) / "images", tmp_path / "out"

    def reasons():
        return {row["case"]: row["reason"] for row in rows(out / "quality.csv")}

    predict(scans, out, model=model)
    usual = reasons()
    assert not any("in training" in reason for reason in usual.values())
    assert re.search(r"Took [\d.]+ s: reading [\d.]+ s, network [\d.]+ s, writing", capsys.readouterr().out)

    save(scans / "thick.nii.gz", voxels(scans / "case_20.nii.gz")[..., ::3], np.diag([1, 1, 3, 1]))
    predict(scans, out, model=model)
    expected, written = reasons(), (out / "thick_seg.nii.gz").stat().st_mtime_ns
    assert expected["thick"].endswith("spacing (foot–head) is 3, but was 1 in training")
    for sheet in (False, True):
        capsys.readouterr()
        predict(scans, out, model=model, contact_sheet=sheet)
        assert list(reasons().items()) == list(expected.items())
        assert f"thick: {expected['thick']}" in capsys.readouterr().err
    assert re.findall("<b>(.*?)</b>", (out / "contact_sheet.html").read_text()) == list(expected)
    assert (out / "thick_seg.nii.gz").stat().st_mtime_ns == written

    predict(scans / "case_20.nii.gz", out, model=model, remove_small_mm3=1e6)
    assert next(iter(reasons().items())) == ("case_20", "the prediction is empty")
    predict(scans / "case_20.nii.gz", out, model=model)
    assert reasons() == expected


def test_a_leak_is_found_by_content_and_not_by_name(data, model, tmp_path, capsys):
    (first, second, *_), test = split_of(model)["train"], write_dataset(tmp_path / "test", cases=1, first=20)
    for kind in ("images", "labels"):
        (test / kind / "case_20.nii.gz").rename(test / kind / f"{second}.nii.gz")
    assert "warnings" not in evaluate(test, tmp_path / "clean", model=model)

    save(test / "images" / "renamed.nii", voxels(data / "images" / f"{first}.nii.gz"))
    save(test / "labels" / "renamed.nii", voxels(data / "labels" / f"{first}.nii.gz")[::-1])
    summary = evaluate(test, tmp_path / "leaky", model=model)
    assert summary["in_training"] == ["renamed"]
    said = f"renamed is the same image as the training case {first}"
    assert all(
        said in text
        for text in (summary["warnings"][0], capsys.readouterr().err, (tmp_path / "leaky" / "report.html").read_text())
    )


def test_a_leak_is_found_by_subject_and_in_any_member_of_an_ensemble(tmp_path):
    source = write_dataset(tmp_path / "source", cases=4)

    def add(root, subject, session, seed):
        stem = f"sub-{subject}/ses-{session}/anat/sub-{subject}_ses-{session}_T1w"
        save(root / f"{stem}.nii.gz", voxels(source / "images" / f"case_{seed}.nii.gz"))
        save(root / f"derivatives/labels/{stem}_dseg.nii.gz", voxels(source / "labels" / f"case_{seed}.nii.gz"))
        (root / "dataset_description.json").write_text('{"Name": "x", "BIDSVersion": "1.8.0"}')

    for seed, (folder, subject) in enumerate((("train", "a"), ("train", "b"), ("test", "a"), ("test", "b"))):
        add(tmp_path / folder, subject, folder, seed)
    short = {"epochs": 1, "steps_per_epoch": 1, "folds": 2, "num_workers": 0}
    runs = [train(tmp_path / "train", tmp_path / str(fold), fold=fold, **short) for fold in (0, 1)]
    (leaked,) = evaluate(tmp_path / "test", tmp_path / "one", model=runs[0])["in_training"]
    assert leaked[:5] == split_of(runs[0])["train"][0][:5]
    assert len(evaluate(tmp_path / "test", tmp_path / "both", model=list(map(str, runs)))["in_training"]) == 2


def test_a_run_whose_plan_lost_its_traits_is_applied_and_extended(data, short_run, tmp_path):
    run = shutil.copytree(short_run, tmp_path / "run")
    plan = yaml.safe_load((run / "plan.yaml").read_text())
    del plan["traits"]
    (run / "plan.yaml").write_text(yaml.safe_dump(plan))
    assert evaluate(data, tmp_path / "scores", model=run)["in_training"] == split_of(run)["train"]
    train(data, run, epochs=3)
    _, session = json.loads((run / "run.json").read_text())["sittings"]
    assert session["command"].startswith(f"tachyvox train {data} --output_dir {run} --epochs 3")
    assert " of 3</b>" in (run / "report.html").read_text()


def test_a_run_that_died_before_its_report_gets_the_same_pictures(data, short_run, tmp_path):
    run = shutil.copytree(short_run, tmp_path / "run")
    (run / "report.html").unlink()
    rewrite_record(run, result={})
    assert pictures(train(data, run)) == pictures(short_run) != []


def test_training_on_everything_still_gives_curves(data, tmp_path):
    page = (train(data, tmp_path, fold="all", epochs=1, steps_per_epoch=1, num_workers=0) / "report.html").read_text()
    assert "There is no validation score" in page
    assert "<polyline" in page


@pytest.mark.parametrize("broken", ["report.pictures.drawn", "tasks.segmentation.pictures.plane_panels"])
def test_a_fault_in_drawing_costs_no_result(broken, data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(f"tachyvox.{broken}", lambda *_: 1 / 0)
    run = train(data, tmp_path / "run", epochs=1, steps_per_epoch=1, num_workers=0)
    assert json.loads((run / "run.json").read_text())["result"]["best_epoch"] == 1
    assert "could not be made (ZeroDivisionError" in capsys.readouterr().err


def test_passwords_are_not_recorded():
    given = {"handler": {"uri": "postgresql://ann:p@ss@localhost/db?sig=abc", "api_key": "k"}, "model": ["/a/b@c?"]}
    hidden = {"handler": {"uri": "postgresql://localhost/db", "api_key": "***"}, "model": ["/a/b@c?"]}
    assert without_secrets(given) == without_secrets(hidden) == hidden
    assert without_secrets(["hf://lab/net@v1", "hf://me:hush@lab/net"]) == ["hf://lab/net@v1", "hf://lab/net"]


def test_a_leak_is_found_in_the_run_that_was_fine_tuned_from(data, short_run, tmp_path):
    other = write_dataset(tmp_path / "other", cases=2, first=20)
    tuned = train(other, tmp_path / "tuned", model=short_run, epochs=1, steps_per_epoch=1, num_workers=0)
    summary = evaluate(data, tmp_path / "scores", model=tuned)
    assert summary["in_training"] == split_of(short_run)["train"]
    assert "(before fine-tuning)" in summary["warnings"][0]


def test_an_evaluation_into_a_runs_folder_spares_its_report(short_run, data, tmp_path):
    run = shutil.copytree(short_run, tmp_path / "run")
    evaluate(data, run, model=run)
    assert (run / "report.html").read_bytes() == (short_run / "report.html").read_bytes()
    assert "Evaluation of" in (run / "scores.html").read_text()
