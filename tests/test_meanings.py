"""Classes and channels are known by what they are, not by their place."""

import json
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image, ImageDraw

from commands import evaluate, largest_difference, predict, refusal, rows, run, train, weights
from phantoms import SHAPE, save, write_dataset
from tachyvox.case import Query
from tachyvox.errors import UserError
from tachyvox.formats.pictures import COLOUR
from tachyvox.layouts import find_cases
from tachyvox.meanings import are_alike, says_nothing
from tachyvox.phantom import make_phantom
from tachyvox.scans.reading import read_scan

BLACK, RED, GREEN = (0, 0, 0), (255, 0, 0), (0, 255, 0)


def labels_in(root, **query):
    return [read_scan(case).labels[0][0] for case in find_cases([root], Query(True, **query)).cases]


def plan_of(folder):
    return yaml.safe_load((folder / "plan.yaml").read_text())


def describe(root, channels=("image",), **labels):
    content = {"channel_names": dict(enumerate(channels)), "labels": {"background": 0, **labels}}
    (root / "dataset.json").write_text(json.dumps(content))
    return root


def save_segments(path, labels, names):
    header = ["NRRD0004", "type: uchar", "dimension: 3", "space: right-anterior-superior", "encoding: raw"]
    header += [
        "sizes: {} {} {}".format(*labels.shape),
        "space directions: (1,0,0) (0,1,0) (0,0,1)",
        "space origin: (0,0,0)",
    ]
    for index, (name, value) in enumerate(names.items()):
        header += [f"Segment{index}_{key}:={own}" for key, own in (("LabelValue", value), ("Layer", 0), ("Name", name))]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes("\n".join([*header, "", ""]).encode() + labels.astype(np.uint8).tobytes("F"))


def write_segments(root, swapped=(), cases=4):
    for index in range(cases):
        image, labels = make_phantom(index, SHAPE)
        save(root / "images" / f"c{index}.nii.gz", image)
        own = (
            (np.choose(labels, [0, 2, 1]), {"tumor": 1, "organ": 2})
            if index in swapped
            else (labels, {"Organ": 1, "Tumour": 2})
        )
        save_segments(root / "labels" / f"c{index}.seg.nrrd", *own)
    return root


def write_pictures(root, masks, bands=()):
    for part in ("images", "labels"):
        (root / part).mkdir(parents=True)
    for index, mask in enumerate(masks):
        pixels = np.random.default_rng(index).integers(1, 255, (mask.height, mask.width, *bands), np.uint8)
        Image.fromarray(pixels).save(root / "images" / f"x{index}.png")
        mask.save(root / "labels" / f"x{index}.png")
    return root


def palette_mask(*order):
    """A red square and a smaller green one."""
    indices = np.full((16, 16), order.index(BLACK), np.uint8)
    indices[2:8, 2:8], indices[10:14, 10:14] = order.index(RED), order.index(GREEN)
    mask = Image.fromarray(indices)
    mask.putpalette(np.ravel(order).tolist())
    return mask


def test_names_are_alike_whatever_their_spelling():
    assert (
        are_alike("Left_Kidney", "kidneys (left)") and are_alike("oesophagus", "Esophagus") and are_alike("T1w", "t1w")
    )
    for pair in [("liver", "liver tumour"), ("kidney_l", "kidney_r"), ("L1", "L2"), ("肝臓", "脾臓"), ("T1", "T1ce")]:
        assert not are_alike(*pair)
    assert all(map(says_nothing, ["2", "Segment_1", "#ff0000", "seg-manual", "image 0", "rescale_to_0_1"]))
    assert not says_nothing("liver")


def test_segments_in_another_order_train_the_same_model_and_score_the_same(tmp_path):
    clean = train(write_segments(tmp_path / "clean"), tmp_path / "a")
    mixed = train(write_segments(tmp_path / "mixed", swapped=(2,)), tmp_path / "b")
    assert largest_difference(weights(clean), weights(mixed)) == 0
    assert [one["name"] for one in plan_of(mixed)["recipe"]["labels"]["classes"]] == ["Organ", "Tumour"]
    other = write_segments(tmp_path / "other", swapped=range(4))
    scores = [
        evaluate(root, tmp_path / f"s{n}", model=clean)["labels"] for n, root in enumerate((tmp_path / "clean", other))
    ]
    assert scores[0] == scores[1]
    assert evaluate(tmp_path / "clean", tmp_path / "s", predictions=other / "labels")["metrics"]["dice"]["mean"] == 1


