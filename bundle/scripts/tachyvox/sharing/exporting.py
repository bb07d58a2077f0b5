"""Writes a model's network as TorchScript or ONNX, if that gives what the original gives."""

import io
import json
import math
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tachyvox import __version__
from tachyvox.errors import UserError, listing
from tachyvox.models.trained_model import TrainedModel, take_one_input
from tachyvox.outputs import Outputs
from tachyvox.sharing.metadata import usage
from tachyvox.system.atomic import write_json
from tachyvox.tasks.interface import Interface, times

ONNX_OPSET = 17
OUTPUT = "pred"

Inputs = Mapping[str, Tensor]
Loaded = Callable[[Inputs], Tensor]

FORMAT_VERSION = 1
TOLERANCE = 1e-3  # of the output's largest value; rounding stays far below it


class TorchScript:
    """Exports a network by tracing it."""

    name = "TorchScript"

    def check(self, interface: Interface) -> None:
        """Refuses nothing: any network may be tried."""

    def write(self, network: nn.Module, example: Inputs, path: Path, description: str, free_sides: int) -> None:
        """Traces the network on the example, and saves it with its description."""
        traced = torch.jit.trace(network, tuple(example.values()), check_trace=False)
        saved = io.BytesIO()  # or the file's name would become part of it
        torch.jit.save(traced, saved, _extra_files={"metadata.json": description})
        with zipfile.ZipFile(saved) as whole, zipfile.ZipFile(path, "w") as archive:
            for member in whole.infolist():
                if not member.filename.endswith(".debug_pkl"):  # which holds the paths of the source files
                    archive.writestr(zipfile.ZipInfo(member.filename), whole.read(member))

    def load(self, path: Path) -> Loaded:
        """Returns a function that runs the saved network."""
        network = torch.jit.load(path)
        return lambda inputs: network(*inputs.values())


class Onnx:
    """Exports a network as ONNX, and tries it with onnxruntime."""

    name = "ONNX"

    def check(self, interface: Interface) -> None:
        """Refuses a network that ONNX cannot hold, or a missing package."""
        if interface.onnx_obstacle:
            raise UserError(f"This model cannot become ONNX: {interface.onnx_obstacle}. Give NAME.ts, for TorchScript.")
        if missing := [package for package in ("onnx", "onnxruntime") if find_spec(package) is None]:
            raise UserError(f"Exporting to ONNX needs {' and '.join(missing)}: pip install 'tachyvox[onnx]'")

    def write(self, network: nn.Module, example: Inputs, path: Path, description: str, free_sides: int) -> None:
        """Saves the network with its description. The batch, and so many sides, may have any size."""
        import onnx

        free = {0: "batch", **dict(enumerate("xyz"[:free_sides], 2))}
        torch.onnx.export(
            nn.Sequential(network).eval(),  # or the exporter would pass the defaults of further arguments too
            tuple(example.values()),
            path,
            input_names=list(example),
            output_names=[OUTPUT],
            dynamic_axes=dict.fromkeys((*example, OUTPUT), free),
            opset_version=ONNX_OPSET,
            dynamo=False,  # tracing takes a fraction of the time, and the comparison shows where it went wrong
        )
        model = onnx.load(path)
        onnx.helper.set_model_props(model, {"metadata.json": description})
        onnx.save(model, path)

    def load(self, path: Path) -> Loaded:
        """Returns a function that runs the saved network."""
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return lambda inputs: torch.from_numpy(session.run([OUTPUT], {key: inputs[key].numpy() for key in inputs})[0])


RUNTIMES: dict[str, TorchScript | Onnx] = {".onnx": Onnx(), ".ts": TorchScript(), ".pt": TorchScript()}


def export(model: TrainedModel, output: Path) -> str:
    """Writes the network, and NAME.EXT.json, which says how to use it. Returns the same in words."""
    runtime, beside = RUNTIMES.get(output.suffix), output.with_name(f"{output.name}.json")
    if runtime is None:
        raise UserError(f"output must end in one of {', '.join(RUNTIMES)}, which {output.name} does not.")
    outputs = Outputs(output.parent, "export")
    outputs.require_free([output.name, beside.name])
    if not take_one_input(model.interfaces):
        raise UserError("This ensemble's members each need another preprocessing. Export them one by one.")
    interface = model.interface()
    runtime.check(interface)
    network, trials = model.load_into(model.network()).eval().requires_grad_(False), interface.trials()
    description = _description(model, interface)
    with outputs.writing() as stage:
        partial = stage / output.name
        with _explaining(runtime.name):
            expected = [network(*inputs.values()) for inputs in trials]
            runtime.write(network, trials[0], partial, json.dumps(description), len(interface.multiples))
            differences = list(map(_difference, map(runtime.load(partial), trials), expected))
        if (worst := max(differences)) > TOLERANCE:
            raise UserError(
                f"Nothing was written: as {runtime.name}, the network's output differs from the original's by "
                f"{worst:.2g} of its largest value. Does the network branch on its input, or have bad weights?"
            )
        write_json(stage / beside.name, {**description, "largest_relative_difference": worst})
    batches = ", ".join(str(len(one)) for one in expected)
    lines = [
        f"Wrote {output} ({runtime.name}), and {beside.name} with what follows.",
        f"On batches of {batches} it differs from the original by at most {worst:.1e} of the largest output.",
        description["call"],
        listing("Before the network:", description["preprocessing"]),
        listing("After it:", description["postprocessing"]),
    ]
    return "\n".join(lines)


def _description(model: TrainedModel, interface: Interface) -> dict[str, Any]:
    given, taken = interface.output, interface.input
    others = f"or any sides that are multiples of {times(interface.multiples)}" if interface.multiples else ""
    call = interface.exported_call or (
        f"network(image) takes {taken.dtype} {_shape(len(taken.channels), taken.spatial_shape)}, "
        f"{others or 'and no other size'}. "
        f"It gives {_shape(len(given.channels), given.spatial_shape)}, with the channels {', '.join(given.channels)}."
    )
    facts = usage(interface)
    if interface.exported_call:
        del facts["network_data_format"]  # which describes the call with one tensor
    origin = {"format_version": FORMAT_VERSION, "tachyvox_version": __version__, "task": model.plan.task}
    return {**origin, "call": call, **facts}


def _shape(channels: int, sizes: Sequence[int | str]) -> str:
    return f"({', '.join(map(str, ('batch', channels, *sizes)))})"


def _difference(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape or not (found.isfinite().all() and expected.isfinite().all()):
        return math.inf
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-30))


@contextmanager
def _explaining(runtime: str) -> Iterator[None]:
    """Turns an exporter's error into a refusal, and mutes the tracer's warnings: the comparison shows real faults."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        try:
            yield
        except (OSError, UserError):
            raise
        except Exception as error:  # the exporters and runtimes share no class of error
            cause = " ".join(str(error).split())[:300]
            raise UserError(f"The network cannot be exported as {runtime}: {type(error).__name__}: {cause}") from error
