"""Classes that nobody labelled, and scribbles: what is asked, learned and scored."""

import json

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.utils.data import default_collate

from commands import SHORT, evaluate, largest_difference, last_weights, launch, predict, refusal, rows, run, train
from phantoms import save, voxels
from tachyvox.case import Query
from tachyvox.layouts import find_cases
from tachyvox.runs.folder import read_plan
from tachyvox.tasks import from_plan
from tachyvox.tasks.segmentation.scribbles import beyond_background, is_scribbled, resize_strokes

SHAPE = (32, 24, 16)
ORGANS = {"liver": 1, "spleen": 2}


def ball(centre, radius):
    return radius > np.linalg.norm(np.indices(SHAPE).T - centre, axis=-1).T


def anatomy(seed):
    rng = np.random.default_rng(seed)
    liver, spleen = np.add([(9, 12, 8), (24, 12, 8)], rng.uniform(-1, 1, (2, 3)))
    return ball(liver, rng.uniform(5, 6)) + 2 * ball(spleen, 4.5)


def write(
    root, labelled=lambda seed, labels: labels, names=ORGANS, cases=range(10), true=anatomy, crop=lambda seed: ...
):
    for seed in cases:
        labels = true(seed)
        image = np.choose(labels, (100, 200, 30)) + np.random.default_rng(seed).normal(0, 10, SHAPE)
        save(root / "images" / f"c{seed}.nii.gz", image.astype(np.float32)[crop(seed)])
        save(root / "labels" / f"c{seed}.nii.gz", labelled(seed, labels).astype(np.uint8)[crop(seed)])
    (root / "dataset.json").write_text(json.dumps({"labels": names}))
    return root


def mostly_without_spleen(seed, labels):
    return labels * ((labels != 2) | (seed % 3 == 0))


@pytest.fixture(scope="module")
def partial(tmp_path_factory):
    return write(tmp_path_factory.mktemp("partial"), mostly_without_spleen)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return write(tmp_path_factory.mktemp("full"), cases=range(20, 23))


def test_an_organ_that_is_often_missing_raises_the_question(partial, tmp_path):
    found = write(tmp_path / "whole") / "labels"
    for message in (
        refusal(train, partial, tmp_path / "run"),
        refusal(evaluate, partial, tmp_path / "s", predictions=found),
    ):
        assert "spleen: missing from 6 of 10 scans" in message and "liver" not in message
        assert "--partial_labels true" in message and "--partial_labels false" in message
    assert (
        evaluate(partial, tmp_path / "absent", predictions=found, partial_labels=False)["metrics"]["dice"]["mean"]
        == 0.7
    )


def test_an_unknown_class_is_left_out_of_the_scores_and_that_is_said(partial, tmp_path, capsys):
    found = write(tmp_path / "whole") / "labels"
    summary = evaluate(partial, tmp_path / "s", predictions=found, partial_labels=True)
    assert summary["metrics"]["dice"]["mean"] == 1 and summary["labels"]["spleen"]["cases"] == 4
    assert summary["not_labelled"] == {"spleen": ["c1", "c2", "c4", "c5", "c7", "c8"]}
    row = rows(tmp_path / "s" / "metrics.csv")[3]
    assert (row["case"], row["label"], row["dice"], row["empty"]) == ("c1", "spleen", "", "not labelled")
    assert "spleen in 6 cases" in (tmp_path / "s" / "report.html").read_text()
    assert "spleen in 6 cases" in "".join(capsys.readouterr())


def _wandering(seed):
    place = np.random.default_rng(seed).uniform((18, 3, 3), (29, 21, 13))
    return (anatomy(seed) == 1) + 2 * ball(place, 2.5)


def _growing(seed):
    return (anatomy(seed) == 1) + 2 * ball((24, 12, 8), 1.2 + seed * 0.6)


@pytest.mark.parametrize(
    "changes",
    [
        {"true": _wandering},
        {"true": _growing},
        {"names": {"liver": 1, "tumour": 2}},
        {"crop": lambda seed: slice(18 if seed % 3 else None)},
    ],
    ids=["anywhere", "any size", "named as a lesion", "beyond the scan"],
)
def test_lesions_and_shorter_scans_do_not(changes, tmp_path):
    run("check", write(tmp_path, mostly_without_spleen, **changes))


