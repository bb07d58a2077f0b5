"""The commands that are more than one workflow. Each one's docstring is its help; annotations check its arguments."""

import inspect
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from types import GenericAlias
from typing import Any, Literal, get_type_hints

from fire.parser import DefaultParseValue

from tachyvox.errors import UserError, counted, suggestion
from tachyvox.launching.invocation import Invocation, import_quickly, with_args_file
from tachyvox.records import Location, convert_given, field_types
from tachyvox.settings import SCORING, Settings

logger = logging.getLogger(__name__)


def check(given: dict[str, Any]) -> None:
    """Find a dataset's problems, and describe it.

    It takes train's settings. With --output_dir FOLDER it also draws the labels over their images.
    """
    Invocation.rehearsal(given, "check").run()


def profile(given: dict[str, Any]) -> None:
    """Time a few steps, and say what would help.

    It takes train's settings, fills the cache as train would, and writes nothing else.
    """
    with tempfile.TemporaryDirectory(prefix="tachyvox-") as folder:
        Invocation.rehearsal({**given, "output_dir": str(Path(folder, "run"))}, "profile").run()


def crossval(given: dict[str, Any]) -> None:
    """Train every fold, and pool their out-of-fold scores.

    Trains CV/fold_0, CV/fold_1, ... and scores each on its own validation cases. Repeat the command to continue.
    With --fold N it does only that fold, and the last to finish pools the scores. It takes train's settings,
    below, and those of evaluate that shape the scores, such as --group_by and --mirror.
    """
    Invocation.of("training", {name: value for name, value in with_args_file(given).items() if name not in SCORING})
    import_quickly("tachyvox.studies.crossval")  # only now, so that a typo is refused at once
    from tachyvox.studies.crossval import cross_validate

    cross_validate(given)


def compare(*results: Path, output_dir: Path | None = None) -> None:
    """Give the paired differences between results on the same cases.

    Usage: tachyvox compare BASELINE OTHER [OTHER ...] [--output_dir FOLDER]

    Each is the output_dir of evaluate or crossval, or a metrics.csv. Every other is set against the first, on the
    cases that all have, with 95% bootstrap intervals over subjects.

      --output_dir  Also write comparison.csv, and comparison.html with plots, to this folder.
    """
    from tachyvox.studies.compare import PAGE, TABLE, as_text, compare_results, write_comparison

    comparison = compare_results(results)
    logger.info("%s\n", as_text(comparison))
    for note in comparison.notes:
        logger.warning("%s", note)
    if output_dir:
        write_comparison(comparison, output_dir)
        logger.info("The plots are in %s, and every figure in %s beside it.", output_dir / PAGE, TABLE)
    else:
        logger.info("Add --output_dir FOLDER for every figure as CSV, and a page with plots.")


def pack(
    model: tuple[Location, ...],
    *others: Location,
    output: Path,
    licence: str | None = None,
    authors: str | None = None,
    description: str | None = None,
    data_source: str | None = None,
    version: str = "1.0.0",
    trust: bool = False,
) -> None:
    """Write a run as a complete MONAI bundle.

    Usage: tachyvox pack RUN --output NAME.zip [--SETTING VALUE ...]

    RUN may also be a cross-validation's folder, or several runs: the bundle then holds their ensemble.

      --licence      The model's licence: a name such as CC-BY-4.0, or a file with its text.
      --authors      Who made the model.
      --description  What it is for. Default: a sentence from its plan.
      --data_source  What it was trained on.
      --version      The model's version. Default: 1.0.0.
      --trust        Let a plan that is not your own run's name any installed network, whose code then runs.
    """
    from tachyvox.sharing import packing
    from tachyvox.sharing.metadata import Credit

    credit = Credit(authors, description, data_source, licence, version)
    checksum = packing.pack([*model, *others], output, credit, trust)
    print(f"Wrote {output}\nSHA-256: {checksum}")


def export(model: tuple[Location, ...], *, output: Path, checksum: str | None = None, trust: bool = False) -> None:
    """Write a model's network as TorchScript or ONNX.

    Usage: tachyvox export MODEL --output NAME.onnx|NAME.ts|NAME.pt [--SETTING VALUE ...]

    MODEL is whatever predict takes as --model. The file is kept only if it gives the original's output.
    The preprocessing that it expects is printed, and written beside it as JSON.

      --checksum  The SHA-256 that the model's zip must have.
      --trust     Let a shared model's plan name any installed network, whose code then runs.
    """
    from tachyvox.sharing import exporting
    from tachyvox.workflows.trained import open_models

    print(exporting.export(open_models(model, checksum, trust), output))


