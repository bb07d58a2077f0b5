"""The work that every loader is given, and how its rate is taken."""

import itertools
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

EDGE, BATCH = 96, 4
SOURCE_EDGE = 128  # cut before a rotation, so that the patch's corners are filled
DEGREES, SCALES = 15, (0.85, 1.15)
NOISE, BRIGHTNESS, GAMMA = 0.1, (0.75, 1.25), (0.7, 1.5)
WORKER_COUNTS = (0, os.cpu_count())


def scan_files(folder: str) -> list[dict[str, str]]:
    images = sorted(Path(folder, "imagesTr").iterdir())
    return [{"image": str(image), "label": str(Path(folder, "labelsTr", image.name))} for image in images]


def patches_per_second(loader: Iterable, pair: Callable, seconds: float, burst: int = 1) -> float:
    """`pair` takes images and labels from a batch. Only whole bursts of batches are timed, and not the first."""
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def take() -> int:
        taken = 0
        for images, labels in map(pair, itertools.islice(batches, burst)):
            assert tuple(images.shape[1:]) == tuple(labels.shape[1:]) == (1, EDGE, EDGE, EDGE)
            taken += len(images)
        return taken

    take()
    started, patches = time.perf_counter(), 0
    while (passed := time.perf_counter() - started) < seconds:
        patches += take()
    return patches / passed


def rate(augmented: bool, per_scan: int, workers: int | str, value: float) -> dict:
    return {"augmented": augmented, "per_scan": per_scan, "workers": workers, "rate": value}
