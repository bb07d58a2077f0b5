"""Training on one GPU, on generated data: unattended, in about three minutes. It needs neither ITK nor a peer.

python benchmarks/gpu.py [--steps 120] [--repeats 1] [--folder FOLDER]

Each contender trains the same plan for three stretches. The first is left out: cuDNN chooses its kernels in it.
"""

import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fire
import numpy as np
from scipy import ndimage

from harness import command, history, workspace
from tachyvox.formats.nifti import write_with_affine
from tachyvox.phantom import make_phantom

SHAPE, SPACING_MM, CASES = (320, 320, 32), (0.5, 0.5, 2.0), 48
JOB = {"soft_labels": True, "patch_size": "128,128,16", "batch_size": 16, "fold": "all"}
CONTENDERS = {  # settings, and the share of the default's steps that takes about as long
    "default": ({}, 1),
    "fp32, cached, loading in the main process": ({"amp": False, "num_workers": 0}, 1 / 2),
    "fp32, no cache, loading in the main process": ({"amp": False, "num_workers": 0, "cache": "none"}, 1 / 30),
}


def write_case(folder: Path, seed: int) -> None:
    image, labels = make_phantom(seed, SHAPE)
    soft = ndimage.gaussian_filter((labels > 0).astype(np.float32), (2, 2, 0.5)).clip(0, 1)
    for kind, voxels in {"images": image, "labels": soft}.items():
        write_with_affine(folder / kind / f"{seed}.nii.gz", voxels, np.diag([*SPACING_MM, 1]))


def card(field: str) -> str:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", "--id=0"]
    return subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()


def train(data: Path, run: Path, **settings: object) -> tuple[float, float, float]:
    """Samples a second, data wait, and the share of time in which the card was busy, checkpoints included."""
    process = subprocess.Popen(command("train", data, output_dir=run, epochs=3, gpu_ids=0, **settings))
    busy = []
    while process.poll() is None:
        if (run / "history.csv").exists() and len(history(run, "step")) < 3:
            busy.append(float(card("utilization.gpu")) / 100)
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    rate, wait = (statistics.mean(history(run, name)[1:]) for name in ("samples_per_second", "data_wait"))
    return rate, wait, statistics.mean(busy)


def main(steps: int = 120, repeats: int = 1, folder: str | None = None) -> None:
    work = workspace(folder)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_case, [work / "data"] * CASES, range(CASES)))
    trials: dict[str, list[tuple[float, float, float]]] = {name: [] for name in CONTENDERS}
    for repeat in range(repeats):
        for index, (name, (settings, share)) in enumerate(CONTENDERS.items()):
            length = {"steps_per_epoch": max(2, round(steps * share))}
            trials[name].append(train(work / "data", work / f"run{repeat}-{index}", **JOB, **length, **settings))
            print(name, "{:.1f} samples/s, data wait {:.1%}, busy {:.0%}".format(*trials[name][-1]), flush=True)
    subprocess.run(command("profile", work / "data", gpu_ids=0, **JOB), check=True)
    print(f"\n{card('name')}: soft labels, patches of 128×128×16, batches of {JOB['batch_size']}")
    rates = {name: [rate for rate, _, _ in each] for name, each in trials.items()}
    for name, each in trials.items():
        rate, wait, busy = map(statistics.median, zip(*each, strict=True))
        ratio = statistics.median(rates["default"]) / rate
        spread = f"{min(rates[name]):.1f} to {max(rates[name]):.1f}"
        print(
            f"{name}: {rate:.1f} samples/s ({spread}), data wait {wait:.1%}, busy {busy:.0%}; default is {ratio:.2f}×"
        )


if __name__ == "__main__":
    fire.Fire(main)
