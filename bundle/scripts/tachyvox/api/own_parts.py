"""Puts a user's own network, loss and transforms into a workflow's config."""

import copy
import inspect
import logging
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from pydoc import locate
from typing import Any

from torch import nn

from tachyvox.data.transforms import parts_of
from tachyvox.errors import UserError
from tachyvox.launching.here import nodes_of
from tachyvox.launching.invocation import Invocation
from tachyvox.launching.restoring import process_restored
from tachyvox.networks import from_python
from tachyvox.networks.build import TARGET
from tachyvox.networks.from_python import NetworkFromPython, loss_from_python, name_of
from tachyvox.plan import Network
from tachyvox.settings import SCORING
from tachyvox.system.logs import log_levels

logger = logging.getLogger(__name__)

PLANNED_ARGUMENTS = ("spatial_dims", "in_channels", "out_channels")


@contextmanager
def training_with(given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the settings with nodes in place of the objects."""
    values = dict(given)
    network = values.pop("network") if callable(values.get("network")) else None
    network = values.pop("network_def") if network is None and callable(values.get("network_def")) else network
    loss = values.pop("loss") if callable(values.get("loss")) else None
    if network is not None and "network_def" in values:
        raise UserError("Both network and network_def name the network; give one.")
    with process_restored():
        nodes = {} if network is None else {"network_def": _network_node(network, values)}
        if loss is not None:
            nodes["loss"] = _object_node(loss() if isinstance(loss, type) else loss)
    handed = list(nodes.values())
    for id in values.keys() & {"train#transforms", "train::transforms"}:
        listed = [values[id]] if callable(values[id]) else values[id]
        if isinstance(listed, list):
            values[id] = [_object_node(one, parts_of(one)) if callable(one) else one for one in listed]
            handed += values[id]
    names = [name for name in from_python.objects if any(name in str(node) for node in handed)]
    with _handed_over(_checked(values).processes, names):
        yield {**values, **nodes}


@contextmanager
def applying_with(network: Any, invocation: Invocation) -> Iterator[None]:
    """Makes `network` stand for the one that the model was trained with, during the block."""
    stand_ins = {} if network is None else _stand_ins(network, invocation)
    earlier = dict(from_python.objects)
    from_python.objects.update(stand_ins)
    try:
        with _handed_over(invocation.processes, stand_ins):
            yield
    finally:
        from_python.objects = earlier


@contextmanager
def trial_nodes(values: Mapping[str, Any]) -> Iterator[Any]:
    """Yields training's nodes in this process, for a run that is never begun."""
    with tempfile.TemporaryDirectory(prefix="tachyvox-") as folder, log_levels({"tachyvox": logging.WARNING}):
        invocation = _checked({**values, "output_dir": Path(folder, "run")})
        first_gpu = {"gpu_ids": list(invocation.settings.gpu_ids[:1])} if invocation.settings.gpu_ids else {}
        with nodes_of("training", {**invocation.arguments, **first_gpu}) as node, ExitStack() as stack:
            stack.callback(node("setup::run").lock.release)
            yield node


def _checked(values: Mapping[str, Any]) -> Invocation:
    return Invocation.of("training", {name: value for name, value in values.items() if name not in SCORING})


def _object_node(given: Any, parts: Sequence[Any] = ()) -> dict[str, Any]:
    return {TARGET: _path(loss_from_python), "name": _kept(name_of(given, parts), given)}


def _network_node(network: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {} if isinstance(network, nn.Module) else _planned_arguments(network, values)
    sample = _built(network, arguments)
    if isinstance(network, type) and network.__module__ != "__main__" and locate(_path(network)) is network:
        return {TARGET: _path(network), **arguments}
    return {TARGET: _path(NetworkFromPython), "name": _kept(name_of(sample), network), **arguments}


def _planned_arguments(maker: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    taken = inspect.signature(maker).parameters.keys() - (maker.keywords if isinstance(maker, partial) else ())
    if taken.isdisjoint(PLANNED_ARGUMENTS):
        return {}
    with trial_nodes(values) as node:
        planned = {"spatial_dims": 2, **node("setup::plan").network.arguments}  # the networks that have none are 2D
    return {name: planned[name] for name in PLANNED_ARGUMENTS if name in taken and name in planned}


def _built(network: Any, arguments: Mapping[str, Any]) -> nn.Module:
    try:
        built = network if isinstance(network, nn.Module) else network(**arguments)
    except TypeError as error:
        raise UserError(
            f"network cannot be built: {error}. The plan gives only {', '.join(PLANNED_ARGUMENTS)}; "
            "give the other arguments with functools.partial, or give an instance."
        ) from error
    if not isinstance(built, nn.Module):
        raise UserError(f"network must be a torch.nn.Module or make one, but it makes a {type(built).__name__}.")
    return built


def _stand_ins(network: Any, invocation: Invocation) -> dict[str, Any]:
    if not callable(network):
        raise UserError(f"network must be a torch.nn.Module or its class, not a {type(network).__name__}.")
    stand_ins = {}
    with nodes_of(invocation.request.workflow, invocation.arguments) as node:
        trained = node("trained")
        for member in trained.members if trained else ():
            planned: Network = member.plan.network
            if planned.name == _path(NetworkFromPython):
                arguments = dict(planned.arguments)
                name = arguments.pop("name")
                stand_ins[name] = network
                if name_of(_built(network, arguments)) != name:
                    logger.warning("network differs in its code or options from the one that %s had.", member.name)
            elif not (isinstance(network, type) and planned.name == _path(network)):
                raise UserError(f"Leave network out: the plan of {member.name} names its own, {planned.name}.")
    return stand_ins


def _kept(name: str, given: Any) -> str:
    """Registers a copy of the object under its name, so that nothing the user does to theirs reaches a run."""
    from_python.objects[name] = copy.deepcopy(given)
    return name


@contextmanager
def _handed_over(processes: int, names: Iterable[str]) -> Iterator[None]:
    """Lets the processes that the block starts find the objects of these names."""
    if processes == 1:
        yield
        return
    with process_restored(), tempfile.TemporaryDirectory(prefix="tachyvox-") as folder:
        from_python.write_handover(Path(folder, "objects"), names)
        os.environ[from_python.HANDOVER_VARIABLE] = str(Path(folder, "objects"))
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # they import what this one can
        yield


def _path(named: Any) -> str:
    return f"{named.__module__}.{named.__qualname__}"
