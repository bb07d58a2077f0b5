import logging

import numpy as np
import pytest
from PIL import Image

from picture_files import COLOURS, MASK, pixels, png, saved
from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats.images import is_picture, output_extension, read_image, read_labels, write_image


@pytest.mark.parametrize("extension", [".png", ".TIF"])
@pytest.mark.parametrize(("mode", "shown"), [("1", "L"), ("LA", "L"), ("RGB", "RGB"), ("RGBA", "RGB"), ("P", "RGB")])
def test_modes_give_one_or_three_channels(tmp_path, extension, mode, shown):
    image = Image.fromarray(COLOURS).convert(mode)
    source = Source(saved(image, tmp_path / f"a{extension}").path, pixel_size_mm=(0.1, 0.2))
    volume = read_image(source)
    assert volume.picture and is_picture(source) and output_extension(source) == ".png"
    assert volume.shape == (24, 40, 1) and volume.spacing_mm == (0.2, 0.1, 1)
    np.testing.assert_array_equal(pixels(volume), image.convert(shown))


@pytest.mark.parametrize(("colour_type", "stored", "kept"), [(0, 1, 1), (4, 2, 1), (2, 3, 3), (6, 4, 3)])
def test_all_16_bits_survive(tmp_path, colour_type, stored, kept):
    values = np.random.default_rng(0).integers(0, 2**16, (5, 7, stored))
    volume = read_image(png(tmp_path / "a.png", values, colour_type))
    assert volume.voxels.dtype == np.uint16
    np.testing.assert_array_equal(pixels(volume), values[..., :kept].squeeze())


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[274] = 6
    source = saved(MASK * 255, tmp_path / name, exif=exif)
    np.testing.assert_array_equal(pixels(read_labels(source)), np.rot90(MASK, -1) * 255)
    assert read_image(source).shape == (40, 24, 1)


def test_masks_in_each_style(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    palette = Image.fromarray(MASK * 2)
    palette.putpalette([0, 0, 0, 9, 9, 9, 200, 30, 30])
    for name, image, value in [
        ("palette.png", palette, 2),
        ("grey.bmp", np.dstack([MASK * 7] * 3), 7),
        ("colour.png", MASK[..., None] * np.uint8([255, 128, 1, 255]), 0x1FF8001),
        ("blurred.jpg", MASK * 255, 255),
    ]:
        np.testing.assert_array_equal(pixels(read_labels(saved(image, tmp_path / name))), MASK.astype(int) * value)
    assert "blurred.jpg" in caplog.text


@pytest.mark.parametrize(
    ("name", "image", "cause"),
    [
        ("a.png", COLOURS, "colours"),
        ("a.jpg", MASK * 127, "black and white"),
        ("a.png", np.dstack([MASK * 0, MASK * 255]), "transparency"),
    ],
)
def test_masks_that_would_be_misread_are_refused(tmp_path, name, image, cause):
    with pytest.raises(UserError, match=cause):
        read_labels(saved(image, tmp_path / name))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg", "a.bmp"])
def test_truncated_pictures_are_refused(tmp_path, name):
    source = saved(COLOURS, tmp_path / name)
    source.path.write_bytes(source.path.read_bytes()[:-200])
    with pytest.raises(UserError, match=f"{name}.*truncated"):
        read_image(source)


def test_animations_and_oversized_pictures_are_refused_but_previews_are_not(tmp_path):
    pages = {"save_all": True, "append_images": [Image.fromarray(MASK)]}
    with pytest.raises(UserError, match="several pages"):
        read_image(saved(MASK * 9, tmp_path / "moving.png", **pages))
    with pytest.raises(UserError, match="limit"):
        read_image(png(tmp_path / "a.png", MASK, 0, size=(10**6, 10**6)))
    np.testing.assert_array_equal(
        pixels(read_image(saved(COLOURS, tmp_path / "b.tif", tiffinfo={254: 1}, **pages))), COLOURS
    )


@pytest.mark.parametrize(
    ("value", "mode", "read"),
    [
        (np.int64(3), "L", 3),
        (np.int32(300), "I;16", 300),
        (np.int32(0x1FF8001), "RGB", 0x1FF8001),
        (np.float32(0.2), "L", 51),
    ],
)
def test_results_are_written_as_png(tmp_path, value, mode, read):
    write_image(tmp_path / "b.png", MASK[..., None].astype(value.dtype) * value, saved(COLOURS, tmp_path / "a.jpg"))
    with Image.open(tmp_path / "b.png") as image:
        assert image.mode == mode
    np.testing.assert_array_equal(pixels(read_labels(Source(tmp_path / "b.png"))), MASK.astype(int) * read)
