"""One full-size CT, file to file, with the same network, spacing, window and overlap."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import yaml

from peers.bench import Bench
from peers.contenders.rates import EDGE
from peers.options import Options
from peers.table import Row, column, ratio, spread

PART, OWN, STOCK, TUNED = "inference", "tachyvox", "MONAI, stock", "MONAI, tuned"
TARGET, SPACING_MM, OVERLAP = "monai_inference:predict", 1.5, 0.25


def measure(bench: Bench, options: Options, repeat: int) -> None:
    for name in (OWN, STOCK, TUNED):
        bench.trial(PART, name, repeat, partial(_trial, bench, options, name, repeat))


def _prepare(bench: Bench, options: Options, folder: Path) -> None:
    """The model trains on small patches, which soon makes it sure enough for labels to be compared."""
    bench.fresh(folder.name)
    bench.own("inputs:ct", scan=folder / "ct.nii.gz", data=folder / "data", slices=options.slices)
    settings = {"spacing": SPACING_MM, "patch_size": EDGE // 2, "epochs": 1, "steps_per_epoch": options.ct_steps}
    bench.tachyvox("train", folder / "data", output_dir=folder / "run", **settings)
    plan = yaml.safe_load((folder / "run" / "plan.yaml").read_text())
    plan["recipe"].update(patch=[EDGE] * 3, window_voxels=0, air_below_hu=None)  # the same windows for all
    (folder / "run" / "plan.yaml").write_text(yaml.safe_dump(plan))
    bench.own("inputs:hand_over", run=folder / "run", file=folder / "model.pickle")


def _trial(bench: Bench, options: Options, name: str, repeat: int) -> dict:
    folder = bench.work / f"ct-{options.slices}"
    bench.once(folder.name, partial(_prepare, bench, options, folder))
    scan, found = folder / "ct.nii.gz", {}
    output = bench.fresh(f"{folder.name}/{'own' if name == OWN else 'peer'}")
    if name == OWN:
        outcome = bench.tachyvox("predict", scan, model=folder / "run", output_dir=output, overlap=OVERLAP)
    else:
        bench.warm_up(TARGET)
        arguments = {"model": folder / "model.pickle", "output": output, "overlap": OVERLAP, "tuned": name == TUNED}
        outcome = bench.peer(TARGET, scan=scan, **arguments)
        own = folder / "own" / "ct_seg.nii.gz"
        if repeat == 0 and own.exists():
            found = bench.own("scorer:agreement", first=own, second=output / own.name)
    return {"seconds": outcome.seconds, "resident_mb": outcome.resident_mb, **found}


def rows(bench: Bench, options: Options) -> Iterator[Row]:
    titles = {"seconds": f"Inference on a 512×512×{options.slices} CT", "resident_mb": "Its peak resident memory"}
    for (key, title), digits, unit in zip(titles.items(), (1, 0), (" s", " MB"), strict=True):
        own = column(bench.trials(PART, OWN), key)
        yield Row(title, OWN, spread(own, digits, unit))
        for name in (STOCK, TUNED):
            theirs = column(bench.trials(PART, name), key)
            yield Row(title, name, spread(theirs, digits, unit), ratio(theirs, own), "2×" * (name == STOCK))
    for name in (STOCK, TUNED):
        yield Row("Dice of its labels with tachyvox's", name, spread(column(bench.trials(PART, name), "agreement"), 4))
