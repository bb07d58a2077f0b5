"""One odd scan does not spoil the rest."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from commands import column, evaluate, predict, refusal, rows, run, train
from phantoms import SHAPE, save, voxels, write_dataset
from tachyvox.phantom import make_phantom
from tachyvox.scans.normalization import usual_range


@pytest.mark.parametrize(
    ("value", "where"), [(-32767, "scattered"), (3000, "scattered"), (1e30, "together"), (-32768, "slice")]
)
def test_a_few_extreme_voxels_change_next_to_nothing(model, tmp_path, capsys, value, where):
    data = write_dataset(tmp_path / "data", 1, first=50)
    clean = evaluate(data, tmp_path / "clean", model=model)["metrics"]["dice"]["mean"]
    image = voxels(data / "images" / "case_50.nii.gz").astype(np.float32)
    image.flat[
        np.random.default_rng(0).choice(image.size, 6)
        if where == "scattered"
        else slice(6 if where == "together" else 288)
    ] = value
    save(data / "images" / "case_50.nii.gz", image)
    assert evaluate(data, tmp_path / "odd", model=model)["metrics"]["dice"]["mean"] > clean - 0.05 > 0.5
    assert "extreme voxels" in capsys.readouterr().err


def test_a_hot_spot_and_a_small_lesion_are_not_extreme():
    noise = np.random.default_rng(0).uniform(0, 1, (40, 40, 40))
    spot, lesion = np.zeros((2, 40, 40, 40))
    spot[20, 20, 20], lesion[5:8, 5:8, 5:8] = 5000, 6
    assert usual_range(noise + ndimage.gaussian_filter(spot, 1.2)) == usual_range(noise + lesion) == []


@pytest.mark.parametrize(
    ("padding", "factor", "offset"), [(-1024, 1, 1024), (-3024, 1, 1024), (-1024, 1, -2048), (-1024, 10, 0)]
)
def test_a_ct_with_another_offset_is_refused_by_name(tmp_path, padding, factor, offset):
    for index in range(6):
        image, labels = make_phantom(index, SHAPE)
        image = (image / 2).astype(np.int16)
        image[:3] = padding
        save(tmp_path / "data" / "images" / f"c{index}.nii", image * factor + offset if index in (1, 5) else image)
        save(tmp_path / "data" / "labels" / f"c{index}.nii", labels)
    for message in (refusal(train, tmp_path / "data", tmp_path / "run"), refusal(run, "check", tmp_path / "data")):
        assert "not in Hounsfield units" in message and [line[2:4] for line in message.splitlines()[1:]] == ["c1", "c5"]


@pytest.mark.parametrize("spacing", [(0.1, 0.1, 0.1), (25, 25, 25), (1, 1, 25), (0.001, 0.001, 0.001)])
def test_a_wrong_spacing_is_refused_by_name(tmp_path, model, spacing):
    data = write_dataset(tmp_path / "data", 4)
    write_dataset(data, 1, affine=np.diag([*spacing, 1]), first=2)
    assert "Mend their spacing:\n  case_2: spacing" in refusal(train, data, tmp_path / "run")
    if spacing[0] != 1:
        assert "case_2: by its header" in refusal(predict, data, tmp_path / "out", model=model)
        assert "case_2 has a spacing" in refusal(predict, data, tmp_path / "out", model=model, accept_unusual=True)


def test_thick_slices_and_a_longer_scan_belong(tmp_path):
    data = write_dataset(tmp_path / "data", 3, shape=(20, 18, 40))
    write_dataset(data, 1, shape=(20, 18, 8), affine=np.diag([1, 1, 10, 1]), first=3)
    write_dataset(data, 1, shape=(20, 18, 200), first=4)
    run("check", data, device="cpu")


def save_16_bits(path, pixels):
    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    header, lines = (
        struct.pack(">IIBB3x", *pixels.shape[1::-1], 16, 2),
        (b"\0" + row.astype(">u2").tobytes() for row in pixels),
    )
    parts = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(b"".join(lines))), chunk(b"IEND", b"")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def test_colours_in_16_bit_files_are_classified_as_in_8(tmp_path):
    factors = (1, 16, 257)
    for index in range(6):
        pixels, name = (
            np.random.default_rng(index).integers(0, 255, (16, 16, 3), np.uint8),
            f"{'ab'[index % 2]}/{index}.png",
        )
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "data" / name)
        for factor in factors:
            save_16_bits(tmp_path / str(factor) / name, pixels.astype(np.uint16) * factor)
    model = train(tmp_path / "data", tmp_path / "run", steps_per_epoch=10)
    expected = column(predict(tmp_path / "data", tmp_path / "out", model=model) / "predictions.csv", "probability_a")
    for factor in factors:
        out = predict(tmp_path / str(factor), tmp_path / f"out{factor}", model=model)
        assert column(out / "predictions.csv", "probability_a") == pytest.approx(expected, abs=0.01)
        assert not any("in training" in row["reason"] for row in rows(out / "quality.csv"))