def test_lone_segments_of_different_names_need_a_dataset_json(tmp_path):
    for index, name in enumerate(("liver", "spleen")):
        save(tmp_path / "images" / f"c{index}.nii.gz", make_phantom(index, SHAPE)[0])
        save_segments(tmp_path / "labels" / f"c{index}.seg.nrrd", np.ones(SHAPE), {name: 1})
    with pytest.raises(UserError, match="their names differ"):
        labels_in(tmp_path)
    assert [one.max() for one in labels_in(describe(tmp_path, liver=1, spleen=2))] == [1, 2]


def test_a_palettes_order_does_not_matter(tmp_path):
    usual, orders = (BLACK, RED, GREEN), [(BLACK, GREEN, RED), (RED, BLACK, GREEN)]
    mixed = write_pictures(tmp_path / "mixed", [palette_mask(*order) for order in (usual, *orders)])
    first, *others = labels_in(mixed)
    assert all(np.array_equal(first, other) for other in others)
    assert np.unique(first).tolist() == [0, COLOUR + 0x00FF00, COLOUR + 0xFF0000]
    same = write_pictures(tmp_path / "same", [palette_mask(*usual)] * 3)
    assert np.unique(labels_in(same)[0]).tolist() == [0, 1, 2]
    for name, root in (("by index", same), ("by colour", mixed)):
        model = train(root, tmp_path / name, fold="all")
        scores = [evaluate(one, tmp_path / f"{name} {one.name}", model=model)["labels"] for one in (same, mixed)]
        assert scores[0] == scores[1]
    for one, other in ((same, mixed), (mixed, same)):
        scores = evaluate(one, tmp_path / f"files {one.name}", predictions=other / "labels")
        assert scores["metrics"]["dice"]["mean"] == 1


@pytest.mark.parametrize("how", [Image.BOX, Image.BILINEAR, Image.LANCZOS])
@pytest.mark.parametrize(("mode", "fill", "value"), [("L", 255, 255), ("RGB", RED, COLOUR + 0xFF0000)])
def test_smoothed_edges_are_no_classes(tmp_path, how, mode, fill, value):
    large = Image.new(mode, (128, 96))
    ImageDraw.Draw(large).ellipse([21, 15, 90, 80], fill=fill)
    (mask,) = labels_in(write_pictures(tmp_path, [large.resize((64, 48), how)]))
    assert np.unique(mask).tolist() == [0, value]
    assert np.count_nonzero(mask) == pytest.approx(np.count_nonzero(np.asarray(large.convert("L"))) / 4, rel=0.03)
    assert len(np.unique(labels_in(tmp_path, soft_labels=True)[0])) > 2


def test_thin_classes_are_no_smoothed_edges(tmp_path):
    mask = np.zeros((32, 32), np.uint8)
    mask[4, 2:30], mask[8, 2:30], mask[15:26, 15:26], mask[16:25, 16:25] = 64, 192, 128, 255
    assert np.array_equal(labels_in(write_pictures(tmp_path, [Image.fromarray(mask)]))[0][..., 0], mask)


def test_a_grey_that_tools_round_otherwise_and_a_stray_pixel_are_no_classes(tmp_path):
    masks = np.zeros((3, 16, 16), np.uint8)
    masks[:, 2:14, 2:14], masks[:, 5:11, 5:11] = np.reshape([127, 127, 128], (3, 1, 1)), 255
    masks[0, 5, 5] = 233
    folder = train(write_pictures(tmp_path / "data", map(Image.fromarray, masks)), tmp_path / "run", epochs=1)
    assert [one["values"] for one in plan_of(folder)["recipe"]["labels"]["classes"]] == [[127, 128], [255]]


