"""Classification from the dataset to the scores, on generated figures."""

import shutil
from collections import Counter

import nibabel
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file

from commands import (
    SHORT,
    evaluate,
    largest_difference,
    last_weights,
    launch,
    predict,
    refusal,
    rows,
    train,
    weights,
)
from tachyvox.case import Case, DatasetInfo, Item, Source
from tachyvox.networks.resnet import ResNetEncoder
from tachyvox.phantom import FIGURES, make_figures, write_classes, write_multi_label, write_pictures
from tachyvox.planning.planner_input import PlannerInput
from tachyvox.settings import Settings
from tachyvox.tasks.classification.sample import weigh_by_class
from tachyvox.tasks.classification.task import Classification

SHAPE = (24, 24)
QUICK = {"epochs": 1, "steps_per_epoch": 2, "batch_size": 4}


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("figures")
    write_classes(folder / "train", range(60), SHAPE)
    write_classes(folder / "test", range(60, 75), SHAPE)
    return folder


@pytest.fixture(scope="module")
def classifier(figures):
    return train(figures / "train", figures / "run", steps_per_epoch=70, augmentation=0.3)


@pytest.fixture(scope="module")
def predicted(figures, classifier):
    return predict(figures / "test", figures / "out", model=classifier) / "predictions.csv"


@pytest.fixture(scope="module")
def scores(figures, classifier):
    return evaluate(figures / "test", figures / "scores", model=classifier)


def probabilities(table):
    return np.array([[float(row[f"probability_{name}"]) for name in FIGURES] for row in rows(table)])


def recipe(run):
    return yaml.safe_load((run / "plan.yaml").read_text())["recipe"]


def test_it_learns_the_figures_and_reports_them(figures, classifier, predicted, scores):
    assert scores["metrics"]["balanced_accuracy"]["mean"] > 0.85
    table = rows(figures / "scores" / "metrics.csv")
    assert [row["true"] for row in table] == [row["case"].split("/")[0] for row in table]
    assert [row["predicted"] for row in table] == [FIGURES[index] for index in probabilities(predicted).argmax(1)]
    assert probabilities(predicted).sum(axis=1) == pytest.approx(1)
    pairs = Counter((row["true"], row["predicted"]) for row in table)
    matrix = [[int(row[name]) for name in FIGURES] for row in rows(figures / "scores" / "confusion_matrix.csv")]
    assert matrix == scores["confusion_matrix"]["counts"] == [[pairs[a, b] for b in FIGURES] for a in FIGURES]
    for folder in (classifier, figures / "scores"):
        page = (folder / "report.html").read_text()
        assert "Confusion matrix" in page
        assert page.count("data:image/jpeg") == 8


def test_the_table_of_predictions_scores_as_the_model_does(figures, predicted, scores, tmp_path):
    from_table = evaluate(figures / "test", tmp_path, predictions=predicted)
    assert (from_table["metrics"], from_table["labels"]) == (scores["metrics"], scores["labels"])
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 8


def test_a_test_set_may_lack_classes_but_not_add_any(figures, classifier, scores, tmp_path):
    for name in ("ring", "round"):
        shutil.copytree(figures / "test" / name, tmp_path / "data" / name)
    some = evaluate(tmp_path / "data", tmp_path / "scores", model=classifier)
    assert some["confusion_matrix"]["counts"] == [[0, 0, 0], *scores["confusion_matrix"]["counts"][1:]]
    assert some["labels"]["cross"]["metrics"]["auc"]["mean"] is None
    (tmp_path / "data" / "ring").rename(tmp_path / "data" / "star")
    assert "also has:\n  star" in refusal(evaluate, tmp_path / "data", tmp_path / "more", model=classifier)


