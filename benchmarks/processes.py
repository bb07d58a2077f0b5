"""Two one-thread processes against one, and each process's peak memory with sharding and recomputation.

python benchmarks/processes.py [speed | memory] [--folder FOLDER]
"""

import statistics

import fire

from harness import history, tachyvox, workspace
from tachyvox.phantom import write_phantoms

ROUNDS = 3
COMMON = {"fold": "all", "device": "cpu", "amp": False, "threads": 1, "patch_size": 48}
LARGE_NETWORK = {  # 41 million weights, and a stage at full resolution
    "network_def#features": [32, 64, 128, 512, 768],
    "network_def#strides": [[1] * 3] + [[2] * 3] * 4,
    "network_def#kernels": [[3] * 3] * 5,
}


def speed(folder: str | None = None) -> None:
    work, rates = workspace(folder), {1: [], 2: []}
    write_phantoms(work / "data", range(8), (64, 64, 48))
    for turn in range(ROUNDS):
        for processes, measured in rates.items():
            run, schedule = work / f"speed-{turn}-{processes}", {"batch_size": 4, "epochs": 3, "steps_per_epoch": 10}
            tachyvox("train", work / "data", output_dir=run, processes=processes, **COMMON, **schedule)
            measured.append(statistics.mean(history(run, "samples_per_second")[1:]))  # the first epoch warms up
    ratios = [two / one for one, two in zip(*rates.values(), strict=True)]
    for processes, measured in rates.items():
        print(f"{processes} process(es): {statistics.median(measured):.1f} samples/s")
    print(f"Ratio: median {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


def memory(folder: str | None = None) -> None:
    work, lines = workspace(folder), []
    write_phantoms(work / "data", range(8), (64, 64, 48))
    schedule = {"processes": 2, "batch_size": 6, "epochs": 1, "steps_per_epoch": 2, "watch": True}
    for parallel in ("data", "model"):
        for recompute in (False, True):
            how = {"parallel": parallel, "recompute": recompute, "output_dir": work / f"{parallel}-{recompute}"}
            first, second, *_ = tachyvox(
                "train", work / "data", **COMMON, **LARGE_NETWORK, **schedule, **how
            ).private_mb
            lines.append(f"parallel {parallel}, recompute {recompute}: {first:.0f} and {second:.0f} MB")
    print(*lines, sep="\n")


if __name__ == "__main__":
    fire.Fire({"speed": speed, "memory": memory})
