"""The manual's fourth task, added to a copy of the bundle as one package and one line."""

import json
import shutil
import zipfile

import pytest

from commands import SHORT, Process, arguments, column, largest_difference, rows, weights
from manual import examples
from phantoms import voxels
from tachyvox.bundle_files import BUNDLE_ROOT

# One process for all commands, since each would spend most of its time on imports.
SCRIPT = "import json, sys; from tachyvox.cli import main; [main(words) for words in json.loads(sys.argv[1])]"


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkout")
    scripts = shutil.copytree(BUNDLE_ROOT, root / "bundle") / "scripts"
    shutil.copy(BUNDLE_ROOT.parent / "LICENSE", root)
    code, line = examples("how-to/add-a-task.md", "python")
    tasks = scripts / "tachyvox" / "tasks"
    (tasks / "share").mkdir()
    (tasks / "share" / "__init__.py").touch()
    (tasks / "share" / "task.py").write_text(code)
    (tasks / "__init__.py").write_text((tasks / "__init__.py").read_text().replace("TASKS = {\n", "TASKS = {\n" + line))
    return lambda *words, after="": Process("-c", SCRIPT + after, json.dumps(words), PYTHONPATH=str(scripts)).succeed()


def test_a_fourth_task_goes_through_every_command(commands, data, tmp_path):
    run, study, bundle, scan = tmp_path / "run", tmp_path / "cv", tmp_path / "share.zip", data / "images/case_0.nii.gz"
    share, plain = {**SHORT, "task": "share"}, {"amp": False, "device": "cpu"}
    loading = f"; import tachyvox; print('loaded', tachyvox.load({str(bundle)!r}, **{plain})({str(scan)!r}))"
    said = commands(
        arguments("check", data, output_dir=tmp_path / "look", task="share"),
        arguments("train", data, output_dir=run, **{**share, "epochs": 6, "steps_per_epoch": 15}),
        arguments("pack", run, output=bundle),
        arguments("predict", data, output_dir=tmp_path / "out", model=bundle, contact_sheet=True, **plain),
        arguments("evaluate", data, output_dir=tmp_path / "scores", model=run, **plain),
        arguments("crossval", data, output_dir=study, folds=2, **share),
        arguments("predict", data, output_dir=tmp_path / "together", model=study, **plain),
        arguments("compare", study, tmp_path / "scores", output_dir=tmp_path / "compared"),
        after=loading,
    ).output
    assert "could not be made" not in said

    errors, result = column(run / "history.csv", "val_error"), json.loads((run / "run.json").read_text())["result"]
    assert result["best_score"] == min(errors) < max(errors) / 2
    predicted = float((tmp_path / "out" / "case_0.txt").read_text())
    true = (voxels(data / "labels" / "case_0.nii.gz") > 0).mean()
    assert column(tmp_path / "scores" / "metrics.csv", "error")[0] == pytest.approx(abs(predicted - true), abs=1e-6)
    assert f"loaded {predicted}" in said
    assert sorted(row["case"] for row in rows(study / "metrics.csv")) == [f"case_{index}" for index in range(6)]
    assert len(list((tmp_path / "together").glob("*.txt"))) == 6
    assert [row["metric"] for row in rows(tmp_path / "compared" / "comparison.csv")] == ["error"]
    assert "share/scripts/tachyvox/tasks/share/task.py" in zipfile.ZipFile(bundle).namelist()


def test_it_gives_one_answer_on_two_processes(commands, data, tmp_path):
    runs = {count: tmp_path / str(count) for count in (1, 2)}
    commands(*(arguments("train", data, output_dir=runs[n], task="share", processes=n, **SHORT) for n in runs))
    assert largest_difference(*map(weights, runs.values())) < 1e-3
