"""k-space is held against itself, its target and its header."""

import h5py
import nibabel as nib
import numpy as np
import pytest

from commands import evaluate, predict, refusal, run
from kspace_files import HEADER, centred, phantom_kspace, rss_image

KSPACE = phantom_kspace(slices=1, coils=8, shape=(64, 64), unit=1)


def write(folder, kspace, **more):
    folder.mkdir()
    with h5py.File(folder / "k.h5", "w") as file:
        file.update(kspace=kspace.astype(np.complex64), **more)
    return folder


def header(recon=64, last=63, centre=32, trajectory="cartesian"):
    space = "<matrixSize><x>{0}</x><y>{0}</y><z>1</z></matrixSize><fieldOfView_mm><x>256</x><y>256</y></fieldOfView_mm>"
    limits = f"<kspace_encoding_step_1><maximum>{last}</maximum><center>{centre}</center></kspace_encoding_step_1>"
    return (
        f"<ismrmrdHeader><encoding><encodedSpace>{space.format(64)}</encodedSpace><reconSpace>{space.format(recon)}"
        f"</reconSpace><encodingLimits>{limits}</encodingLimits><trajectory>{trajectory}</trajectory></encoding>"
        "<acquisitionSystemInformation><receiverChannels>8</receiverChannels></acquisitionSystemInformation>"
        "</ismrmrdHeader>"
    ).encode()


@pytest.mark.parametrize(
    ("kspace", "more", "message"),
    [
        (np.moveaxis(KSPACE, 1, -1), {}, "(slices, rows, columns, coils)"),
        (np.moveaxis(KSPACE[0], 0, -1), {}, "(slices, rows, columns, coils)"),
        (np.fft.fftshift(np.fft.ifft(np.fft.ifftshift(KSPACE, -2), axis=-2), -2), {}, "only one of the last two axes"),
        (np.fft.ifftshift(KSPACE, (-2, -1)), {}, "in the corners"),
        (np.fft.ifftshift(KSPACE, -1), {}, "in the corners"),
        (centred(np.fft.ifft2, KSPACE), {}, "holds images"),
        (
            centred(np.fft.fft2, np.fft.fftshift(centred(np.fft.ifft2, KSPACE), (-2, -1))),
            {},
            "image lies in the corners",
        ),
        (KSPACE[..., 8:56].mT, {"ismrmrd_header": HEADER.format(64, 48, 64, 48, 9, 9, 47, 24).encode()}, "swapped"),
        (KSPACE.swapaxes(0, 1).repeat(3, 1), {"ismrmrd_header": header()}, "coils before its slices"),
        (KSPACE[..., 16:], {}, "column 16 of 48"),
        (KSPACE, {"ismrmrd_header": header(trajectory="radial")}, "only Cartesian"),
    ],
)
def test_k_space_that_is_not_what_it_seems_is_refused_everywhere(tmp_path, kspace, more, message):
    data = write(tmp_path / "data", kspace, **more)
    assert message in refusal(run, "check", data)
    assert message in refusal(predict, data, tmp_path / "out", model="zero_filled")


@pytest.mark.parametrize(
    ("target", "message"),
    [(rss_image(KSPACE) / 64, "64 times as bright"), (np.fft.fftshift(rss_image(KSPACE), -1), "not the image")],
)
def test_a_target_of_another_image_or_scale_is_refused(tmp_path, target, message):
    assert message in refusal(run, "check", write(tmp_path / "data", KSPACE, reconstruction_rss=target))


def test_partial_fourier_is_padded_as_its_header_says(tmp_path):
    padded, xml = KSPACE * (np.arange(64) >= 16), header(last=47, centre=16)
    forms = [write(tmp_path / name, own, ismrmrd_header=xml) for name, own in (("a", padded), ("b", KSPACE[..., 16:]))]
    scores = [evaluate(data, data / "scores", model="zero_filled")["metrics"] for data in forms]
    assert scores[0] == scores[1]


def test_an_interpolated_matrix_keeps_the_field_of_view(tmp_path):
    data = write(tmp_path / "data", KSPACE, ismrmrd_header=header(recon=128))
    image = nib.load(predict(data, tmp_path / "out", model="zero_filled", nifti=True) / "k.nii.gz")
    assert np.multiply(image.shape, image.header.get_zooms())[:2].tolist() == [256, 256]
