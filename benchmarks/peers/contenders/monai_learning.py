"""MONAI on Hippocampus: as the model zoo's spleen bundle is written, and as the fast-training guide advises."""

import os
from collections.abc import Iterable

import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader, ThreadDataLoader, set_track_meta
from monai.losses import DiceCELoss
from monai.optimizers import Novograd
from monai.utils import set_determinism

from peers.contenders.monai_unet import PATCH, endless, train, unet
from peers.contenders.race import WORKERS, Race

KEYS = ("image", "label")
CHANNELS = (16, 32, 64, 128, 256)
DICE = {"to_onehot_y": True, "softmax": True, "squared_pred": True, "batch": True}


def zoo(**rules: object) -> dict:
    race = Race(**rules)
    set_determinism(race.seed)
    chain = [
        transforms.RandCropByPosNegLabeld(KEYS, "label", PATCH, num_samples=4),
        transforms.RandShiftIntensityd("image", 0.1, prob=0.5),
    ]
    loader = DataLoader(_cached(race, chain), WORKERS, batch_size=2, shuffle=True, persistent_workers=WORKERS > 0)
    network = unet(CHANNELS, fast=False)
    return train(race, network, Novograd(network.parameters(), 2e-3), DiceCELoss(**DICE), _pairs(loader), fast=False)


def tuned(**rules: object) -> dict:
    race = Race(**rules)
    set_determinism(race.seed)
    indices = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    chain = [
        transforms.EnsureTyped(KEYS, track_meta=False),
        transforms.FgBgToIndicesd("label"),
        transforms.RandCropByPosNegLabeld(KEYS, "label", PATCH, num_samples=4, **indices),
        transforms.SelectItemsd(KEYS),
    ]
    loader = ThreadDataLoader(_cached(race, chain, copy_cache=False), num_workers=0, batch_size=2, shuffle=True)
    set_track_meta(False)
    # A fifth level would be 2×3×2 voxels, where torch's bf16 convolution on a CPU gives wrong weight gradients.
    network = unet(CHANNELS[:-1], fast=True)
    optimizer = torch.optim.SGD(network.parameters(), 0.2, momentum=0.9, weight_decay=4e-5, fused=True)
    loss = DiceCELoss(include_background=False, lambda_dice=0.5, lambda_ce=0.5, **DICE)
    return train(race, network, optimizer, loss, _pairs(loader), fast=True)


def _cached(race: Race, chain: list, **options: object) -> CacheDataset:
    """The cases share one orientation and spacing, so MONAI is spared those two transforms."""
    loading = [
        transforms.LoadImaged(KEYS, ensure_channel_first=True),
        transforms.NormalizeIntensityd("image"),
        transforms.SpatialPadd(KEYS, PATCH),
    ]
    items = list(race.cases("train").values())
    return CacheDataset(items, transforms.Compose(loading + chain), num_workers=os.cpu_count(), **options)


def _pairs(loader: DataLoader) -> Iterable:
    return ((batch["image"], batch["label"]) for batch in endless(loader))
