"""How well `expected_dice` ranks unseen scans, and which scans each set's model holds back.

PYTHONPATH=benchmarks python -m scans.quality DATA [--folder FOLDER] [--minutes 2] [--seeds 0,1,2] [--only heart]

Each seed leaves out another third of the patients. Each model is trained on one core, and is then given its own
unseen scans, changed copies of the first `--most` of them, and every scan of the other sets. Finished steps are kept.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import fire
import nibabel
import numpy as np
from nibabel.processing import resample_from_to
from scipy.stats import spearmanr

from harness import Call, command, on_each_core, rows, workspace
from scans import sets
from scans.field_of_view import Change, cut, padded
from tachyvox.metrics.overlap import dice

PARTS = 3
WORST_SHARE = 0.2


def noisier(volume: nibabel.Nifti1Image, number: int, is_image: bool) -> nibabel.Nifti1Image:
    voxels = volume.get_fdata(dtype=np.float32)
    noise = np.random.default_rng(number).standard_normal(voxels.shape, np.float32) * voxels.std() / 5
    return nibabel.Nifti1Image(voxels + noise, volume.affine)


def with_header(matrix: np.ndarray) -> Change:
    """Keeps the voxels, and moves them in space as a wrong header does."""
    moved = nibabel.affines.from_matvec(matrix)
    return lambda volume, *_: nibabel.Nifti1Image(np.asanyarray(volume.dataobj), moved @ volume.affine)


RIGHT_KIND = {**{f"cut {axis}": cut(axis) for axis in range(3)}, "padded": padded, "noisier": noisier}
WRONG_HEADER = {
    "left for right": with_header(np.diag([-1, 1, 1])),
    "front for back": with_header(np.diag([1, -1, 1])),
    "LPS for RAS": with_header(np.diag([-1, -1, 1])),
    "upside down": with_header(np.diag([1, 1, -1])),
    "coronal for axial": with_header(np.eye(3)[[0, 2, 1]]),
    "ten times as large": with_header(10 * np.eye(3)),
    "a tenth as large": with_header(np.eye(3) / 10),
}


def write_probes(unseen: Path, others: dict[str, Path], target: Path, most: int) -> None:
    """Makes a folder for each kind of scan. Another set's image is given as each of the model's channels."""
    names = sets.case_names(unseen)
    channels = range(len(sets.image_files(unseen, names[0])))
    links = {f"own/{file.name}": file for name in names for file in sets.image_files(unseen, name)}
    for title, source in others.items():
        for number, file in enumerate(sorted(source.glob(f"imagesTr/[!.]*{sets.ENDING}"))):
            links |= {f"set {title}/scan{number}_{channel:04}{sets.ENDING}": file for channel in channels}
    for link, file in links.items():
        (target / link).parent.mkdir(parents=True, exist_ok=True)
        (target / link).symlink_to(file.absolute())
    for number, name in enumerate(names[:most]):
        first = nibabel.load((files := sets.image_files(unseen, name))[0])
        for file in files:
            image = nibabel.load(file)
            image = image if image.shape == first.shape else resample_from_to(image, first, order=1)
            for title, change in (RIGHT_KIND | WRONG_HEADER).items():
                (target / title).mkdir(exist_ok=True)
                nibabel.save(change(image, number, True), target / title / file.name)


def jobs(work: Path, found: dict[str, Path], title: str, seed: int, most: int, minutes: float) -> Iterator[Callable]:
    """Yields the training of one model, and then its trial."""
    folder = work / f"{title}-{seed}"
    run, unseen = folder / "run", folder / "unseen"

    def train(call: Call) -> None:
        if not unseen.exists():
            sets.split(found[title], folder, PARTS, seed % PARTS)
        if not (run / "report.html").exists():
            settings = {"max_minutes": minutes, "seed": seed, "partial_labels": sets.lacks_classes(found[title])}
            call(*command("train", folder / "train", output_dir=run, **settings))

    def apply(call: Call) -> None:
        if not (folder / "probes").exists():
            write_probes(unseen, {name: found[name] for name in found if name != title}, folder / "probes", most)
        if not (folder / "found" / "quality.csv").exists():
            call(*command("predict", folder / "probes", model=run, output_dir=folder / "found"), check=False)
        if not (folder / "scores" / "metrics.csv").exists():
            call(*command("evaluate", unseen, model=run, output_dir=folder / "scores"))

    yield from (train, apply)


def estimates(folder: Path) -> np.ndarray:
    """Returns the expected and the true Dice of each unseen scan that got a mask."""
    scores = [row for row in rows(folder / "scores" / "metrics.csv") if row["dice"]]
    own = [row for row in rows(folder / "found" / "quality.csv") if row["case"].startswith("own/")]

    def true(name: str) -> float:
        return np.mean([float(row["dice"]) for row in scores if f"own/{row['case']}" == name])

    return np.array([(float(row["expected_dice"]), true(row["case"])) for row in own if row["expected_dice"]])


def dice_of(folder: Path, case: str) -> float:
    """Returns the mean Dice of a probe's mask against its label, voxel by voxel as the files store them."""
    files = folder / "found" / f"{case}_seg{sets.ENDING}", sets.label_file(folder / "unseen", Path(case).name)
    found, true = (np.asanyarray(nibabel.load(file).dataobj) for file in files)
    return np.mean([dice(found == value, true == value) for value in np.unique(true)[1:]])


