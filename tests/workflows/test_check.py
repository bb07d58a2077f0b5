"""`tachyvox check` and `tachyvox profile`, and the warning of a high data wait."""

import json
import re

import numpy as np
import pytest

from commands import refusal, run, train
from kspace_files import write_kspace_file
from phantoms import save, voxels, write_dataset
from tachyvox import phantom

SLOW_READER = {
    "num_workers": 0,
    "train#dataloader#draw_sample": {"_target_": "faults.slowed", "cut": "@train::draw_sample"},
}


def check(data, **settings):
    run("check", data, device="cpu", **settings)


@pytest.fixture
def untidy(tmp_path):
    data = write_dataset(tmp_path / "data", cases=30, shape=(8, 8, 8))
    (data / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "organ": 1, "lesion": 2}}))
    for case in range(22):
        (data / "images" / f"case_{case}.nii.gz").write_bytes(b"")
    image, label = (voxels(data / kind / "case_29.nii.gz") for kind in ("images", "labels"))
    save(data / "labels" / "case_22.nii.gz", label, np.eye(4) + np.eye(4, k=3) * 500)
    save(data / "labels" / "case_23.nii.gz", label * np.uint8(7))
    save(data / "labels" / "case_24.nii.gz", label * np.float32(0.3))
    save(data / "images" / "case_25.nii.gz", np.stack([image, image], -1))
    return data


def test_every_problem_is_named_at_once_by_its_cause(untidy, tmp_path):
    message = refusal(check, untidy)
    assert message.count("the file is empty") == 1
    assert all(f"case_{case}.nii.gz" in message for case in range(23))
    causes = (
        "does not overlap",
        "does not declare.*\n.*case_23: 7",
        "soft_labels.*\n.*case_24",
        "channel.*\n.*case_25: 2",
    )
    of_training = refusal(train, untidy, tmp_path / "run")
    assert all(re.search(cause, text) for cause in causes for text in (message, of_training))


def test_a_sound_dataset_is_described_and_drawn_without_a_run(tmp_path, capsys):
    data = write_dataset(tmp_path / "data")
    write_dataset(data, cases=1, first=9, affine=np.diag([1, 1, 4, 1]), relabel=lambda labels: labels.clip(0, 1))
    check(data, output_dir=tmp_path / "out", cache_dir=tmp_path / "cache")
    said = capsys.readouterr().out
    assert "7 cases of 7 subjects" in said and "Plan for segmentation" in said and "The cache would hold" in said
    assert re.search(r"case_9: .*spacing \(foot–head\) is 4, where the median is 1", said)
    shares = [100 * (voxels(path) == 2).mean() for path in data.glob("labels/*")]
    assert float(re.search(r"\n  2 +6 +([\d.]+)", said)[1]) == pytest.approx(np.mean(shares), rel=1e-3)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".tachyvox-outputs", "labels.html"]
    page = (tmp_path / "out" / "labels.html").read_text()
    assert page.count("<img") == 21 and page.index("case_9") < page.index("case_0")
    assert {path.parents[1].name for path in (tmp_path / "cache").rglob("*.tachyvox")} == {"survey"}


def test_the_other_tasks_are_checked_too(tmp_path, capsys):
    for seed in range(2):
        write_kspace_file(tmp_path / "kspace" / f"{seed}.h5", seed=seed)
    for index, name in enumerate("aab"):
        save(tmp_path / "classes" / name / f"{index}.nii.gz", phantom.make_phantom(index, (12, 12, 12))[0])
    for name, pictures in (("kspace", 2), ("classes", 9)):
        check(tmp_path / name, output_dir=tmp_path / f"{name}-out")
        assert (tmp_path / f"{name}-out" / "labels.html").read_text().count("<img") == pictures
    assert re.search(r"\n  a +2\n  b +1", capsys.readouterr().out)


def test_a_profile_finds_a_slow_reader_and_leaves_nothing(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tachyvox.engine.profiling.MOST_STEPS", 3)
    run("profile", data, device="cpu", cache="none", epochs=2, steps_per_epoch=70, **SLOW_READER)
    said = capsys.readouterr().out
    parts = {name: float(ms) for name, ms in re.findall(r"\n  (\w+) +([\d.]+) ms", said)}
    assert list(parts) == ["read", "augment", "forward", "backward", "optimizer", "exchange"]
    assert parts["read"] >= 100 and parts["backward"] > 0 == parts["exchange"]
    assert "for 140 steps" in said and "--cache persistent" in said and not list(tmp_path.iterdir())


def test_a_high_data_wait_is_said_once_with_its_remedy(data, tmp_path, monkeypatch):
    monkeypatch.setattr("tachyvox.engine.handlers.LEAST_SECONDS", 0)
    log = (train(data, tmp_path / "run", **SLOW_READER) / "train.log").read_text()
    assert len(re.findall("waits for data.*--num_workers", log)) == 1
