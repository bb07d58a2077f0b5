"""A run's folder: its files and their formats, and how far the run has come."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from tachyvox.data.datasets import CacheChoice
from tachyvox.errors import UserError
from tachyvox.formats.documents import read_json, read_yaml, write_yaml
from tachyvox.plan import Plan, require_format
from tachyvox.quality.calibration import CALIBRATION_NAME
from tachyvox.records import convert, to_plain
from tachyvox.runs.overrides import from_version_1
from tachyvox.system.atomic import PARTIAL_PREFIX, atomic_path, write_json

CROSSVAL_RECORD = "crossval.json"  # marks a folder whose runs are the folds of one cross-validation
RUN_FORMAT_VERSION = 2  # version 1 lacks left_out and signature, and has overrides as whole nodes
CHECKPOINT_FORMAT_VERSION = 1
Record = TypeVar("Record")


@dataclass
class OpenEpoch:
    """The running totals of the epoch that is under way."""

    steps: int = 0
    loss_sum: float = 0.0
    training_seconds: float = 0.0
    waiting_seconds: float = 0.0


@dataclass
class Progress:
    """How far a run has come, and its best epoch so far."""

    steps: int = 0
    seconds: float = 0.0  # in training and validation, over all sessions
    open_epoch: OpenEpoch = field(default_factory=OpenEpoch)
    history: list[dict[str, Any]] = field(default_factory=list)  # a row for each closed epoch
    best_epoch: int | None = None  # whose weights are in model.pt
    best_score: float | None = None

    @property
    def epochs(self) -> int:
        return len(self.history)


@dataclass(frozen=True)
class Limits:
    """What ends a run: whichever comes first."""

    steps_per_epoch: int
    key_metric: str
    epochs: int | None = None
    max_minutes: float | None = None
    patience: int | None = None
    min_improvement: float = 0.0
    direction: int = 1  # -1 where a lower key metric is better

    def to_plain(self) -> dict[str, Any]:
        """Returns the limits under the keys that run.json has for them."""
        stored = {name: value for name, value in vars(self).items() if name != "direction"}
        return {"key_score" if name == "key_metric" else name: value for name, value in stored.items()}

    @property
    def ignores_the_clock(self) -> bool:
        return self.max_minutes is None

    def is_better(self, score: float, best: float, margin: float = 0.0) -> bool:
        """Returns whether a validation score beats the best so far by more than the margin."""
        return self.direction * score > self.direction * best + margin

    def share_done(self, progress: Progress, steps_ahead: float = 0) -> float:
        """Returns how much of the run is done, from 0 to 1: by its steps or by the clock, whichever is further."""
        epochs = progress.epochs + (progress.open_epoch.steps + steps_ahead) / self.steps_per_epoch
        by_steps = epochs / self.epochs if self.epochs else 0.0
        by_clock = progress.seconds / 60 / self.max_minutes if self.max_minutes else 0.0
        return min(1.0, max(by_steps, by_clock))

    def reached(self, progress: Progress) -> bool:
        """Returns whether the run should end now, which it does only between epochs."""
        return progress.open_epoch.steps == 0 and (self.share_done(progress) >= 1 or self.out_of_patience(progress))

    def out_of_patience(self, progress: Progress) -> bool:
        """Returns whether `patience` validations in a row have brought no improvement."""
        record, stale = None, 0
        for row in progress.history:
            score = row.get(f"val_{self.key_metric}")
            if score is not None:
                improved = record is None or self.is_better(score, record, self.min_improvement)
                record, stale = (score, 0) if improved else (record, stale + 1)
        return self.patience is not None and stale >= self.patience


@dataclass(frozen=True)
class TrainingImage:
    """By which an evaluation knows a case that was trained on."""

    fingerprint: str  # without the labels
    hints: tuple[str, ...]  # digests of its traits, of which a copy shares at least one
    subject: str  # if the dataset gives one


@dataclass(frozen=True)
class RunRecord:
    """run.json: what made a run, which a command that continues it must agree with. The fields are its keys."""

    settings: dict[str, Any]
    overrides: dict[str, Any]
    plan: str  # a digest
    cases: dict[str, str]  # name -> hash of the content
    cache: CacheChoice
    fine_tuned_from: str | None  # a digest of the weights
    result: dict[str, Any]  # once it has finished
    data_fingerprint: str  # a hash of all the cases, whatever their names
    sittings: list[dict[str, Any]]  # the command, versions and hardware of each session
    images: dict[str, TrainingImage]  # of the cases that were trained on
    inherited: dict[str, TrainingImage]  # likewise, by the run it was fine-tuned from
    left_out: dict[str, str] = field(default_factory=dict)  # why each of these files or cases was not used
    signature: str = ""  # shows that this user chose the network, if it is one that needs trust


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to continue exactly."""

    progress: Progress
    network: dict[str, torch.Tensor]
    optimizer: dict[int, dict[str, Any]]
    loss_scaler: dict[str, Any]
    best_network: dict[str, torch.Tensor]  # of an earlier epoch that was not saved; else empty


