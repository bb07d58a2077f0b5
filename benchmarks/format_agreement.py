"""Reads every image below a folder, and compares its voxels and geometry with a second library's.

pip install SimpleITK pynrrd tifffile imagecodecs
python benchmarks/format_agreement.py FOLDER
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import fire
import imagecodecs
import nibabel
import nrrd
import numpy as np
import SimpleITK
import tifffile

from tachyvox.case import Source
from tachyvox.errors import UserError
from tachyvox.formats.images import image_extension, read_image
from tachyvox.formats.listing import find_images
from tachyvox.formats.volume import LPS_TO_RAS, Volume

Reference = tuple[str, np.ndarray, np.ndarray | None]  # its library, voxels as (channels, i, j, k), and its affine


def by_simpleitk(source: Source) -> Reference:
    if len(source.series) > 1:
        image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(source.path)))
    else:
        image = SimpleITK.ReadImage(str(source.path))
    size, axes = (*image.GetSize(), 1)[:3], min(image.GetDimension(), 3)
    values = SimpleITK.GetArrayFromImage(image).reshape(-1, *size[::-1], image.GetNumberOfComponentsPerPixel())
    affine = np.eye(4)
    steps = np.reshape(image.GetDirection(), (image.GetDimension(), -1)) * image.GetSpacing()
    affine[:axes, :axes], affine[:axes, 3] = steps[:axes, :axes], image.GetOrigin()[:axes]
    return "SimpleITK", values.transpose(0, 4, 3, 2, 1).reshape(-1, *size), LPS_TO_RAS @ affine


def by_nibabel(source: Source) -> Reference:
    image = nibabel.load(source.path)
    return "nibabel", np.moveaxis(image.get_fdata().reshape(*(*image.shape, 1)[:3], -1), 3, 0), image.affine


def by_pynrrd(source: Source) -> Reference:
    values, header = nrrd.read(str(source.path))
    affine = nibabel.affines.from_matvec(header["space directions"].T, header["space origin"])
    return "pynrrd", values[None], LPS_TO_RAS @ affine if header["space"].startswith("left") else affine


def as_picture(library: str, pixels: np.ndarray) -> Reference:
    pixels = np.atleast_3d(pixels)
    return library, np.moveaxis(pixels[..., : 3 if pixels.shape[2] > 2 else 1], 2, 0)[..., None], None


READERS = {
    ".nrrd": by_pynrrd,
    ".nhdr": by_pynrrd,
    ".mgz": by_nibabel,
    ".mgh": by_nibabel,
    ".png": lambda source: as_picture("libpng", imagecodecs.png_decode(source.path.read_bytes())),
    ".tif": lambda source: as_picture("tifffile", tifffile.imread(source.path)),
}


def reference(source: Source) -> Reference:
    extension = image_extension(source.path.name)
    try:
        return READERS.get(extension, by_simpleitk)(source)
    except RuntimeError:
        if not extension.startswith(".nii"):
            raise
        return by_nibabel(source)  # ITK reads no NIfTI-2


def verdict(volume: Volume, source: Source) -> str:
    library, voxels, affine = reference(source)
    if volume.picture and affine is not None:  # a radiograph, which ITK reads columns first
        voxels, affine = voxels.swapaxes(1, 2), None
    if voxels.shape != volume.voxels.shape or not np.allclose(volume.voxels, voxels, rtol=1e-6, equal_nan=True):
        return f"differs: voxels, from {library}"
    if affine is not None and volume.shape[2] == 1:  # ITK ignores a lone DICOM slice's thickness
        affine = affine * [1, 1, volume.spacing_mm[2] / np.linalg.norm(affine[:3, 2]), 1]
    if affine is not None and (apart := np.abs(volume.affine - affine).max()) > 1e-3:
        return f"differs: affine by {apart:.3g}, from {library}"
    return f"same: as {library}"


def sources(folder: Path) -> Iterator[Source]:
    """Files that have an extension are taken singly, as test files often claim to be of one series."""
    named = [path for path in sorted(folder.rglob("*")) if image_extension(path.name)]
    yield from map(Source, named)
    yield from (source for source in find_images(folder).values() if set(source.series) - set(named))


def main(folder: str) -> None:
    counts: Counter[str] = Counter()
    for source in sources(Path(folder)):
        try:
            result = verdict(read_image(source), source)
        except UserError as error:
            result = f"refused: {error}"
        counts[result.partition(":")[0]] += 1
        print(f"{source.path.relative_to(folder)}: {result}")
    print(", ".join(f"{count} {kind}" for kind, count in counts.items()))
    raise SystemExit(counts["differs"] > 0)


if __name__ == "__main__":
    fire.Fire(main)