def verdicts(folder: Path) -> Iterator[tuple[str, bool, float]]:
    """Yields each scan's kind, whether it was held back, and the Dice of a wrong header that went unnoticed."""
    table = rows(folder / "found" / "quality.csv")
    line = np.quantile([place for place, row in enumerate(table) if row["case"].startswith("own/")], WORST_SHARE)
    for place, row in enumerate(table):
        kind, is_held = row["case"].rpartition("/")[0], row["held_back"] == "1"
        is_missed = kind in WRONG_HEADER and not is_held and place > line
        yield kind, is_held, dice_of(folder, row["case"]) if is_missed else np.nan


def report(title: str, folders: list[Path]) -> None:
    each = [estimates(folder) for folder in folders]
    pooled = np.concatenate(each)
    ranks = ", ".join(f"{spearmanr(*pairs.T).statistic:.2f}" for pairs in each)
    errors = ", ".join(f"{np.abs(np.subtract(*pairs.T)).mean():.3f}" for pairs in each)
    print(f"\n{title}: Dice {pooled[:, 1].mean():.3f} (deviation {pooled[:, 1].std():.3f}) on {len(pooled)} scans")
    print(f"  Spearman {ranks}; together {spearmanr(*pooled.T).statistic:.2f}. Mean error {errors}")
    for kind, group in itertools.groupby(sorted(one for folder in folders for one in verdicts(folder)), lambda v: v[0]):
        _, held, scores = zip(*group, strict=True)
        missed = [score for score in scores if np.isfinite(score)]
        more = f"; {len(missed)} not among the worst fifth, with a Dice of {np.mean(missed):.2f}" if missed else ""
        print(f"  {kind}: {sum(held)} of {len(held)} held back{more}")


def main(
    data: str,
    folder: str | None = None,
    minutes: float = 2,
    seeds: int | tuple = (0, 1, 2),
    only: str | tuple = (),
    most: int = 5,
) -> None:
    work, found, seeds = workspace(folder), sets.find(Path(data)), np.atleast_1d(seeds).tolist()
    titles = list(sets.find(Path(data), only))
    stages = zip(*(jobs(work, found, title, seed, most, minutes) for seed in seeds for title in titles), strict=True)
    for stage in stages:
        on_each_core(stage, work)
    for title in titles:
        report(title, [work / f"{title}-{seed}" for seed in seeds])


if __name__ == "__main__":
    fire.Fire(main)
