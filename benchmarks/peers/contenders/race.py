"""Trains a peer against the clock, which stops while the peer is scored."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from peers.contenders.channel import command_seconds
from peers.contenders.scorer import cases, mean_dice

NATIVE_BF16 = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"))
WORKERS = os.cpu_count() // 4  # on fewer cores, a worker takes more from the step than it saves
NEAR_DICE = 0.08
LEAST_GAP_SECONDS = 2


def autocast(enabled: bool = True) -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=enabled and NATIVE_BF16)


@dataclass(frozen=True)
class Race:
    data: str
    split: str
    seed: int
    goal: float
    limit: float  # seconds of training after which a peer that has not reached the goal is stopped
    marks: list[float]  # seconds of training at which it is scored, whether it has or not

    def cases(self, side: str) -> dict[str, dict[str, str]]:
        return cases(self.data, self.split, side)

    def run(self, step: Callable[[float], None], predict: Callable[[str], np.ndarray]) -> dict:
        """`step` is told the seconds of training so far."""
        before, trained, steps, curve = command_seconds(), 0.0, 0, []
        while (due := self._next_score(trained, [point["dice"] for point in curve])) is not None:
            while trained < due:
                started = time.perf_counter()
                step(trained)
                trained, steps = trained + time.perf_counter() - started, steps + 1
            with torch.no_grad():
                dice = mean_dice(predict, self.data, self.split)
            curve.append({"trained": trained, "seconds": before + trained, "steps": steps, "dice": dice})
            print(curve[-1], flush=True)
        return {"curve": curve, "marks": self.marks}

    def _next_score(self, trained: float, scores: list[float]) -> float | None:
        """Scoring takes real time, so it is frequent only just below the goal."""
        marks, best = [mark for mark in self.marks if mark > trained], max(scores, default=0)
        if not marks and (best >= self.goal or trained >= self.limit):
            return None
        growth = 1.2 if self.goal - NEAR_DICE < best < self.goal else 1.7
        return min(max(trained * growth, trained + LEAST_GAP_SECONDS), *(marks or [self.limit]))
