"""The reference recipe: a small U-Net, small batches and a schedule fitted to the time, in plain torch."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch.nn import functional

from peers.contenders import monai_unet
from peers.contenders.monai_unet import PATCH, standardized, unet
from peers.contenders.race import Race
from peers.contenders.scorer import CLASSES, voxels

CHANNELS = (16, 32, 64, 128)
BATCH, PEAK_RATE = 2, 4e-3
WARM_UP_SECONDS, DECAY_SHARE = 1.0, 0.5
MARGIN = 2  # voxels by which a patch may overhang


def learn(**rules: object) -> dict:
    race = Race(**rules)
    (end,) = race.marks
    return train(race, _batches(race), lambda seconds: min(1, (1 - seconds / end) / DECAY_SHARE))


def train(race: Race, batches: Iterable, decay: Callable[[float], float]) -> dict:
    def rate(seconds: float) -> float:
        return PEAK_RATE * min((seconds + 0.01) / WARM_UP_SECONDS, decay(seconds))

    torch.manual_seed(race.seed)
    network = unet(CHANNELS, fast=True)
    optimizer = torch.optim.AdamW(network.parameters(), PEAK_RATE, fused=True)
    return monai_unet.train(race, network, optimizer, dice_and_cross_entropy, batches, fast=True, rate=rate)


def dice_and_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """One softmax serves both."""
    logs = logits.contiguous().flatten(2).log_softmax(1)
    truth = (labels.flatten(2) == torch.arange(CLASSES)[:, None]).float()
    found, true = logs[:, 1:].exp(), truth[:, 1:]
    dice = (2 * (found * true).sum(2) + 1e-5) / (found.sum(2) + true.sum(2) + 1e-5)
    return 1 - dice.mean() - (logs * truth).mean() * CLASSES


def _batches(race: Race) -> Iterator[tuple[torch.Tensor, ...]]:
    """The scans are read now; each batch is cut when it is asked for."""
    rng = np.random.default_rng(race.seed)
    scans = [
        (_padded(standardized(files["image"])), _padded(torch.from_numpy(voxels(files["label"]).astype("u1"))[None]))
        for files in race.cases("train").values()
    ]

    def patch() -> tuple[torch.Tensor, torch.Tensor]:
        image, label = scans[rng.integers(len(scans))]
        start = rng.integers(np.subtract(image.shape[1:], PATCH) + 1)
        box = (slice(None), *map(slice, start, start + PATCH))
        return image[box] * rng.uniform(0.9, 1.1) + rng.uniform(-0.1, 0.1), label[box]

    return iter(lambda: tuple(map(torch.stack, zip(*(patch() for _ in range(BATCH)), strict=True))), None)


def _padded(volume: torch.Tensor) -> torch.Tensor:
    pads = np.maximum(np.subtract(PATCH, volume.shape[1:]), 0) + MARGIN
    return functional.pad(volume, pads[::-1].repeat(2).tolist()).contiguous()
