"""Whole training against the bare step, and mixed precision against fp32, at equal steps on Hippocampus."""

from collections.abc import Iterator
from functools import partial

from harness import history
from peers.bench import Bench
from peers.options import Options
from peers.parts.learning import split_file
from peers.table import Row, column, difference, ratio, spread

PART, MIXED, FULL = "steps", "tachyvox, amp", "tachyvox, fp32"


def measure(bench: Bench, options: Options, repeat: int) -> None:
    for name in (MIXED, FULL):
        bench.trial(PART, name, repeat, partial(_trial, bench, options, name == MIXED, repeat))


def _trial(bench: Bench, options: Options, amp: bool, seed: int) -> dict:
    run, probe = bench.fresh("run"), {"_target_": "BareStep"}
    settings = {"split": split_file(bench), "seed": seed, "amp": amp, "epochs": options.epochs}
    if options.steps_per_epoch:
        settings["steps_per_epoch"] = options.steps_per_epoch
    bare = bench.tachyvox("train", bench.data, output_dir=run, probe=probe, **settings).result
    steps = [0, *history(run, "step")]
    epochs = zip(steps, steps[1:], history(run, "samples_per_second"), strict=False)
    stepping_seconds = sum((end - start) * bare["batch"] / rate for start, end, rate in epochs)
    rates = {"whole": steps[-1] / sum(history(run, "seconds")), "stepping": steps[-1] / stepping_seconds}
    shares = {f"{name}_percent": 100 * rate / bare["bare_steps_per_second"] for name, rate in rates.items()}
    return {**bare, **rates, **shares, "steps": steps[-1], "dice": history(run, "val_dice")[-1]}


def rows(bench: Bench, _options: Options) -> Iterator[Row]:
    mixed, full = bench.trials(PART, MIXED), bench.trials(PART, FULL)
    for kind, words in {"whole": "with validation and checkpoints", "stepping": "between validations"}.items():
        share = spread(column(mixed, f"{kind}_percent"), unit="%")
        yield Row("Training's share of the bare step's rate", f"tachyvox, {words}", share, target="90%")
    name = f"tachyvox, amp ({mixed[0]['precision']})" if mixed else MIXED
    for title, key, digits, compare, target in (
        ("Training steps per second", "whole", 1, ratio, "1.8× where bf16 is native"),
        ("Dice after equal steps", "dice", 4, difference, "within 0.005"),
    ):
        own, plain = column(mixed, key), column(full, key)
        yield Row(title, name, spread(own, digits))
        yield Row(title, FULL, spread(plain, digits), compare(own, plain), target)
