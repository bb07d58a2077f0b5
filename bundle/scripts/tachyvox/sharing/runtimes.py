"""Writes a network for another runtime, and loads it there again."""

import io
import zipfile
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from tachyvox.errors import UserError
from tachyvox.tasks.interface import Interface

ONNX_OPSET = 17
OUTPUT = "pred"

Inputs = Mapping[str, Tensor]
Loaded = Callable[[Inputs], Tensor]


class TorchScript:
    name = "TorchScript"

    def check(self, interface: Interface) -> None:
        """Any network may be tried."""

    def write(self, network: nn.Module, example: Inputs, path: Path, description: str, free_sides: int) -> None:
        traced = torch.jit.trace(network, tuple(example.values()), check_trace=False)
        saved = io.BytesIO()  # or the file's name would become part of it
        torch.jit.save(traced, saved, _extra_files={"metadata.json": description})
        with zipfile.ZipFile(saved) as whole, zipfile.ZipFile(path, "w") as archive:
            for member in whole.infolist():
                if not member.filename.endswith(".debug_pkl"):  # which holds the paths of the source files
                    archive.writestr(zipfile.ZipInfo(member.filename), whole.read(member))

    def load(self, path: Path) -> Loaded:
        network = torch.jit.load(path)
        return lambda inputs: network(*inputs.values())


class Onnx:
    name = "ONNX"

    def check(self, interface: Interface) -> None:
        if interface.onnx_obstacle:
            raise UserError(f"This model cannot become ONNX: {interface.onnx_obstacle}. Give NAME.ts, for TorchScript.")
        if missing := [package for package in ("onnx", "onnxruntime") if find_spec(package) is None]:
            raise UserError(f"Exporting to ONNX needs {' and '.join(missing)}: pip install 'tachyvox[onnx]'")

    def write(self, network: nn.Module, example: Inputs, path: Path, description: str, free_sides: int) -> None:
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
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return lambda inputs: torch.from_numpy(
            session.run([OUTPUT], {name: tensor.numpy() for name, tensor in inputs.items()})[0]
        )


RUNTIMES: dict[str, TorchScript | Onnx] = {".onnx": Onnx(), ".ts": TorchScript(), ".pt": TorchScript()}
