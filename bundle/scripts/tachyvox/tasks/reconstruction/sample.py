"""Undersamples a slice, for training and for applying a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tachyvox.augment.undersampling import draw_mask, file_rng
from tachyvox.case import Preprocessed
from tachyvox.engine.precision import DeviceNetwork, require_finite
from tachyvox.settings import Settings

CENTRE_OF_KEPT_LINES = 0.32  # fastMRI's 0.08 at 4× and 0.04 at 8×


class Measurement(NamedTuple):
    """One slice as a network takes it."""

    kspace: torch.Tensor
    mask: torch.Tensor
    centre_lines: torch.Tensor
    crop: tuple[int, int]

    def batched(self, device: torch.device | str = "cpu") -> tuple[Any, ...]:
        """Returns the network's arguments, as a batch of one on the device."""
        return (*(tensor[None].to(device) for tensor in (self.kspace, self.mask, self.centre_lines)), self.crop)

    def reconstructed_by(self, networks: Sequence[DeviceNetwork]) -> np.ndarray:
        """Returns the mean of the networks' images."""
        kspace, *rest = self.batched(networks[0].device)
        images = [network.inferer(kspace, network, *rest)[0].float() for network in networks]
        return require_finite(torch.stack(images).mean(0).cpu()).numpy()


@dataclass(frozen=True)
class Masking:
    """How k-space is undersampled."""

    mask_type: str
    accelerations: tuple[float, ...]
    center_fractions: tuple[float, ...]

    @staticmethod
    def of(settings: Settings) -> "Masking":
        """Returns the masking that the settings ask for; by default, random masks at 4×."""
        accelerations = settings.accelerations or (4.0,)
        fractions = settings.center_fractions or tuple(CENTRE_OF_KEPT_LINES / factor for factor in accelerations)
        return Masking(settings.mask_type or "random", accelerations, fractions)

    def draw(self, columns: int, rng: np.random.RandomState) -> tuple[np.ndarray, int]:
        """Returns a mask for so many columns, and the number of its centre lines."""
        return draw_mask(columns, self.mask_type, self.accelerations, self.center_fractions, rng)

    def measure(self, entry: Preprocessed, rng: np.random.RandomState | None = None, unit: float = 1.0) -> Measurement:
        """Undersamples a slice; without `rng`, by its file name's mask. One that is already so keeps its own."""
        kspace, meta = entry.arrays["kspace"], entry.meta
        if "mask" in entry.arrays:
            mask, centre_lines = entry.arrays["mask"].copy(), meta["centre_lines"]
        else:
            mask, centre_lines = self.draw(kspace.shape[-1], rng or file_rng(meta["file_name"]))
        first, end = meta["padding"]
        mask[..., :first] = mask[..., end:] = False
        weights = np.repeat(mask / np.float32(unit), 2, axis=-1)  # on real pairs, which NumPy multiplies far faster
        masked = torch.from_numpy((kspace.view(np.float32) * weights).view(np.complex64))
        return Measurement(masked, torch.from_numpy(mask), torch.tensor(centre_lines), tuple(meta["crop"]))

    def __call__(self, entry: Preprocessed, rng: np.random.Generator) -> dict[str, Any]:
        """Returns a training sample with a new mask, in units of its volume's maximum, as the loss expects."""
        maximum = entry.meta["maximum"] or 1.0
        measurement = self.measure(entry, np.random.RandomState(rng.bit_generator), maximum)
        return {
            "image": measurement.kspace,
            "mask": measurement.mask,
            "centre_lines": measurement.centre_lines,
            "label": torch.from_numpy(entry.arrays["target"] / np.float32(maximum)),
            "host": {"crop": torch.tensor(measurement.crop)},
        }
