"""Large pictures: which framing they get, how cheaply they are read, and the masks that come back."""

import numpy as np
import pytest
import torch
import yaml
from PIL import Image, ImageFilter, ImageOps
from safetensors.torch import save_file
from scipy import ndimage
from torch.nn import functional

from commands import evaluate, largest_difference, predict, refusal, rows, train, weights
from photograph_files import SHAPE, lesion, write_photographs
from tachyvox.case import Case, Source
from tachyvox.networks.resnet import ResNetEncoder
from tachyvox.scans.reading import read_scan
from tachyvox.tasks.segmentation.native import fill_enlarged, smoothed

QUICK = {"patch_size": "32,48", "batch_size": 4}


def specks(seed, shape=SHAPE):
    return ndimage.binary_dilation(np.random.default_rng(seed).random(shape) < 0.002, iterations=2)


def recipe(run):
    return yaml.safe_load((run / "plan.yaml").read_text())["recipe"]


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    return write_photographs(tmp_path_factory.mktemp("photographs"), map(lesion, range(6)))


@pytest.fixture(scope="module")
def lesion_model(photographs, tmp_path_factory):
    return train(photographs, tmp_path_factory.mktemp("lesions") / "run", epochs=1, steps_per_epoch=120, **QUICK)


def test_large_objects_are_seen_whole_and_fine_ones_in_patches(lesion_model, tmp_path):
    assert recipe(lesion_model)["framing"] == "whole"
    assert "whole picture at low resolution" in (lesion_model / "train.log").read_text()
    run = train(write_photographs(tmp_path / "data", map(specks, range(2))), tmp_path / "run", fold="all", epochs=1)
    assert (recipe(run)["framing"], recipe(run)["spacing_mm"]) == ("patches", [1, 1])


def test_a_soft_mask_is_one_large_object(tmp_path):
    data = write_photographs(tmp_path / "data", map(lesion, range(2)))
    for path in data.glob("masks/*"):
        Image.open(path).filter(ImageFilter.GaussianBlur(8)).save(path)
    run = train(data, tmp_path / "run", soft_labels=True, epochs=1, **QUICK)
    assert recipe(run)["framing"] == "whole"
    assert Image.open(predict(data, tmp_path / "out", model=run) / "0_seg.png").size == SHAPE[::-1]


def test_the_user_overrules_the_framing(photographs, data, tmp_path):
    run = train(photographs, tmp_path / "run", framing="patches", fold="all", epochs=1)
    assert recipe(run)["framing"] == "patches"
    assert "not for volumes" in refusal(train, data, tmp_path / "volumes", framing="whole")


@pytest.mark.parametrize(("shape", "orientation"), [((1500, 2203), 1), ((2203, 1500), 6), ((90, 61), 1)])
def test_masks_come_back_at_any_size_as_a_viewer_shows_the_picture(shape, orientation, lesion_model, tmp_path):
    truth = lesion(50, shape)
    data = write_photographs(tmp_path / "data", [truth], orientation)
    assert ImageOps.exif_transpose(Image.open(data / "images" / "0.jpg")).size == shape[::-1]
    mask = np.asarray(Image.open(predict(data, tmp_path / "out", model=lesion_model) / "0_seg.png"))
    assert np.unique(mask).tolist() == [0, 255]
    jaccard = (truth & (mask > 0)).sum() / (truth | (mask > 0)).sum()
    evaluate(data, tmp_path / "scores", model=lesion_model)
    (row,) = rows(tmp_path / "scores" / "metrics.csv")
    assert float(row["jaccard"]) == float(row["thresholded_jaccard"]) == pytest.approx(jaccard) and jaccard > 0.8


def test_a_jaccard_below_isics_threshold_counts_as_zero(tmp_path):
    truth = np.zeros((20, 20), bool)
    truth[:10] = True
    data = write_photographs(tmp_path / "data", [truth, truth])
    found = write_photographs(tmp_path / "found", [truth & (np.arange(20) < columns) for columns in (12, 13)])
    scores = evaluate(data, tmp_path / "scores", predictions=found / "masks")
    assert scores["metrics"]["thresholded_jaccard"]["mean"] == pytest.approx(0.65 / 2)


def test_a_large_jpeg_is_never_decoded_in_full(tmp_path, monkeypatch):
    path = write_photographs(tmp_path, [lesion(0, (1400, 2100))]) / "images" / "0.jpg"
    whole = np.asarray(Image.open(path).resize((512, 341), Image.Resampling.BILINEAR))
    sizes, allocate = [], Image.core.new
    monkeypatch.setattr(Image.core, "new", lambda mode, size: sizes.append(size) or allocate(mode, size))
    scan = read_scan(Case("0", "0", (Source(path),)), 512)
    assert max(sizes) == (525, 350) and scan.shape == [1400, 2100, 1]
    assert np.abs(np.moveaxis(scan.image[..., 0], 0, 2).astype(int) - whole).mean() < 1


def test_the_cache_does_not_change_the_weights(photographs, tmp_path):
    first, second = (
        train(photographs, tmp_path / mode, cache=mode, epochs=1, **QUICK) for mode in ("persistent", "memory")
    )
    assert largest_difference(weights(first), weights(second)) == 0


@pytest.mark.parametrize("target", [(50, 97), (200, 64)])
def test_deciding_along_edges_equals_deciding_everywhere(target):
    probabilities = torch.rand(4, 9, 11, generator=torch.Generator().manual_seed(0))
    probabilities[2, :5, :6] += 1
    codes = np.zeros((1, *target), np.uint8)
    fill_enlarged(codes, probabilities, lambda part: part.argmax(0)[None].numpy())
    everywhere = functional.interpolate(probabilities[None], target, mode="bilinear").argmax(1).numpy()
    assert (codes != everywhere).mean() < 1e-3


def test_an_enlarged_disc_shows_no_pixels():
    def radii(size):
        return np.hypot(*np.ix_(*[(np.arange(size) + 0.5) * 40 / size - 20] * 2))

    def roughness(probabilities):
        codes = np.zeros((1, 1000, 1000), np.uint8)
        fill_enlarged(codes, probabilities, lambda part: (part > 0.5).numpy())
        edge = radii(1000)[codes[0].astype(bool) ^ ndimage.binary_erosion(codes[0])]
        assert edge.mean() == pytest.approx(12.3, abs=0.2)
        return edge.std()

    disc = torch.from_numpy(radii(40) < 12.3).float()[None]
    assert roughness(smoothed(disc)) < 0.75 * roughness(disc)


def test_a_pretrained_encoder_is_the_start_and_is_not_needed_afterwards(photographs, data, tmp_path):
    encoder, file = ResNetEncoder(2, 3, [1, 1, 1, 1], 8, bottleneck=True, smooth=False), tmp_path / "net.safetensors"
    save_file({**encoder.state_dict(), "fc.bias": torch.zeros(1000)}, file)
    settings = {"pretrained": file, "learning_rate": 1e-7, "patch_size": "32,64"}
    run = train(photographs, tmp_path / "run", epochs=1, **settings)
    torch.testing.assert_close(weights(run)["encoder.layer3.0.conv2.weight"], encoder.layer3[0].conv2.weight.data)
    assert "2D" in refusal(train, data, tmp_path / "volumes", pretrained=file)
    file.unlink()
    train(photographs, run, epochs=2, **settings)
    assert (predict(photographs / "images" / "0.jpg", tmp_path / "out", model=run) / "0_seg.png").exists()
