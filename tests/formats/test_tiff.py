"""A TIFF gives the same pixels however it is stored, and whichever library decodes it."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from picture_files import COLOURS, pixels, saved
from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats.images import mask_colours, read_image, read_labels, write_image
from tiff_files import PAGES

COMPRESSIONS = [None, "lzw", "packbits", "zlib"]


def written(path, values, **options):
    tifffile.imwrite(path, values, **{"photometric": "minisblack", "metadata": None, **options})
    return Source(path)


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f4"])
def test_stacks_of_every_type(tmp_path, dtype, byteorder, compression):
    values = (PAGES.astype(int) - 2**15).astype(dtype)
    source = written(tmp_path / "a.tif", values, byteorder=byteorder, compression=compression)
    np.testing.assert_array_equal(read_image(source).voxels[0], values.T)


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_white_is_zero_is_inverted_once(tmp_path, dtype, compression):
    values = PAGES[0].astype(dtype)
    source = written(tmp_path / "a.tif", values, photometric="miniswhite", compression=compression)
    np.testing.assert_array_equal(pixels(read_image(source)), ~values)
    np.testing.assert_array_equal(pixels(read_labels(source)), values)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_colour_is_turned_as_other_pictures_are(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    expected = pixels(read_image(saved(COLOURS, tmp_path / "a.png", exif=exif)))
    for scale in (np.uint8(1), np.uint16(250)):
        tags = [(274, "H", 1, orientation)]
        source = written(tmp_path / "a.tif", COLOURS * scale, photometric="rgb", extratags=tags)
        np.testing.assert_array_equal(pixels(read_image(source)), expected * scale)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_a_palette_gives_colours_or_indices(tmp_path, compression):
    indices, palette = COLOURS[..., 0], COLOURS.reshape(-1, 3)[:256]
    colormap = palette.T * np.uint16(257)
    source = written(tmp_path / "a.tif", indices, photometric="palette", colormap=colormap, compression=compression)
    np.testing.assert_array_equal(pixels(read_image(source)), palette[indices])
    np.testing.assert_array_equal(pixels(read_labels(source)), indices)
    assert mask_colours(source)[0] == 0x1000000 + int.from_bytes(palette[0].tobytes(), "big")


def test_premultiplied_colours_are_restored(tmp_path):
    values = np.uint16([[[100, 200, 300, 0xFFFF], [100, 200, 300, 0x5555], [0, 0, 0, 0]]] * 2)
    source = written(tmp_path / "a.tif", values, photometric="rgb", extrasamples=["assocalpha"])
    assert pixels(read_image(source))[0].tolist() == [[100, 200, 300], [300, 600, 900], [0, 0, 0]]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_a_stack_that_is_cut_between_or_within_pages_is_refused(tmp_path, compression):
    source = written(tmp_path / "a.tif", PAGES, compression=compression)
    with tifffile.TiffFile(source.path) as file:
        cuts = [at for page in file.pages[1:] for at in (page.offset, page.offset + 20, page.dataoffsets[0] + 3)]
    for cut in sorted(cuts, reverse=True):
        source.path.write_bytes(source.path.read_bytes()[:cut])
        with pytest.raises(UserError, match="truncated"):
            read_image(source)


@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 4, 3), (4, 1, 2)])
def test_a_narrow_result_is_not_taken_for_colour(tmp_path, shape):
    values = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) - 2
    write_image(tmp_path / "b.tif", values, written(tmp_path / "a.tif", PAGES))
    np.testing.assert_array_equal(read_image(Source(tmp_path / "b.tif")).voxels[0], values)
