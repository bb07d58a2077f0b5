"""Files as 3D Slicer, FSL, SPM, FreeSurfer, ImageJ and image editors save them."""

import gzip
import struct
import zlib

import nibabel as nib
import numpy as np
import pytest
from PIL import Image, ImageSequence

import phantoms
from picture_files import COLOURS, MASK, pixels, saved
from tachyvox.case import Case, Query, Source
from tachyvox.errors import UserError
from tachyvox.formats.images import is_picture, output_extension, read_image, read_labels, write_image
from tachyvox.formats.listing import find_images
from tachyvox.layouts import find_cases
from tachyvox.scans.reading import read_scan
from tiff_files import IMAGEJ, PAGES, stack
from volume_files import AFFINE, NRRD, VOXELS


def nrrd(path, voxels, header=NRRD):
    path.write_bytes(header.encode() + b"\n" + voxels.astype(">i2").tobytes("F"))
    return Source(path)


def tiff(path, values, photometric=1, software=b""):
    """Big-endian and compressed, in any type: more than Pillow can write."""
    bits = 1 if values.dtype == bool else 8 * values.itemsize
    data = zlib.compress(np.packbits(values, 1) if bits == 1 else values.astype(values.dtype.newbyteorder(">")))
    numbers = {256: values.shape[1], 257: len(values), 258: bits, 259: 8, 262: photometric, 273: 18, 279: len(data)}
    entries = [struct.pack(">HHIHxx", tag, 3, 1, value) for tag, value in numbers.items()]
    entries += [
        struct.pack(">HHII", 305, 2, 10, 8),
        struct.pack(">HHIHxx", 339, 3, 1, {"i": 2, "f": 3}.get(values.dtype.kind, 1)),
    ]
    start = struct.pack(">2sHI10s", b"MM", 42, 18 + len(data), software)
    path.write_bytes(start + data + struct.pack(">H", len(entries)) + b"".join(entries) + bytes(4))
    return Source(path)


def label_on(image, label):
    scan = read_scan(Case("a", "a", (image,), ((label,),)))
    return scan.labels[0][0], scan.image[0]


@pytest.mark.parametrize("kind", [nib.Nifti1Pair, nib.Nifti2Pair, nib.Spm2AnalyzeImage, nib.AnalyzeImage])
@pytest.mark.parametrize("name", ["a.img", "a.img.gz"])
def test_header_and_image_pairs(tmp_path, kind, name):
    kind(VOXELS, AFFINE).to_filename(tmp_path / name)
    ((case, source),) = find_images(tmp_path).items()
    volume, expected = read_image(source), nib.load(tmp_path / name).affine
    assert case == "a"
    np.testing.assert_array_equal(volume.voxels[0], VOXELS)
    np.testing.assert_allclose(volume.affine, expected)
    write_image(tmp_path / f"b{output_extension(source)}", VOXELS > 0, source)
    np.testing.assert_allclose(nib.load(tmp_path / "b.nii.gz").affine, expected, atol=1e-5)
    (tmp_path / name).unlink()
    with pytest.raises(UserError, match=r"a\.img: No such file"):
        read_image(source)


def test_labels_in_formats_without_a_position_lie_on_their_images_voxels(tmp_path):
    image = Source(phantoms.save(tmp_path / "a.nii", VOXELS, AFFINE))
    nib.AnalyzeImage(np.uint8(VOXELS > 0), np.eye(4)).to_filename(tmp_path / "b.hdr")
    for label in (Source(tmp_path / "b.hdr"), stack(tmp_path / "b.tif", np.uint8(VOXELS > 0).T)):
        labels, voxels = label_on(image, label)
        np.testing.assert_array_equal(labels, voxels > 0)
    with pytest.raises(UserError, match=r"\(9, 10, 4\), but its image has \(9, 10, 11\)"):
        label_on(image, stack(tmp_path / "c.tif", np.uint8(VOXELS > 0).T[:4]))


def test_renamed_gzip_freesurfers_intent_and_a_slice_without_thickness(tmp_path):
    plain = nib.Nifti1Image(VOXELS, AFFINE).to_bytes()
    intent = b"\0\0\1\1" + nib.MGHImage(VOXELS, AFFINE).to_bytes()[4:]
    for name, content in {"a.nii.gz": plain, "a.nii": gzip.compress(plain), "a.mgh.gz": gzip.compress(intent)}.items():
        (tmp_path / name).write_bytes(content)
        np.testing.assert_array_equal(read_image(Source(tmp_path / name)).voxels[0], VOXELS)
    flat = nib.Nifti1Image(VOXELS[..., :1], None)
    flat.header.set_sform(np.diag([2, 3, 0, 1]), 1)
    flat.to_filename(tmp_path / "flat.nii")
    assert read_image(Source(tmp_path / "flat.nii")).spacing_mm == (2, 3, 1)


