"""Stops a run, and compares it with one that was not stopped."""

import pytest

from commands import column, largest_difference, last_weights, train, weights

REPEATABLE = ("epoch", "step", "val_dice")


def assert_same_run(folder, other, tolerance=0):
    assert largest_difference(last_weights(folder), last_weights(other)) <= tolerance
    assert largest_difference(weights(folder), weights(other)) <= tolerance
    for name in (*REPEATABLE, "train_loss"):
        assert column(folder / "history.csv", name) == pytest.approx(
            column(other / "history.csv", name), abs=max(1e-6, 10 * tolerance)
        )


def stop(fault, monkeypatch, /, *positional, status=75, **settings):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit:
        patch.setenv("FAULT", fault)
        train(*positional, **settings)
    assert exit.value.code == status, exit.value.__cause__
