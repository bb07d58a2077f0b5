"""From the start of the process to the end of the first step, on many large scans."""

from collections.abc import Iterator
from functools import partial

from peers import generated
from peers.bench import Bench
from peers.options import Options
from peers.table import Row, column, ratio, spread

PART, OWN, PEER, TARGET = "start", "tachyvox", "CacheDataset", "monai_loading:first_step"


def measure(bench: Bench, options: Options, repeat: int) -> None:
    for name, run in {OWN: _tachyvox, PEER: _cache_dataset}.items():
        bench.trial(PART, _named(name, options), repeat, partial(run, bench, options))


def _named(name: str, options: Options) -> str:
    return f"{name}, {options.start_scans} scans"


def _tachyvox(bench: Bench, options: Options) -> dict:
    scans, found = generated.scans(bench, options.start_scans, options.shape), {}
    settings = {"probe": {"_target_": "FirstStep"}, "cache_dir": bench.fresh("cold"), **generated.LIKE_WORK}
    for state in ("cold", "warm"):
        found[state] = bench.tachyvox("train", scans, output_dir=bench.fresh("run"), **settings).result["seconds"]
    bench.fresh("cold")  # gigabytes, which would be written to the disk during the next trial
    return found


def _cache_dataset(bench: Bench, options: Options) -> dict:
    """It keeps nothing between runs, so one serves for cold and warm."""
    bench.warm_up(TARGET)
    return bench.peer(TARGET, scans=generated.scans(bench, options.start_scans, options.shape)).result


def rows(bench: Bench, options: Options) -> Iterator[Row]:
    title = f"Start to first step on {options.start_scans} scans"
    theirs = column(bench.trials(PART, _named(PEER, options)), "seconds")
    yield Row(title, PEER, spread(theirs, unit=" s"))
    for state, target in {"cold": "3×", "warm": "10×"}.items():
        own = column(bench.trials(PART, _named(OWN, options)), state)
        yield Row(title, f"{OWN}, {state}", spread(own, unit=" s"), ratio(theirs, own), target)