@pytest.mark.parametrize(("unit", "mm"), [("microns", 1e-3), ("µm", 1e-3), ("cm", 10), ("m", 1e3), ("mm", 1)])
@pytest.mark.parametrize("result", ["b.nrrd", "b.nhdr"])
def test_nrrd_units_are_converted_and_kept_and_a_label_may_lack_them(tmp_path, unit, mm, result):
    source = nrrd(tmp_path / "a.nrrd", VOXELS, NRRD + f'space units: "{unit}" "{unit}" "{unit}"\n')
    write_image(tmp_path / result, VOXELS > 0, source)
    for one in (source, Source(tmp_path / result)):
        np.testing.assert_allclose(read_image(one).affine[:3] / mm, AFFINE[:3], atol=1e-6)
    labels, voxels = label_on(source, nrrd(tmp_path / "c.nrrd", VOXELS > 0))
    np.testing.assert_array_equal(labels, voxels > 0)


@pytest.mark.parametrize(
    ("fields", "stored", "values"),
    [
        ("Segment0_Layer:=0 Segment0_LabelValue:=4 Segment1_Layer:=1 Segment1_LabelValue:=7", (4, 7), (4, 7)),
        ("Segment0_Layer:=0 Segment0_LabelValue:=1 Segment1_Layer:=1 Segment1_LabelValue:=1", (1, 1), (1, 2)),
        ("Segment0_Name:=organ Segment1_Name:=lesion", (1, 1), (1, 2)),
    ],
)
def test_slicers_cropped_layers_keep_their_values_and_their_overlap(tmp_path, fields, stored, values):
    header = NRRD.replace("dimension: 3", "dimension: 4").replace("sizes: 9", "sizes: 2 5").replace("-20", "-19")
    header = header.replace("directions:", "directions: none").replace("kinds:", "kinds: list")
    layers = np.stack([(VOXELS > 0) * stored[0], (VOXELS > 2000) * stored[1]])[:, 2:7]
    nrrd(tmp_path / "a.seg.nrrd", layers, header + fields.replace(" ", "\n") + "\n")
    image = VOXELS.copy()
    image[:2] = image[7:] = 0
    nrrd(tmp_path / "a.nrrd", image)
    scan = read_scan(find_cases([tmp_path], Query(True)).cases[0])
    np.testing.assert_array_equal(scan.labels, [values[0] * (scan.image > 0), values[1] * (scan.image > 2000)])


def test_slicers_empty_segmentation_is_an_empty_label(tmp_path):
    empty = nrrd(tmp_path / "b.nrrd", np.zeros(1), NRRD.replace("9 10 11", "1 1 1").replace("10,-20,30", "0,0,0"))
    labels, voxels = label_on(nrrd(tmp_path / "a.nrrd", VOXELS), empty)
    np.testing.assert_array_equal(labels, np.zeros_like(voxels))


OME = '<OME><Image><Pixels DimensionOrder="XYZCT" SizeC="2" SizeZ="3" SizeT="1" {}/></Image></OME>'
OME_SIZES = 'PhysicalSizeX="0.5" PhysicalSizeXUnit="µm" PhysicalSizeY="250" PhysicalSizeYUnit="nm" PhysicalSizeZ="2"'