def test_a_repeat_predicts_only_what_is_new_and_spares_other_files(figures, classifier, predicted, tmp_path, capsys):
    scans, table = shutil.copytree(figures / "test" / "ring", tmp_path / "scans"), tmp_path / "out" / "predictions.csv"
    predict(scans, table.parent, model=classifier)
    shutil.copy(next((figures / "test" / "cross").iterdir()), scans / "new.png")
    (scans / "figure_061.png").unlink()
    predict(scans, table.parent, model=classifier)
    assert "Predicted 1 case; 4 were there already" in "".join(capsys.readouterr())
    assert [row["case"] for row in rows(table)] == sorted(path.stem for path in scans.iterdir())
    plain = probabilities(table)
    assert np.array_equal(plain[:4], probabilities(predicted)[6:10])

    predict(scans, table.parent, model=classifier, mirror=True)
    assert "Replacing" in "".join(capsys.readouterr())
    assert (probabilities(table) != plain).all()
    table.write_text(edited := table.read_text() + "my note\n")
    assert "predictions.csv: edited since" in refusal(predict, scans, table.parent, model=classifier)
    assert table.read_text() == edited


def test_two_processes_train_and_validate_as_one(figures, tmp_path):
    alone = train(figures / "train", tmp_path / "alone", balance_by="class")
    launch("train", figures / "train", output_dir=tmp_path / "two", processes=2, balance_by="class", **SHORT)
    assert largest_difference(last_weights(alone), last_weights(tmp_path / "two")) < 1e-4
    for one, two in zip(rows(alone / "history.csv"), rows(tmp_path / "two" / "history.csv"), strict=True):
        assert one["val_balanced_accuracy"] == two["val_balanced_accuracy"]
        assert float(one["val_log_loss"]) == pytest.approx(float(two["val_log_loss"]), abs=1e-5)


def test_fine_tuning_on_other_classes_and_an_ensemble(figures, classifier, predicted, tmp_path):
    for old, new in (("ring", "left"), ("round", "right")):
        shutil.copytree(figures / "test" / old, tmp_path / "data" / new)
    tuned = train(tmp_path / "data", tmp_path / "tuned", model=classifier, **QUICK)
    assert recipe(tuned)["classes"] == ["left", "right"]
    assert recipe(tuned)["augmentation"]["mirror_axes"] == []
    assert len(weights(tuned)["head.weight"]) == 2
    assert torch.allclose(*(weights(run)["encoder.conv1.weight"] for run in (tuned, classifier)), atol=0.01)

    other = train(figures / "train", tmp_path / "other", patch_size=16, **QUICK)
    alone, both = (
        probabilities(predict(figures / "test", tmp_path / name, model=model) / "predictions.csv")
        for name, model in (("alone", other), ("both", [str(classifier), str(other)]))
    )
    assert both == pytest.approx((alone + probabilities(predicted)) / 2)
    assert "classes differ" in refusal(predict, figures / "test", tmp_path / "x", model=[str(classifier), str(tuned)])


def test_multi_label_follows_a_corrected_table(tmp_path):
    write_multi_label(data := tmp_path / "data", range(16), (16, 40))
    run = train(data, tmp_path / "run", **QUICK)
    summary = evaluate(data, tmp_path / "scores", model=run, threshold=0.01)
    assert summary["confusion_matrix"]["counts"] == [[2, 0]] * 6  # of the four cases that it was not trained on
    assert {row["predicted"] for row in rows(tmp_path / "scores" / "metrics.csv")} == {"cross|ring|round"}

    table, split = data / "classes.csv", run / "split.json"
    table.write_text(table.read_text().replace("cross,ring", "ring,cross"))
    again = train(data, tmp_path / "again", plan=run / "plan.yaml", split=split, **QUICK)
    uncached = train(data, tmp_path / "uncached", plan=run / "plan.yaml", split=split, cache="none", **QUICK)
    assert largest_difference(weights(again), weights(uncached)) == 0 < largest_difference(weights(again), weights(run))


