"""The same job as MONAI's guide to fast training writes it, with the network, patch, spacing and batch of our plan.

That is: scans cached on the GPU, crops from precomputed indices, a ThreadDataLoader, no metadata, mixed precision,
DiceCE and SGD. It augments nothing. Beyond the guide, it lets cuDNN choose its kernels.
"""

import itertools
import time

import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader, Dataset, ThreadDataLoader, decollate_batch, set_track_meta
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss

from card.job import Job
from card.meter import Meter
from tachyvox.models.trained_model import TrainedModel
from tachyvox.system.machine import usable_cores
from tachyvox.workflows.trained import open_models

KEYS = ("image", "label")
CACHED_SCANS, WARM_UP_STEPS, SECONDS = 6, 5, 6


def train(job: Job) -> dict:
    """Gives the guide's rate, and the rate with channels-last tensors, of which the guide does not speak."""
    model = open_models([str(job.folder / "default")])
    recipe, batch = model.task.recipe, model.plan.training.batch_size
    scans = sorted((job.folder / "train" / "images").iterdir())[:CACHED_SCANS]
    indices = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    chain = [
        *_preparation(model, KEYS),
        transforms.SpatialPadd(KEYS, recipe.patch),
        transforms.FgBgToIndicesd("label", image_key="image"),
        transforms.EnsureTyped(KEYS, device=job.device, track_meta=False),
        transforms.RandCropByPosNegLabeld(KEYS, "label", recipe.patch, num_samples=batch, **indices),
        transforms.SelectItemsd(KEYS),
    ]
    items = [{"image": scan, "label": scan.parents[1] / "labels" / scan.name} for scan in scans]
    dataset = CacheDataset(items, transforms.Compose(chain), num_workers=usable_cores(), copy_cache=False)
    set_track_meta(False)
    torch.backends.cudnn.benchmark = True
    # One long epoch: the loader starts a thread for each, which a real dataset would seldom pay for.
    order = list(range(len(items))) * 1000
    batches = iter(ThreadDataLoader(dataset, num_workers=0, batch_size=1, sampler=order))
    guide, channels_last = (
        _steps(job, model.network(), batches, layout) for layout in (torch.contiguous_format, torch.channels_last_3d)
    )
    return {**guide, "samples_per_second_channels_last": channels_last["samples_per_second"]}


def predict(job: Job) -> dict:
    """Workers read and resample; the GPU runs the windows, takes the likeliest class and resamples that back."""
    model, meter = open_models([str(job.folder / "default")]), Meter(job.on_gpu)
    network = model.load_into(model.network()).to(job.device, memory_format=torch.channels_last_3d).eval()
    before = transforms.Compose(_preparation(model, ["image"]))
    folder = job.folder / "monai_predictions"
    after = transforms.Compose(
        [
            transforms.AsDiscreted("pred", argmax=True),
            transforms.Invertd("pred", before, "image", nearest_interp=True, device=job.device),
            transforms.SaveImaged("pred", output_dir=folder, output_dtype="uint8", resample=False, print_log=False),
        ]
    )
    scans = [{"image": scan} for scan in sorted((job.folder / "test" / "images").iterdir())]
    for batch in DataLoader(Dataset(scans, before), num_workers=min(4, usable_cores())):
        with torch.no_grad(), torch.autocast(job.device):
            image = batch["image"].to(job.device)
            batch["pred"] = sliding_window_inference(image, model.task.recipe.patch, 2, network, 0.5, "gaussian")
        after(decollate_batch(batch))
    figures = meter.stop()
    return {"seconds_per_scan": figures["seconds"] / len(list(folder.rglob("*.nii.gz"))), **figures}


def _preparation(model: TrainedModel, keys: tuple[str, ...] | list[str]) -> list:
    recipe = model.task.recipe
    (channel,) = recipe.channels
    scaled = [(end - channel.mean) / channel.deviation for end in channel.clip]
    return [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.Orientationd(keys, "RAS"),
        transforms.Spacingd(keys, recipe.spacing_mm, mode=["bilinear", "nearest"][: len(keys)], dtype=torch.float32),
        transforms.ScaleIntensityRanged("image", *channel.clip, *scaled, clip=True),
    ]


def _steps(job: Job, network: torch.nn.Module, batches: ThreadDataLoader, layout: torch.memory_format) -> dict:
    network.to(job.device, memory_format=layout)
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, squared_pred=True, batch=True)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=4e-5)
    scaler, samples = torch.amp.GradScaler(job.device, enabled=job.on_gpu), 0
    for step in itertools.count():
        if step == WARM_UP_STEPS:
            meter, samples, deadline = Meter(job.on_gpu), 0, time.perf_counter() + SECONDS
        batch = next(batches)
        optimizer.zero_grad()
        with torch.autocast(job.device):
            value = loss(network(batch["image"].to(memory_format=layout)), batch["label"])
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        samples += len(batch["image"])
        if step >= WARM_UP_STEPS and time.perf_counter() > deadline:
            break
    figures = meter.stop()
    return {"samples_per_second": samples / figures["seconds"], **figures}
