"""Patches per second from large scans, plain and augmented, and the memory that this takes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import yaml

from peers import generated
from peers.bench import Bench, Outcome
from peers.contenders import rates
from peers.options import Options
from peers.table import Row, column, ratio, spread

PART = "patches"
OWN, USUAL, INDEXED = "tachyvox", "PersistentDataset, warm", "PersistentDataset, warm, with indices"
CACHED, NNUNET, TORCHIO = "CacheDataset, tuned", "nnU-Net's loader", "TorchIO's queue"
PEERS = (USUAL, INDEXED, CACHED, NNUNET, TORCHIO)
MEMORY_ONLY_SECONDS = 0.3


def measure(bench: Bench, options: Options, repeat: int) -> None:
    """The smaller dataset is there for its memory alone, so it is run once, briefly."""
    small, large = options.sizes
    for count in (large, small) if repeat == 0 else (large,):
        for name in (OWN, *PEERS):
            if count == large or name != INDEXED:
                bench.trial(PART, _named(name, count), repeat, partial(_trial, bench, options, name, count))


def _named(name: str, count: int) -> str:
    return f"{name}, {count} scans"


def _trial(bench: Bench, options: Options, name: str, count: int) -> dict:
    scans = generated.scans(bench, count, options.shape)
    seconds = options.seconds if count == options.sizes[1] else MEMORY_ONLY_SECONDS
    outcomes = _tachyvox(bench, scans, seconds) if name == OWN else [_peer(bench, options, name, scans, seconds)]
    found = [one for outcome in outcomes for one in outcome.result["rates"]]
    return {"rates": found, "private_mb": max(outcome.private_mb for outcome in outcomes)}


def _peer(bench: Bench, options: Options, name: str, scans: Path, seconds: float) -> Outcome:
    run = partial(bench.peer, scans=scans, seconds=seconds)
    if name in (USUAL, INDEXED):
        cache = bench.work / f"persistent-{'indexed' if name == INDEXED else 'usual'}-{scans.name}"
        return run("monai_loading:persistent", cache=cache, tuned=name == INDEXED)
    if name == NNUNET:
        most = generated.scans(bench, options.sizes[1], options.shape)
        folders = bench.nnunet_folders(f"nnunet-{most.name}")
        bench.once(f"nnunet-{most.name}", lambda: bench.peer("nnunet_setup:prepare_scans", folders, scans=most))
        return run("nnunet_loading:patches", folders)
    return run({CACHED: "monai_loading:cached", TORCHIO: "torchio_queue:patches"}[name])


def _tachyvox(bench: Bench, scans: Path, seconds: float) -> list[Outcome]:
    def run(augmented: bool, **settings: object) -> Outcome:
        probe = {"_target_": "Patches", "seconds": seconds, "augmented": augmented}
        common = {"output_dir": bench.fresh("run"), "cache": "persistent", "batch_size": rates.BATCH}
        return bench.tachyvox("train", scans, probe=probe, **common, **settings)

    plain = partial(run, False, augmentation=0, **generated.LIKE_WORK)
    bench.once(f"warm-{scans.name}", plain)
    first = plain()
    plan, edited = yaml.safe_load((bench.work / "run" / "plan.yaml").read_text()), bench.work / "augmented.yaml"
    plan["recipe"]["augmentation"].update(
        {f"{kind}_probability": 1.0 for kind in ("rotation", "scale", "noise", "brightness", "gamma")},
        rotation_degrees=[rates.DEGREES] * 3,
        scale_range=list(rates.SCALES),
        noise_range=[0, rates.NOISE],
        brightness_range=list(rates.BRIGHTNESS),
        gamma_range=list(rates.GAMMA),
    )
    edited.write_text(yaml.safe_dump(plan))
    return [first, run(True, plan=edited, fold="all")]


def rows(bench: Bench, options: Options) -> Iterator[Row]:
    small, large = options.sizes
    trials = {name: bench.trials(PART, _named(name, large)) for name in (OWN, *PEERS)}
    for augmented in (False, True):
        title = f"{rates.EDGE}³ patches per second{', augmented' if augmented else ''}"
        own = _best(trials[OWN], augmented, 1)
        yield Row(title, OWN, spread(own))
        for name in PEERS[2:] if augmented else PEERS:
            target = "3×" if augmented else {USUAL: "100×", INDEXED: ""}.get(name, "above")
            counts = {one["per_scan"] for trial in trials[name] for one in trial["rates"]}
            for per_scan in sorted(counts or {1}):
                theirs = _best(trials[name], augmented, per_scan)
                yield Row(title, f"{name}, {per_scan} a scan", spread(theirs), ratio(own, theirs), target)
    for name in (OWN, USUAL, *PEERS[2:]):
        memory = (column(bench.trials(PART, _named(name, count)), "private_mb") for count in options.sizes)
        figure = "; ".join(spread(values, 0, " MB") for values in memory)
        yield Row(f"Peak private memory, {small} and {large} scans", name, figure, target="flat" * (name == OWN))


def _best(trials: list[dict], augmented: bool, per_scan: int) -> list[float]:
    """Each trial's rate with the number of workers that suited it best."""
    return [
        max(one["rate"] for one in trial["rates"] if (one["augmented"], one["per_scan"]) == (augmented, per_scan))
        for trial in trials
    ]
