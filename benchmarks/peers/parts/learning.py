"""Dice against time on Hippocampus, with one split and one scorer."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import pairwise, zip_longest
from pathlib import Path
from statistics import median

import yaml

from harness import history
from peers.bench import Bench
from peers.options import Options
from peers.table import MISSING, Row, column, difference, ratio, spread

PART = "learning"
REFERENCE, ZOO, NNUNET = "Reference recipe", "MONAI, zoo recipe", "nnU-Net"
PEERS = {
    REFERENCE: "reference:learn",
    "MONAI, tuned": "monai_learning:tuned",
    "TorchIO, reference network": "torchio_queue:learn",
    ZOO: "monai_learning:zoo",
    NNUNET: "nnunet_learning:learn",
}
VALIDATION_OVERLAP = 0.25


def measure(bench: Bench, options: Options, repeat: int) -> None:
    short, long = options.marks
    budgets = [*options.budgets, short, *([long] if repeat < options.long_repeats else [])]
    peers = [name for name in PEERS if repeat < options.long_repeats or name not in (ZOO, NNUNET)]
    for budget, peer in zip_longest(budgets, peers):
        if budget:
            check = repeat == 0 and budget == short
            bench.trial(PART, own_name(budget), repeat, partial(_tachyvox, bench, budget, repeat, check))
        if peer:
            bench.trial(PART, peer, repeat, partial(_peer, bench, options, peer, repeat))


def own_name(budget: float) -> str:
    return f"tachyvox, {budget:g} s"


def split_file(bench: Bench) -> Path:
    """tachyvox's default split."""

    def make() -> None:
        bench.tachyvox("train", bench.data, output_dir=bench.fresh("split"), epochs=1, steps_per_epoch=1, cache="none")

    bench.once("split", make)
    return bench.work / "split" / "split.json"


def _tachyvox(bench: Bench, budget: float, seed: int, check: bool) -> dict:
    """The last epoch's score, so that the unseen cases choose nothing. `check` compares the best with the scorer's."""
    split, run = split_file(bench), bench.fresh("run")
    settings = {"output_dir": run, "cache_dir": bench.fresh("cold"), "split": split, "seed": seed}
    seconds = bench.tachyvox("train", bench.data, max_minutes=budget / 60, **settings).seconds
    found = {"budget": budget, "seconds": seconds, "steps": history(run, "step")[-1]}
    if yaml.safe_load((run / "plan.yaml").read_text())["training"].get("validation_cases"):  # it saw only some
        return {**found, "dice": _predicted_dice(bench, run, split)}
    scores = history(run, "val_dice")
    if check:
        found["scorer_gap"] = abs(_predicted_dice(bench, run, split) - max(scores))
    return {**found, "dice": scores[-1]}


def _predicted_dice(bench: Bench, run: Path, split: Path) -> float:
    unseen, predictions = bench.fresh("unseen"), bench.fresh("predictions")
    unseen.mkdir()
    for name in json.loads(split.read_text())["validation"]:
        (unseen / f"{name}.nii.gz").symlink_to(bench.data / "imagesTr" / f"{name}.nii.gz")
    bench.tachyvox("predict", unseen, model=run, output_dir=predictions, overlap=VALIDATION_OVERLAP)
    return bench.own("scorer:score_folder", folder=predictions, data=bench.data, split=split)["dice"]


def _peer(bench: Bench, options: Options, name: str, seed: int) -> dict:
    marks = {REFERENCE: options.marks[:1], ZOO: options.marks}.get(name, ())
    limit = marks[0] if name == REFERENCE else options.limit
    rules = {"data": bench.data, "split": split_file(bench), "seed": seed, "goal": options.goal, "marks": marks}
    bench.warm_up(PEERS[name])
    folders = bench.nnunet_folders(bench.fresh("nnunet").name)
    return bench.peer(PEERS[name], folders, 2 * max([limit, *marks]), limit=limit, **rules).result


def own_trials(bench: Bench) -> dict[float, list[dict]]:
    budgets = sorted(set(column(bench.trials(PART), "budget")))
    return {budget: bench.trials(PART, own_name(budget)) for budget in budgets}


def rows(bench: Bench, options: Options) -> Iterator[Row]:
    short, long = options.marks
    own = {mark: bench.trials(PART, own_name(mark)) for mark in options.marks}
    dice, title = column(own[short], "dice"), f"Dice after {short:g} s of training"
    yield Row(title, "tachyvox", spread(dice, 4), target="moonshot 0.889")
    for name, mark, target in ((REFERENCE, short, "above"), (ZOO, short, ""), (ZOO, long, "above")):
        theirs = [_dice_at(trial["curve"], mark) for trial in bench.trials(PART, name) if mark in trial["marks"]]
        yield Row(title, f"{name}, {mark:g} s", spread(theirs, 4), difference(dice, theirs), target)
    seconds = spread(column(own[short], "seconds"), unit=" s")
    yield Row("That whole command, from a cold cache", "tachyvox", seconds, target="under 90 s")
    dice = spread(column(own[long], "dice"), 4)
    yield Row(f"Dice after {long:g} s of training", "tachyvox", dice, target="0.89; moonshot 0.895")
    yield from _goal_rows(bench, options.goal)
    gaps = spread(column(bench.trials(PART), "scorer_gap"), 5)
    yield Row("Validation Dice against the scorer on predicted files", "tachyvox", gaps, target="0")


def _goal_rows(bench: Bench, goal: float) -> Iterator[Row]:
    title, tried = f"Time to Dice {goal:g}, whole command", own_trials(bench)
    enough = next((trials for trials in tried.values() if median(column(trials, "dice")) >= goal), [])
    own = column(enough, "seconds")
    figure = "not reached" if tried and not own else spread(own, unit=" s")
    yield Row(title, enough[0]["contender"] if enough else "tachyvox", figure)
    for name in PEERS:
        curves, target = column(bench.trials(PART, name), "curve"), "" if name == REFERENCE else "4×"
        times = [_seconds_to(curve, goal) for curve in curves]
        least = [time or curve[-1]["seconds"] for time, curve in zip(times, curves, strict=True)]
        figure, comparison = spread(least, unit=" s") if curves else MISSING, ratio(least, own)
        if None in times:
            best = max(point["dice"] for curve, time in zip(curves, times, strict=True) if not time for point in curve)
            figure = f"over {figure}: {times.count(None)} stopped, at Dice {best:.3f} or less"
            comparison = comparison and f"over {comparison}"
        yield Row(title, name, figure, comparison, target)


def _dice_at(curve: list[dict], mark: float) -> float:
    return next(point["dice"] for point in curve if point["trained"] >= mark)


def _seconds_to(curve: list[dict], goal: float) -> float | None:
    """Interpolated, so that a peer is not charged for the gaps between its scores."""
    start = {"seconds": curve[0]["seconds"] - curve[0]["trained"], "dice": 0}
    for before, after in pairwise([start, *curve]):
        if after["dice"] >= goal:
            share = (goal - before["dice"]) / (after["dice"] - before["dice"])
            return before["seconds"] + share * (after["seconds"] - before["seconds"])
    return None
