"""How far a run has come. With the weights and the optimizer, this is all that a checkpoint holds."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class OpenEpoch:
    steps: int = 0
    loss_sum: float = 0.0
    training_seconds: float = 0.0
    waiting_seconds: float = 0.0


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0  # in training and validation, over all sittings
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
        epochs = progress.epochs + (progress.open_epoch.steps + steps_ahead) / self.steps_per_epoch
        by_steps = epochs / self.epochs if self.epochs else 0.0
        by_clock = progress.seconds / 60 / self.max_minutes if self.max_minutes else 0.0
        return min(1.0, max(by_steps, by_clock))

    def reached(self, progress: Progress) -> bool:
        return progress.open_epoch.steps == 0 and (self.share_done(progress) >= 1 or self.out_of_patience(progress))

    def out_of_patience(self, progress: Progress) -> bool:
        record, stale = None, 0
        for row in progress.history:
            score = row.get(f"val_{self.key_metric}")
            if score is not None:
                improved = record is None or self.is_better(score, record, self.min_improvement)
                record, stale = (score, 0) if improved else (record, stale + 1)
        return self.patience is not None and stale >= self.patience
