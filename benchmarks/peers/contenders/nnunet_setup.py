"""nnU-Net's own planning and preprocessing, under the folder that the benchmark names in nnU-Net's variables."""

import json
import os
from pathlib import Path

from nnunetv2.experiment_planning import plan_and_preprocess_api as steps

from peers.contenders.rates import EDGE, scan_files
from peers.contenders.scorer import CLASSES

NUMBER, NAME, CONFIGURATION = 1, "Dataset001_Bench", "3d_fullres"


def preprocessed() -> Path:
    return Path(os.environ["nnUNet_preprocessed"], NAME)  # noqa: SIM112


def read(name: str) -> dict:
    return json.loads((preprocessed() / name).read_text())


def plan(files: list[dict[str, str]], modality: str) -> None:
    raw = Path(os.environ["nnUNet_raw"], NAME)  # noqa: SIM112
    raw.mkdir(parents=True, exist_ok=True)
    listed = {
        Path(case["image"]).name.removesuffix(".nii.gz"): {"images": [case["image"]], "label": case["label"]}
        for case in files
    }
    description = {
        "channel_names": {"0": modality},
        "labels": {"background": 0, **{f"class {value}": value for value in range(1, CLASSES)}},
        "numTraining": len(files),
        "file_ending": ".nii.gz",
        "dataset": listed,
    }
    (raw / "dataset.json").write_text(json.dumps(description))
    steps.extract_fingerprint_dataset(NUMBER, num_processes=os.cpu_count(), verbose=False)
    steps.plan_experiment_dataset(NUMBER)


def preprocess() -> None:
    steps.preprocess_dataset(NUMBER, configurations=[CONFIGURATION], num_processes=[os.cpu_count()])


def prepare_scans(scans: str) -> None:
    """The patch size decides how nnU-Net divides its files, so it is set before they are written."""
    plan(scan_files(scans), "CT")
    plans = read("nnUNetPlans.json")
    plans["configurations"][CONFIGURATION]["patch_size"] = [EDGE] * 3
    (preprocessed() / "nnUNetPlans.json").write_text(json.dumps(plans))
    preprocess()
