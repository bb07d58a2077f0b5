"""A TIFF gives the same pixels however it is stored, and whichever library decodes it."""

import struct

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


def damaged(source, page, tag, at, form, value):
    """Overwrites a tag's code (at 0), type (2), count (4) or value (8)."""
    with tifffile.TiffFile(source.path) as file:
        start = file.pages[page].tags[tag].offset + at
    content = bytearray(source.path.read_bytes())
    struct.pack_into(f"<{form}", content, start, value)
    source.path.write_bytes(content)
    return source


def ome(path):
    metadata = {"axes": "ZCYX", "PhysicalSizeX": 2, "Name": "ab"}
    return written(path, PAGES.reshape(3, 2, 4, 5), ome=True, metadata=metadata)


@pytest.mark.parametrize("filling", [b"", b"\0"])
def test_a_description_that_is_cut_off_is_refused(tmp_path, filling):
    source = ome(tmp_path / "a.tif")
    content = source.path.read_bytes()
    for cut in range(content.index(b"<Image"), content.index(b"</OME>"), 50):
        source.path.write_bytes(content[:cut] + filling * (len(content) - cut))
        with pytest.raises(UserError, match="truncated"):
            read_image(source)


def test_a_description_in_another_encoding_is_read(tmp_path):
    source = ome(tmp_path / "a.tif")
    source.path.write_bytes(source.path.read_bytes().replace(b'"ab"', b'"\x81\x81"'))  # Shift JIS
    volume = read_image(source)
    assert (len(volume.voxels), volume.spacing_mm[0]) == (2, pytest.approx(0.002))


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(("planes", "extra"), [("separate", 0), ("separate", 2), ("contig", 0)])
def test_further_grey_samples_are_not_dropped(tmp_path, planes, extra, dtype, compression):
    values = np.moveaxis(PAGES[:2], 0, 2 if planes == "contig" else 0).astype(dtype)
    source = written(tmp_path / "a.tif", values, planarconfig=planes, extrasamples=[extra], compression=compression)
    with pytest.raises(UserError, match="further samples"):
        read_image(source)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_planes_of_colour_keep_their_alpha(tmp_path, compression):
    values = PAGES[:4].astype(np.uint8)
    options = {"photometric": "rgb", "planarconfig": "separate", "extrasamples": [2], "compression": compression}
    path = written(tmp_path / "a.tif", values, **options).path
    np.testing.assert_array_equal(read_image(Source(path, keeps_alpha=True)).voxels[..., 0], values)


DAMAGE = {
    "value beyond the end": ("SampleFormat", 4, "I", 2**20),
    "unknown type": ("SampleFormat", 2, "H", 99),
    "unknown code": ("Compression", 0, "H", 54321),
    "code of another tag": ("Orientation", 0, "H", 257),
    "two values": ("RowsPerStrip", 4, "I", 2),
    "no value": ("BitsPerSample", 4, "I", 0),
    "no such orientation": ("Orientation", 8, "H", 200),
    "pixels in the header": ("StripOffsets", 8, "I", 12),
    "too few bytes": ("StripByteCounts", 8, "I", 9),
}


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("page", [0, 3])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_header_is_refused(tmp_path, damage, page, compression):
    options = {"compression": compression, "extratags": [(274, "H", 1, 1)]}
    source = damaged(written(tmp_path / "a.tif", PAGES.astype("i2"), **options), page, *DAMAGE[damage])
    with pytest.raises(UserError):
        read_image(source)


@pytest.mark.parametrize(("compression", "tag", "value"), [("jpeg", "StripByteCounts", 500), (None, "ImageWidth", 39)])
def test_pixels_that_do_not_fit_their_header_are_refused(tmp_path, compression, tag, value):
    values = np.random.default_rng(0).integers(0, 256, (24, 40), np.uint8)
    with pytest.raises(UserError, match="do not fit"):
        read_image(damaged(written(tmp_path / "a.tif", values, compression=compression), 0, tag, 8, "I", value))


@pytest.mark.parametrize("size", [0, 42, 50])
def test_an_unstated_or_padded_size_is_no_damage(tmp_path, size):
    source = damaged(written(tmp_path / "a.tif", PAGES[0]), 0, "StripByteCounts", 8, "I", size)
    np.testing.assert_array_equal(pixels(read_image(source)), PAGES[0])


def test_pages_in_a_loop_are_refused(tmp_path):
    source = written(tmp_path / "a.tif", PAGES)
    with tifffile.TiffFile(source.path) as file:
        last_tag, second = file.pages[3].tags.values()[-1].code, file.pages[1].offset
    with pytest.raises(UserError, match="damaged"):
        read_image(damaged(source, 3, last_tag, 12, "I", second))
