"""Applies the user's MONAI dictionary transforms to each training sample, with the same result on any loader."""

import copy
import random
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose, MapTransform, Randomizable, ResizeWithPadOrCrop

from tachyvox.errors import UserError, causes

# These of MONAI's run foreign code, or change a setting of the whole process.
USES_GLOBAL_STATE = re.compile("Lambda|Torch|CuCIM|SimulateLowResolution")
MOVES_VOXELS = re.compile(
    r"monai\.transforms\.((spatial|croppad)\.\w+\.(?!RandSimulate)|smooth_field\.\w+\.RandSmoothDef)"
)
KEYS = ("image", "label")


class SampleTransforms:
    """A list of transforms, seeded anew for each sample. That changes them, so each thread has its own copy."""

    def __init__(self, transforms: Sequence[Callable] | Callable) -> None:
        self._transforms: list[Any] = list(transforms) if isinstance(transforms, list | tuple) else [transforms]
        for one in self._transforms:
            if not callable(one) or (_is_monais(one) and not isinstance(one, MapTransform | Compose)):
                raise UserError(
                    f"train#transforms must list nodes of dictionary transforms, whose names end in d, such as "
                    f"[{{'_target_': 'RandBiasFieldd', 'keys': 'image'}}]. It has a {type(one).__name__}."
                )
        parts = parts_of(self._transforms)
        self.is_thread_safe = all(_is_monais(one) and not USES_GLOBAL_STATE.search(_path(one)) for one in parts)
        moving = (one for one in parts if isinstance(one, MapTransform) and MOVES_VOXELS.match(_path(one)))
        self._one_sided = [type(one).__name__ for one in moving if not set(KEYS) <= set(one.keys)]
        self._own = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleTransforms, (self._transforms,)

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """Returns the sample with its image and label transformed."""
        if not hasattr(self._own, "compose"):
            self._own.compose = Compose(copy.deepcopy(self._transforms))
        arrays = {key: np.asarray(sample[key]) for key in KEYS}
        arrays = {key: one.astype(np.float32) if one.dtype == np.float16 else one for key, one in arrays.items()}
        share_a_grid = arrays["label"].shape[1:] == arrays["image"].shape[1:]
        if share_a_grid and self._one_sided:
            raise UserError(f"train#transforms: {self._one_sided[0]} moves voxels, so give it keys: [image, label].")
        try:
            with self._seeded(int(rng.integers(2**32))) as compose:
                result = compose({key: torch.tensor(one) for key, one in arrays.items()})  # copies, not the cache
        except RuntimeError as error:
            *_, root = causes(error)
            shapes = " and ".join(f"{key} of the shape {one.shape}" for key, one in arrays.items())
            raise UserError(f"train#transforms failed on tensors {shapes}: {type(root).__name__}: {root}") from error
        return {**sample, **{key: _checked(key, result, arrays[key], share_a_grid) for key in KEYS}}

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[Compose]:
        """Seeds the transforms. For foreign code, also the generators that it holds, and meanwhile the global ones."""
        compose = self._own.compose.set_random_state(seed)
        with ExitStack() as stack:
            if not self.is_thread_safe:
                stack.enter_context(torch.random.fork_rng(devices=[]))
                stack.callback(random.setstate, random.getstate())
                stack.callback(np.random.set_state, np.random.get_state())
                for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                    set_seed(seed)
                for part in parts_of(compose):
                    if isinstance(part, Randomizable):
                        part.set_random_state(random.getrandbits(32))
                    for name in [name for name, one in vars(part).items() if isinstance(one, np.random.Generator)]:
                        setattr(part, name, np.random.default_rng(random.getrandbits(64)))
            yield compose


def parts_of(transform: Any, above: tuple[int, ...] = ()) -> list[Any]:
    """Returns a transform, or those of a list, and the callable objects that they hold at any depth."""
    if isinstance(transform, list | tuple | dict):
        held = transform.values() if isinstance(transform, dict) else transform
        return [part for one in held for part in parts_of(one, above)]
    is_object = callable(transform) and hasattr(transform, "__dict__") and not isinstance(transform, type)
    if not is_object or id(transform) in above:
        return []
    return [transform, *parts_of(vars(transform), (*above, id(transform)))]


def _path(transform: Any) -> str:
    return f"{type(transform).__module__}.{type(transform).__name__}"


def _is_monais(transform: Any) -> bool:
    return _path(transform).startswith("monai.")


def _checked(key: str, result: Any, given: np.ndarray, share_a_grid: bool) -> np.ndarray:
    if not (isinstance(result, Mapping) and key in result):
        raise UserError("train#transforms must give one dictionary with image and label for each sample.")
    values = np.asarray(result[key])
    if share_a_grid and values.shape != given.shape and sorted(values.shape) == sorted(given.shape):  # a quarter turn
        values = np.asarray(ResizeWithPadOrCrop(given.shape[1:])(torch.tensor(values)))
    if values.shape != given.shape:
        raise UserError(
            f"train#transforms changed the {key}'s shape from {given.shape} to {values.shape}. "
            "They must keep it, since the plan sets the patch: use patch_size or spacing instead."
        )
    if not np.isfinite(values).all():
        raise UserError(f"train#transforms put NaN or infinity into the {key}, whose values are negative too.")
    has_changed_classes = given.dtype.kind in "iu" and not np.array_equal(values, given)
    if has_changed_classes and not np.isin(values, [0, *np.unique(given)]).all():
        raise UserError(
            "train#transforms gave the label fractions, or classes that it did not have. Give a spatial transform "
            "mode: [bilinear, nearest], and any other only keys: image."
        )
    return values.astype(given.dtype, copy=False)
