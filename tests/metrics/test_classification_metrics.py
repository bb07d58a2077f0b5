"""Classification's scores against scikit-learn's, and tables of predictions from any tool."""

import math
import time
from pathlib import Path

import numpy as np
import pytest

from tachyvox.case import Case, Cohort, DatasetInfo, Source
from tachyvox.errors import UserError
from tachyvox.formats.tables import read_rows, write_rows
from tachyvox.metrics.classification import Outcomes, positive_class, scores_with_intervals
from tachyvox.settings import Settings
from tachyvox.tasks.classification.prediction_files import read_predictions
from tachyvox.tasks.classification.score import confusion_matrix
from tachyvox.tasks.classification.task import Classification


@pytest.fixture
def sklearn(optional_packages):
    return pytest.importorskip("sklearn.metrics")


def drawn(classes, multi_label=False, cases=200):
    """Probabilities in few steps, so that many are tied."""
    rng = np.random.default_rng(len(classes))
    shape, one_hot = (cases, len(classes)), np.eye(len(classes), dtype=bool)
    true = rng.random(shape) < 0.3 if multi_label else one_hot[rng.integers(len(classes), size=cases)]
    votes = rng.integers(1, 5, shape) + 2 * true * rng.integers(2, size=(cases, 1))
    probabilities = votes / 7 if multi_label else votes / votes.sum(axis=1, keepdims=True)
    predicted = probabilities >= 0.5 if multi_label else one_hot[probabilities.argmax(axis=1)]
    return Outcomes(tuple(classes), multi_label, true, predicted, probabilities)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("classes", [("benign", "malignant"), ("a", "B", "c", "d")])
def test_single_label_scores_are_scikit_learns(sklearn, classes, weighted):
    outcomes, binary = drawn(classes), len(classes) == 2
    true, predicted, table = outcomes.true.argmax(1), outcomes.predicted.argmax(1), outcomes.probabilities
    weights = np.random.default_rng(0).integers(4, size=len(true)) if weighted else None
    options = {"sample_weight": weights}
    each = sklearn.multilabel_confusion_matrix(true, predicted, **options)
    specificities = each[:, 0, 0] / each[:, 0].sum(axis=1)
    assert outcomes.scores(weights) == pytest.approx(
        {
            "balanced_accuracy": sklearn.balanced_accuracy_score(true, predicted, **options),
            "auc": sklearn.roc_auc_score(true, table[:, 1] if binary else table, multi_class="ovr", **options),
            "sensitivity": sklearn.recall_score(true, predicted, average="binary" if binary else "macro", **options),
            "specificity": specificities[1] if binary else specificities.mean(),
            "accuracy": sklearn.accuracy_score(true, predicted, **options),
        }
    )
    assert outcomes.log_loss.mean() == pytest.approx(sklearn.log_loss(true, table))
    assert confusion_matrix(outcomes)["counts"] == sklearn.confusion_matrix(true, predicted).tolist()


def test_multi_label_scores_are_scikit_learns(sklearn):
    outcomes = drawn("abc", multi_label=True)
    true, predicted = outcomes.true, outcomes.predicted
    assert outcomes.scores() == pytest.approx(
        {
            "balanced_accuracy": np.mean(list(map(sklearn.balanced_accuracy_score, true.T, predicted.T))),
            "auc": sklearn.roc_auc_score(true, outcomes.probabilities),
            "sensitivity": sklearn.recall_score(true, predicted, average="macro"),
            "specificity": sklearn.recall_score(~true, ~predicted, average="macro"),
            "accuracy": sklearn.accuracy_score(true, predicted),
        }
    )
    assert outcomes.log_loss.mean() == pytest.approx(sklearn.log_loss(true.ravel(), outcomes.probabilities.ravel()))
    expected = sklearn.multilabel_confusion_matrix(true, predicted)[:, ::-1, ::-1]
    assert confusion_matrix(outcomes)["counts"] == expected.reshape(-1, 2).tolist()


@pytest.mark.parametrize("multi_label", [False, True])
def test_rows_that_were_read_back_give_the_same_scores(tmp_path, multi_label):
    outcomes = drawn(("MEL", "=1", "-"), multi_label)
    write_rows(tmp_path / "m.csv", [{**row, "subject": f"s{i % 2}"} for i, row in enumerate(outcomes.rows())])
    rows = read_rows(tmp_path / "m.csv")
    read, weights = Outcomes.of_rows(rows), np.array([3 * (row["subject"] == "s1") for row in rows])
    assert read.scores() == outcomes.scores()
    odd = outcomes.among(np.arange(1, 200, 2)).scores()
    assert {name: float(value) for name, value in read.scores(weights).items()} == pytest.approx(odd)


@pytest.mark.parametrize(
    "pair", [("normal", "abnormal"), ("No DR", "DR"), ("0", "1"), ("other", "nodule"), ("-1", "1")]
)
def test_the_positive_class_follows_from_the_names(pair):
    assert (positive_class(pair), positive_class(pair[::-1])) == (1, 0)
    assert positive_class(("a", "b")) is None and positive_class(pair, pair[0]) == 0