def test_a_class_is_learned_from_the_cases_that_know_it(partial, full, tmp_path):
    def spleen(name, **settings):
        model = train(
            partial, tmp_path / name, epochs=1, steps_per_epoch=80, fold="all", loss_name="dice_ce", **settings
        )
        return evaluate(full, tmp_path / f"{name} scores", model=model)["labels"]["spleen"]["metrics"]["dice"]["mean"]

    assert spleen("unknown", partial_labels=True) > 0.85 > 0.75 > spleen("absent", partial_labels=False)


def test_two_processes_learn_the_same_from_partial_labels(partial, tmp_path):
    one = train(partial, tmp_path / "one", partial_labels=True)
    launch("train", partial, output_dir=tmp_path / "two", partial_labels=True, processes=2, **SHORT)
    assert largest_difference(last_weights(one), last_weights(tmp_path / "two")) < 1e-4


def test_datasets_of_different_organs_train_one_model_that_scores_on_each(tmp_path):
    one = write(tmp_path / "one", lambda seed, labels: labels == 1, {"liver": 1}, range(4))
    two = write(tmp_path / "two", lambda seed, labels: labels == 2, {"Spleen": 1}, range(4, 8))
    model = tmp_path / "run"
    run("train", one, two, output_dir=model, **{**SHORT, "epochs": 1, "steps_per_epoch": 80, "fold": "all"})
    summary = evaluate(two, tmp_path / "scores", model=model)
    assert summary["metrics"]["dice"]["mean"] > 0.85 and list(summary["not_labelled"]) == ["liver"]
    predict(one / "images" / "c0.nii.gz", tmp_path / "out", model=model)
    assert (voxels(tmp_path / "out" / "c0_seg.nii.gz") == anatomy(0)).mean() > 0.98


def strokes(seed, labels):
    """A ring just inside each organ, and one of background just outside, on every other slice."""
    flat, marked = np.ones((3, 3, 1)), np.full(SHAPE, 3)
    inner, outer = ndimage.binary_erosion(labels, flat), ndimage.binary_dilation(labels, flat)
    rings = (inner & ~ndimage.binary_erosion(inner, flat)) | (ndimage.binary_dilation(outer, flat) & ~outer)
    rings[..., seed % 2 :: 2] = False
    return np.where(rings, labels, marked)


def few_slices(seed, labels):
    return np.where(np.arange(SHAPE[2]) % 4 == seed % 4, labels, 3)


@pytest.mark.parametrize("labelled, dimensions", [(strokes, 3), (few_slices, 3), (few_slices, 2)])
def test_scribbles_train_a_full_model_and_are_never_scored_as_dice(labelled, dimensions, full, tmp_path, capsys):
    data = write(tmp_path / "data", labelled, {**ORGANS, "ignore": 3})
    model = train(data, tmp_path / "run", epochs=1, steps_per_epoch=100, spatial_dims=dimensions)
    summary = evaluate(data, tmp_path / "on scribbles", model=model, subset="validation")
    assert list(summary["metrics"]) == ["agreement"]
    assert "Best validation agreement" in "".join(capsys.readouterr())
    for name in ("run/history.csv", "run/run.json", "on scribbles/metrics.csv", "on scribbles/report.html"):
        assert "dice" not in (tmp_path / name).read_text().split("data:image")[0].lower().replace("as_dice", "")
    assert evaluate(full, tmp_path / "on full labels", model=model)["metrics"]["dice"]["mean"] > 0.75


def test_full_labels_among_scribbles_keep_their_dice(tmp_path):
    data = write(
        tmp_path / "data",
        lambda seed, labels: labels if seed else strokes(seed, labels),
        {**ORGANS, "ignore": 3},
        range(3),
    )
    found = write(tmp_path / "found", lambda seed, labels: labels * (seed > 0), cases=range(3)) / "labels"
    metrics = evaluate(data, tmp_path / "scores", predictions=found)["metrics"]
    assert (metrics["dice"]["mean"], metrics["agreement"]["mean"]) == (1, 0)