def test_volumes_are_classified_whatever_their_storage_order(classifier, tmp_path):
    write_classes(data := tmp_path / "data", range(9), (16, 16, 12))
    run = train(data, tmp_path / "run", **QUICK)
    assert recipe(run)["augmentation"]["mirror_axes"] == []
    volume = nibabel.load(data / "ring" / "figure_001.nii.gz")
    nibabel.save(volume.as_reoriented([[2, -1], [0, 1], [1, -1]]), data / "ring" / "figure_001_turned.nii.gz")
    found = probabilities(predict(data / "ring", tmp_path / "out", model=run) / "predictions.csv")
    assert np.array_equal(found[0], found[1])
    assert not np.array_equal(found[0], found[2])
    assert "is a volume, but the model is for 2D" in refusal(predict, data, tmp_path / "x", model=classifier)


def test_a_pretrained_run_needs_its_source_no_more(figures, tmp_path, monkeypatch):
    encoder = ResNetEncoder(2, 3, [1] * 4, 4, bottleneck=False, smooth=False).state_dict()
    save_file({**encoder, "fc.weight": torch.zeros(10, 32)}, source := tmp_path / "tiny.safetensors")
    settings = {**QUICK, "pretrained": source}
    run = train(figures / "train", tmp_path / "run", **settings)
    assert torch.allclose(weights(run)["encoder.layer4.0.conv1.weight"], encoder["layer4.0.conv1.weight"], atol=0.002)
    source.unlink()
    train(figures / "train", run, **{**settings, "epochs": 2})
    assert len(rows(run / "history.csv")) == 2
    assert len(rows(predict(figures / "test", tmp_path / "out", model=run) / "predictions.csv")) == 15

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # HF_HUB_OFFLINE is read on import
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    message = refusal(train, figures / "train", tmp_path / "offline", pretrained="timm/resnet18.a1_in1k")
    assert "cannot download timm/resnet18.a1_in1k" in message


def planned(folder, images, spacing=(1, 1, 1), device="cpu", **settings):
    """The task for images by class, and their cases."""
    cases = []
    for name, own in images.items():
        for index, image in enumerate(own):
            is_volume = image.dtype == np.int16
            path = folder / f"{name}{index}.{'nii' if is_volume else 'png'}"
            if is_volume:
                nibabel.save(nibabel.Nifti1Image(image, np.diag([*spacing, 1])), path)
            else:
                Image.fromarray(image).save(path)
            cases.append(Case(path.stem, path.stem, (Source(path),), classes=(name,)))
    info = DatasetInfo(classes=tuple(images))
    found = {case.name: Classification.fingerprint_case(case, info, None) for case in cases}
    given = PlannerInput(Settings(**settings), info, found, {}, device, 1)
    task = Classification(Classification.make_plan(given))
    task.check(given)
    return task, cases


def prepared(task, case):
    return task.preprocess(task.read(case, task.long_side)).arrays["image"].astype(float)


def pictures(name, shape=SHAPE):
    return [make_figures(seed + 10 * FIGURES.index(name), [name], shape) for seed in range(6)]


@pytest.mark.parametrize(("device", "frame"), [("cpu", (68, 136)), ("gpu", (180, 360))])
def test_the_frame_has_the_pictures_proportions(tmp_path, device, frame):
    wide = np.random.default_rng(0).integers(256, size=(300, 600), dtype=np.uint8)
    task, cases = planned(tmp_path, {"a": [wide] * 2, "b": [wide[:, :150]]}, device=device)
    assert task.recipe.frame == frame
    assert (prepared(task, cases[-1])[0].std(axis=0) > 0).sum() == frame[0] // 2


