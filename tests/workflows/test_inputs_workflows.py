"""Untidy datasets through every workflow: the result is that of the tidy one, or a refusal that names the files."""

import json
import multiprocessing
import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from commands import TIMEOUT, column, evaluate, largest_difference, last_weights, predict, refusal, rows, train
from kspace_files import write_kspace_file
from phantoms import save, voxels, write_dataset
from tachyvox.formats.images import read_labels
from tachyvox.formats.listing import find_images
from tachyvox.phantom import make_phantom

NRRD = "NRRD0004\ntype: float\ndimension: 3\nspace: RAS\nsizes: 20 18 16\nspace directions: (1,0,0) (0,1,0) (0,0,1)\n"
NRRD += "endian: big\nencoding: raw\nspace origin: (0,0,0)\n\n"
META = "NDims = 3\nTransformMatrix = -1 0 0 0 -1 0 0 0 1\nDimSize = 20 18 16\nElementType = MET_FLOAT\n"
META += "ElementSpacing = 1 1 1\nBinaryDataByteOrderMSB = True\nElementDataFile = LOCAL\n"
FINER = nib.affines.from_matvec(np.diag([0.5, 1, 1]), [-0.25, 0, 0])


def save_as(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if header := {".nrrd": NRRD, ".mha": META}.get(path.suffix.lower()):
        path.write_bytes(header.encode() + values.astype(">f4").tobytes("F"))
    else:
        kind = {".mgz": nib.MGHImage, ".hdr": nib.Nifti1Pair}.get(path.suffix, nib.Nifti2Image)
        kind(values.astype(np.float32), np.eye(4)).to_filename(path)


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def predictions(folder):
    found = find_images(folder, results=True)
    assert found
    return {name: read_labels(source).voxels.tolist() for name, source in found.items()}


@pytest.fixture(scope="module")
def untidy(data, tmp_path_factory):
    """Each case in other formats, beside clutter and files without a partner; and read-only."""
    root, extensions = tmp_path_factory.mktemp("untidy"), [".NRRD", ".mha", ".mgz", ".hdr", ".nii", ".nii.gz"]
    for index, extension in enumerate(extensions):
        image, labels = (voxels(data / kind / f"case_{index}.nii.gz") for kind in ("images", "labels"))
        save_as(root / "images" / f"case_{index}{extension}", image * 1024.0)
        if index == 0:
            save(root / "labels" / "case_0.nii", labels.repeat(2, 0), FINER)
        elif index == 5:
            save(root / "labels" / "case_5.nii", labels.swapaxes(0, 2), np.eye(4)[:, [2, 1, 0, 3]] + 1e-8)
        else:
            save_as(root / "labels" / f"case_{index}{extensions[index - 1]}", labels * 0.99999)
    save_as(root / "labels" / "orphan.nii", labels)
    for clutter in ("._case_0.nii.gz", ".DS_Store", "Thumbs.db", "notes.txt"):
        (root / "images" / clutter).write_text("clutter")
    before = files_in(root)
    for path in before:
        path.chmod(0o555)
    yield root
    assert files_in(root) == before  # a privileged user could have written there
    for path in before:
        path.chmod(0o755)


def test_any_mix_of_formats_and_grids_trains_the_same_weights(untidy, short_run, tmp_path):
    assert largest_difference(last_weights(train(untidy, tmp_path)), last_weights(short_run)) == 0
    log = (tmp_path / "train.log").read_text()
    assert "orphan.nii: no image" in log and "case_0.nii is on another grid" in log


def test_any_mix_of_formats_and_grids_gives_the_same_predictions_and_scores(untidy, data, model, tmp_path):
    out = predict(untidy, tmp_path / "out", model=model)
    assert predictions(out) == predictions(predict(data, tmp_path / "tidy", model=model))
    expected = evaluate(data, tmp_path / "tidy scores", predictions=tmp_path / "tidy")["metrics"]
    assert evaluate(untidy, tmp_path / "model", model=model)["metrics"] == expected
    assert evaluate(untidy, tmp_path / "files", predictions=out)["metrics"] == expected
    assert evaluate(data, tmp_path / "labels", predictions=untidy / "labels")["metrics"]["dice"]["mean"] == 1


def test_odd_names_shapes_and_values_go_through_every_workflow(model, tmp_path):
    image, labels = make_phantom(0, (20, 18, 16))
    sheared = np.array([[0.9, 0.3, 0.02, 4], [-0.3, 0.9, 0, 5], [0, 0, 1, 6], [0, 0, 0, 1]])
    cases = {
        "a/scan 1.5T é": (image[6:12, 6:11, 6:10], labels[6:12, 6:11, 6:10], None),
        "b/scan 1.5T é": (image[..., 8:9], labels[..., 8:9], None),
        "constant": (image * 0 + 7, labels * 0, None),
        "nan": (np.where(labels == 2, np.nan, image)[..., None], labels, None),
        "sheared": (image, labels, sheared),
    }
    data = tmp_path / "data"
    for name, (image, labels, affine) in cases.items():
        save(data / "images" / f"{name}.nii", image, affine).rename(data / "images" / f"{name}.NII")
        save(data / "labels" / f"{name}.nii.gz", labels, affine)
    assert np.isfinite(column(train(data, tmp_path / "run", fold="all") / "history.csv", "train_loss")).all()
    out = predict(data, tmp_path / "out", model=model)
    for name in cases:
        scan, result = nib.load(data / "images" / f"{name}.NII"), nib.load(out / f"{name}_seg.nii")
        assert (result.shape, result.affine.tolist()) == (scan.shape, scan.affine.tolist())
    scores = evaluate(data, tmp_path / "model", model=model)
    assert scores["metrics"] == evaluate(data, tmp_path / "files", predictions=out)["metrics"]
    assert {row["case"] for row in rows(tmp_path / "model" / "metrics.csv")} == set(cases)


def test_pictures_of_every_mode_and_turn_go_through_every_workflow(tmp_path):
    image, labels = (array[..., 2] for array in make_phantom(0, (24, 40, 5)))
    grey, mask, data = Image.fromarray(np.uint8(image.clip(0) // 2)), np.uint8(labels > 0) * 255, tmp_path / "data"
    turned = Image.Exif()
    turned[274] = 6
    for kind in ("images", "masks"):
        (data / kind).mkdir(parents=True)
    for mode, extension in {"L": "png", "LA": "jpg", "RGB": "gif", "RGBA": "bmp"}.items():
        grey.convert(mode).save(data / "images" / f"{mode}.png")
        Image.fromarray(mask).save(data / "masks" / f"{mode}.{extension}")
    Image.fromarray(np.uint16(grey) * 256).save(data / "images" / "deep.tif")
    grey.rotate(90, expand=True).save(data / "images" / "turned.png", exif=turned)
    for name in ("deep", "turned"):
        Image.fromarray(mask).save(data / "masks" / f"{name}.png")
    model = train(data, tmp_path / "run", fold="all", epochs=1, steps_per_epoch=30)
    out = predict(data, tmp_path / "out", model=model)
    first, *others = predictions(out).values()
    assert others == [first] * 5
    for name, source in {"model": model, "predictions": out}.items():
        evaluate(data, tmp_path / name, **{name: source})
        (dice,) = set(column(tmp_path / name / "metrics.csv", "dice"))
        assert dice > 0.7


@pytest.mark.parametrize("workflow", ["train", "predict", "evaluate", "predictions"])
def test_every_bad_scan_is_named_in_every_workflow(data, model, tmp_path, workflow):
    bad = shutil.copytree(data, tmp_path / "data")
    truncated, empty, link = (bad / "images" / f"case_{index}.nii.gz" for index in (0, 2, 3))
    truncated.write_bytes(truncated.read_bytes()[:2000])
    empty.write_bytes(b"")
    link.unlink()
    link.symlink_to("../.git/annex/objects/absent")
    far = save(
        bad / "labels" / "case_5.nii.gz", voxels(data / "labels" / "case_5.nii.gz"), np.eye(4) + 500 * np.eye(4, k=3)
    )
    action, settings = {
        "train": (train, {}),
        "predict": (predict, {"model": model}),
        "evaluate": (evaluate, {"model": model}),
        "predictions": (evaluate, {"predictions": data / "labels"}),
    }[workflow]
    lines = refusal(action, bad, tmp_path / "out", **settings).splitlines()
    causes = {truncated: "truncated", empty: "empty", link: "datalad get"}
    for path, cause in (causes if workflow == "predict" else {**causes, far: "does not overlap"}).items():
        assert any(str(path) in line and cause in line.partition(str(path))[2] for line in lines), lines


@pytest.mark.parametrize(("factor", "cause"), [(np.uint8(3), r"6"), (np.float32(0.3), "fraction")])
def test_undeclared_values_and_fractions_are_refused_in_evaluation(data, model, tmp_path, factor, cause):
    odd = write_dataset(tmp_path / "data", cases=1, relabel=lambda labels: labels * factor)
    (odd / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "1": 1, "2": 2}}))
    for settings in ({"model": model}, {"predictions": data / "labels"}):
        assert cause in refusal(evaluate, odd, tmp_path / "scores", **settings).partition("case_0")[2]


def test_bad_kspace_is_named_in_every_workflow(tmp_path):
    data = tmp_path / "data"
    write_kspace_file(data / "good.h5")
    write_kspace_file(data / "bare.h5", omit=["kspace"])
    (data / "cut.h5").write_bytes((data / "good.h5").read_bytes()[:3000])
    for action, settings in [(train, {}), (predict, {"model": "zero_filled"}), (evaluate, {"model": "zero_filled"})]:
        message = refusal(action, data, tmp_path / action.__name__, **settings)
        assert "bare.h5: it has no 'kspace'" in message and "cut.h5" in message


def test_two_runs_fill_one_cache_at_once(data, short_run, tmp_path):
    settings = {"cache": "persistent", "cache_dir": tmp_path / "cache", "num_workers": 0}
    fork = multiprocessing.get_context("fork")
    runs = [fork.Process(target=train, args=(data, tmp_path / name), kwargs=settings) for name in "ab"]
    for run in runs:
        run.start()
    for run in runs:
        run.join(TIMEOUT)
        run.kill()
    for name in "ab":
        assert largest_difference(last_weights(tmp_path / name), last_weights(short_run)) == 0
