"""tachyvox's prediction from file to file, with the model that the default run left."""

import shutil

import torch

from card.job import Job
from card.meter import Meter
from tachyvox.cli import main

SMALL_CARD_GB = 7.3  # what an 8 GB card leaves beside CUDA's own context


def predict(job: Job, models: list[str] | None = None, scans: str = "test/images") -> dict:
    folder = job.folder / f"predictions_{len(models or [0])}"
    chosen = [str(job.folder / name) for name in models or ["default"]]
    meter = Meter(job.on_gpu)
    main(["predict", str(job.folder / scans), f"--model={chosen}", f"--output_dir={folder}", f"--device={job.device}"])
    figures = meter.stop()
    return {"seconds_per_scan": figures["seconds"] / len(list(folder.rglob("*_seg.nii.gz"))), **figures}


def ensemble(job: Job) -> dict:
    """Five copies of the model on one scan, with torch refusing more memory than an 8 GB card has."""
    folds = [f"fold_{index}" for index in range(5)]
    for fold in folds:
        shutil.copytree(job.folder / "default", job.folder / fold, ignore=shutil.ignore_patterns("checkpoint.pt"))
    if job.on_gpu:
        total_gb = torch.cuda.get_device_properties(0).total_memory / 2**30
        torch.cuda.set_per_process_memory_fraction(min(1.0, SMALL_CARD_GB / total_gb))
    return predict(job, folds, str(min((job.folder / "test" / "images").iterdir())))
