"""Several models as one."""

import json
import shutil
import zipfile

import h5py
import numpy as np
import pytest

from commands import evaluate, predict, refusal, train
from phantoms import voxels
from shared_models import edited, pack, trained  # noqa: F401


@pytest.fixture
def folds(short_run, tmp_path):
    for name in ("fold_0", "fold_1"):
        shutil.copytree(short_run, tmp_path / "folds" / name)
    (tmp_path / "folds" / "crossval.json").write_text(json.dumps({"folds": ["fold_0", "fold_1"]}))
    return tmp_path / "folds"


def test_segmentations_by_different_plans_are_averaged_and_stay_so_when_packed(data, short_run, tmp_path):
    other = train(data, tmp_path / "other", epochs=1, spacing=2, architecture="segresnet")
    both = f"{short_run},{other}"
    models = short_run, other, both, pack(both, tmp_path / "both.zip")
    outputs = (
        predict(data / "images" / "case_0.nii.gz", tmp_path / str(index), model=model, probabilities=True)
        for index, model in enumerate(models)
    )
    first, second, mean, packed = (np.stack([voxels(one) for one in sorted(out.glob("*prob*"))]) for out in outputs)
    assert np.abs(first - second).max() > 0.1
    np.testing.assert_allclose(mean, (first + second) / 2, atol=0.01)
    np.testing.assert_array_equal(packed, mean)


def test_reconstructions_by_different_networks_are_averaged(trained, tmp_path):  # noqa: F811
    (data, varnet), (_, unet) = trained("varnet"), trained("kspace_unet")
    images = []
    for index, model in enumerate((varnet, unet, [str(varnet), str(unet)])):
        with h5py.File(predict(data / "case_0.h5", tmp_path / str(index), model=model) / "case_0.h5") as file:
            images.append(file["reconstruction"][()])
    assert not np.allclose(images[0], images[1], rtol=0.01, atol=0)
    np.testing.assert_allclose(images[2], (images[0] + images[1]) / 2, rtol=1e-5)


def test_a_cross_validation_is_an_ensemble_once_all_its_folds_are_finished(data, folds, tmp_path, capsys):
    predict(data / "images" / "case_0.nii.gz", tmp_path / "out", model=folds)
    assert "an ensemble of 2" in capsys.readouterr().out
    assert "subset needs one run" in refusal(evaluate, data, tmp_path / "scores", model=folds, subset="validation")
    assert "starts from one model" in refusal(train, data, tmp_path / "tuned", model=folds)
    shutil.rmtree(folds / "fold_1")
    assert "not finished" in (message := refusal(predict, data, tmp_path / "out", model=folds))
    assert message.endswith("fold_1")


def test_a_packed_cross_validation_states_its_out_of_fold_scores(folds, tmp_path):
    summary = {"cases": 6, "metrics": {"dice": {"mean": 0.75}, "hd95": {"mean": None}}, "folds": ["fold_0", "fold_1"]}
    (folds / "summary.json").write_text(json.dumps(summary))
    for model, is_whole in ((folds, True), (folds / "fold_0", False)):
        with zipfile.ZipFile(pack(model, tmp_path / "a.zip")) as archive:
            facts = json.loads(archive.read("a/configs/metadata.json"))
        assert (facts["eval_metrics"] == {"dice": 0.75}) == ("Out-of-fold" in facts["eval_metrics_note"]) == is_whole


def test_models_that_cannot_be_averaged_are_named_with_the_reason(data, short_run, tmp_path):
    renamed = edited(short_run, tmp_path / "b", lambda plan: plan["recipe"]["labels"]["classes"][0].update(name="x"))
    for other, reason in ((renamed, "classes"), ("zero_filled", "the other for reconstruction")):
        message = refusal(predict, data, tmp_path / "out", model=f"{short_run},{other}")
        assert f"{short_run} and {other} cannot" in message
        assert reason in message
