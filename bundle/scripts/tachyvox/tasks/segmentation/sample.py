"""Draws one training patch from a preprocessed case, with its augmentation. Only the patch's own bytes are read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tachyvox.augment.draw import draw, source_shape
from tachyvox.case import Item, Preprocessed
from tachyvox.data.loading import Curriculum, DrawSample
from tachyvox.meanings import LESION_NAME
from tachyvox.tasks.segmentation.plan import SegmentationPlan

TRIES_FOR_EMPTY_PATCH = 10
OVERHANG_SHARE = 1 / 16  # so that the voxels at a scan's faces are not always at a patch's
EARLY_SHARE = 2 / 3


@dataclass(frozen=True)
class PatchSampler:
    """Draws a patch: on a labelled voxel for the plan's foreground share of the time, else anywhere."""

    recipe: SegmentationPlan
    labelled_share: float | None = None  # when balancing: how often a case with labels gives a patch with labels
    known_shares: tuple[float, ...] = ()  # of the training cases that know each class

    @cached_property
    def _source(self) -> np.ndarray:
        """The patch with the margin that rotation and zoom need."""
        return np.array((1, *source_shape(self.recipe.augmentation, self.recipe.patch, self.recipe.spacing_mm))[-3:])

    def __call__(self, entry: Preprocessed, rng: np.random.Generator) -> dict[str, Any]:
        recipe, raters = self.recipe, entry.arrays["label"]
        label = raters[rng.integers(len(raters))]
        start = self._place(entry, label, rng) - (self._source - recipe.window) // 2
        patches = {"image": _cut(entry.arrays["image"], start, self._source), "label": _cut(label, start, self._source)}
        if (probability := recipe.augmentation.truncation_probability) and rng.random() < probability:
            patches = self._truncated(patches, rng)
        return {
            **{name: patch[:, 0] if recipe.spatial_dims == 2 else patch for name, patch in patches.items()},
            "augmentation": draw(recipe.augmentation, rng, recipe.patch, recipe.spacing_mm, len(recipe.channels)),
            "wanted": {"patch": np.array(recipe.patch)},  # nested, to stay on the host
            "gaps": self._gaps(entry, rng),
        }

    def _gaps(self, entry: Preprocessed, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns what the label does not say. A class is guessed in no more samples than have a label for it."""
        labels, known = self.recipe.labels, np.array(self.known_shares or 1.0)
        unknown = guessable = np.array(entry.meta["unknown"]) & (known > 0)  # else it could be predicted anywhere
        if unknown.any():
            is_organ = [not (labels.soft or LESION_NAME.search(one.name)) for one in labels.classes]
            guessable = unknown & is_organ & (rng.random(len(unknown)) * (1 - known) < known)
        return {"unknown": unknown, "guessable": guessable, "is_scribbled": np.array(entry.meta["is_scribbled"])}

    def _truncated(self, patches: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Blanks up to half of the patch from one side, as the end of a scan would."""
        axis, window = rng.integers(3 - self.recipe.spatial_dims, 3), self.recipe.window
        depth = (self._source[axis] - window[axis]) // 2 + rng.integers(window[axis] // 2 + 1)
        direction, copies = rng.choice([1, -1]), {name: patch.copy() for name, patch in patches.items()}
        for copy in copies.values():
            np.moveaxis(copy, axis + 1, 0)[::direction][:depth] = 0
        return copies

    def _place(self, entry: Preprocessed, label: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns the patch's first voxel. A scan smaller than the patch lies anywhere within it."""
        window = np.array(self.recipe.window)
        spare, overhang = np.array(label.shape[1:]) - window, (window * OVERHANG_SHARE).astype(int)
        lowest, highest = np.minimum(spare, 0) - overhang, np.maximum(spare, 0) + overhang
        slices = self._usable_slices(entry)
        share = self.recipe.foreground_share if self.labelled_share is None else self.labelled_share
        if rng.random() < share and len(entry.arrays["foreground"]):
            start = _labelled_voxel(entry, rng) - rng.integers(window // 4, window - window // 4)
            start = start.clip(lowest, highest)
            if slices is None or start[0] in slices:
                return start
        elif slices is not None and self.labelled_share is not None:
            empty = slices[entry.arrays["slice_classes"][slices] == 0]
            slices = empty if len(empty) else slices
        for _ in range(1 if self.labelled_share is None else TRIES_FOR_EMPTY_PATCH):
            start = rng.integers(lowest, highest + 1)
            if slices is not None:
                start[0] = rng.choice(slices)
            if self.labelled_share is None or _cut(label, start, window).max() <= 0:
                break
        return start

    def _usable_slices(self, entry: Preprocessed) -> np.ndarray | None:
        """Returns the slices that pass the filter, or else those that come nearest; None in 3D."""
        if self.recipe.spatial_dims == 3:
            return None
        varies, classes = entry.arrays["slice_varies"], entry.arrays["slice_classes"]
        merit = {
            "none": np.ones_like(varies),
            "empty_input": varies,
            "empty_mask": varies & (classes > 0),
            "absent_class": varies * classes,
        }[self.recipe.slice_filter]
        merit = (merit + 1) * entry.arrays["slice_marked"]
        return np.flatnonzero(merit == merit.max())


def _labelled_voxel(entry: Preprocessed, rng: np.random.Generator) -> np.ndarray:
    """Draws a labelled voxel. Each class that the case has is equally likely, however small."""
    counts = entry.meta["foreground_counts"]
    chosen = int(rng.integers(len(counts)))
    return entry.arrays["foreground"][sum(counts[:chosen]) + rng.integers(counts[chosen])]


def _cut(array: np.ndarray, start: np.ndarray, size: Sequence[int] | np.ndarray) -> np.ndarray:
    """Returns a view where it can be; else a copy, with zeros beyond the array."""
    low, high = np.maximum(start, 0), np.minimum(start + size, array.shape[1:])
    if (high - low == size).all():
        return array[(slice(None), *map(slice, low, high))]
    patch = np.zeros((len(array), *size), array.dtype)
    if (high > low).all():
        source, place = ((slice(None), *map(slice, low - origin, high - origin)) for origin in (0, start))
        patch[place] = array[source]
    return patch


def _labelled_weight(items: Sequence[Item]) -> float:
    """Returns the share of samples from cases with labels: at least the half that is to show a label."""
    return max(0.5, sum(bool(item.stats.structures) for item in items) / len(items))


def patch_sampler(recipe: SegmentationPlan, items: Sequence[Item], balances_labels: bool) -> DrawSample:
    """Returns the sampler of a whole run, which begins with smaller patches if the plan says so."""
    classes = range(len(recipe.labels.classes))
    known = tuple(float(np.mean([item.stats.knows(recipe.labels, index) for item in items])) for index in classes)
    late = PatchSampler(recipe, 0.5 / _labelled_weight(items) if balances_labels else None, known)
    if not recipe.early_patch:
        return late
    return Curriculum(replace(late, recipe=replace(recipe, patch=recipe.early_patch)), EARLY_SHARE, late)


def weigh_by_label(items: Sequence[Item]) -> list[float]:
    """Returns weights under which at least half of the samples come from cases with labels."""
    labelled = [bool(item.stats.structures) for item in items]
    weight, count = _labelled_weight(items), sum(labelled)
    return [weight / count if has_labels else (1 - weight) / (len(items) - count) for has_labels in labelled]
