"""Applies the user's MONAI dictionary transforms to each training sample, with the same result on any loader."""

import copy
import random
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose

from tachyvox.errors import UserError, causes

# These of MONAI's run foreign code, or change a setting of the whole process.
USES_GLOBAL_STATE = re.compile("Lambda|Torch|CuCIM|SimulateLowResolution")
KEYS = ("image", "label")


class SampleTransforms:
    """A list of transforms, seeded anew for each sample. That changes them, so each thread has its own copy."""

    def __init__(self, transforms: Sequence[Callable] | Callable) -> None:
        self._transforms: list[Any] = list(transforms) if isinstance(transforms, list | tuple) else [transforms]
        if not all(map(callable, self._transforms)):
            raise UserError(
                "train#transforms must list nodes, such as [{'_target_': 'RandBiasFieldd', 'keys': 'image'}]."
            )
        self.is_thread_safe = all(map(_is_thread_safe, self._transforms))
        self._own = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleTransforms, (self._transforms,)

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """Returns the sample with its image and label transformed. Both must keep their shapes."""
        if not hasattr(self._own, "compose"):
            self._own.compose = Compose(copy.deepcopy(self._transforms))
        seed, arrays = int(rng.integers(2**32)), {key: np.asarray(sample[key]) for key in KEYS}
        # Copies, since a patch may be a read-only view of the cache; and few transforms take half precision.
        given = {
            key: torch.tensor(one.astype(np.float32) if one.dtype == np.float16 else one) for key, one in arrays.items()
        }
        try:
            with nullcontext() if self.is_thread_safe else _global_generators_seeded(seed):
                result = self._own.compose.set_random_state(seed)(given)
        except RuntimeError as error:
            *_, root = causes(error)
            raise UserError(
                f"train#transforms failed, {str(error).splitlines()[0]}: {type(root).__name__}: {root}\n"
                "  Each gets a dictionary with the keys image and label, as MONAI's do whose names end in d."
            ) from error
        if arrays["label"].shape[1:] == arrays["image"].shape[1:]:
            _require_moved_together(result)
        return {**sample, **{key: _checked(key, result, given[key].dtype, arrays[key].shape) for key in KEYS}}


def _is_thread_safe(transform: Any) -> bool:
    """Returns whether all its randomness comes from `set_random_state`, as in most of MONAI's own."""
    is_monais = type(transform).__module__.startswith("monai.") and not USES_GLOBAL_STATE.search(
        type(transform).__name__
    )
    return is_monais and all(map(_is_thread_safe, transform.transforms if isinstance(transform, Compose) else ()))


@contextmanager
def _global_generators_seeded(seed: int) -> Iterator[None]:
    with ExitStack() as stack, torch.random.fork_rng(devices=[]):
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        yield


def _require_moved_together(result: Any) -> None:
    """Refuses an image and a label whose affines, in which MONAI follows flips, turns and zooms, have parted."""
    if isinstance(result, Mapping):
        image, label = (np.asarray(getattr(result.get(key), "affine", np.eye(4))) for key in KEYS)
        if image.shape == label.shape and not np.allclose(image, label):
            raise UserError(
                "train#transforms moved the image but not its label. Give a spatial one keys: [image, label]."
            )


def _checked(key: str, result: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> np.ndarray:
    if not (isinstance(result, Mapping) and key in result):
        raise UserError("train#transforms must give one dictionary with image and label for each sample.")
    values = torch.as_tensor(result[key]).as_subclass(torch.Tensor)
    if values.shape != shape:
        raise UserError(
            f"train#transforms changed the {key}'s shape from {shape} to {tuple(values.shape)}. "
            "They must keep it, since the plan sets the patch: use patch_size or spacing instead."
        )
    if values.is_floating_point() and not dtype.is_floating_point and not torch.equal(values, values.round()):
        raise UserError(
            "train#transforms blended the label's classes into fractions. Give a spatial transform "
            "mode: [bilinear, nearest], and any other only keys: image."
        )
    return values.to(dtype).numpy()
