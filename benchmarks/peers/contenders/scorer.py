"""The one score for every contender: Dice on the native grid, averaged over classes and cases."""

import json
from collections.abc import Callable
from pathlib import Path

import nibabel
import numpy as np

CLASSES = 3  # with the background


def cases(data: str, split: str, side: str) -> dict[str, dict[str, str]]:
    names = json.loads(Path(split).read_text())[side]
    return {name: {kind: f"{data}/{kind}sTr/{name}.nii.gz" for kind in ("image", "label")} for name in names}


def voxels(path: str | Path) -> np.ndarray:
    return np.asanyarray(nibabel.load(path).dataobj)


def dice(prediction: np.ndarray, reference: np.ndarray) -> float:
    """The mean over the classes that either has."""
    assert prediction.shape == reference.shape
    found, true, both = (
        np.bincount(labels.ravel("K").astype(np.uint8), minlength=256)[1:]
        for labels in (prediction, reference, prediction[prediction == reference])
    )
    present = found + true > 0
    return float(np.mean(2 * both[present] / (found + true)[present]))


def mean_dice(predict: Callable[[str], np.ndarray], data: str, split: str) -> float:
    """`predict` gives the labels for a case's name."""
    unseen = cases(data, split, "validation")
    return float(np.mean([dice(predict(name), voxels(files["label"])) for name, files in unseen.items()]))


def score_folder(folder: str, data: str, split: str) -> dict:
    return {"dice": mean_dice(lambda name: voxels(f"{folder}/{name}_seg.nii.gz"), data, split)}


def agreement(first: str, second: str) -> dict:
    return {"agreement": dice(voxels(first), voxels(second))}
