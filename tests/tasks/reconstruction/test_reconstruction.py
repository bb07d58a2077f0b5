import json

import h5py
import nibabel as nib
import numpy as np
import pytest
import yaml
from scipy.ndimage import uniform_filter

from commands import SHORT, column, evaluate, largest_difference, last_weights, launch, predict, refusal, rows, train
from kspace_files import rss_image, write_kspace_file
from tachyvox.augment.undersampling import draw_mask, file_rng
from tachyvox.case import Case, Item
from tachyvox.engine.evaluator import once_each

VOLUMES = {"a": (3, 4, (32, 32)), "b": (13, 2, (48, 28)), "c": (5, 3, (32, 40)), "d": (8, 4, (36, 36))}
SCORES = ("ssim", "psnr", "nmse", "zero_filled_ssim", "loss")
THREE_EPOCHS = {**SHORT, "epochs": 3, "batch_size": 2, "accelerations": "3,4", "network_def#cascades": 2}


@pytest.fixture(scope="module")
def kspace(tmp_path_factory):
    """Volumes that differ in slices, coils and size, in both of fastMRI's folders."""
    root = tmp_path_factory.mktemp("kspace")
    for offset, folder in enumerate(("multicoil_train", "multicoil_val")):
        for seed, (name, (slices, coils, shape)) in enumerate(VOLUMES.items()):
            path = root / folder / f"{name}{offset}.h5"
            write_kspace_file(path, slices, coils, shape, (28, 24), seed=seed + 4 * offset, unit=1e-7)
    return root


@pytest.fixture(scope="module")
def varnet(kspace, tmp_path_factory):
    return train(kspace, tmp_path_factory.mktemp("varnet"), **THREE_EPOCHS)


def read(path, name):
    with h5py.File(path) as file:
        return file[name][()]


def ssim_of_volume(target, image, data_range):
    """Written out here so that it shares nothing with the package."""
    means = [
        uniform_filter(one, (1, 7, 7))[:, 3:-3, 3:-3] for one in (target, image, target**2, image**2, target * image)
    ]
    x, y, xx, yy, xy = means
    c1, c2, unbiased = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2, 49 / 48
    structure = (2 * unbiased * (xy - x * y) + c2) / (unbiased * (xx - x * x + yy - y * y) + c2)
    return ((2 * x * y + c1) / (x * x + y * y + c1) * structure).mean()


@pytest.mark.parametrize(("processes", "extra"), [(2, {"parallel": "model", "recompute": True}), (3, {})])
def test_uneven_volumes_give_the_same_model_and_scores_on_any_number_of_processes(
    processes, extra, kspace, varnet, tmp_path
):
    launch("train", kspace, output_dir=tmp_path, processes=processes, **THREE_EPOCHS, **extra)
    assert largest_difference(last_weights(tmp_path), last_weights(varnet)) < 2e-4
    for name in ("train_loss", *(f"val_{score}" for score in SCORES)):
        assert column(tmp_path / "history.csv", name) == pytest.approx(column(varnet / "history.csv", name), rel=2e-5)


def test_a_repeated_slice_counts_once_and_a_missing_one_is_an_error():
    items = [Item(Case("a", "a", ()), index) for index in range(3)]
    shares = [{("a", 0): "first", ("a", 2): "third"}, {("a", 1): "second", ("a", 0): "padding"}]
    assert [result for _, result in once_each(items, shares)] == ["first", "second", "third"]
    with pytest.raises(Exception, match="left out"):
        once_each(items, shares[:1])


def test_scores_use_the_volumes_maximum_and_agree_everywhere(kspace, varnet, tmp_path):
    data = kspace / "multicoil_val"
    direct = evaluate(data, tmp_path / "direct", model=varnet)
    files = evaluate(
        data, tmp_path / "files", predictions=predict(data, tmp_path / "out", model=varnet), accelerations="3,4"
    )
    validation = json.loads((varnet / "run.json").read_text())["result"]["scores"]
    for name, score in direct["metrics"].items():
        assert score["mean"] == pytest.approx(files["metrics"][name]["mean"]) == pytest.approx(validation[name])
    for row in rows(tmp_path / "direct" / "metrics.csv"):
        target = read(data / f"{row['case']}.h5", "reconstruction_rss")[:, 2:-2].astype(float)
        image = read(tmp_path / "out" / f"{row['case']}.h5", "reconstruction")[:, 2:-2].astype(float)
        assert float(row["ssim"]) == pytest.approx(ssim_of_volume(target, image, target.max()), rel=1e-6)
        assert float(row["ssim"]) != pytest.approx(
            ssim_of_volume(target, image, target.max((1, 2), keepdims=True)), rel=1e-3
        )
        assert float(row["nmse"]) == pytest.approx(((target - image) ** 2).sum() / (target**2).sum())
        assert float(row["psnr"]) == pytest.approx(10 * np.log10(target.max() ** 2 / ((target - image) ** 2).mean()))


