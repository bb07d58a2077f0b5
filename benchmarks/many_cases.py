"""Time and peak private memory of a few steps of training, of prediction and of evaluation, on many tiny cases.

python benchmarks/many_cases.py [--sizes 1000,10000] [--folder FOLDER]
"""

from pathlib import Path

import fire
import numpy as np

from harness import Measured, tachyvox, workspace
from tachyvox.formats.nifti import write_with_affine
from tachyvox.phantom import make_phantom

SHAPE = (16, 16, 16)


def write_cases(data: Path, count: int) -> None:
    for index in range(count):
        for kind, voxels in zip(("images", "labels"), make_phantom(index, SHAPE), strict=True):
            write_with_affine(data / kind / f"case_{index}.nii.gz", voxels, np.eye(4))


def measure(work: Path, count: int) -> dict[str, Measured]:
    data, run, out = work / "data", work / "run", work / "out"
    write_cases(data, count)
    settings = {"cache_dir": work / "cache", "epochs": 1, "steps_per_epoch": 10}
    return {
        "train": tachyvox("train", data, output_dir=run, watch=True, **settings),
        "predict": tachyvox("predict", data, model=run, output_dir=out, watch=True),
        "evaluate": tachyvox("evaluate", data, model=run, output_dir=work / "scores", watch=True),
    }


def main(sizes: tuple[int, int] = (1000, 10_000), folder: str | None = None) -> None:
    work = workspace(folder)
    small, large = (measure(work / str(count), count) for count in sizes)
    print(f"| Command | {sizes[0]:,} cases | {sizes[1]:,} cases | Each further case |", "|---|---|---|---|", sep="\n")
    added = sizes[1] - sizes[0]
    for name in small:
        pair = small[name], large[name]
        cells = [f"{one.seconds:.0f} s, {one.private_mb[0]:.0f} MB" for one in pair]
        seconds, megabytes = pair[1].seconds - pair[0].seconds, pair[1].private_mb[0] - pair[0].private_mb[0]
        print(
            f"| `{name}` |", " | ".join(cells), f"| {seconds / added * 1e3:.1f} ms, {megabytes / added * 1e3:.0f} kB |"
        )


if __name__ == "__main__":
    fire.Fire(main)
