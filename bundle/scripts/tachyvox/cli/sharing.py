"""The commands that hand a model to others."""

from pathlib import Path

from tachyvox.records import Location


def pack(model: Location, *, output: Path) -> None:
    """Write a run as a complete MONAI bundle.

    Usage: tachyvox pack RUN --output NAME.zip
    """
    from tachyvox.sharing import packing

    packing.pack(model, output)


def export(model: Location, *, output: Path) -> None:
    """Write a model's network as TorchScript or ONNX.

    Usage: tachyvox export RUN --output NAME.onnx
    """
    from tachyvox.sharing import exporting

    exporting.export(model, output)