def test_scores_without_a_second_class_are_null():
    outcomes = drawn(("benign", "malignant"))
    rows = [{**row, "subject": str(i)} for i, row in enumerate(outcomes.rows()) if row["true"] == "benign"]
    metrics = Classification.scoreboard().summarise(rows)["metrics"]
    assert metrics["auc"] == metrics["sensitivity"] == {"mean": None, "low": None, "high": None}
    assert metrics["specificity"]["mean"] == pytest.approx(np.mean([row["correct"] for row in rows]))


def test_intervals_are_over_subjects_in_any_order():
    outcomes, subjects = drawn("abc"), np.arange(200).astype(str)
    alone, _ = scores_with_intervals(outcomes, subjects)
    thrice = np.random.default_rng(0).permutation(np.tile(np.arange(200), 3))
    assert scores_with_intervals(outcomes.among(thrice), subjects[thrice])[0] == alone
    accuracy = alone["accuracy"]
    error = math.sqrt(accuracy["mean"] * (1 - accuracy["mean"]) / 200)
    assert accuracy["high"] - accuracy["low"] == pytest.approx(2 * 1.96 * error, rel=0.1)


def test_the_bootstrap_of_10000_cases_takes_seconds():
    outcomes, started = drawn("abc", cases=10_000), time.process_time()
    auc = scores_with_intervals(outcomes, np.arange(10_000).astype(str))[0]["auc"]
    assert time.process_time() - started < 10
    assert auc["mean"] - 0.02 < auc["low"] < auc["mean"] < auc["high"] < auc["mean"] + 0.02


def read(tmp_path, text, truth=None, multi_label=False, **settings):
    truth = truth or {"a/one": ("MEL",), "a/two": ("NV",), "b/three": ("NV",)}
    cases = tuple(Case(name, name, (Source(Path(f"/data/{name}.jpg")),), classes=has) for name, has in truth.items())
    info = DatasetInfo(classes=("MEL", "NV"), multi_label=multi_label)
    (tmp_path / "p.csv").write_text(text)
    cohort = Cohort("table", "classification", (tmp_path,), cases, info)
    return read_predictions(cohort, multi_label, Settings(predictions=tmp_path / "p.csv", **settings))


@pytest.mark.parametrize(
    "text",
    [
        "image,MEL,NV\none,0.9,0.1\ntwo,0.6,0.4\nthree,0.2,0.8\n",
        "NV;image_id;mel;score_weight\n0,8;three.jpg;0,2;1\n0,4;two.jpg;0,6;1\n0,1;one.jpg;0,9;0\n1;spare.jpg;0;1\n",
        "case,predicted,probability_MEL,probability_NV\na/one,MEL,0.9,0.1\na/two,MEL,0.6,0.4\nb/three,NV,0.2,0.8\n",
        "path,MEL\nC:\\x\\a\\one.jpg,0.9\nC:\\x\\a\\two.jpg,0.6\nC:\\x\\b\\three.jpg,0.2\n",
    ],
)
def test_tables_of_other_tools(tmp_path, text):
    outcomes = read(tmp_path, text)
    assert [row["predicted"] for row in outcomes.rows()] == ["MEL", "MEL", "NV"]
    assert outcomes.probabilities == pytest.approx(np.array([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]]))


def test_a_tie_is_wrong_and_a_class_that_no_case_has_can_be_predicted(tmp_path):
    outcomes = read(tmp_path, "image,MEL,NV,BCC\none,0.5,0.5,0\ntwo,0.1,0.3,0.6\nthree,0.2,0.8,0\n")
    assert outcomes.scores()["balanced_accuracy"] == 0.25
    matrix = confusion_matrix(outcomes)
    assert matrix["predicted"] == ["MEL", "NV", "bcc", "(tie)"]
    assert matrix["counts"] == [[0, 0, 0, 1], [0, 1, 1, 0], [0, 0, 0, 0]]


def test_a_table_of_names_alone_has_no_auc(tmp_path):
    scores = read(tmp_path, "case,predicted\none,mel\ntwo,MEL\nthree,NV\n").scores()
    assert scores["balanced_accuracy"] == 0.75
    assert math.isnan(scores["auc"])


def test_threshold_is_for_the_positive_class(tmp_path):
    outcomes = read(
        tmp_path, "case,predicted,MEL,NV\none,MEL,0.9,0.1\ntwo,MEL,0.6,0.4\nthree,NV,0.2,0.8\n", threshold=0.7
    )
    assert outcomes.correct.all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,MEL,NV\none,0.9,0.1\ntwo,0.6,0.4\n", "lacks these cases:\n  b/three"),
        ("image,MEL,NV\none,1,0\none,0,1\ntwo,1,0\nthree,1,0\n", "alone:\n  a/one"),
        ("image,MEL,NV\none,2.5,-1\ntwo,1,0\nthree,1,0\n", "from 0 to 1:\n  one: '2.5'"),
        ("image,MEL,nevus\none,0.9,0.1\ntwo,1,0\nthree,1,0\n", r"no column for NV"),
        ("image,predicted\none,MEL\ntwo,nevus\nthree,NV\n", "also predicts:\n  nevus"),
        ("image,MEL,NV\n", "has no rows"),
    ],
)
def test_faulty_tables_are_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)
