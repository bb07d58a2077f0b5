"""train#transforms, and the manual's other examples of overrides."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from monai import transforms as monai

import tachyvox
from commands import SHORT, largest_difference, last_weights, launch, refusal, train
from kspace_files import write_kspace_file
from manual import examples
from tachyvox.data.transforms import SampleTransforms
from tachyvox.phantom import write_classes, write_phantoms

BOTH, NEAREST = ["image", "label"], ["bilinear", "nearest"]
BIAS = {"_target_": "RandBiasFieldd", "keys": "image", "prob": 1.0}
NOISY = {"_target_": "faults.GlobalNoise"}


class Wrapping:
    def __init__(self):
        self.inner, self.rng = [monai.RandGaussianNoised("image", 1)], np.random.default_rng()

    def __call__(self, sample):
        return {**sample, "image": np.flip(np.asarray(self.inner[0](sample)["image"]) + self.rng.random(), 0)}


RANDOM = [
    Wrapping(),
    monai.Compose([monai.RandFlipd(BOTH, 0.5), Wrapping()]),
    monai.RandBiasFieldd("image", prob=0.8),
    monai.RandGaussianNoised("image", 0.8),
    monai.RandRicianNoised("image", 0.8),
    monai.RandGibbsNoised("image", 0.8),
    monai.RandKSpaceSpikeNoised("image", 0.8),
    monai.RandHistogramShiftd("image", prob=0.8),
    monai.RandGaussianSharpend("image", prob=0.8),
    monai.RandCoarseDropoutd("image", 2, 3, prob=0.8),
    monai.RandSimulateLowResolutiond("image", 0.8),
    monai.RandAffined(BOTH, prob=0.8, rotate_range=[0.3] * 3, mode=NEAREST),
    monai.Rand3DElasticd(BOTH, (2, 3), (20, 30), prob=0.8, mode=NEAREST),
    monai.RandGridDistortiond(BOTH, prob=0.8, mode=NEAREST),
    monai.RandZoomd(BOTH, 0.8, 0.6, 1.5, mode=["trilinear", "nearest"]),
    monai.OneOf([monai.RandAxisFlipd(BOTH, 1), monai.RandShiftIntensityd("image", 1, prob=1)]),
    monai.Lambdad("image", lambda image: image + torch.rand(()) + np.random.rand() + random.random()),
]


def sample():
    rng = np.random.default_rng(0)
    image, label = (
        rng.normal(size=(1, 12, 12, 12)).astype(np.float16),
        rng.integers(3, size=(1, 12, 12, 12), dtype="u1"),
    )
    image.flags.writeable = label.flags.writeable = False
    return {"image": image, "label": label, "other": 7}


@pytest.mark.parametrize("transform", RANDOM, ids=lambda one: type(one).__name__)
def test_a_sample_depends_only_on_its_own_generator(transform):
    own, seeds = SampleTransforms([transform]), range(8)
    forward = [own(sample(), np.random.default_rng(seed)) for seed in seeds]
    state = torch.get_rng_state()
    with ThreadPoolExecutor(4 if own.is_thread_safe else 1) as pool:
        backward = list(pool.map(lambda seed: own(sample(), np.random.default_rng(seed)), seeds[::-1]))[::-1]
    assert all(np.array_equal(a[key], b[key]) for a, b in zip(forward, backward, strict=True) for key in BOTH)
    assert len({one["image"].tobytes() for one in forward}) > 2
    assert {(one["image"].dtype.name, one["label"].dtype.name, one["other"]) for one in forward} == {
        ("float32", "uint8", 7)
    }
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("node", [BIAS, NOISY], ids=["monai's", "global generator"])
def test_workers_processes_and_caches_give_one_answer(node, data, short_run, tmp_path):
    own = {"train#transforms": [node]}
    usual = last_weights(train(data, tmp_path / "usual", **own))
    assert largest_difference(usual, last_weights(short_run)) > 2e-3
    for name, settings in {"workers": {"num_workers": 2}, "threads": {"num_workers": 3, "cache": "memory"}}.items():
        assert largest_difference(usual, last_weights(train(data, tmp_path / name, **own, **settings))) == 0
    launch("train", data, output_dir=tmp_path / "two", processes=2, **SHORT, **own)
    assert largest_difference(usual, last_weights(tmp_path / "two")) < 1e-3


def test_transforms_that_change_nothing_leave_the_run_as_it_is(data, short_run, tmp_path):
    run = train(data, tmp_path, **{"train#transforms": [{**BIAS, "prob": 0.0}]})
    assert largest_difference(last_weights(run), last_weights(short_run)) < 1e-5
    assert json.loads((run / "run.json").read_text())["overrides"] == {"train::transforms": [{**BIAS, "prob": 0.0}]}
    assert "train::transforms::0::prob: was 0.0" in refusal(train, data, run, **{"train#transforms": [BIAS]})


def test_the_other_tasks_take_transforms_too(tmp_path):
    write_classes(tmp_path / "classes", range(6), (16, 16))
    for seed in range(2):
        write_kspace_file(tmp_path / "kspace" / f"{seed}.h5", slices=1, coils=2, seed=seed)
    doubling = {"train#transforms": [monai.Lambdad("image", lambda image: 2 * image)]}
    for data, settings in (("classes", {"augmentation": 0}), ("kspace", {})):
        plain, changed = (tachyvox.preview(tmp_path / data, **settings, **own) for own in ({}, doubling))
        torch.testing.assert_close(changed.inputs[0], 2 * plain.inputs[0])
        assert torch.equal(changed.targets[0], plain.targets[0])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([{"_target_": "RandBiasField", "prob": 1.0}], "names end in d"),
        ([{**BIAS, "keys": "img"}], "Key `img`"),
        ([{**BIAS, "_target_": "RandBiasFeldd"}], "no class or function 'RandBiasFeldd'"),
        ([{**BIAS, "probability": 1}], "takes no 'probability'"),
        (["RandBiasFieldd"], "must list nodes"),
        ([{"_target_": "CenterSpatialCropd", "keys": BOTH, "roi_size": 8}], "use patch_size or spacing"),
        ([{"_target_": "RandSpatialCropSamplesd", "keys": BOTH, "roi_size": -1, "num_samples": 2}], "one dictionary"),
        ([{"_target_": "RandRotated", "keys": BOTH, "range_x": 1, "prob": 1.0}], "mode: [bilinear, nearest]"),
        ([{"_target_": "RandFlipd", "keys": "image", "prob": 0.01}], "RandFlipd moves voxels"),
        ([{"_target_": "OneOf", "transforms": [{"_target_": "RandGridDistortiond", "keys": "image"}]}], "moves voxels"),
        ([{"_target_": "ShiftIntensityd", "keys": BOTH, "offset": 2}], "classes that it did not have"),
        ([{"_target_": "Lambdad", "keys": "image", "func": "$torch.sqrt"}], "NaN or infinity into the image"),
    ],
)
def test_transforms_that_cannot_be_meant_are_refused(nodes, message, data, tmp_path):
    assert message in refusal(train, data, tmp_path, **{"train#transforms": nodes})
    assert not (tmp_path / "checkpoint.pt").exists()


def test_the_manuals_overrides_work_together(data, short_run, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("".join(examples("how-to/extend.md", "yaml")))
    run = train(data, tmp_path / "run", config_file=tmp_path / "mine.yaml")
    overrides = json.loads((run / "run.json").read_text())["overrides"]
    assert overrides.keys() == {"train::transforms", "train::handlers", "network_def", "loss"}
    assert last_weights(run).keys() != last_weights(short_run).keys()


def test_a_quarter_turn_of_a_patch_with_unequal_margins_keeps_image_and_label_together():
    label = np.random.default_rng(0).integers(3, size=(1, 10, 12, 4), dtype="u1")
    turning = SampleTransforms([monai.Rotate90d(BOTH)])
    turned = turning({"image": label.astype(np.float16), "label": label}, np.random.default_rng(0))
    assert np.array_equal(turned["image"], turned["label"])
    assert np.array_equal(turned["label"][:, :, 1:-1], np.rot90(label, axes=(1, 2))[:, 1:-1])


def test_objects_from_python_serve_two_processes_and_a_changed_one_does_not_continue(data, tmp_path):
    def trained(name, std=0.5, **settings):
        own = {"train#transforms": [monai.RandGaussianNoised("image", 1, std=std)]}
        return last_weights(tachyvox.train(data, tmp_path / name, **{**SHORT, **own, **settings}).path)

    assert largest_difference(trained("one"), trained("two", processes=2)) < 1e-3
    with pytest.raises(tachyvox.UserError, match="was RandGaussianNoised"):
        trained("one", std=5, epochs=3)
    trained("one", epochs=3)


def test_mistakes_around_overrides_are_explained(data, tmp_path):
    (tmp_path / "nested.yaml").write_text("train:\n  transforms: []\n")
    assert "as train#transforms" in refusal(train, data, tmp_path / "a", config_file=tmp_path / "nested.yaml")
    assert "The override of loss fails" in refusal(train, data, tmp_path / "b", loss={"_target_": "DiceLoss"})
    summed = {"_target_": "DiceLoss", "to_onehot_y": True, "reduction": "sum"}
    assert "reduction sum" in refusal(train, data, tmp_path / "c", loss=summed)
    assert not (tmp_path / "c" / "run.json").exists()
    with pytest.raises(tachyvox.UserError, match="takes no 'probability'"):
        tachyvox.preview(data, **{"train#transforms": [{**BIAS, "probability": 1}]})


def test_the_preview_has_the_patch_of_its_step(tmp_path):
    write_phantoms(tmp_path, range(2))
    early, late = (tachyvox.preview(tmp_path, step=step, **SHORT) for step in (0, 5))
    assert early.inputs[0].shape[1:] == tuple(early.plan.recipe["early_patch"]) != late.inputs[0].shape[1:]