@pytest.mark.parametrize("shape", [(48, 64), (32, 48, 40)])
def test_a_shrunk_image_shows_the_same(tmp_path, shape):
    images = {name: [make_figures(0, [name], shape)] for name in FIGURES}
    task, cases = planned(tmp_path, images, patch_size=tuple(size // 2 for size in shape))
    grey = images["cross"][0].reshape(*shape, -1).mean(axis=-1)
    halved = grey.reshape([n for size in shape for n in (size // 2, 2)]).mean(axis=(1, 3, 5)[: len(shape)])
    assert np.corrcoef(prepared(task, cases[0]).mean(axis=0).ravel(), halved.ravel())[0, 1] > 0.95


def test_grey_and_16_bit_pictures_join_colour_ones(tmp_path):
    grey = pictures("ring")[0][..., 0]
    task, cases = planned(tmp_path, {"a": pictures("cross"), "b": [grey, grey.astype(np.uint16) * 257]})
    assert prepared(task, cases[-1]) == pytest.approx(prepared(task, cases[-2]), abs=0.01)
    assert prepared(task, cases[-1]).shape == (3, *SHAPE)


def test_pictures_are_turned_only_where_no_class_depends_on_it(tmp_path):
    def turned(images):
        augmentation = planned(tmp_path, images)[0].recipe.augmentation
        return bool(augmentation.mirror_axes) or augmentation.rotation_degrees[0] > 45

    stripes = [picture // np.uint8(1 + np.arange(24) // 3 % 2)[:, None] for picture in pictures("round")]
    assert turned({"a": pictures("ring"), "b": pictures("cross")})
    assert not turned({"left_eye": pictures("ring"), "right_eye": pictures("cross")})
    assert not turned({"a": stripes, "b": [picture.transpose(1, 0, 2) for picture in stripes]})
    assert not turned({name: [picture[..., 0] for picture in pictures(name)] for name in FIGURES})


def test_brightness_is_kept_only_where_it_tells_the_class(tmp_path):
    volumes = pictures("ring", (16, 16, 16))
    task, cases = planned(tmp_path, {"a": volumes, "b": pictures("cross", (16, 16, 16))})
    assert [prepared(task, case).mean() for case in cases] == pytest.approx([0] * 12, abs=0.01)
    task, cases = planned(tmp_path, {"a": volumes, "b": [volume + np.int16(300) for volume in volumes]})
    assert [prepared(task, case).mean() > 0 for case in cases] == [False] * 6 + [True] * 6


def test_ct_is_windowed_and_volumes_keep_their_size(tmp_path):
    def ct(side):
        body = np.random.default_rng(0).normal(40, 30, (side, side, 8)).astype(np.int16)
        body[0, 0, 0] = 3000
        return np.pad(body, ((4, 4), (4, 4), (0, 0)), constant_values=-1024)

    task, cases = planned(tmp_path, {"a": [ct(24)] * 3, "b": [ct(12)]}, spacing=(1, 1, 5))
    (channel,) = task.recipe.channels
    assert (channel.normalization, task.recipe.frame, task.recipe.spacing_mm) == ("ct", (32, 32, 8), (1, 1, 5))
    assert -300 < channel.clip[0] < channel.clip[1] <= 500
    assert task.recipe.augmentation.rotation_degrees[:2] == (0, 0)
    small = prepared(task, cases[-1])
    assert (small > small.min()).sum() == pytest.approx(12 * 12 * 8, rel=0.02)


def test_balancing_draws_each_class_equally_often():
    classes = [("a",)] * 8 + [("b",)] * 2 + [()]
    drawn = Counter()
    for has, weight in zip(classes, weigh_by_class([Item(Case("", "", (), classes=c)) for c in classes]), strict=True):
        drawn[has] += weight
    assert list(drawn.values()) == pytest.approx([1, 1, 1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threshold": 0.3}, "threshold is for two classes"),
        ({"architecture": "unet"}, "no architecture 'unet' for classification"),
        ({"patch_size": "8,8,8"}, "patch_size needs one value or 2"),
        ({"network_def::out_channels": 2}, "give 3 logits, but: it gives (2,)"),
    ],
)
def test_settings_that_cannot_work_are_refused(figures, tmp_path, settings, message):
    assert message in refusal(train, figures / "train", tmp_path / "run", **settings)


def test_generated_pictures_have_masks_on_their_spots(tmp_path):
    write_pictures(tmp_path, [0], (40, 60))
    picture, mask = (np.asarray(Image.open(next((tmp_path / kind).iterdir()))) for kind in ("images", "masks"))
    assert picture[mask == 255].mean() < 0.85 * picture[mask == 0].mean()
