"""Two minutes of default training on about 70 simulated 96×96 slices, scored at 4× on volumes from other scans.

python benchmarks/reconstruction.py TRAINING_VOLUMES TEST_VOLUMES [--minutes 2] [--folder FOLDER]
"""

from pathlib import Path

import fire

from harness import summary, tachyvox, workspace
from tachyvox.formats.listing import find_images

SLICES = 70


def main(training_volumes: str, test_volumes: str, minutes: float = 2, folder: str | None = None) -> None:
    work, lines = workspace(folder), []
    each = round(SLICES / len(find_images(Path(training_volumes))))
    tachyvox("simulate", training_volumes, output_dir=work / "train", size=96, slices=each)
    tachyvox("simulate", test_volumes, output_dir=work / "test", size=96, seed=1)
    for name in ("varnet", "unet"):
        tachyvox("train", work / "train", output_dir=work / name, architecture=name, fold="all", max_minutes=minutes)
        tachyvox("evaluate", work / "test", model=work / name, output_dir=work / f"{name}-scores")
        means = {metric: score["mean"] for metric, score in summary(work / f"{name}-scores")["metrics"].items()}
        pairs = (
            f"{metric} {means[metric]:.4g} from {means[f'zero_filled_{metric}']:.4g}"
            for metric in ("ssim", "psnr", "nmse")
        )
        lines.append(f"{name}: {', '.join(pairs)}; SSIM gain {means['ssim'] - means['zero_filled_ssim']:+.3f}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    fire.Fire(main)