def test_scribbles_without_any_background_are_refused(tmp_path):
    data = write(tmp_path / "data", lambda seed, labels: np.where(labels, labels, 3), {**ORGANS, "ignore": 3})
    assert "No label marks any background" in refusal(train, data, tmp_path / "run")


def test_a_label_that_shows_its_borders_is_no_scribble():
    labels = anatomy(0)
    near = ndimage.binary_dilation(labels)
    assert is_scribbled(strokes(0, labels), 3) and is_scribbled(few_slices(0, labels), 3)
    assert not is_scribbled(np.where(near, labels, 3), 3)  # all else is ignored
    assert not is_scribbled(np.where(near & (labels == 0), 3, labels), 3)  # a band around each structure


def test_background_is_presumed_only_behind_its_strokes():
    labels = anatomy(0)
    marked = strokes(0, labels)
    presumed = beyond_background((marked > 0) & (marked < 3), marked == 3, (1, 1, 1))
    assert not labels[presumed].any() and presumed.mean() > 0.6
    marked = few_slices(0, labels)
    assert not beyond_background((marked > 0) & (marked < 3), marked == 3, (1, 1, 1)).any()


def test_no_stroke_is_lost_when_a_scan_is_made_coarser():
    for column in range(31):
        marked = np.full((31, 9, 4), 3)
        marked[column, :, 1] = column % 3
        assert set(np.unique(resize_strokes(marked, (7, 12, 2), 3))) == {column % 3, 3}


def test_between_the_strokes_a_prediction_is_free_but_far_off_it_costs(tmp_path):
    data = write(tmp_path / "data", strokes, {**ORGANS, "ignore": 3}, range(1))
    task = from_plan(read_plan(train(data, tmp_path / "run", epochs=1, augmentation=0) / "plan.yaml"))
    entry = task.preprocess(task.read(find_cases([data], Query(True)).cases[0], None))
    batch = default_collate([task.sample(entry, np.random.default_rng(0))])
    _, target = task.prepare_batch(batch)

    def cost(unmarked, presumed):
        predicted = torch.tensor([0, 1, 2, unmarked, presumed])[target.long()]
        logits = 30.0 * (predicted == torch.arange(3).view(3, 1, 1, 1))
        return task.apply_loss(task.loss(), logits, target, batch)

    assert cost(0, 0) < 1e-3 and cost(1, 0) < 1e-3 and cost(0, 1) > 1


def test_bids_scans_that_lack_a_classs_file_can_be_used(tmp_path):
    for seed in range(3):
        stem, labels = f"sub-{seed}/anat/sub-{seed}_T1w", anatomy(seed)
        save(tmp_path / "data" / f"{stem}.nii.gz", labels.astype(np.int16))
        for name, value in list(ORGANS.items())[seed == 1 :]:
            save(
                tmp_path / "data/derivatives/labels" / f"{stem}_{name}-manual.nii.gz",
                (labels == value).astype(np.uint8),
            )
    model = train(tmp_path / "data", tmp_path / "run", label_suffix="_liver-manual,_spleen-manual", partial_labels=True)
    summary = evaluate(tmp_path / "data", tmp_path / "scores", model=model, subset="train")
    other = evaluate(tmp_path / "data", tmp_path / "others", model=model, subset="validation")
    assert {**summary.get("not_labelled", {}), **other.get("not_labelled", {})} == {"liver": ["sub-1/anat/sub-1_T1w"]}


def test_the_data_says_whether_there_is_a_dice_and_what_the_ignored_value_means(full, tmp_path):
    scribbled = write(
        tmp_path / "data", lambda seed, labels: strokes(seed, labels).clip(0, 2), {"liver": 1, "Unlabeled": 2}
    )
    model = train(scribbled, tmp_path / "run")
    assert "but is 'spleen'" in refusal(evaluate, full, tmp_path / "scores", model=model)
    again = train(full, tmp_path / "again", plan=model / "plan.yaml", classes="liver")
    assert [list(json.loads((one / "run.json").read_text())["result"]["scores"]) for one in (model, again)] == [
        ["agreement"],
        ["dice"],
    ]
