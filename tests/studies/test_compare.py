import math

import numpy as np
import pytest

import tachyvox
from commands import refusal, rows, run
from tachyvox.formats.tables import write_rows


def result(folder, dice, subjects=None, labels=("organ",)):
    """`dice` is a value for each case, by name, or one for each label."""
    table = [
        {"case": case, "label": label, "dice": value, "hd95": 10 * (1 - value), "subject": (subjects or {}).get(case)}
        for case, values in dice.items()
        for label, value in zip(labels, np.atleast_1d(values), strict=True)
    ]
    write_rows(folder / "metrics.csv", table)
    return folder


def classes(folder, true, probabilities, order=("ill", "normal")):
    table = [
        {
            "case": f"case_{index}",
            "true": name,
            "predicted": "ill" if chance > 0.5 else "normal",
            **{f"probability_{one}": chance if one == "ill" else 1 - chance for one in order},
        }
        for index, (name, chance) in enumerate(zip(true, probabilities, strict=True))
    ]
    write_rows(folder / "metrics.csv", table)
    return folder


def row_of(comparison, metric, label=""):
    (row,) = (row for row in comparison.rows if (row["metric"], row["label"]) == (metric, label))
    return row


def test_pairing_finds_a_small_gain_among_cases_that_vary_widely(tmp_path, capsys):
    rng = np.random.default_rng(0)
    first = {f"case_{index}": rng.uniform(0.2, 0.9) for index in range(60)}
    gains = dict(zip(list(first)[:50], rng.normal(0.01, 0.01, 50), strict=True))
    second = {name: first[name] + gain for name, gain in reversed(gains.items())}
    run("compare", result(tmp_path / "a", first), result(tmp_path / "<b>", second), output_dir=tmp_path / "out")
    dice, hd95 = rows(tmp_path / "out" / "comparison.csv")
    mean, error = np.mean(list(gains.values())), np.std(list(gains.values())) / math.sqrt(50)
    assert float(dice["difference"]) == pytest.approx(mean)
    assert float(dice["baseline_score"]) == pytest.approx(np.mean([first[name] for name in gains]))
    assert [float(dice["low"]), float(dice["high"])] == pytest.approx(
        [mean - 1.96 * error, mean + 1.96 * error], abs=3e-4
    )
    assert dice["verdict"] == hd95["verdict"] == "better" and float(hd95["high"]) < 0
    printed, page = capsys.readouterr(), (tmp_path / "out" / "comparison.html").read_text()
    assert f"{mean:.4f}" in printed.out and "Left out 10 of the 60 cases of a" in printed.err
    assert "<svg" in page and "&lt;b&gt;" in page


def test_a_subjects_many_scans_do_not_narrow_the_interval(tmp_path):
    def interval(scans):
        gains = {f"{subject}_{scan}": subject / 100 for subject in range(8) for scan in range(scans)}
        subjects = {name: name[0] for name in gains}
        pair = result(tmp_path / "a", dict.fromkeys(gains, 0.0), subjects), result(tmp_path / "b", gains, subjects)
        row = row_of(tachyvox.compare(*pair), "dice")
        return row["low"], row["high"]

    assert interval(10) == pytest.approx(interval(1))


def test_an_undefined_score_drops_only_its_own_pair(tmp_path):
    labels = ("organ", "lesion")
    first = result(tmp_path / "a", {"x": (0.5, math.nan), "y": (0.7, 0.2), "z": (0.6, math.nan)}, labels=labels)
    second = result(tmp_path / "b", {"x": (0.0, 0.6), "y": (0.6, 0.8), "z": (math.nan, 0.7)}, labels=labels[::-1])
    comparison = tachyvox.compare(first, second)
    lesion = row_of(comparison, "dice", "lesion")
    assert (lesion["cases"], lesion["one_sided"], lesion["score"], lesion["verdict"]) == (1, 1, 0.6, "")
    assert row_of(comparison, "dice")["difference"] == pytest.approx((0.1 + 0.4) / 2)
    assert "1 of dice" in "".join(comparison.notes)


def test_a_classifiers_scores_are_worked_out_on_the_shared_cases(tmp_path):
    true = ["ill"] * 10 + ["normal"] * 30
    first = classes(tmp_path / "a", true, [0.9] * 4 + [0.1] * 6 + [0.2] * 30)
    second = classes(tmp_path / "b", [*true, "ill"], [0.8] * 10 + [0.6] * 3 + [0.3] * 27 + [0.0], ("normal", "ill"))
    comparison = tachyvox.compare(first, second)
    balanced, auc = row_of(comparison, "balanced_accuracy"), row_of(comparison, "auc")
    assert (balanced["baseline_score"], balanced["score"]) == pytest.approx((0.7, 0.95))
    assert (auc["baseline_score"], auc["score"]) == pytest.approx((0.4, 1))
    assert 0 < balanced["low"] < 0.15 < 0.35 < balanced["high"]
    assert "true classes" in refusal(run, "compare", first, classes(tmp_path / "c", true[::-1], [0.5] * 40))


def test_a_table_that_a_spreadsheet_saved_gives_the_same(tmp_path):
    first = result(tmp_path / "a", {"007": 0.5, "010": 0.25, "011": math.nan})
    saved = tmp_path / "saved.csv"
    saved.write_text("Case;Label;Dice\r\n10;organ;25%\r\n7;organ;0,5\r\n11;organ;#N/A\r\n;;\r\n", encoding="utf-8-sig")
    row = row_of(tachyvox.compare(first, saved), "dice")
    assert (row["cases"], row["low"], row["high"]) == (2, 0, 0)


def test_what_cannot_be_compared_is_refused(tmp_path, short_run):
    def message(*others):
        return refusal(run, "compare", first, *others)

    first, odd = result(tmp_path / "a", {"x": 0.5}), tmp_path / "odd.csv"
    assert "two results" in message()
    assert "share no case" in message(result(tmp_path / "b", {"y": 0.5}))
    assert "different labels" in message(result(tmp_path / "b", {"x": 0.5}, labels=["bone"]))
    assert "of classification" in message(classes(tmp_path / "b", ["ill"], [1]))
    assert "tachyvox evaluate" in message(short_run)
    assert "does not exist" in message(tmp_path / "none")
    for content, cause in (("x,organ,good", "no number"), ("x,organ,1\nx,organ,0", "twice"), ("Mean,1,0.5", "a total")):
        odd.write_text(f"case,label,dice\n{content}\n")
        assert cause in message(odd)
