"""Puts an image that is in memory into a file, so that a loaded model reads it exactly as `predict` would."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from PIL import Image

from tachyvox.errors import UserError
from tachyvox.formats.hdf5 import writing
from tachyvox.formats.volume import LPS_TO_RAS
from tachyvox.plan import Plan
from tachyvox.records import Positive, convert
from tachyvox.settings import RECONSTRUCTION

logger = logging.getLogger(__name__)

NAME = "image"


def write_nibabel(folder: Path, image: Any) -> Path:
    if image.affine is None:
        raise UserError("The image has no affine. Give it one, or give its array with spacing.")
    header = image.header if isinstance(image, nib.Nifti1Pair) else None  # it has the units
    return _write_volume(folder, np.asanyarray(image.dataobj), image.affine, header)


def unpacked(image: Any, plan: Plan) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the array with its channels last, and the affine of a MetaTensor or a TorchIO image that is a volume."""
    if hasattr(image, "GetSpacing"):
        raise UserError("An ITK image's array has its axes reversed. Give its file, or a nibabel image.")
    array = np.asarray(image.detach().cpu() if hasattr(image, "detach") else image)
    if not hasattr(image, "affine") or plan.task == RECONSTRUCTION:
        return array, None
    meta, affine = getattr(image, "meta", {}), np.asarray(image.affine, float)
    channels = len(plan.recipe["channels"])
    is_picture = len(meta.get("spatial_shape", ())) == 2 or array.ndim == 2
    if array.ndim == (3 if is_picture else 4) and len(array) in ((1, 3) if is_picture else (channels,)):
        array = array[0] if len(array) == 1 else np.moveaxis(array, 0, -1)
    is_bare = hasattr(image, "meta") and "original_affine" not in meta and np.array_equal(affine, np.eye(4))
    if is_picture or is_bare:
        return array, None
    return array, LPS_TO_RAS @ affine if str(meta.get("space")) == "LPS" else affine


def write_array(folder: Path, array: np.ndarray, plan: Plan, spacing: Any, affine: Any) -> Path:
    is_placed = spacing is not None or affine is not None
    if array.dtype.kind not in "biufc" or not 2 <= array.ndim <= 4 or not array.size:
        raise UserError(f"An image has 2 to 4 axes of numbers, but this has the shape {array.shape} of {array.dtype}.")
    if (array.dtype.kind == "c") != (plan.task == RECONSTRUCTION):
        needed = "complex k-space" if plan.task == RECONSTRUCTION else "real numbers"
        raise UserError(f"A model for {plan.task} takes {needed}, not {array.dtype}.")
    if plan.task == RECONSTRUCTION:
        with writing(folder / f"{NAME}.h5") as file:
            file["kspace"] = array.astype(np.complex64)[(np.newaxis,) * (array.ndim == 2)]
        return folder / f"{NAME}.h5"
    is_flat = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4) and _takes_pictures(plan))
    if is_flat and not is_placed:
        return _write_picture(folder, array)
    if not is_placed:
        spacing = _usual_spacing(plan)
        logger.warning("The array is taken to lie in RAS order, with a spacing of %s mm.", ", ".join(map(str, spacing)))
    if is_flat and np.size(spacing) == 2:
        array = array[:, :, np.newaxis, :3] if array.ndim == 3 else array
    return _write_volume(folder, array, _affine(spacing, affine, 2 if is_flat else 3))


def _takes_pictures(plan: Plan) -> bool:
    return plan.recipe.get("slice_axis") == 2 or len(plan.recipe.get("frame", ())) == 2


def _usual_spacing(plan: Plan) -> list[float]:
    """That of the training scans, where the plan has it."""
    ranges = (plan.traits.get(f"spacing ({name})", (1.0,)) for name in ("left–right", "back–front", "foot–head"))
    typical = list(plan.recipe.get("typical_spacing_mm") or (sum(ends) / len(ends) for ends in ranges))
    axis = plan.recipe.get("slice_axis")
    if axis is not None:
        across, *typical = [1.0, *typical][-3:]
        typical.insert(axis, across)
    return typical


def _affine(spacing: Any, affine: Any, least_axes: int) -> np.ndarray:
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


def _write_volume(folder: Path, voxels: np.ndarray, affine: np.ndarray, header: Any = None) -> Path:
    stored_as = {"bool": np.uint8, "float16": np.float32}.get(voxels.dtype.name, voxels.dtype)
    image = nib.Nifti1Image(voxels.astype(stored_as, copy=False), affine, header, dtype=stored_as)
    nib.save(image, folder / f"{NAME}.nii")
    return folder / f"{NAME}.nii"


def _write_picture(folder: Path, pixels: np.ndarray) -> Path:
    """A picture's type says what white is, so values are never scaled to fit one."""
    are_bytes = pixels.dtype != np.uint16 and np.array_equal(pixels, pixels.clip(0, 255).round())
    if pixels.ndim == 3 and not are_bytes:
        raise UserError("A colour picture needs whole numbers from 0 to 255, as in its file: convert it to uint8.")
    stored_as = np.uint8 if are_bytes else np.uint16 if pixels.dtype == np.uint16 else np.float32
    Image.fromarray(pixels.astype(stored_as)).save(folder / f"{NAME}.tif")
    return folder / f"{NAME}.tif"
