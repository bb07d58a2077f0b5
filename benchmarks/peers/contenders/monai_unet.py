"""What the peers that train MONAI's U-Net have in common."""

import itertools
from collections.abc import Callable, Iterable

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet

from peers.contenders.race import Race, autocast
from peers.contenders.scorer import CLASSES, voxels

PATCH = (32, 48, 32)
OVERLAP = 0.25  # as in tachyvox's validation


def unet(channels: tuple[int, ...], fast: bool) -> UNet:
    network = UNet(3, 1, CLASSES, channels, (2,) * (len(channels) - 1), num_res_units=2, norm="batch")
    return network.to(memory_format=torch.channels_last_3d) if fast else network


def standardized(path: str) -> torch.Tensor:
    image = torch.from_numpy(np.array(voxels(path), np.float32, order="C"))[None]
    return (image - image.mean()) / image.std()


def endless(loader: Iterable) -> Iterable:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def train(
    race: Race,
    network: UNet,
    optimizer: torch.optim.Optimizer,
    loss: Callable,
    batches: Iterable[tuple[torch.Tensor, torch.Tensor]],
    fast: bool,
    rate: Callable[[float], float] | None = None,
) -> dict:
    """`fast` means channels last, and bf16 where it is native. `rate` follows the seconds of training."""
    batches, unseen = iter(batches), race.cases("validation")

    def forward(images: torch.Tensor) -> torch.Tensor:
        with autocast(fast):
            return network(images.to(memory_format=torch.channels_last_3d) if fast else images).float()

    def step(seconds: float) -> None:
        if not network.training:
            network.train()
        if rate:
            optimizer.param_groups[0]["lr"] = rate(seconds)
        images, labels = next(batches)
        optimizer.zero_grad()
        loss(forward(images), labels).backward()
        optimizer.step()

    def predict(name: str) -> np.ndarray:
        network.eval()
        image = standardized(unseen[name]["image"])[None]
        logits = sliding_window_inference(image, PATCH, 8, forward, OVERLAP, "gaussian")
        assert logits.isfinite().all(), "a peer that has diverged is a fault of its settings, not a result"
        return logits[0].numpy().argmax(0)

    return race.run(step, predict)
