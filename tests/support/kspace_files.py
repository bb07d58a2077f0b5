"""Makes small files in fastMRI's layout, with NumPy and h5py alone so that they check the package's own maths."""

import h5py
import numpy as np

HEADER = """<?xml version="1.0"?><ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD"><encoding>
<encodedSpace><matrixSize><x>{0}</x><y>{1}</y><z>1</z></matrixSize></encodedSpace>
<reconSpace><matrixSize><x>{2}</x><y>{3}</y><z>1</z></matrixSize>
<fieldOfView_mm><x>{4}</x><y>{5}</y><z>3</z></fieldOfView_mm></reconSpace>
<encodingLimits><kspace_encoding_step_1><maximum>{6}</maximum><center>{7}</center></kspace_encoding_step_1>
</encodingLimits></encoding></ismrmrdHeader>"""


def centred(transform, values):
    return np.fft.fftshift(transform(np.fft.ifftshift(values, (-2, -1)), norm="ortho"), (-2, -1))


def rss_image(kspace, crop=None):
    """Of (..., coils, H, W) k-space."""
    image = np.linalg.norm(centred(np.fft.ifft2, kspace.astype(np.complex128)), axis=-3)
    height, width = crop or image.shape[-2:]
    top, left = (image.shape[-2] - height) // 2, (image.shape[-1] - width) // 2
    return image[..., top : top + height, left : left + width].astype(np.float32)


def phantom_kspace(slices=3, coils=4, shape=(32, 32), unit=1e-5, seed=0):
    """(slices, coils, H, W) of a few discs, brighter from slice to slice, so that each has another maximum."""
    rng = np.random.default_rng(seed)
    y, x = np.linspace(-1, 1, shape[0])[:, None], np.linspace(-1, 1, shape[1])
    angles = 2 * np.pi * np.arange(coils)[:, None, None] / coils
    maps = np.exp((0.8 + 1j) * (np.cos(angles) * x + np.sin(angles) * y) + 1j * angles)
    images = np.zeros((slices, 1, *shape))
    for index, image in enumerate(images):
        for top, left, radius in [(0, 0, 0.8), *rng.uniform((-0.4, -0.4, 0.15), (0.4, 0.4, 0.35), (4, 3))]:
            image += ((y - top) ** 2 + (x - left) ** 2 < radius**2) * rng.uniform(0.2, 0.4) * (index + 1) / slices
    kspace = centred(np.fft.fft2, images * maps / np.linalg.norm(maps, axis=0))
    return (unit * (kspace + 0.002 * (rng.normal(size=(*kspace.shape, 2)) @ [1, 1j]))).astype(np.complex64)


def write_kspace_file(
    path, slices=3, coils=4, shape=(32, 32), crop=None, *, unit=1e-5, seed=0, mask=None, padding=None, omit=(), **attrs
):
    """Writes a training file with 0.5×0.75×3 mm voxels, or with `mask` an undersampled one without a target.

    `coils=1` gives the single-coil layout, and `padding` the acquired columns (first, end). `omit` names datasets
    and attributes to leave out; other keywords become attributes. Returns the fully sampled volume's image.
    """
    crop, (first, end) = crop or shape, padding or (0, shape[1])
    kspace = phantom_kspace(slices, coils, shape, unit, seed)
    kspace[..., :first] = kspace[..., end:] = 0
    target = rss_image(kspace, crop)
    header = HEADER.format(*shape, *crop, crop[0] * 0.5, crop[1] * 0.75, end - first - 1, shape[1] // 2 - first)
    datasets = {"kspace": kspace if coils > 1 else kspace[:, 0], "ismrmrd_header": header.encode()}
    attrs = {"acquisition": "CORPD_FBK", "patient_id": f"patient-{path.stem}", **attrs}
    if mask is None:
        datasets["reconstruction_rss" if coils > 1 else "reconstruction_esc"] = target
        attrs = {"max": target.max(), "norm": np.linalg.norm(target), **attrs}
    else:
        datasets.update(kspace=datasets["kspace"] * mask, mask=mask)
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update({name: value for name, value in datasets.items() if name not in omit})
        file.attrs.update({name: value for name, value in attrs.items() if name not in omit})
    return target
