import tracemalloc

import numpy as np
import pytest

from tachyvox.metrics.bootstrap import mean_with_interval


def test_the_interval_of_many_subjects_is_the_normal_one_and_takes_little_memory():
    values = np.random.default_rng(0).normal(size=10_000)
    tracemalloc.start()
    result = mean_with_interval(values, [str(index) for index in range(10_000)])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    mean = values.mean()
    assert result == pytest.approx({"mean": mean, "low": mean - 0.0196, "high": mean + 0.0196}, abs=0.002)
    assert peak_bytes < 10e6


def test_subjects_are_resampled_and_cases_are_averaged():
    assert mean_with_interval([0] * 30 + [1] * 10, ["a"] * 30 + ["b"] * 10) == {"mean": 0.25, "low": 0, "high": 1}


def test_order_does_not_matter():
    rng = np.random.default_rng(1)
    values, subjects, order = rng.random((40, 2)), rng.choice(list("abcdefgh"), 40), rng.permutation(40)
    assert mean_with_interval(values, subjects) == mean_with_interval(values[order], subjects[order])


def test_nan_is_left_out():
    assert mean_with_interval([0.2, np.nan, 0.6, 0.7], list("abcd")) == mean_with_interval([0.2, 0.6, 0.7], list("acd"))


def test_a_table_is_averaged_over_cases_and_then_classes():
    table = [[1, 0, np.nan], [0.8, np.nan, np.nan], [0.6, np.nan, np.nan]]
    assert mean_with_interval(table, list("aaa")) == pytest.approx({"mean": 0.4, "low": 0.4, "high": 0.4})
    assert mean_with_interval(table, list("abb")) == pytest.approx({"mean": 0.4, "low": 0.4, "high": 0.7})


@pytest.mark.parametrize("values", [[], [np.nan], [[np.nan, np.nan]], [[]]])
def test_no_value_gives_none(values):
    assert mean_with_interval(values, ["a"] * len(values)) == {"mean": None, "low": None, "high": None}


def test_an_infinite_score_gives_no_nan():
    assert mean_with_interval([30, np.inf], ["a", "b"]) == {"mean": np.inf, "low": 30, "high": np.inf}
