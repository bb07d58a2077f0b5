"""Peak private memory and data wait with 16 and with 160 generated volumes of 4 million voxels.

python benchmarks/dataset_size.py [--folder FOLDER]
"""

import statistics

import fire
import numpy as np

from harness import history, tachyvox, workspace
from tachyvox.formats.nifti import write_with_affine
from tachyvox.phantom import make_phantom

SHAPE = (160, 160, 160)
SIZES = (16, 160)


def main(folder: str | None = None) -> None:
    work = workspace(folder)
    phantoms, peaks, lines = [make_phantom(seed, SHAPE) for seed in range(8)], [], []
    for cases in SIZES:
        for index in range(cases):
            for kind, voxels in zip(("images", "labels"), phantoms[index % 8], strict=True):
                shifted = np.roll(voxels, index // 8, axis=0)
                write_with_affine(work / f"data{cases}" / kind / f"{index}.nii.gz", shifted, np.eye(4))
        run, settings = work / f"run{cases}", {"cache": "persistent", "spacing": 1, "epochs": 1, "steps_per_epoch": 200}
        measured = tachyvox("train", work / f"data{cases}", output_dir=run, watch=True, **settings)
        peaks.append(measured.private_mb[0])
        wait = statistics.mean(history(run, "data_wait"))
        lines.append(f"{cases} volumes: peak private memory {peaks[-1]:.0f} MB, data wait {wait:.1%}")
    print(*lines, f"Growth: {peaks[1] / peaks[0] - 1:+.1%}", sep="\n")


if __name__ == "__main__":
    fire.Fire(main)
