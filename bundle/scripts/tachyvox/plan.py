"""The plan: everything needed to rebuild a network and its preprocessing, and how it is trained."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tachyvox.errors import UserError
from tachyvox.records import Count, NonNegative, Positive, convert, to_plain

FORMAT_VERSION = 2  # version 1 lacks entries that have defaults


@dataclass(frozen=True)
class Network:
    """A network by its name, and the arguments that build it."""

    name: str  # one of the task's architectures, or the import path of a torch module
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Training:
    """How a network is trained: its batch, its optimizer and the run's length."""

    batch_size: Count
    steps_per_epoch: Count
    learning_rate: Positive
    weight_decay: NonNegative
    epochs: Count | None = None  # None leaves the length to max_minutes
    max_minutes: Positive | None = None
    validation_cases: Count | None = None  # how many are scored after each epoch; None for all
    pretrained: str | None = None  # the ImageNet ResNet that the encoder starts from
    optimizer: Literal["adamw", "muon"] = "adamw"

    def __post_init__(self) -> None:
        if self.epochs is None and self.max_minutes is None:
            raise UserError("The plan's training needs epochs or max_minutes.")


@dataclass(frozen=True)
class Plan:
    """What plan.yaml holds."""

    task: str
    network: Network
    training: Training
    recipe: dict[str, Any] = field(default_factory=dict)  # the task's own part, which the task checks
    defaults: dict[str, Any] = field(default_factory=dict)  # settings that inference and evaluation inherit
    traits: dict[str, tuple[float, ...]] = field(default_factory=dict)  # each one's lowest and highest in training
    tuned: dict[str, Any] = field(default_factory=dict)  # the task's own; chosen on validation cases, after training
    key_metric: str | None = None  # where the validation cases cannot give the task's own

    def __post_init__(self) -> None:
        if odd := [name for name, ends in self.traits.items() if len(ends) != 2]:
            raise UserError(f"The plan's traits need two values each, the lowest and the highest: {', '.join(odd)}.")

    def to_plain(self) -> dict[str, Any]:
        """Returns the plan as plain values, with its format version."""
        return {"format_version": FORMAT_VERSION, **to_plain(self)}

    @staticmethod
    def from_plain(content: Any, origin: str) -> "Plan":
        """Returns the plan that these plain values hold. A refusal names `origin`."""
        require_format(content, FORMAT_VERSION, origin)
        entries = {key: value for key, value in content.items() if key != "format_version"}
        return convert(entries, Plan, f"{origin}: plan")


def require_format(content: Any, newest: int, origin: str) -> None:
    """Refuses a stored file that is not ours, or that a later release wrote."""
    version = content.get("format_version") if isinstance(content, Mapping) else None
    if not isinstance(version, int):
        raise UserError(f"{origin} has no format_version, so tachyvox did not write it.")
    if version > newest:
        raise UserError(f"{origin} has format version {version}; this tachyvox reads up to {newest}. Upgrade it.")
