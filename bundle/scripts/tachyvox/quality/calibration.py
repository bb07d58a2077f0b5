"""What a run learns of its own scans once it has trained, and the file that holds it. It names no case."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tachyvox.draws import digest
from tachyvox.formats.documents import read_json
from tachyvox.plan import require_format
from tachyvox.quality.appearance import Appearance
from tachyvox.quality.header import Scale
from tachyvox.records import convert, to_plain
from tachyvox.system.atomic import write_text

FORMAT_VERSION = 1
CALIBRATION_NAME = "calibration.json"  # beside the weights


@dataclass(frozen=True)
class Calibration:
    """The statistics by which a model knows a scan of the wrong kind, and judges its own predictions."""

    weights: str  # the digest of those that it holds for
    are_ct: tuple[bool | None, ...] = ()  # for each channel; None where the training scans differ
    appearance: Appearance | None = None
    axis_codes: str = ""  # if the training scans were all stored alike
    own: dict[str, Any] = field(default_factory=dict)  # the task's own part, which the task checks


@dataclass(frozen=True)
class Signs:
    """What is known of a scan apart from its prediction."""

    scale: Scale = field(default_factory=Scale)
    novelty: float | None = None  # as in `Appearance`; an ensemble's mean
    farthest: float = 0.0  # likewise
    is_stored_mirrored: bool = False  # its file differs from all the training scans' in left and right alone
    is_refused: bool = False  # by its header or intensities


def weights_digest(weights: Mapping[str, torch.Tensor]) -> str:
    """Returns a hash of the weights' values, however they lie in memory."""
    return digest(*(weights[name].detach().reshape(-1).view(torch.uint8).numpy() for name in sorted(weights)))


def write_calibrations(path: Path, members: Sequence[Calibration]) -> None:
    """Writes the calibration of one model, or those of an ensemble's members."""
    content = {"format_version": FORMAT_VERSION, "members": to_plain(list(members))}
    write_text(path, json.dumps(content, separators=(",", ":"), allow_nan=False) + "\n")


def read_calibrations(path: Path) -> dict[str, Calibration]:
    """Returns the calibrations in a file, by the digest of their weights."""
    require_format(content := read_json(path), FORMAT_VERSION, str(path))
    return {one.weights: one for one in convert(content.get("members"), tuple[Calibration, ...], f"{path}: members")}
