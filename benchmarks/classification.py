"""Default classification: of generated figures in 2D and 3D, and cross-validated on a dataset.

python benchmarks/classification.py [DATA] [--pretrained timm/resnet18.a1_in1k] [--folds 5] [--folder FOLDER]

Further settings, such as --class_column melanoma or --max_minutes 1, go to the cross-validations.
"""

from pathlib import Path

import fire

from harness import interval, summary, tachyvox, workspace
from tachyvox.phantom import write_classes

SHAPES = {"2D": (64, 64), "3D": (32, 32, 32)}
TRAINED_ON, TESTED_ON = range(150), range(150, 450)


def generated(work: Path, shape: tuple[int, ...]) -> str:
    write_classes(work / "train", TRAINED_ON, shape)
    write_classes(work / "test", TESTED_ON, shape)
    training = tachyvox("train", work / "train", output_dir=work / "run")
    tachyvox("evaluate", work / "test", model=work / "run", output_dir=work / "scores")
    return in_words(work / "scores", training.seconds)


def cross_validated(data: str, folder: Path, **settings: object) -> str:
    return in_words(folder, tachyvox("crossval", data, task="classification", output_dir=folder, **settings).seconds)


def in_words(folder: Path, seconds: float) -> str:
    scores = summary(folder)
    figures = f"balanced accuracy {interval(scores, 'balanced_accuracy')}, AUC {interval(scores, 'auc')}"
    each = ", ".join(f"{name} {interval(own, 'auc')}" for name, own in scores["labels"].items() if own["cases"])
    return f"{figures}, on {scores['cases']} cases not trained on, after {seconds:.0f} s. AUC by class: {each}"


def main(
    data: str | None = None, pretrained: str = "timm/resnet18.a1_in1k", folder: str | None = None, **settings: object
) -> None:
    work = workspace(folder)
    results = {f"Generated, {name}": generated(work / name, shape) for name, shape in SHAPES.items()}
    if data:
        results["Out of fold, from scratch"] = cross_validated(data, work / "scratch", **settings)
        results["Out of fold, pretrained"] = cross_validated(data, work / "imagenet", pretrained=pretrained, **settings)
    for name, result in results.items():
        print(f"{name}: {result}")


if __name__ == "__main__":
    fire.Fire(main)
