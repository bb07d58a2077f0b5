"""A scan to a label file through MONAI's transforms, with tachyvox's trained network and preprocessing."""

import torch
from monai import transforms
from monai.inferers import SlidingWindowInferer

from peers.contenders.race import autocast


def predict(scan: str, model: str, output: str, overlap: float, tuned: bool) -> None:
    """Stock is the spleen bundle's chain. Tuned inverts labels, not probabilities, and mixes precisions."""
    saved = torch.load(model, weights_only=False)  # written by this benchmark
    network, resampling = saved["network"].eval(), torch.float32 if tuned else torch.float64
    layout = torch.channels_last_3d if tuned else torch.contiguous_format
    (low, high), mean, deviation = saved["clip"], saved["mean"], saved["deviation"]
    before = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Orientationd("image", "RAS"),
            transforms.Spacingd("image", saved["spacing_mm"], mode="bilinear", dtype=resampling),
            transforms.ScaleIntensityRanged(
                "image", low, high, (low - mean) / deviation, (high - mean) / deviation, clip=True
            ),
        ]
    )
    invert = transforms.Invertd("pred", before, "image", nearest_interp=tuned)
    choose = transforms.AsDiscreted("pred", argmax=True)
    save = transforms.SaveImaged(
        "pred", output_dir=output, output_postfix="seg", output_dtype="uint8", separate_folder=False
    )
    after = [choose, invert] if tuned else [transforms.Activationsd("pred", softmax=True), invert, choose]
    network.to(memory_format=layout)

    def forward(windows: torch.Tensor) -> torch.Tensor:
        with autocast(tuned):
            return network(windows.to(memory_format=layout)).float()

    case = before({"image": scan})
    inferer = SlidingWindowInferer(saved["patch"], 1 if tuned else 4, overlap, "gaussian")
    with torch.no_grad():
        case["pred"] = inferer(case["image"][None], forward)[0]
    transforms.Compose([*after, save])(case)