def test_a_declared_fourth_channel_is_read_from_alpha(tmp_path):
    root = write_pictures(tmp_path / "data", [palette_mask(BLACK, RED, GREEN)] * 2, bands=(4,))
    model = train(describe(root, ("r", "g", "b", "vesselness"), a=1, b=2), tmp_path / "run")
    assert [one["name"] for one in plan_of(model)["recipe"]["channels"]] == ["r", "g", "b", "vesselness"]
    assert (predict(root / "images" / "x0.png", tmp_path / "out", model=model) / "x0_seg.png").is_file()
    Image.open(root / "images" / "x0.png").convert("RGB").save(root / "images" / "x0.png")
    assert "x0: 3" in refusal(train, root, tmp_path / "other")


def test_channels_in_another_order_and_other_organs_are_refused(tmp_path):
    root = tmp_path / "data"
    for index in range(2):
        image, labels = make_phantom(index, SHAPE)
        save(root / "imagesTr" / f"c{index}.nii.gz", np.stack([image, -image], axis=-1))
        save(root / "labelsTr" / f"c{index}.nii.gz", (labels > 0).astype(np.uint8))
    model = train(describe(root, ("T1", "T2"), liver=1), tmp_path / "run", epochs=1)
    out = predict(describe(root, ("t1w", "t2w"), Liver=1), tmp_path / "out", model=model)
    describe(root, ("T2", "T1"), liver=1)
    for action, data in ((evaluate, root), (predict, root), (predict, root / "imagesTr")):
        assert "takes the channels T1, T2, but the data has T2, T1" in refusal(
            action, data, tmp_path / "x", model=model
        )
    describe(root, ("T1", "T2"), spleen=1)
    assert "'liver' to the model, but 'spleen'" in refusal(evaluate, root, tmp_path / "x", model=model)
    assert "'liver' in the predictions" in refusal(evaluate, root, tmp_path / "x", predictions=out)


def test_predictions_with_other_values_are_refused_but_a_miss_is_scored(tmp_path):
    data = write_dataset(tmp_path / "data", 2, relabel=lambda labels: np.choose(labels, [0, 1, 4]).astype(np.uint8))
    other = write_dataset(tmp_path / "other", 2) / "labels"
    message = refusal(evaluate, data, tmp_path / "scores", predictions=other)
    assert "[2] is only predicted, and [4] is only in the references" in message
    missed = write_dataset(tmp_path / "missed", 2, relabel=lambda labels: (labels == 1).astype(np.uint8)) / "labels"
    assert evaluate(data, tmp_path / "scores", predictions=missed)["metrics"]["dice"]["mean"] == 0.5


def test_the_positive_class_is_set_and_never_taken_from_the_alphabet(tmp_path):
    for index, name in enumerate(["glioma"] * 2 + ["metastasis"] * 4):
        (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((16, 16), 10 + index).save(tmp_path / "data" / name / f"{index}.png")
    lines = [f"{index},{0.9 if index < 3 else 0.1}" for index in range(6)]
    (tmp_path / "p.csv").write_text("\n".join(["image,glioma", *lines]))
    data, table = tmp_path / "data", {"predictions": tmp_path / "p.csv"}
    assert "positive_class" not in evaluate(data, tmp_path / "unset", **table)
    for name, sensitivity in (("glioma", 1), ("metastasis", 0.75)):
        summary = evaluate(data, tmp_path / name, positive_class=name, **table)
        assert (summary["positive_class"], summary["metrics"]["sensitivity"]["mean"]) == (name, sensitivity)
    run("compare", tmp_path / "glioma", tmp_path / "metastasis", output_dir=tmp_path / "compared")
    assert {float(row["difference"]) for row in rows(tmp_path / "compared" / "comparison.csv")} == {0}
    assert "threshold needs positive_class" in refusal(train, data, tmp_path / "run", threshold=0.3)
    assert "positive_class must be one of" in refusal(train, data, tmp_path / "run", positive_class="other")
    model = train(data, tmp_path / "run", threshold=0.001, positive_class="glioma", epochs=1)
    assert {row["predicted"] for row in rows(predict(data, tmp_path / "out", model=model) / "predictions.csv")} == {
        "glioma"
    }

    stored = shutil.copytree(model, tmp_path / "stored")  # as 0.1.0 wrote it
    (stored / "plan.yaml").write_text(yaml.safe_dump({**plan_of(model), "defaults": {"threshold": 0.001}}))
    assert {row["predicted"] for row in rows(predict(data, tmp_path / "old", model=stored) / "predictions.csv")} == {
        "metastasis"
    }