class RunFolder:
    """The paths of a run's files, and how they are read and written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.weights = path / "models" / "model.pt"
        self.last_weights = path / "models" / "last.pt"  # of a cross-validation's fold
        self.calibration = path / "models" / CALIBRATION_NAME
        self.plan = path / "plan.yaml"
        self.split = path / "split.json"
        self.history = path / "history.csv"
        self.log = path / "train.log"
        self.report = path / "report.html"
        self.record = path / "run.json"
        self.checkpoint = path / "checkpoint.pt"

    @property
    def is_fold(self) -> bool:
        """Whether this run is one of a cross-validation's."""
        return self.path.name.startswith("fold_") and (self.path.parent / CROSSVAL_RECORD).exists()

    def read_record(self) -> RunRecord:
        """Reads run.json, of this format version or an earlier one."""
        record, version = read_versioned(self.record, RunRecord, RUN_FORMAT_VERSION, "run")
        return replace(record, overrides=from_version_1(record.overrides)) if version == 1 else record

    def write_record(self, record: RunRecord) -> None:
        """Writes run.json."""
        write_json(self.record, {"format_version": RUN_FORMAT_VERSION, **to_plain(record)})

    def write_plan(self, plan: Plan) -> None:
        """Writes plan.yaml."""
        write_yaml(self.plan, plan.to_plain())

    def read_checkpoint(self) -> Checkpoint:
        """Reads checkpoint.pt, with its tensors on the host."""
        content = load_tensors(self.checkpoint)
        require_format(content, CHECKPOINT_FORMAT_VERSION, str(self.checkpoint))
        progress = convert(content["progress"], Progress, f"{self.checkpoint}: progress")
        states = content["network"], content["optimizer"], content["loss_scaler"], content.get("best_network", {})
        return Checkpoint(progress, *states)

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Writes checkpoint.pt."""
        content = {**vars(checkpoint), "progress": to_plain(checkpoint.progress)}
        save_tensors(self.checkpoint, {"format_version": CHECKPOINT_FORMAT_VERSION, **content})

    def remove_partial_files(self) -> None:
        """Deletes what a killed run was in the middle of writing."""
        for folder in (self.path, self.weights.parent):
            for path in folder.glob(f"{PARTIAL_PREFIX}*"):
                path.unlink()


def read_versioned(path: Path, kind: type[Record], newest: int, name: str) -> tuple[Record, int]:
    """Returns the record in a JSON file, and its format version. Refuses a version after `newest`."""
    content = read_json(path)
    require_format(content, newest, str(path))
    version = content.pop("format_version")
    return convert(content, kind, f"{path}: {name}"), version


def read_plan(path: Path) -> Plan:
    """Reads and checks a plan file."""
    return Plan.from_plain(read_yaml(path), str(path))


def save_tensors(path: Path, content: Mapping[str, Any]) -> None:
    """Saves tensors atomically, and waits until they are on the disk."""
    # Through a Python file, so that a full disk is an OSError and the bytes do not depend on the temporary name.
    with atomic_path(path, durable=True) as partial, partial.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch fails again while closing its archive, which hides the cause
            raise error.__context__ or error from None


def load_tensors(path: Path) -> Any:
    """Loads tensors onto the host without running any code. Refuses a file that is damaged or holds more."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds more than tensors, or is damaged. Loading it could run code.") from error
    except (OSError, RuntimeError, EOFError, IndexError, KeyError, ValueError) as error:
        raise UserError(f"Cannot read {path}: it is missing, truncated or damaged ({str(error)[:80]}).") from error
