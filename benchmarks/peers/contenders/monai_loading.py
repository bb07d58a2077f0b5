"""MONAI's caching datasets on large scans."""

import itertools
import math
import operator
import os

import psutil
import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader, Dataset, PersistentDataset, set_track_meta
from monai.losses import DiceCELoss
from torch.utils.data import RandomSampler

from peers.contenders import rates
from peers.contenders.channel import command_seconds
from peers.contenders.monai_unet import unet
from peers.contenders.rates import BATCH, EDGE, WORKER_COUNTS, patches_per_second, rate, scan_files
from peers.contenders.scorer import CLASSES, voxels

KEYS = ("image", "label")
CACHED_BYTES_PER_VOXEL = 5
pair = operator.itemgetter(*KEYS)


def persistent(scans: str, cache: str, seconds: float, tuned: bool) -> dict:
    """Plain patches only: with augmentation it can only be behind CacheDataset."""
    set_track_meta(not tuned)
    prepared = PersistentDataset(scan_files(scans), _indexed() if tuned else _loading(), cache)
    for _ in prepared:
        pass
    return _rates(prepared, seconds, tuned, [False])


def cached(scans: str, seconds: float) -> dict:
    set_track_meta(False)
    return _rates(_in_memory(scans, _indexed()), seconds, True, [False, True])


def first_step(scans: str) -> dict:
    """Without indices, which would only delay it."""
    files = scan_files(scans)
    needed = len(files) * voxels(files[0]["label"]).size * CACHED_BYTES_PER_VOXEL
    if needed > 0.85 * psutil.virtual_memory().available:
        raise MemoryError(f"CacheDataset needs {needed / 1e9:.0f} GB for these scans; ask for fewer.")
    set_track_meta(False)
    loader = DataLoader(Dataset(_in_memory(scans, _loading()), _crop(EDGE, 1, indexed=False)), batch_size=2)
    images, labels = pair(next(iter(loader)))
    network = unet((16, 32, 64, 128), fast=False)
    optimizer = torch.optim.AdamW(network.parameters())
    DiceCELoss(to_onehot_y=True, softmax=True)(network(images), labels).backward()
    optimizer.step()
    return {"seconds": command_seconds()}


def _loading() -> list:
    return [
        transforms.LoadImaged("image"),
        transforms.LoadImaged("label", dtype="uint8"),
        transforms.EnsureChannelFirstd(KEYS, channel_dim="no_channel"),
        transforms.ScaleIntensityRanged("image", -200, 300, 0, 1, clip=True),
    ]


def _indexed() -> list:
    """All of the background's indices would be larger than the scan."""
    return [*_loading(), transforms.ClassesToIndicesd("label", num_classes=CLASSES, max_samples_per_class=10_000)]


def _in_memory(scans: str, chain: list) -> CacheDataset:
    return CacheDataset(scan_files(scans), transforms.Compose(chain), num_workers=os.cpu_count(), copy_cache=False)


def _crop(edge: int, samples: int, indexed: bool) -> transforms.Transform:
    if not indexed:
        return transforms.RandCropByPosNegLabeld(KEYS, "label", (edge,) * 3, num_samples=samples)
    return transforms.RandCropByLabelClassesd(
        KEYS, "label", (edge,) * 3, num_classes=CLASSES, num_samples=samples, indices_key="label_cls_indices"
    )


def _augmentation() -> list:
    return [
        transforms.RandAffined(
            KEYS,
            (EDGE,) * 3,
            prob=1,
            rotate_range=(math.radians(rates.DEGREES),) * 3,
            scale_range=(rates.SCALES[1] - 1,) * 3,
            mode=("bilinear", "nearest"),
            padding_mode="zeros",
            cache_grid=True,
        ),
        transforms.RandGaussianNoised("image", prob=1, std=rates.NOISE),
        transforms.RandScaleIntensityd("image", rates.BRIGHTNESS[1] - 1, prob=1),
        transforms.RandAdjustContrastd("image", prob=1, gamma=rates.GAMMA),
    ]


def _rates(prepared: Dataset, seconds: float, indexed: bool, modes: list[bool]) -> dict:
    found = []
    for augmented, per_scan, workers in itertools.product(modes, (1, BATCH), WORKER_COUNTS):
        crop = _crop(rates.SOURCE_EDGE if augmented else EDGE, per_scan, indexed)
        chain = transforms.Compose([crop, transforms.SelectItemsd(KEYS), *(_augmentation() if augmented else [])])
        endless = RandomSampler(prepared, replacement=True, num_samples=10**9)
        loader = DataLoader(Dataset(prepared, chain), workers, batch_size=BATCH // per_scan, sampler=endless)
        found.append(rate(augmented, per_scan, workers, patches_per_second(loader, pair, seconds, max(1, workers))))
    return {"rates": found}
