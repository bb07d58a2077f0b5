"""MONAI as its guide to fast training advises. It has no planner, so it gets the spacing and patch of tachyvox's plan.

python -m scans.monai_tuned TRAIN UNSEEN PLAN SECONDS PREDICTIONS
"""

import time
from pathlib import Path

import fire
import psutil
import torch
import yaml
from monai import transforms
from monai.data import CacheDataset, ThreadDataLoader, set_track_meta
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.utils import set_determinism

from peers.contenders.monai_unet import endless
from peers.contenders.race import autocast
from scans import sets

KEYS = ("image", "label")
RATE = 0.2


def main(train: str, unseen: str, plan: str, seconds: float, predictions: str, amp: bool, seed: int) -> None:
    set_determinism(seed)
    recipe, values = yaml.safe_load(Path(plan).read_text())["recipe"], [0, *sets.classes(Path(train)).values()]
    patch, indices = recipe["patch"], list(range(len(values)))
    channels = [f"channel_{index}" for index in range(len(recipe["channels"]))]
    places = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    chain = [
        *_preparation(recipe, channels),
        transforms.ResampleToMatchd("label", "image", mode="nearest"),
        transforms.MapLabelValued("label", values, indices),
        transforms.SpatialPadd(KEYS, patch),
        transforms.EnsureTyped(KEYS, track_meta=False),
        transforms.FgBgToIndicesd("label"),
        transforms.RandCropByPosNegLabeld(KEYS, "label", patch, pos=2, num_samples=2, **places),
        transforms.SelectItemsd(KEYS),
    ]
    dataset = CacheDataset(_items(Path(train), channels), transforms.Compose(chain), copy_cache=False)
    strides = [[1 + (size % 2**level == 0) for size in patch] for level in (1, 2, 3)]
    network = UNet(3, len(channels), len(values), (16, 32, 64, 128), strides, num_res_units=2, norm="batch")
    network.to(memory_format=torch.channels_last_3d)

    def forward(images: torch.Tensor) -> torch.Tensor:
        with autocast(amp):
            return network(images.to(memory_format=torch.channels_last_3d)).float()

    optimizer = torch.optim.SGD(network.parameters(), RATE, momentum=0.9, weight_decay=4e-5, fused=True)
    # With the guide's smooth_nr, a class that a batch lacks is pushed so far down that it may never be predicted.
    dice = {"softmax": True, "squared_pred": True, "batch": True, "smooth_nr": 0}
    loss = DiceCELoss(False, True, **dice, lambda_dice=0.5, lambda_ce=0.5)
    set_track_meta(False)
    started = time.perf_counter()
    for batch in endless(ThreadDataLoader(dataset, num_workers=0, batch_size=1, shuffle=True)):
        if (done := (time.perf_counter() - started) / seconds) >= 1:
            break
        optimizer.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - done))
        optimizer.zero_grad()
        loss(forward(batch["image"]), batch["label"]).backward()
        # A peer that diverges shows a fault of its settings, and is no result.
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
    print(f"Trained in {time.time() - psutil.Process().create_time():.0f} s.")

    set_track_meta(True)
    network.eval()
    for item in _items(Path(unseen), channels):
        case = transforms.Compose(_preparation(recipe, channels))(item)
        with torch.no_grad():
            logits = sliding_window_inference(case["image"][None], patch, 2, forward, 0.5, "gaussian")[0]
        found = transforms.ResampleToMatch(dtype=torch.float32)(logits.softmax(0), case["label"]).argmax(0, True)
        found.meta["filename_or_obj"] = item["label"]
        save = transforms.SaveImage(predictions, "seg", resample=False, separate_folder=False, print_log=False)
        save(transforms.MapLabelValue(indices, values)(found))


def _items(folder: Path, channels: list[str]) -> list[dict]:
    return [
        {"label": sets.label_file(folder, name), **dict(zip(channels, sets.image_files(folder, name), strict=True))}
        for name in sets.case_names(folder)
    ]


def _preparation(recipe: dict, channels: list[str]) -> list:
    clips = [
        transforms.Lambdad(key, lambda image, ends=one["clip"]: image.clamp(*ends))
        for key, one in zip(channels, recipe["channels"], strict=True)
        if one["clip"]
    ]
    return [
        transforms.LoadImaged([*channels, "label"], ensure_channel_first=True),
        transforms.Orientationd(channels[0], "RAS"),
        transforms.Spacingd(channels[0], recipe["spacing_mm"], dtype=torch.float32),
        *(transforms.ResampleToMatchd(key, channels[0], dtype=torch.float32) for key in channels[1:]),
        *clips,
        transforms.NormalizeIntensityd(channels),
        transforms.ConcatItemsd(channels, "image"),
        transforms.DeleteItemsd(channels),
    ]


if __name__ == "__main__":
    fire.Fire(main)
