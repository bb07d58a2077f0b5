"""Networks and losses that were handed over as Python objects. A plan or a config holds only their names."""

import copy
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from tachyvox.draws import digest
from tachyvox.errors import UserError

HANDOVER_VARIABLE = "TACHYVOX_PYTHON_OBJECTS"  # a file from the process that started this one
LIBRARIES = ("torch", "monai", "tachyvox", "builtins")  # whose code is taken not to change

objects: dict[str, Any] = {}  # by name


class NetworkFromPython(nn.Module):
    """Stands in a plan for such a network; building it gives the network itself."""

    def __new__(cls, name: str, **arguments: Any) -> Any:
        given = _find(name)
        return copy.deepcopy(given) if isinstance(given, nn.Module) else given(**arguments)


def loss_from_python(name: str) -> Any:
    """Returns a copy of the loss, or the transform, that was handed over under this name."""
    return copy.deepcopy(_find(name))


def name_of(given: Any, parts: Sequence[Any] = ()) -> str:
    """Returns a name that changes with the object's layers, options and code, and not with its weights.

    So running a cell again continues its run, and an edited class is never taken for the one that was trained.
    """
    parts = parts or (list(given.modules()) if isinstance(given, nn.Module) else [given])
    title = getattr(given, "__name__", type(given).__name__)
    return f"{title}-{digest([list(_traits(part)) for part in parts])[:12]}"


def write_handover(path: Path, names: Iterable[str]) -> None:
    """Saves these objects for the processes that this one starts, with their code if it is a notebook's."""
    import cloudpickle

    try:
        path.write_bytes(cloudpickle.dumps({name: objects[name] for name in names}))
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(f"The network or loss cannot be sent to other processes: {error}. Use one process.") from error


def _find(name: str) -> Any:
    if name not in objects and HANDOVER_VARIABLE in os.environ:
        objects.update(pickle.loads(Path(os.environ[HANDOVER_VARIABLE]).read_bytes()))
    if name not in objects:
        title = str(name).rpartition("-")[0]
        raise UserError(
            f"The network {title} was handed over in Python, and this process does not have it. In Python, "
            "give it again: tachyvox.load(RUN, network=...), likewise predict and evaluate. To use a run "
            "from the command line or share it, define the class in a module, and train with network=THE_CLASS."
        )
    return objects[name]


def _traits(part: Any) -> Iterator[Any]:
    kind = type(part)
    yield kind.__name__
    if isinstance(part, FunctionType):
        cells = [cell.cell_contents for cell in part.__closure__ or ()]
        yield from (_code(part.__code__), _plain(part.__defaults__), _plain(part.__kwdefaults__), _plain(cells))
    elif isinstance(part, partial):
        yield from (*_traits(part.func), _plain(part.args), _plain(part.keywords))
    own = {name: value for name, value in getattr(part, "__dict__", {}).items() if name[0] != "_"}
    yield _plain({name: value for name, value in own.items() if name != "training"})
    if isinstance(part, nn.Module):
        yield [(name, list(weight.shape)) for name, weight in part.named_parameters(recurse=False)]
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] not in LIBRARIES:
            yield [_code(method.__code__) for method in vars(base).values() if isinstance(method, FunctionType)]


def _code(code: CodeType) -> list[Any]:
    constants = [_code(one) if isinstance(one, CodeType) else _plain(one) for one in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else getattr(value, "__name__", type(value).__name__)