@pytest.mark.parametrize(("architecture", "coils"), [("varnet", 3), ("unet", 1)])
def test_training_beats_zero_filling(architecture, coils, tmp_path):
    for seed in range(3):
        write_kspace_file(tmp_path / "data" / f"{seed}.h5", 4, coils, seed=seed, unit=1e-7, patient_id=str(seed // 2))
    run = train(
        tmp_path / "data", tmp_path / "run", architecture=architecture, epochs=1, steps_per_epoch=50, num_workers=1
    )
    (row,) = rows(run / "history.csv")
    assert float(row["val_ssim"]) > float(row["val_zero_filled_ssim"]) + 0.01
    assert sorted(json.loads((run / "split.json").read_text()).values()) == [["0", "1"], ["2"]]


def test_zero_filling_needs_no_training_and_uses_the_mask_of_the_files_name(kspace, tmp_path):
    path = kspace / "multicoil_val" / "c1.h5"
    predict(path, tmp_path, model="zero_filled", mask_type="equispaced", accelerations=4, nifti=True)
    mask, _ = draw_mask(40, "equispaced", [4], [0.08], file_rng("c1.h5"))
    expected = rss_image(read(path, "kspace") * mask, (28, 24))
    assert read(tmp_path / "c1.h5", "reconstruction") == pytest.approx(expected, abs=1e-5 * float(expected.max()))
    nifti = nib.load(tmp_path / "c1.nii.gz")
    assert (nifti.shape, nifti.header.get_zooms()) == ((28, 24, 5), (0.5, 0.75, 3))


def test_an_undersampled_file_keeps_its_own_mask_and_cannot_be_trained_on_or_scored(varnet, tmp_path):
    path, mask = tmp_path / "data" / "test.h5", np.arange(32) % 2 == 0
    write_kspace_file(path, mask=mask)
    (tmp_path / "data" / "broken.h5").write_bytes(b"not HDF5")
    assert "broken.h5" in refusal(predict, path.parent, tmp_path / "out", model="zero_filled", accelerations=8)
    expected = rss_image(read(path, "kspace"))
    assert read(tmp_path / "out" / "test.h5", "reconstruction") == pytest.approx(
        expected, abs=1e-5 * float(expected.max())
    )
    assert "has no target" in refusal(train, path.parent, tmp_path / "run")
    assert "has no target" in refusal(evaluate, path.parent, tmp_path / "scores", model=varnet)


def test_a_cache_changes_nothing_and_auto_uses_none(kspace, varnet, tmp_path):
    assert "Cache: none" in (varnet / "train.log").read_text()
    assert (
        largest_difference(
            last_weights(train(kspace, tmp_path, cache="persistent", **THREE_EPOCHS)), last_weights(varnet)
        )
        == 0
    )


def test_the_published_size_is_one_setting_away(tmp_path):
    write_kspace_file(tmp_path / "data" / "a.h5", 1)
    run = train(tmp_path / "data", tmp_path / "run", architecture="unet_published", epochs=1, steps_per_epoch=1)
    assert yaml.safe_load((run / "plan.yaml").read_text())["network"]["arguments"] == {"filters": 32, "poolings": 4}


def test_mistakes_are_named(kspace, model, tmp_path):
    assert "zero_filled" in refusal(predict, kspace, tmp_path, model=model)
    assert "in pairs" in refusal(train, kspace, tmp_path / "run", accelerations="4,8", center_fractions=0.08)
    assert "does not apply to reconstruction" in refusal(train, kspace, tmp_path / "run", patch_size=16)
    assert "a0" in refusal(evaluate, kspace, tmp_path / "scores", predictions=tmp_path)
