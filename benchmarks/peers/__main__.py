"""PYTHONPATH=benchmarks python -m peers HIPPOCAMPUS --folder FOLDER; options.py has the further options."""

import os
import platform
import re
from dataclasses import replace
from pathlib import Path

import fire

from harness import workspace
from peers.bench import ROOT, Bench
from peers.options import Options
from peers.parts import inference, learning, patches, start, steps, usage
from peers.table import column, markdown

PARTS = {part.PART: part for part in (learning, patches, start, steps, inference, usage)}


def main(
    data: str | None = None,
    folder: str | None = None,
    only: str | tuple[str, ...] = tuple(PARTS),
    contenders: str | tuple[str, ...] = "",
    again: bool = False,
    plot: str | None = None,
    peers_python: str = str(ROOT / ".venv-peers" / "bin" / "python"),
    **changes: object,
) -> None:
    """Adds the trials that the folder lacks, then prints the table and draws the plot. --repeats 0 only reports."""
    options, names = Options(**changes), _several(only)
    options = replace(options, budgets=_several(options.budgets))
    if unknown := set(names) - PARTS.keys():
        raise SystemExit(f"There is no part {', '.join(unknown)}. The parts are {', '.join(PARTS)}.")
    if options.repeats and {learning.PART, steps.PART} & set(names) and not Path(data or "", "imagesTr").is_dir():
        raise SystemExit("learning and steps need the folder of the Decathlon's Hippocampus task, with its imagesTr.")
    hippocampus = Path(data).absolute() if data else None
    bench = Bench(workspace(folder), hippocampus, Path(peers_python).absolute(), _several(contenders), again)
    for repeat in range(options.repeats):  # outermost, so that a benchmark stopped early has some of everything
        for name in names:
            PARTS[name].measure(bench, options, repeat)
    _report(bench, options, Path(plot or bench.work / "dice.png").absolute())
    if bench.failures:
        raise SystemExit("These trials failed; the same command tries them again:\n" + "\n".join(bench.failures))


def _several(value: object) -> tuple:
    """Fire gives a tuple only where each item looks like Python."""
    if isinstance(value, str):
        return tuple(value.split(","))
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _report(bench: Bench, options: Options, plot: Path) -> None:
    versions = ", ".join(map(" ".join, bench.peer("presentation:versions").result.items()))
    machine = f"{_processor()}, {os.cpu_count()} cores; Python {platform.python_version()}, {versions}."
    text = f"{machine}\n\n{markdown(row for part in PARTS.values() for row in part.rows(bench, options))}\n"
    (bench.work / "table.md").write_text(text)
    print(text)
    if bench.trials(learning.PART):
        curves = {name: column(bench.trials(learning.PART, name), "curve") for name in learning.PEERS}
        own = list(learning.own_trials(bench).values())
        bench.peer("presentation:plot", file=plot, own=own, peers=curves, goal=options.goal)
        print(f"The plot is {plot}.")


def _processor() -> str:
    described = Path("/proc/cpuinfo").read_text()
    named = re.search(r"model name\s*: (.*)", described)
    return f"{named[1] if named else platform.machine()}{' with' if 'bf16' in described else ' without'} native bf16"


fire.Fire(main)
