"""How long `tachyvox --help` takes."""

from collections.abc import Iterator

from peers.bench import Bench
from peers.options import Options
from peers.table import Row, column, spread

PART = "usage"


def measure(bench: Bench, _options: Options, repeat: int) -> None:
    def second_run() -> dict:
        bench.tachyvox("--help")
        return {"seconds": bench.tachyvox("--help").seconds}

    bench.trial(PART, "tachyvox", repeat, second_run)


def rows(bench: Bench, _options: Options) -> Iterator[Row]:
    seconds = spread(column(bench.trials(PART), "seconds"), 2, " s")
    yield Row("`tachyvox --help`", "tachyvox", seconds, target="under 0.5 s")
