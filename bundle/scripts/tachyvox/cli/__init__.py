"""The `tachyvox` command. It imports torch and MONAI only once it has work for them, so help and typos are instant."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import fire

from tachyvox import __version__
from tachyvox.cli import commands
from tachyvox.cli.commands import given_values
from tachyvox.errors import BAD_INPUT_STATUS, INTERRUPTED_STATUS, Interrupted, UserError, suggestion
from tachyvox.launching.invocation import Invocation
from tachyvox.system.logs import logging_of_process
from tachyvox.workflows.request import workflow_help

PROCESSES = "\n--processes N starts N processes through torchrun, as --gpu_ids does for several GPUs."


@dataclass(frozen=True)
class Command:
    """One of the commands: its line in the overview, what runs it, and what gives its help."""

    summary: str
    run: Callable[..., None]
    help: Callable[[], str]


def _with_settings(
    workflow: str, usage: str, summary: str, run: Callable[[dict[str, Any]], Any], more: str = ""
) -> Command:
    """Returns a command that takes a workflow's settings. `run` gets them as `Invocation.of` takes them."""
    return Command(
        summary,
        lambda positional, flags: run(given_values(positional, flags)),
        lambda: workflow_help(workflow, f"tachyvox {usage}", more) + PROCESSES,
    )


def _workflow(workflow: str, usage: str, summary: str) -> Command:
    return _with_settings(workflow, usage, summary, lambda given: Invocation.of(workflow, given).run())


def _like_train(usage: str, function: Callable[[dict[str, Any]], None]) -> Command:
    summary, details = commands.documentation(function)
    return _with_settings("training", usage, summary, function, details)


def _tool(function: Callable[..., None]) -> Command:
    summary, details = commands.documentation(function)
    return Command(summary, partial(commands.call, function), lambda: details)


COMMANDS = {
    "check": _like_train("check DATA", commands.check),
    "train": _workflow("training", "train DATA --output_dir RUN", "Train a model, or continue a run."),
    "predict": _workflow("inference", "predict SCANS --model RUN --output_dir OUT", "Apply a model."),
    "evaluate": _workflow(
        "evaluation", "evaluate TEST --model RUN --output_dir SCORES", "Score a model, or another tool's predictions."
    ),
    "crossval": _like_train("crossval DATA --output_dir CV", commands.crossval),
    "compare": _tool(commands.compare),
    "profile": _like_train("profile DATA", commands.profile),
    "pack": _tool(commands.pack),
    "export": _tool(commands.export),
    "import": _tool(commands.import_configuration),
    "cache": _tool(commands.cache),
    "simulate": _tool(commands.simulate),
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command that the arguments name. A refusal or a signal ends in a few lines and an exit status."""
    name, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if name in ("--help", "-h", "help"):
            print(_overview())
        elif name == "--version":
            print(__version__)
        elif name not in COMMANDS:
            raise UserError(f"There is no command '{name}'. {suggestion(name, COMMANDS)}")
        elif {"--help", "-h"} & set(rest):
            print(f"{COMMANDS[name].summary}\n\n{COMMANDS[name].help()}")
        else:
            _run(COMMANDS[name], rest)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(BAD_INPUT_STATUS) from error
    except Interrupted as error:  # between a command's workflows, each of which reports its own
        print("Stopped by a signal. Repeat the command to continue.", file=sys.stderr)
        raise SystemExit(INTERRUPTED_STATUS) from error


def _run(command: Command, arguments: list[str]) -> None:
    @fire.decorators.SetParseFn(str)  # or Fire would read the folder 1e3 as a number, and cut a#b at the #
    def collect(*positional: str, **flags: str) -> None:
        parsed.update(positional=positional, flags=flags)

    names = Counter(word.partition("=")[0].lstrip("-").replace("-", "_") for word in arguments if word.startswith("--"))
    if repeated := [name for name, count in names.items() if count > 1]:
        raise UserError(f"--{repeated[0]} is given twice. Give it once; a list is written A,B.")
    parsed: dict[str, Any] = {}
    fire.Fire(collect, arguments, "tachyvox")
    with logging_of_process(0):
        command.run(parsed["positional"], _with_bare_flags(parsed["flags"], arguments))


def _with_bare_flags(flags: dict[str, str], arguments: list[str]) -> dict[str, Any]:
    """Turns the flags without a value into True. Fire gives the text "True", which would pass for a folder's name."""
    following = dict(zip(arguments, [*arguments[1:], "--"], strict=True))
    bare = {flag for flag, word in following.items() if flag[:1] == "-" and word != "True"}
    names = {flag.lstrip("-").replace("-", "_") for flag in bare}
    return {name: True if text == "True" and name in names else text for name, text in flags.items()}


def _overview() -> str:
    commands = "\n".join(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items())
    return (
        "tachyvox trains, applies and scores medical-imaging models.\n\n"
        f"Usage: tachyvox COMMAND ...\n\n{commands}\n\n`tachyvox COMMAND --help` lists a command's settings."
    )
