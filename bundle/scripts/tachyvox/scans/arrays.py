"""Takes an image that is in memory as its file would be read, and gives labels back as a nibabel image."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.lib.recfunctions import structured_to_unstructured

from tachyvox.case import Case, Source
from tachyvox.errors import UserError
from tachyvox.formats.images import image_extension
from tachyvox.formats.nifti import affine_mm, geometry_header, header_of
from tachyvox.formats.pictures import in_png_type
from tachyvox.formats.refusal import reading
from tachyvox.formats.volume import LPS_TO_RAS, Volume, as_picture, check_affine, check_size, spatial_shape
from tachyvox.records import Positive, convert
from tachyvox.scans.reading import Scan

logger = logging.getLogger(__name__)

IN_MEMORY = Case("image", "image", (Source(Path("image")),))


@dataclass(frozen=True)
class GivenImage:
    """What a loaded model was called with: a path, a nibabel image, or an array or tensor with its placement."""

    image: Any
    spacing: Any = None
    affine: Any = None

    @property
    def is_placed(self) -> bool:
        return self.spacing is not None or self.affine is not None

    def array(self) -> np.ndarray:
        """Returns the numbers of an array or a tensor."""
        if hasattr(self.image, "GetSpacing"):
            raise UserError("An ITK image's array has its axes reversed. Give its file, or a nibabel image.")
        array = np.asarray(self.image.detach().cpu() if hasattr(self.image, "detach") else self.image)
        if array.dtype.kind not in "biufc" or not 2 <= array.ndim <= 4 or not array.size:
            raise UserError(
                f"An image has 2 to 4 axes of numbers, but this has the shape {array.shape} of {array.dtype}."
            )
        return array


def volume_of(given: GivenImage, channels: int, takes_pictures: bool, usual_spacing_mm: Sequence[float]) -> Volume:
    """Returns the image for a model of so many channels. An array without a placement gets the usual spacing."""
    if isinstance(given.image, SpatialImage):
        header = _nifti_header(given.image)
        return _volume(np.asanyarray(given.image.dataobj), affine_mm(header, IN_MEMORY.images[0].path))
    array, own_affine = _with_channels_last(given, channels)
    given = given if given.is_placed else replace(given, affine=own_affine)
    if array.ndim == (3 if takes_pictures and channels == 3 else 4) and len(array) == channels != array.shape[-1]:
        raise UserError(f"The array of the shape {array.shape} seems to have its channels first. Put them last.")
    is_flat = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4) and takes_pictures)
    if is_flat and not given.is_placed:
        return _picture(array)
    if not given.is_placed:
        steps = ", ".join(map(str, usual_spacing_mm))
        logger.warning("The array is taken to lie in RAS order, with a spacing of %s mm.", steps)
        given = replace(given, spacing=usual_spacing_mm)
    if is_flat and np.size(given.spacing) == 2 and array.ndim == 3:
        array = array[:, :, np.newaxis, :3]
    return _volume(array, _affine(given, 2 if is_flat else 3).astype(np.float32).astype(float))  # as NIfTI rounds it


def labels_as_given(labels: np.ndarray, scan: Scan, given: GivenImage) -> Any:
    """Returns (i, j, k) labels as a nibabel image if the scan came as one, or as a volume's path; else as an array."""
    if scan.picture:
        return in_png_type(labels[..., 0])
    if isinstance(given.image, SpatialImage):
        original = _nifti_header(given.image)
    elif not isinstance(given.image, Path):
        return labels[..., 0] if labels.shape[2] == 1 else labels
    elif image_extension(given.image.name) in (".nii", ".nii.gz"):
        original = header_of(given.image)
    else:
        return nib.Nifti1Image(labels, np.array(scan.affine))
    kind = nib.Nifti2Image if isinstance(original, nib.Nifti2Header) else nib.Nifti1Image
    header = geometry_header(original)
    return kind(labels.reshape(header.get_data_shape()), header.get_best_affine(), header, dtype=labels.dtype)


def _nifti_header(image: Any) -> Any:
    """Returns the header that the image would be saved with."""
    if image.affine is None:
        raise UserError("The image has no affine. Give it one, or give its array with spacing.")
    own = image.header if isinstance(image, nib.Nifti1Pair) else None  # it has the units
    return nib.Nifti1Image(np.broadcast_to(np.uint8(0), image.shape), image.affine, own).header


def _with_channels_last(given: GivenImage, channels: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the array, and the affine of a MetaTensor or a TorchIO image that is a volume."""
    image, array = given.image, _real(given.array())
    if not hasattr(image, "affine"):
        return array, None
    meta, affine = getattr(image, "meta", {}), np.asarray(image.affine, float)
    is_picture = len(meta.get("spatial_shape", ())) == 2 or array.ndim == 2
    if array.ndim == (3 if is_picture else 4) and len(array) in ((1, 3) if is_picture else (channels,)):
        array = array[0] if len(array) == 1 else np.moveaxis(array, 0, -1)
    is_bare = hasattr(image, "meta") and "original_affine" not in meta and np.array_equal(affine, np.eye(4))
    if is_picture or is_bare:
        return array, None
    return array, LPS_TO_RAS @ affine if str(meta.get("space")) == "LPS" else affine


def _affine(given: GivenImage, least_axes: int) -> np.ndarray:
    spacing, affine = given.spacing, given.affine
    if spacing is not None and affine is not None:
        raise UserError("Both spacing and affine say how large the voxels are; give one.")
    if affine is not None:
        if np.shape(affine) != (4, 4):
            raise UserError(f"affine must be a 4×4 matrix, not of the shape {np.shape(affine)}.")
        return np.asarray(affine, float)
    steps: Sequence[float] = convert(np.ravel(spacing).tolist(), tuple[Positive, ...], "spacing")
    if not least_axes <= len(steps) <= 3:
        raise UserError(f"spacing needs the millimetres along each of the array's {least_axes} axes, not {spacing}.")
    return np.diag([*steps, 1, 1][:4])


def _real(voxels: np.ndarray) -> np.ndarray:
    if voxels.dtype.kind == "c":
        raise UserError(f"This model takes real numbers, not {voxels.dtype}.")
    return voxels


def _volume(voxels: np.ndarray, affine: np.ndarray) -> Volume:
    shape = spatial_shape(voxels.shape)
    voxels = structured_to_unstructured(voxels)[..., :3] if voxels.dtype.names else _real(voxels)  # RGB or RGBA
    dtype = {"bool": np.uint8, "float16": np.float32}.get(voxels.dtype.name, voxels.dtype.newbyteorder("="))
    with reading(IN_MEMORY.images[0].path):
        check_size(voxels.shape)
        check_affine(affine)
    return Volume(np.moveaxis(voxels.astype(dtype, copy=False).reshape(*shape, -1, order="F"), -1, 0), affine)


def _picture(pixels: np.ndarray) -> Volume:
    """Returns a picture in the type that its file would have. That says what white is, so values are never scaled."""
    are_bytes = pixels.dtype == np.uint8 or (
        pixels.dtype != np.uint16 and np.array_equal(pixels, pixels.clip(0, 255).round())
    )
    if pixels.ndim == 3 and not are_bytes:
        raise UserError("A colour picture needs whole numbers from 0 to 255, as in its file: convert it to uint8.")
    dtype = np.uint8 if are_bytes else np.uint16 if pixels.dtype == np.uint16 else np.float32
    return as_picture(np.atleast_3d(pixels.astype(dtype, copy=False))[..., :3], None)
