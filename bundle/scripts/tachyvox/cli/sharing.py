"""The commands that hand a model to others."""

from pathlib import Path

from tachyvox.records import Location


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
    from tachyvox.sharing.credit import Credit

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
