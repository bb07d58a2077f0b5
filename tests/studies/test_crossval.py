import json
import os
import shutil
import signal

import numpy as np
import pytest

from commands import SHORT, column, largest_difference, refusal, rows, run, weights
from phantoms import write_dataset
from tachyvox.engine.trainer import SupervisedTrainer
from tachyvox.phantom import write_classes
from tachyvox.settings import parse_settings
from tachyvox.studies.crossval import Study
from tachyvox.studies.folds import find_folds

CASES = [f"case_{number}" for number in range(6)]


def crossval(data, folder, **settings):
    run("crossval", data, output_dir=folder, **{**SHORT, "epochs": 1, "folds": 2, **settings})
    return folder


def read(path):
    return json.loads(path.read_text())


def folds_of(data, **settings):
    given = parse_settings({"dataset_dir": data, **settings}, "training")
    return find_folds(given, parse_settings({}, "evaluation"))


@pytest.fixture(scope="module")
def study(data, tmp_path_factory):
    return crossval(data, tmp_path_factory.mktemp("study") / "cv")


def test_each_case_is_scored_once_by_the_fold_that_has_not_seen_it(study):
    assert read(study / "crossval.json")["folds"] == ["fold_0", "fold_1"]
    pooled, summary = rows(study / "metrics.csv"), read(study / "summary.json")
    assert sorted(row["case"] for row in pooled) == sorted(CASES * 2)
    for row in pooled:
        fold = study / f"fold_{row.pop('fold')}"
        assert row["case"] not in read(fold / "split.json")["train"]
        assert row in rows(fold / "validation" / "metrics.csv")
    assert summary["cases"] == 6
    assert summary["metrics"]["dice"]["mean"] == pytest.approx(np.mean(column(study / "metrics.csv", "dice")))
    assert summary["folds"]["fold_1"]["metrics"] == read(study / "fold_1/validation/summary.json")["metrics"]
    assert "fold_1" in (study / "report.html").read_text()


def test_a_signal_stops_it_and_folds_done_singly_give_the_same(data, study, tmp_path, monkeypatch, capsys):
    def signalling(trainer, loss):
        os.kill(os.getpid(), signal.SIGTERM)
        count_step(trainer, loss)

    count_step, folder = SupervisedTrainer._count_step, tmp_path / "cv"
    crossval(data, folder, fold=1)
    assert "once fold 0 is done" in capsys.readouterr().err
    finished = {path: path.stat().st_mtime_ns for path in folder.glob("fold_1/**/*.*")}
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="75"):
        patch.setattr(SupervisedTrainer, "_count_step", signalling)
        crossval(data, folder)
    assert "not finished" in refusal(run, "compare", folder, study)
    crossval(data, folder)
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    assert largest_difference(weights(folder / "fold_0"), weights(study / "fold_0")) == 0
    assert rows(folder / "metrics.csv") == rows(study / "metrics.csv")


@pytest.mark.parametrize("change", [{"folds": 3}, {"learning_rate": 0.1}, {"epochs": "null"}, {"optimizer#lr": 0.1}])
def test_changed_settings_are_refused(data, study, change):
    record = (study / "crossval.json").read_text()
    assert "holds another cross-validation" in refusal(crossval, data, study, **change)
    assert (study / "crossval.json").read_text() == record


def test_mistakes_are_refused_before_training_and_leave_nothing(data, study, short_run, tmp_path):
    folder = tmp_path / "cv"
    assert "other cases" in refusal(crossval, write_dataset(tmp_path / "more", cases=7), study)
    assert "no cross-validation's" in refusal(crossval, data, short_run)
    assert "two subjects" in refusal(crossval, write_dataset(tmp_path / "one", cases=1), folder)
    assert "nothing to validate" in refusal(crossval, data, folder, fold="all")
    assert "0 to 1" in refusal(crossval, data, folder, fold=2)
    assert "no column 'site'" in refusal(crossval, data, folder, group_by="site")
    assert "cannot be fold" in refusal(crossval, data, folder, group_by="fold")
    assert "several folds" in refusal(crossval, data, folder, split=short_run / "split.json")
    assert "unet" in refusal(crossval, data, folder, architecture="unit")
    assert not folder.exists()


def test_folds_follow_the_subjects_and_spare_those_held_out(data):
    splits = folds_of(data, folds=10, hold_out="case=case_0,case_1").splits
    assert sorted(split.validation for split in splits) == [(name,) for name in CASES[2:]]
    assert {split.test for split in splits} == {("case_0", "case_1")}


def test_nnunets_folds_are_taken_unless_they_overlap(data, tmp_path):
    def splits_final(*validated):
        folds = [{"train": [name for name in CASES if name not in own], "val": own} for own in validated]
        (copy / "splits_final.json").write_text(json.dumps(folds))

    copy = shutil.copytree(data, tmp_path / "data")
    splits_final(CASES[:1], CASES[1:3], CASES[3:])
    assert [list(split.validation) for split in folds_of(copy).splits] == [CASES[:1], CASES[1:3], CASES[3:]]
    splits_final(CASES[:2], CASES[1:3])
    assert "count twice:\n  case_1" in refusal(crossval, copy, tmp_path / "cv")


def test_a_datasets_own_sets_are_joined_and_its_test_set_is_spared(tmp_path):
    for name, seeds in (("train", range(6)), ("val", range(6, 9)), ("test", range(9, 12))):
        write_classes(tmp_path / "data" / name, seeds, (16, 16))
    folder = crossval(tmp_path / "data", tmp_path / "cv")
    assert sorted(row["case"][-3:] for row in rows(folder / "metrics.csv")) == [f"{seed:03}" for seed in range(9)]
    split = read(folder / "fold_1" / "split.json")
    assert len(split["test"]) == 3 and len(split["train"]) + len(split["validation"]) == 9


def test_no_fold_is_scored_on_cases_that_the_starting_model_has_seen(data, short_run, tmp_path):
    folder = crossval(data, tmp_path / "cv", model=short_run, steps_per_epoch=1)
    assert sorted({row["case"] for row in rows(folder / "metrics.csv")}) == read(short_run / "split.json")["validation"]


def test_one_that_an_earlier_release_began_with_idle_settings_continues(data, tmp_path, monkeypatch):
    halves = [CASES[:3], CASES[3:]]
    (tmp_path / "s.json").write_text(json.dumps([{"train": a, "val": b} for a, b in (halves, halves[::-1])]))
    idle = {"split": tmp_path / "s.json", "stratify_by": "subject", "contrasts": "T2w"}
    assert "can have no effect" in refusal(crossval, data, tmp_path / "cv", **idle)
    with monkeypatch.context() as lenient:
        for module in ("workflows.cohort", "data.split"):
            lenient.setattr(f"tachyvox.{module}.refuse_idle", lambda *_: None)
        crossval(data, tmp_path / "cv", fold=0, **idle)
    assert read(crossval(data, tmp_path / "cv", **idle) / "summary.json")["cases"] == 6


def test_passwords_are_not_recorded(data, tmp_path):
    given = {"dataset_dir": data, "output_dir": tmp_path / "cv", "model": "http://me:hush@127.0.0.1/a.zip?token=hush"}
    assert Study(given)._shaping_settings()["model"] == ["http://127.0.0.1/a.zip"]