@pytest.mark.parametrize(
    ("description", "channels", "spacing_mm"),
    [
        ("", [PAGES], (1, 1, 1)),
        (IMAGEJ.format("slices=6"), [PAGES], (5e-4, 2.5e-4, 2e-3)),
        (IMAGEJ.format("frames=6"), [PAGES], (5e-4, 2.5e-4, 2e-3)),
        (IMAGEJ.format("channels=2\nslices=3"), [PAGES[::2], PAGES[1::2]], (5e-4, 2.5e-4, 2e-3)),
        (OME.format(OME_SIZES), [PAGES[:3], PAGES[3:]], (5e-4, 2.5e-4, 2e-3)),
    ],
    ids=["plain", "slices", "frames", "hyperstack", "ome"],
)
def test_a_tiff_stack_is_a_volume_and_takes_a_result(tmp_path, description, channels, spacing_mm):
    source = stack(tmp_path / "a.tif", PAGES, description, x_resolution=2, y_resolution=4)
    volume = read_image(source)
    assert (is_picture(source), volume.picture, output_extension(source)) == (False, False, ".tif")
    assert volume.spacing_mm == pytest.approx(spacing_mm)
    np.testing.assert_array_equal(volume.voxels, [pages.T for pages in channels])
    for dtype in (np.uint8, np.uint16, np.int64, np.float32):
        write_image(tmp_path / "b.tif", (volume.voxels[0] % 100).astype(dtype), source)
        with Image.open(tmp_path / "b.tif") as result:
            np.testing.assert_array_equal(list(map(np.array, ImageSequence.Iterator(result))), channels[0] % 100)
        assert read_labels(Source(tmp_path / "b.tif")).spacing_mm == pytest.approx(spacing_mm)


@pytest.mark.parametrize("dtype", ["i1", "i2", "u2", "i4", "f4"])
def test_tiff_samples_of_every_type(tmp_path, dtype):
    values = VOXELS[0].astype(dtype)
    np.testing.assert_array_equal(pixels(read_image(tiff(tmp_path / "a.tif", values))), values)
    with pytest.raises(UserError, match="64-bit"):
        read_image(tiff(tmp_path / "a.tif", values.astype(float)))


def test_white_is_zero_inverts_a_picture_but_not_the_mask_of_imagej_or_tifffile(tmp_path):
    np.testing.assert_array_equal(pixels(read_image(tiff(tmp_path / "a.tif", MASK, 0))), 255 - MASK)
    for stored in (MASK > 0, MASK * 255):
        np.testing.assert_array_equal(pixels(read_labels(tiff(tmp_path / "b.tif", stored, 0, b"tifffile"))), MASK * 255)
    np.testing.assert_array_equal(pixels(read_labels(tiff(tmp_path / "c.tif", MASK == 0, 0))), MASK * 255)


def test_imagejs_large_stack_has_one_page_header(tmp_path):
    source = saved(PAGES[0], tmp_path / "a.tif", description=IMAGEJ.format("slices=6"))
    with pytest.raises(UserError, match="truncated"):
        read_image(source)
    source.path.write_bytes(source.path.read_bytes() + PAGES[1:].tobytes())
    np.testing.assert_array_equal(read_image(source).voxels[0], PAGES.T)


@pytest.mark.parametrize(
    ("pages", "description", "cause"),
    [
        ([MASK, MASK[1:]], "", "page 2 differs"),
        (PAGES[:4], IMAGEJ.format("slices=6"), "4 of its 6 pages"),
        (PAGES, '{"shape": [2, 3, 4, 5]}', "several axes"),
    ],
)
def test_pages_that_make_no_stack_are_refused(tmp_path, pages, description, cause):
    with pytest.raises(UserError, match=cause):
        read_image(stack(tmp_path / "a.tif", pages, description))


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [("a.gif", "P", {}), ("a.webp", "RGB", {"lossless": True}), ("a.ppm", "RGB", {}), ("a.tif", "CMYK", {})],
)
def test_pictures_from_editors(tmp_path, name, mode, options):
    image = Image.fromarray(COLOURS).convert(mode)
    saved(image, tmp_path / name, **options)
    np.testing.assert_array_equal(pixels(read_image(find_images(tmp_path)["a"])), image.convert("RGB"))


@pytest.mark.parametrize(
    ("name", "image", "options", "value"),
    [
        ("a.gif", MASK * 2, {}, 2),  # its encoder renumbers the palette
        ("a.png", MASK > 0, {}, 255),
        ("a.tif", MASK > 0, {"compression": "group4"}, 255),
        ("a.webp", MASK * 7, {"lossless": True}, 7),
        ("a.webp", MASK * 255, {}, 255),
        ("a.tif", MASK * 255, {"compression": "jpeg"}, 255),
        ("a.png", np.uint8([[255, 255, 255, 0], [255, 0, 0, 255]])[MASK], {}, 0x1FF0000),  # a layer of its own
    ],
)
def test_masks_from_editors(tmp_path, name, image, options, value):
    labels = read_labels(saved(image, tmp_path / name, **options))
    np.testing.assert_array_equal(pixels(labels), MASK.astype(int) * value)
