"""Radiographs, and the encodings that scanners and archives use."""

import io

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, encaps, uid

import phantoms
from commands import evaluate, predict, train
from dicom_series import STORED, dataset, save
from tachyvox.case import Case, Source
from tachyvox.errors import UserError
from tachyvox.formats.images import is_picture, output_extension, read_image
from tachyvox.formats.listing import find_images
from tachyvox.phantom import make_phantom
from tachyvox.scans.reading import read_scan

XRAY = {"SOPClassUID": uid.DigitalXRayImageStorageForPresentation, "Modality": "DX", "BitsStored": 12, "HighBit": 11}


def as_jpeg_2000(path):
    content, streams = dcmread(path), []
    for frame in content.pixel_array.reshape(-1, content.Rows, content.Columns):
        streams.append(io.BytesIO())
        Image.fromarray(frame).save(streams[-1], "JPEG2000", no_jp2=True)
    content.PixelData = encaps.encapsulate([stream.getvalue() for stream in streams])
    content["PixelData"].VR, content.file_meta.TransferSyntaxUID = "OB", uid.JPEG2000Lossless
    content.save_as(path)


@pytest.mark.parametrize("encoding", ["plain", "signed", "rle", "jpeg2000"])
def test_monochrome1_equals_its_twin_as_a_viewer_shows_it(tmp_path, encoding):
    bits = 16 if encoding == "jpeg2000" else 12
    shown = STORED[0].astype(np.int16) - 900 if encoding == "signed" else STORED[0]
    inverse = -1 - shown if encoding == "signed" else 2**bits - 1 - shown
    for kind, stored in {"MONOCHROME2": shown, "MONOCHROME1": inverse}.items():
        attributes = {**XRAY, "BitsStored": bits, "HighBit": bits - 1, "PhotometricInterpretation": kind}
        save(tmp_path / "a.dcm", stored, encoding == "rle", **attributes)
        if encoding == "jpeg2000":
            as_jpeg_2000(tmp_path / "a.dcm")
        volume = read_image(Source(tmp_path / "a.dcm"))
        assert volume.picture
        np.testing.assert_array_equal(volume.voxels[0, ..., 0], shown)


def test_each_radiograph_is_a_case_named_by_its_file_and_a_slice_stays_a_volume(tmp_path):
    save(tmp_path / "alone" / "IM1", STORED[0], **XRAY)
    for depth, view in enumerate(["front", "side"]):
        save(tmp_path / "study" / f"{view}.dcm", STORED[0], ImagePositionPatient=[0, 0, depth], **XRAY)
    save(tmp_path / "ct" / "slice.dcm", STORED[0], ImagePositionPatient=[0, 0, 0])
    found = {name: (is_picture(one), output_extension(one)) for name, one in find_images(tmp_path).items()}
    pictures = dict.fromkeys(["alone/IM1", "study/front", "study/side"], (True, ".png"))
    assert found == {**pictures, "ct": (False, ".nii.gz")}


@pytest.mark.parametrize("columns", [16, 18])
def test_a_mask_lines_up_whether_it_or_its_image_is_the_volume(tmp_path, columns):
    pixels = STORED[0, :, :columns]
    mask = np.uint8(pixels > 1000)
    save(tmp_path / "xray.dcm", pixels, **XRAY)
    save(tmp_path / "slice.dcm", pixels, ImagePositionPatient=[5, 0, 0], ImageOrientationPatient=[0, 1, 0, 0, 0, -1])
    Image.fromarray(mask).save(tmp_path / "mask.png")
    phantoms.save(tmp_path / "viewer.nii", mask.T[..., None], np.diag([-0.2, -0.2, 1, 1]))
    phantoms.save(tmp_path / "numpy.nii", mask)
    for image, label in [("xray", "mask.png"), ("xray", "viewer.nii"), ("xray", "numpy.nii"), ("slice", "mask.png")]:
        scan = read_scan(Case("a", "a", (Source(tmp_path / f"{image}.dcm"),), ((Source(tmp_path / label),),)))
        np.testing.assert_array_equal(scan.labels[0][0], scan.image[0] > 1000, f"{image} with {label}")


