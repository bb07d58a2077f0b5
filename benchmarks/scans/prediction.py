"""Seconds of prediction for each scan, file to file, beside the least that it could take.

PYTHONPATH=benchmarks taskset -c 0 python -m scans.prediction RUN UNSEEN

The least is to read a scan and write its labels with nibabel, and to pass the prepared scan through the network once.
Prediction is timed as the difference between all scans and one, which leaves out the start of the command.
It is also timed, in turns, with everything left out that serves quality.csv.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from unittest.mock import patch

import fire
import nibabel
import numpy as np
import torch

import tachyvox
from harness import workspace
from scans import sets
from tachyvox.case import Case, Source
from tachyvox.engine.kernels import speed_up_convolutions
from tachyvox.engine.precision import channels_last, to_channels_last
from tachyvox.models.predictor import Predictor, Screened
from tachyvox.quality.verdicts import Quality
from tachyvox.scans.reading import read_scan
from tachyvox.tasks.segmentation.architectures import local_multiples
from tachyvox.tasks.segmentation.findings import Sketch
from tachyvox.workflows.trained import open_models

REPEATS = 3


def seconds(work: Callable[[int], object]) -> float:
    def once(repeat: int) -> float:
        started = time.perf_counter()
        work(repeat)
        return time.perf_counter() - started

    return median(map(once, range(REPEATS)))


@contextmanager
def without_judging() -> Iterator[None]:
    stubs = {"screen": lambda *_: Screened({}, []), "judge": lambda *_: Quality(), "_appearances": []}
    with patch.multiple(Predictor, **stubs), patch.object(Sketch, "taken_from", lambda _, slabs: slabs):
        yield


def main(run: str, unseen: str, folder: str | None = None) -> None:
    work, source = workspace(folder), Path(unseen)
    names, how = sets.case_names(source), {"model": run, "amp": False, "device": "cpu"}
    (work / "one").mkdir()
    for file in sets.image_files(source, names[0]):
        (work / "one" / file.name).symlink_to(file.resolve())

    def once(scans: Path, repeat: int, is_judged: bool) -> float:
        started = time.perf_counter()
        with nullcontext() if is_judged else without_judging():
            tachyvox.predict(scans, output_dir=work / f"{scans.name}{repeat}{is_judged}", **how)
        return time.perf_counter() - started

    once(work / "one", REPEATS, True)  # for the imports
    turns = [
        [once(source / "imagesTr", repeat, judged) - once(work / "one", repeat, judged) for judged in (True, False)]
        for repeat in range(REPEATS)
    ]
    files, passes = _files(source, names[1:], work / "imagesTr0True"), _passes(run, source, names[1:])
    whole, bare, files, passes = np.divide((*np.median(turns, axis=0), files, passes), len(names) - 1)
    print(f"A scan: {whole:.3f} s, which is {whole / bare:.2f} times as long as without judging it.")
    print(f"One pass {passes:.3f} s; reading and writing {files:.3f} s.")


def _files(source: Path, names: list[str], found: Path) -> float:
    images = [file for name in names for file in sets.image_files(source, name)]
    masks = [np.asanyarray(nibabel.load(found / f"{name}_seg{sets.ENDING}").dataobj) for name in names]
    reading = seconds(lambda _: [np.asanyarray(nibabel.load(file).dataobj).shape for file in images])
    copy = found / f"copy{sets.ENDING}"
    return reading + seconds(lambda _: [nibabel.save(nibabel.Nifti1Image(mask, np.eye(4)), copy) for mask in masks])


def _passes(run: str, source: Path, names: list[str]) -> float:
    model = open_models([run])
    network, recipe = to_channels_last(model.load_into(model.task.network()).eval()), model.task.recipe
    speed_up_convolutions(network)
    cases = [Case(name, name, tuple(map(Source, sets.image_files(source, name)))) for name in names]
    shapes = [model.task.preprocess_input(read_scan(case)).arrays["image"].shape[1:] for case in cases]
    multiples = np.array(local_multiples(model.task.plan.network))
    volumes = [
        torch.randn(1, len(recipe.channels), *(-(-shape // multiples) * multiples)) for shape in np.array(shapes)
    ]
    with torch.inference_mode():
        return seconds(lambda _: [network(channels_last(volume)).shape for volume in volumes])


if __name__ == "__main__":
    fire.Fire(main)