def documentation(function: Callable[..., None]) -> tuple[str, str]:
    """Returns a command's summary and the rest of its help, from its docstring."""
    summary, _, details = (inspect.getdoc(function) or "").partition("\n\n")
    return summary, details


def call(function: Callable[..., None], positional: Sequence[str], flags: Mapping[str, str]) -> None:
    """Calls a function with a command line's words, each converted to its parameter's type."""
    signature, kinds = inspect.signature(function), get_type_hints(function, include_extras=True)
    forms = {name: parameter.kind for name, parameter in signature.parameters.items()}
    named = [name for name, form in forms.items() if form != Parameter.VAR_POSITIONAL]
    for name in flags.keys() - set(named) if Parameter.VAR_KEYWORD not in forms.values() else ():
        raise UserError(f"There is no setting '{name}'. {suggestion(name, named)}")
    try:
        given = signature.bind(*positional, **flags)
    except TypeError as error:
        raise UserError(f"{str(error).capitalize()}. See --help.") from None
    for name, value in given.arguments.items():
        if forms[name] != Parameter.VAR_KEYWORD:  # a function that takes any setting checks them itself
            kind = kinds[name] if name in named else GenericAlias(tuple, (kinds[name], ...))
            given.arguments[name] = convert_given(value, kind, name)
    function(*given.args, **given.kwargs)


def cache(
    action: Literal["show", "clear"] = "show", dataset_dir: Path | None = None, *, cache_dir: Path | None = None
) -> None:
    """Show or clear the preprocessed data that training has stored.

    Usage: tachyvox cache [show | clear] [DATA] [--cache_dir FOLDER]

    With DATA, only that dataset's entries. Clearing is safe at any time: a run rebuilds what it needs.
    """
    from tachyvox.data.disk_cache import DiskCache, size_of
    from tachyvox.system.machine import default_cache_dir

    disk = DiskCache(cache_dir or default_cache_dir())
    contents = disk.contents()
    if dataset_dir is not None:
        contents = {name: files for name, files in contents.items() if str(dataset_dir) in name.split(", ")}
    heading = "Clearing" if action == "clear" else "The cache in"
    print(f"{heading} {disk.folder}:" if contents else f"Nothing is stored in {disk.folder}.")
    for dataset, files in contents.items():
        entries = sum(path.parents[1].name == "prepared" for path in files)
        print(f"  {sum(map(size_of, files)) / 1e6:10.1f} MB  {entries:6} entries  {dataset}")
        for path in files if action == "clear" else ():
            path.unlink(missing_ok=True)


def import_configuration(config: Path, *, output: Path | None = None) -> None:
    """Turn an ivadomed configuration into a settings file for train.

    Usage: tachyvox import CONFIG.json [--output FILE.yaml]

    Writes CONFIG.yaml in the current directory, unless it exists, and lists each key that has no equal here.
    Relative paths in the configuration count from the current directory, as in ivadomed.
    """
    from tachyvox import ivadomed

    print(ivadomed.import_configuration(config, output or Path.cwd() / f"{config.stem}.yaml"))


def simulate(dataset_dir: Path, *, output_dir: Path, **options: str) -> None:
    """Make k-space files in fastMRI's layout from MR volumes.

    Usage: tachyvox simulate VOLUMES --output_dir FOLDER [--SETTING VALUE ...]

      --coils   Receiver coils; 1 gives single-coil files. Default: 8.
      --size    Pixels along each side of a slice. Default: the volume's own.
      --slices  The most slices to take from a volume. Default: all that are not empty.
      --noise   Each coil's noise, as a share of the brightest tissue. Default: 0.005.
      --seed    Seeds the coils, the phase and the noise. Default: 0.
    """
    from tachyvox import simulate as simulation

    files = simulation.simulate(dataset_dir, output_dir, **options)
    print(f"Wrote {counted(len(files), 'simulated file')} to {output_dir}")


def given_values(positional: Sequence[str], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A setting stays text, as its type decides what it means. A node's value is read as MONAI's command reads it."""
    typed = {*field_types(Settings), "args_file"}
    values = {name: text if name in typed or text is True else DefaultParseValue(text) for name, text in flags.items()}
    if positional and "dataset_dir" in flags:
        raise UserError(f"Both --dataset_dir and {positional[0]} name the data; give one.")
    return {**values, "dataset_dir": list(positional)} if positional else values
