"""Finds datasets, splits each by patient into two folders in nnU-Net's layout, and scores predictions."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import nibabel
import numpy as np

UNSEEN_EVERY = 5
PATIENT = re.compile(r"\D*\d+")  # a name up to the end of its first number
ENDING = ".nii.gz"


def find(data: Path, only: str | Sequence[str] = ()) -> dict[str, Path]:
    """Returns the nnU-Net and Decathlon datasets at most two folders below `data`, by name."""
    found = sorted(path.parent for depth in range(3) for path in data.glob("*/" * depth + "dataset.json"))
    wanted = [folder for folder in found if not only or folder.name in np.atleast_1d(only)]
    if not (labelled := {folder.name: folder for folder in wanted if any(folder.glob(f"labelsTr/*{ENDING}"))}):
        raise SystemExit(f"{data} holds no such dataset in nnU-Net's or the Decathlon's layout.")
    return labelled


def split(source: Path, target: Path, every: int = UNSEEN_EVERY, first: int = UNSEEN_EVERY // 2) -> None:
    """Links every so many patients into `target`/unseen, and the others into `target`/train."""
    about = json.loads((source / "dataset.json").read_text())
    if "modality" in about:  # the Decathlon's
        labels = {name: int(value) for value, name in about["labels"].items()}
        about = {"channel_names": about["modality"], "labels": labels, "file_ending": ENDING}
    patient_of = {name: match[0] if (match := PATIENT.match(name)) else name for name in case_names(source)}
    unseen = sorted(set(patient_of.values()))[first::every]
    for name, patient in patient_of.items():
        side = target / ("unseen" if patient in unseen else "train")
        images = image_files(source, name) or [source / "imagesTr" / f"{name}{ENDING}"]
        links = {f"imagesTr/{name}_{channel:04}{ENDING}": file for channel, file in enumerate(images)}
        for link, file in {**links, f"labelsTr/{name}{ENDING}": label_file(source, name)}.items():
            (side / link).parent.mkdir(parents=True, exist_ok=True)
            (side / link).symlink_to(file.absolute())
        _store_as_integers(label_file(side, name))
    for side in target.iterdir():
        (side / "dataset.json").write_text(json.dumps({**about, "numTraining": len(case_names(side))}))


def _store_as_integers(link: Path) -> None:
    """Some sets store a few labels as floats, which not every contender reads."""
    if (label := nibabel.load(link)).get_data_dtype().kind == "f":
        whole = nibabel.Nifti1Image(np.rint(label.get_fdata()).astype(np.int16), label.affine)
        link.unlink()
        nibabel.save(whole, link)


def case_names(folder: Path) -> list[str]:
    return sorted(path.name.removesuffix(ENDING) for path in folder.glob(f"labelsTr/[!.]*{ENDING}"))


def image_files(folder: Path, name: str) -> list[Path]:
    return sorted(folder.glob(f"imagesTr/{name}_[0-9][0-9][0-9][0-9]{ENDING}"))


def label_file(folder: Path, name: str) -> Path:
    return folder / "labelsTr" / f"{name}{ENDING}"


def classes(folder: Path) -> dict[str, int]:
    return {name: value for name, value in json.loads((folder / "dataset.json").read_text())["labels"].items() if value}


def lacks_classes(folder: Path) -> bool:
    """Returns whether some label lacks a class."""
    labels = (np.unique(np.asanyarray(nibabel.load(label_file(folder, name)).dataobj)) for name in case_names(folder))
    return len(set(map(len, labels))) > 1


def score(predictions: Path, unseen: Path) -> dict:
    """Returns the mean Dice over all cases and classes, and each class's. A class that a case lacks is not scored."""
    values, scores = list(classes(unseen).values()), []
    for name in case_names(unseen):
        files = predictions / f"{name}_seg{ENDING}", label_file(unseen, name)
        found, true = (np.asanyarray(nibabel.as_closest_canonical(nibabel.load(one)).dataobj) for one in files)
        claimed, present, shared = (
            np.bincount(labels.ravel().astype(int), minlength=max(values) + 1)[values]
            for labels in (found, true, found[found == true])
        )
        scores.append(np.where(present > 0, 2 * shared / np.maximum(claimed + present, 1), np.nan))
    return {"dice": np.nanmean(scores), "classes": np.nanmean(scores, axis=0).tolist()}
