"""Two one-thread processes against one, and each process's peak memory with sharding and recomputation.

python benchmarks/processes.py [speed [DATA] | memory] [--folder FOLDER]
"""

import statistics
from concurrent.futures import ThreadPoolExecutor

import fire
import numpy as np

from harness import history, tachyvox, workspace
from tachyvox.phantom import write_phantoms

COMMON = {"fold": "all", "device": "cpu", "amp": False, "threads": 1, "patch_size": 48}
LARGE_NETWORK = {  # 41 million weights, and a stage at full resolution
    "network_def#features": [32, 64, 128, 512, 768],
    "network_def#strides": [[1] * 3] + [[2] * 3] * 4,
    "network_def#kernels": [[3] * 3] * 5,
}


def speed(data: str | None = None, folder: str | None = None, rounds: int = 3, **settings: object) -> None:
    """With `data`, the default plan for it. Without, a large step on generated scans."""
    work = workspace(folder)
    if data is None:
        write_phantoms(data := work / "data", range(8), (64, 64, 48))
        settings = {**COMMON, "batch_size": 4, "steps_per_epoch": 20, **settings}
    settings = {"fold": "all", "device": "cpu", "threads": 1, "epochs": 4, "steps_per_epoch": 150, **settings}

    def rate(run: str, processes: int = 1) -> float:
        tachyvox("train", data, output_dir=work / run, processes=processes, **settings)
        return statistics.mean(history(work / run, "samples_per_second")[1:3])  # it warms up; a neighbour ends early

    rates = []
    for turn in range(rounds):
        one, together = rate(f"one-{turn}"), rate(f"together-{turn}", 2)
        with ThreadPoolExecutor() as pool:
            rates.append((one, together, sum(pool.map(rate, [f"first-{turn}", f"second-{turn}"]))))
    one, together, apart = np.transpose(rates)
    for title, values in {
        "One process, samples/s": one,
        "Two processes, samples/s": together,
        "Two independent runs, samples/s": apart,
        "Two processes against one": together / one,
        "Two processes against two independent runs": together / apart,
    }.items():
        print(f"{title}: {np.median(values):.2f} ({values.min():.2f} to {values.max():.2f})")


def memory(folder: str | None = None) -> None:
    """Each process's peak above that of the same run with a tiny network, which is the libraries'."""
    work = workspace(folder)
    write_phantoms(work / "data", range(8), (64, 64, 48))
    schedule = {**COMMON, "fold": 0, "processes": 2, "epochs": 2, "steps_per_epoch": 2, "watch": True}

    def peaks(run: str, **settings: object) -> np.ndarray:
        return np.array(
            tachyvox("train", work / "data", output_dir=work / run, **{**schedule, **settings}).private_mb[:2]
        )

    libraries = peaks("tiny", batch_size=2, patch_size=16)
    lines = [f"The libraries: {libraries.round()} MB"]
    for name, size in {"weights": {"batch_size": 2, "patch_size": 32}, "activations": {"batch_size": 6}}.items():
        for parallel, recompute in (("data", False), ("model", False), ("data", True)):
            own = peaks(
                f"{name}-{parallel}-{recompute}", parallel=parallel, recompute=recompute, **LARGE_NETWORK, **size
            )
            lines.append(
                f"Mostly {name}, parallel {parallel}, recompute {recompute}: {(own - libraries).round()} MB more"
            )
    print(*lines, sep="\n")


if __name__ == "__main__":
    fire.Fire({"speed": speed, "memory": memory})