def test_radiographs_mixed_with_png_are_trained_on_predicted_and_scored(tmp_path):
    data = tmp_path / "data"
    (data / "masks").mkdir(parents=True)
    for index in range(4):
        image, labels = (array[..., 2] for array in make_phantom(index % 2, (24, 40, 5)))
        pixels, path = np.uint16(image.clip(0) * 8), data / "images" / f"{index}.dcm"
        Image.fromarray(np.uint8(labels > 0) * 255).save(data / "masks" / f"{index}.png")
        if index == 3:
            Image.fromarray(pixels).save(path.with_suffix(".png"))
        elif index == 2:
            save(path, 4095 - pixels, PhotometricInterpretation="MONOCHROME1", **XRAY)
        else:
            save(path, pixels, **XRAY, **({"ImagerPixelSpacing": [0.14, 0.14]} if index else {}))
    model = train(data, tmp_path / "run", fold="all", epochs=1, steps_per_epoch=40)
    out = predict(data, tmp_path / "out", model=model)
    masks = [np.asarray(Image.open(out / f"{index}_seg.png")) for index in range(4)]
    assert masks[0].shape == (24, 40)
    np.testing.assert_array_equal(masks[:2], masks[2:])
    scores = evaluate(data, tmp_path / "scores", model=model)["metrics"]["dice"]
    assert scores["mean"] > 0.8
    assert evaluate(data, tmp_path / "files", predictions=out)["metrics"]["dice"] == scores


@pytest.mark.parametrize("compressed", [False, True])
def test_each_frame_has_its_own_slope(tmp_path, compressed):
    slopes = [1, 0.5, 40, 1, 0.25]
    frames = [
        dataset(
            PlanePositionSequence=[dataset(ImagePositionPatient=[0, 0, k])],
            PixelValueTransformationSequence=[dataset(RescaleSlope=slope, RescaleIntercept=-k)],
        )
        for k, slope in enumerate(slopes)
    ]
    save(tmp_path / "a.dcm", STORED, SOPClassUID=uid.EnhancedMRImageStorage, PerFrameFunctionalGroupsSequence=frames)
    if compressed:
        as_jpeg_2000(tmp_path / "a.dcm")
    np.testing.assert_array_equal(read_image(Source(tmp_path / "a.dcm")).voxels[0], STORED.T * slopes - np.arange(5))


def test_floating_point_pixels_and_a_palette(tmp_path):
    save(tmp_path / "a.dcm", STORED[0], BitsAllocated=32, FloatPixelData=np.float32(STORED[0] / 8).tobytes())
    content = dcmread(tmp_path / "a.dcm")
    del content.PixelData, content.BitsStored, content.HighBit, content.PixelRepresentation
    content.save_as(tmp_path / "a.dcm")
    np.testing.assert_array_equal(read_image(Source(tmp_path / "a.dcm")).voxels[0, ..., 0], STORED[0] / 8)

    save(tmp_path / "b.dcm", STORED[0] % 4, PhotometricInterpretation="PALETTE COLOR")
    content, table = dcmread(tmp_path / "b.dcm"), STORED[1, :3, :4]
    for number, entries in enumerate(table):
        content.add_new(0x00281101 + number, "US", [4, 0, 16])
        content.add_new(0x00281201 + number, "OW", entries.tobytes())
    content.save_as(tmp_path / "b.dcm")
    np.testing.assert_array_equal(read_image(Source(tmp_path / "b.dcm")).voxels[..., 0], table[:, STORED[0] % 4])


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"ImageType": ["ORIGINAL", "MOSAIC"]}, "mosaic"),
        ({"SegmentSequence": [dataset(), dataset()]}, "a DICOM segmentation, and no scan"),
    ],
)
def test_frames_that_are_no_slices_are_refused(tmp_path, attributes, cause):
    save(tmp_path / "a.dcm", STORED, **attributes)
    with pytest.raises(UserError, match=cause):
        read_image(Source(tmp_path / "a.dcm"))
