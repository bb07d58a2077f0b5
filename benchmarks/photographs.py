"""Reading, training on and segmenting 6668×4439 JPEGs, beside MONAI's LoadImage and Resize.

python benchmarks/photographs.py DATA [--folder FOLDER]

DATA has images/ and masks/. Its largest pictures are mirrored out to that size: enlarged, they would decode sooner.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import fire
import numpy as np
import torch
from monai.transforms import LoadImage, NormalizeIntensity, Resize, SaveImage
from PIL import Image

from harness import history, tachyvox, workspace
from tachyvox.case import Case, DatasetInfo, Item, Query
from tachyvox.data.disk_cache import DiskCache, file_signature
from tachyvox.layouts import find_cases
from tachyvox.runs.folder import read_plan
from tachyvox.tasks.base import Preprocess
from tachyvox.tasks.segmentation.task import Segmentation

WIDTH, HEIGHT = 6668, 4439
FEW, MANY = 20, 200


def write_pictures(data: Path, work: Path) -> None:
    """Each copy ends in bytes of its own, after the picture, so that the cache takes it for another."""
    cases = find_cases([data], Query(True, task="segmentation")).cases
    largest = sorted(cases, key=lambda case: case.images[0].path.stat().st_size)[-3:]
    for index, case in enumerate(largest):
        for source, name in ((case.images[0], f"{index}.jpg"), (case.labels[0][0], f"{index}.png")):
            pixels = np.asarray(Image.open(source.path))
            spare = np.maximum(np.subtract((HEIGHT, WIDTH), pixels.shape[:2]), 0)
            margins = [(size // 2, size - size // 2) for size in spare] + [(0, 0)] * (pixels.ndim - 2)
            Image.fromarray(np.pad(pixels, margins, "symmetric")[:HEIGHT, :WIDTH]).save(work / name, quality=92)
    for count in (FEW, MANY):
        for kind, extension in (("images", "jpg"), ("masks", "png")):
            (work / str(count) / kind).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                content = (work / f"{index % len(largest)}.{extension}").read_bytes()
                (work / str(count) / kind / f"{index}.{extension}").write_bytes(content + str(index).encode())


def compare_loading(run: Path, cases: tuple[Case, ...], store: DiskCache) -> None:
    task, load = Segmentation(read_plan(run / "plan.yaml")), LoadImage(ensure_channel_first=True)
    preprocess, size = Preprocess(task, store), task.recipe.patch[::-1]

    def cold_pair(case: Case) -> None:
        stats = replace(task.fingerprint_case(case, DatasetInfo(), store), file_signature=file_signature(case))
        store.save("prepared", case.name, preprocess(Item(case, None, stats)))

    contenders: dict[str, Callable[[Case], object]] = {
        "MONAI, picture": lambda case: Resize(size)(load(case.images[0].path)),
        "cold, picture": lambda case: task.preprocess_input(task.read(replace(case, labels=()), task.long_side)),
        "MONAI, mask": lambda case: Resize(size, mode="nearest")(load(case.labels[0][0].path)),
        "cold, both": cold_pair,
        "warm, both": lambda case: [array.copy() for array in store.load("prepared", case.name).arrays.values()],
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    torch.set_num_threads(1)
    for case in cases:
        for name, contender in contenders.items():
            started = time.perf_counter()
            contender(case)
            seconds[name].append(time.perf_counter() - started)
    ms = {name: 1e3 * statistics.median(each) for name, each in seconds.items()}
    print(*(f"{name}: {value:.4g} ms" for name, value in ms.items()), sep="\n")
    both = ms["MONAI, picture"] + ms["MONAI, mask"]
    print(f"Cold: {ms['MONAI, picture'] / ms['cold, picture']:.1f}×; with the mask {both / ms['cold, both']:.1f}×")
    print(f"Warm: {both / ms['warm, both']:.0f}×")


def stock_inference(run: str, pictures: str, output: str) -> None:
    """The same network, between MONAI's transforms."""
    task = Segmentation(read_plan(Path(run, "plan.yaml")))
    network, size = task.network().eval(), task.recipe.patch[::-1]
    network.load_state_dict(torch.load(Path(run, "models", "model.pt")))
    save = SaveImage(output, "seg", ".png", np.uint8, separate_folder=False, print_log=False)
    for path in sorted(Path(pictures).iterdir()):
        image = LoadImage(ensure_channel_first=True)(path)
        small = NormalizeIntensity(channel_wise=True)(Resize(size)(image))
        with torch.no_grad():
            lesion = network(small[None].transpose(2, 3)).transpose(2, 3)[0].softmax(0)[1:]
        save((Resize(image.shape[1:], mode="bilinear")(lesion) > 0.5).byte() * 255)


def main(data: str, folder: str | None = None) -> None:
    work = workspace(folder)
    write_pictures(Path(data).absolute(), work)
    for count in (FEW, MANY):
        run = work / f"run{count}"
        measured = tachyvox("train", work / str(count), output_dir=run, epochs=1, steps_per_epoch=200, watch=True)
        wait = history(run, "data_wait")[0]
        print(f"{count} pictures: {measured.seconds:.0f} s, peak {measured.private_mb[0]:.0f} MB, data wait {wait:.1%}")
    pictures = work / str(FEW) / "images"
    compare_loading(run, find_cases([pictures.parent], Query(True)).cases[:6], DiskCache(work / "cache"))
    ours = tachyvox("predict", pictures, model=run, output_dir=work / "ours").seconds
    started = time.perf_counter()
    subprocess.run([sys.executable, __file__, "--stock", run, pictures, work / "stock"], check=True)
    stock = time.perf_counter() - started
    print(f"Segmenting {FEW} pictures, whole command: {ours:.1f} s against {stock:.1f} s, {stock / ours:.1f}×")


if __name__ == "__main__":
    stock_inference(*sys.argv[2:]) if sys.argv[1:2] == ["--stock"] else fire.Fire(main)
