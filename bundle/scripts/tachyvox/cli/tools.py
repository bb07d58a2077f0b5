"""The commands that are no workflows. A docstring is the command's help, and annotations check its arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from types import GenericAlias
from typing import Literal, get_type_hints

from tachyvox.errors import UserError, suggestion
from tachyvox.records import convert_given


def documentation(function: Callable[..., None]) -> str:
    return inspect.getdoc(function) or ""


def call(function: Callable[..., None], positional: Sequence[str], flags: Mapping[str, str]) -> None:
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
    """Show or clear the prepared data that training has stored.

    Usage: tachyvox cache [show | clear] [DATA] [--cache_dir FOLDER]

    With DATA, only that dataset's entries. Clearing is safe at any time: a run rebuilds what it needs.
    """
    from tachyvox.data.store import Store, size_of
    from tachyvox.machine import default_cache_dir

    store = Store(cache_dir or default_cache_dir())
    contents = {
        name: files
        for name, files in store.contents().items()
        if dataset_dir is None or str(dataset_dir) in name.split(", ")
    }
    print(
        f"{'Clearing' if action == 'clear' else 'The cache in'} {store.folder}:"
        if contents
        else f"Nothing is stored in {store.folder}."
    )
    for dataset, files in contents.items():
        prepared = sum(path.parents[1].name == "prepared" for path in files)
        print(f"  {sum(map(size_of, files)) / 1e6:10.1f} MB  {prepared:6} entries  {dataset}")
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
    print(f"Wrote {len(files)} simulated file(s) to {output_dir}")
