"""Reads a case's labels onto its image's grid: label maps, several masks of one class, and named structures."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation

from tachyvox.case import Case, Source
from tachyvox.errors import UserError
from tachyvox.formats.images import read_labels
from tachyvox.formats.segments import read_segments
from tachyvox.formats.volume import Volume, ordered
from tachyvox.scans.alignment import aligned
from tachyvox.scans.edge_shades import without_edge_shades
from tachyvox.scans.layers import Mask, layered
from tachyvox.voxels import bounding_box, distinct_values

MOST_PICTURE_CLASSES = 24  # more values than this in a mask are grey levels
WHOLE_NUMBER = 0.01
MOST_SHARED = 0.5  # of the smaller of two masks that are to be two objects


def labels_on_grid(case: Case, image: Volume, notes: list[str]) -> list[list[np.ndarray]]:
    """Returns the labels as [file][rater], in RAS order. Named structures give a file for each of their layers."""
    grid, orientation = bare_grid(image), io_orientation(image.affine)
    files = []
    for raters in case.labels:
        if raters[0].segments is None:
            files.append([ordered(apply_orientation(_label_map(one, grid, notes), orientation), "C") for one in raters])
        else:
            masks = ((value, apply_orientation(mask, orientation)) for value, mask in _masks(raters[0], grid, notes))
            shape = apply_orientation(grid.voxels[0], orientation).shape
            files += [[layer] for layer in layered(masks, shape, raters[0].ignore)]
    notes[:] = dict.fromkeys(notes)  # each of a file's structures gives the same
    return files


def bare_grid(image: Volume) -> Volume:
    """Returns an image's grid at its full size, without voxels that take memory."""
    return replace(image, voxels=np.broadcast_to(0, (1, *(image.full_shape or image.shape))))


def _label_map(source: Source, grid: Volume, notes: list[str]) -> np.ndarray:
    alone = replace(source, further_masks=())
    labels = aligned(_label_volume(alone, notes), grid, alone, True, notes)[0]
    if not source.further_masks:
        return labels
    joined = _as_mask(labels, alone)
    for other in (replace(alone, path=path) for path in source.further_masks):
        mask = _as_mask(own := _label_map(other, grid, notes), other)
        if np.count_nonzero(joined & mask) > MOST_SHARED * min(map(np.count_nonzero, (joined, mask))):
            raise UserError(f"{other.path} outlines the same object as another mask of its image. Keep one of them.")
        labels, joined = labels if labels.any() else own, joined | mask
    return joined * (labels.max() if labels.dtype.kind != "f" else np.uint8(1))


def _masks(source: Source, grid: Volume, notes: list[str]) -> Iterator[Mask]:
    by_file = defaultdict(list)
    for segment in source.segments or ():
        by_file[segment.path].append(segment)
    for path, segments in by_file.items():
        file = Source(path, pixel_size_mm=source.pixel_size_mm)
        if segments[0].number is None:
            mask = _as_mask(_label_map(file, grid, notes), file)
            yield from ((one.value, mask) for one in segments)
            continue
        for segment, volume in zip(segments, read_segments(segments, grid), strict=True):
            is_empty = not volume.voxels.any()
            mask = np.zeros(grid.shape, bool) if is_empty else aligned(volume, grid, file, True, notes)[0].view(bool)
            yield segment.value, mask


def _as_mask(labels: np.ndarray, source: Source) -> np.ndarray:
    """Returns where one structure is. Fractions count from a half."""
    fractions = as_fractions(labels) if labels.shape[2] == 1 else labels
    if fractions.dtype.kind == "f" and 0 <= fractions.min() <= fractions.max() <= 1:
        return fractions >= 0.5
    if len(values := distinct_values(labels[bounding_box(labels)])) > 1:
        raise UserError(f"{source.path} should be the mask of one structure, but it has {len(values)} values beside 0.")
    return labels != 0


def label_values(source: Source) -> tuple[int, ...]:
    """Returns the whole values other than 0 in a label file; fractions count as the value 1."""
    if source.segments is not None:
        return tuple(sorted({one.value for one in source.segments} - {0}))
    volume = _label_volume(source, [])
    voxels = as_fractions(volume.voxels) if volume.picture else volume.voxels
    return (1,) if voxels.dtype.kind == "f" else tuple(distinct_values(voxels))


def as_fractions(mask: np.ndarray) -> np.ndarray:
    """Returns a mask of many 8-bit grey levels (probabilities, or smoothed edges) as fractions; any other as it is."""
    has_levels = mask.dtype == np.uint8 and len(distinct_values(mask)) > MOST_PICTURE_CLASSES
    return mask / np.float32(255) if has_levels else mask


def _label_volume(source: Source, notes: list[str]) -> Volume:
    volume = _with_narrow_values(read_labels(source), source, notes)
    notes += volume.notes
    mask = volume.voxels[0]
    if source.is_soft or mask.dtype.kind == "f" or not (volume.picture or mask.max() == 255):
        return volume
    sharp = without_edge_shades(mask, distinct_values(mask), source.class_values)
    if sharp is None:
        return volume
    notes.append(f"{source.path} has smoothed edges; each shade goes to the class that it is most like.")
    return replace(volume, voxels=sharp[None])


def _with_narrow_values(volume: Volume, source: Source, notes: list[str]) -> Volume:
    voxels = volume.voxels
    if voxels.dtype.kind == "f":
        if not np.isfinite([voxels.min(), voxels.max()]).all():
            notes.append(f"{source.path} has NaN or infinite voxels; they are taken as background.")
            voxels = np.nan_to_num(voxels, posinf=0, neginf=0)
        whole = np.rint(voxels)
        if np.abs(voxels - whole).max() > WHOLE_NUMBER:
            return replace(volume, voxels=voxels.astype(np.float32, copy=False))
        voxels = whole
    if voxels.dtype == np.uint8:
        return volume
    narrowest = np.promote_types(np.min_scalar_type(int(voxels.min())), np.min_scalar_type(int(voxels.max())))
    if narrowest.kind not in "iu":
        raise UserError(f"{source.path} holds values up to {voxels.max():g}, which are no labels.")
    return replace(volume, voxels=voxels.astype(narrowest, copy=False))
