import json
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tachyvox.case import Case, Cohort, DatasetInfo
from tachyvox.data.split import Split, choose_split, hold_out, make_split, read_split
from tachyvox.errors import UserError
from tachyvox.layouts.columns import column_value, require_column
from tachyvox.settings import Settings

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
session_counts = st.lists(st.integers(1, 4), min_size=2, max_size=25)


def study(sessions, **columns):
    return [
        Case(f"s{s}/v{v}", f"s{s}", (), columns={name: str(values[s]) for name, values in columns.items()})
        for s, count in enumerate(sessions)
        for v in range(count)
    ]


def subjects(names):
    return {name.partition("/")[0] for name in names}


@quick
@given(session_counts, st.integers(2, 6), st.integers(0, 99), st.sampled_from([None, "site", "age"]), st.data())
def test_folds_partition_the_subjects_whatever_the_order(sessions, folds, seed, column, data):
    cases = study(sessions, site="AAB" * 9, age=range(25))
    shuffled, names = data.draw(st.permutations(cases)), sorted(case.name for case in cases)
    splits = [make_split(cases, folds, fold, seed, column) for fold in range(min(folds, len(sessions)))]
    for fold, split in enumerate(splits):
        assert not subjects(split.train) & subjects(split.validation)
        assert sorted(split.train + split.validation) == names
        assert make_split(shuffled, folds, fold, seed, column) == split
    assert sorted(name for split in splits for name in split.validation) == names
    sizes = [len(subjects(split.validation)) for split in splits]
    assert min(sizes) >= max(1, max(sizes) - 1)


@quick
@given(session_counts, st.integers(0, 99), st.data())
def test_twins_stay_together_with_their_subjects(sessions, seed, data):
    cases = study(sessions)
    duplicate_images = data.draw(
        st.lists(st.lists(st.sampled_from([c.name for c in cases]), min_size=2, max_size=3), max_size=5)
    )
    split = make_split(cases, 3, 0, seed, duplicate_images=[*duplicate_images, ["held out", cases[0].name]])
    assert split == make_split(cases, 3, 0, seed, duplicate_images=duplicate_images[::-1])
    assert not subjects(split.train) & subjects(split.validation)
    assert all(len({name in split.train for name in group}) == 1 for group in duplicate_images)


def test_the_seed_chooses_the_split():
    assert len({make_split(study([1] * 30), 5, 0, seed) for seed in range(4)}) == 4


@pytest.mark.parametrize("fold", range(5))
def test_stratification_by_category_and_by_rank(fold):
    cases = study([1] * 20, site="A" * 15 + "B" * 5, age=[n * 7 for n in range(20)])
    by_name = {case.name: case.columns for case in cases}
    assert Counter(by_name[n]["site"] for n in make_split(cases, 5, fold, 1, "Site").validation) == {"A": 3, "B": 1}
    assert sorted(int(by_name[n]["age"]) // 35 for n in make_split(cases, 5, fold, 1, "age").validation) == [0, 1, 2, 3]


def test_few_subjects(caplog):
    assert make_split(study([2]), 5, 0, 0) == Split(("s0/v0", "s0/v1"), ())
    assert len(make_split(study([1, 1, 1]), 5, 2, 0).validation) == 1
    assert "only one subject" in caplog.text and "only 3 subjects" in caplog.text
    assert make_split(study([1, 1]), 5, "all", 0).to_json() == {"train": ["s0/v0", "s1/v0"], "validation": []}


@pytest.mark.parametrize(
    ("count", "folds", "fold", "message"),
    [(9, 5, 5, "0 to 4"), (9, 5, -1, "0 to 4"), (3, 5, 3, "0 to 2"), (9, 1, 0, "at least 2"), (0, 5, 0, "No case")],
)
def test_impossible_folds_are_refused(count, folds, fold, message):
    with pytest.raises(UserError, match=message):
        make_split(study([1] * count), folds, fold, 0)


def test_hold_out_moves_whole_subjects():
    cases = study([2, 1, 1], site=["1.0", "2", "007"])
    for selection in ({"SITE": ["1"]}, {"case": ["s0/v1"]}, {"subject": ["s0"]}):
        assert hold_out(cases, selection) == (cases[2:], cases[:2])
    assert hold_out(cases, {"site": ["007"], "subject": ["s1"]}) == (cases[:2], cases[2:])
    assert hold_out(cases, {}) == (cases, [])
    with pytest.raises(UserError, match=r"site '7'.*\n  007\n  1\n  2"):
        hold_out(cases, {"site": ["7"]})
    with pytest.raises(UserError, match="case, site, subject"):
        hold_out(cases, {"centre": ["1"]})


def test_columns():
    cases = [Case("a", "a", (), columns={"Sex": "F", "age": ""}), Case("b", "b", ())]
    require_column(cases, "SEX")
    assert [column_value(case, name) for case in cases for name in ("sex", "age")] == ["F", "n/a", "n/a", "n/a"]


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "split.json").write_text(json.dumps(content))
        return tmp_path / "split.json"

    return save


def test_reads_its_own_and_nnunets_splits(saved, caplog):
    cases, (a, b, c) = study([1, 1, 1]), ("s0/v0", "s1/v0", "s2/v0")
    split = Split((a,), (b,), (c,))
    assert read_split(saved(split.to_json()), cases, 0) == split
    assert read_split(saved(split.to_json()), cases, "all") == Split((a, b), (), (c,))
    assert not caplog.text
    path = saved([{"train": [a], "val": [b]}, {"train": [b], "val": [a]}])
    assert read_split(path, cases, 1) == Split((b,), (a,))
    assert read_split(path, cases, "all") == Split((a, b), ())
    assert c in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train": ["s0/v0"], "validation": ["s0/v1"]}, "both sides.*\n  s0"),
        ({"train": ["s0/v0"], "test": ["s0/v1"]}, "both sides"),
        ({"train": ["s0/v0", "gone"]}, "does not have:\n  gone"),
        ([{"train": ["s0/v0"], "val": []}], "lists 1 fold"),
        ({"train": ["s0/v0"], "valid": ["s1/v0"]}, "unknown key 'valid'"),
        ({"train": "s0/v0"}, "not a split"),
        (7, "not a split"),
        ([], "no case"),
    ],
)
def test_bad_split_files_are_refused(saved, content, message):
    with pytest.raises(UserError, match=message):
        read_split(saved(content), study([2, 1]), int(isinstance(content, list) and bool(content)))


def classified(rows):
    """A row is (subject, class, set)."""
    cases = tuple(
        Case(f"s{subject}/v{n}", f"s{subject}", (), columns={"class": str(name), "set": own}, classes=(str(name),))
        for n, (subject, name, own) in enumerate(rows)
    )
    classes = tuple(sorted({case.classes[0] for case in cases}))
    return Cohort("table", "classification", (Path("absent"),), cases, DatasetInfo(classes=classes))


def chosen(cohort, **given):
    return choose_split(cohort, [], Settings(**given))


@quick
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2), st.sampled_from(["train", "validation", "test"]))))
def test_a_datasets_own_sets_leak_no_subject_and_cover_each_case_once(rows):
    cohort = classified([(10, 0, "train"), (11, 1, "train"), *rows])
    split = chosen(cohort)
    sides = [split.train, split.validation, split.test]
    assert sorted(sum(sides, ())) == sorted(case.name for case in cohort.cases)
    assert sum(len(subjects(side)) for side in sides) == len({case.subject for case in cohort.cases})
    assert subjects(split.test) == {f"s{subject}" for subject, _, own in rows if own == "test"}


@quick
@given(st.lists(st.integers(1, 9), min_size=3, max_size=8), st.integers(0, 2), st.integers(0, 99))
def test_each_fold_gets_its_share_of_every_class(sizes, fold, seed):
    names = [name for name, size in enumerate(sizes) for _ in range(size)]
    cohort = classified([(subject, name, "") for subject, name in enumerate(names)])
    validation = chosen(cohort, folds=3, fold=fold, seed=seed).validation
    counts = Counter(case.classes[0] for case in cohort.cases if case.name in validation)
    assert all(abs(counts[str(name)] - size / 3) < 1 for name, size in enumerate(sizes))


@pytest.mark.parametrize("fold", range(3))
def test_a_patient_counts_for_their_rarest_class(fold):
    rows = [(subject, "common", "") for subject in range(12)] * 2 + [(subject, "rare", "") for subject in range(3)]
    assert len(subjects(chosen(classified(rows), folds=3, fold=fold).validation) & {"s0", "s1", "s2"}) == 1


def test_rare_classes_are_noted(caplog):
    sets = {"a": ["train", "train", "validation"], "b": ["train"], "c": ["validation"], "d": ["train", "validation"]}
    chosen(classified([(f"{name}{n}", name, own) for name in sets for n, own in enumerate(sets[name])]))
    assert [record.getMessage() for record in caplog.records] == [
        "The class 'b' has 1 subject and no validation case, so it is not scored.",
        "The class 'c' has no training case, so the model cannot learn it.",
    ]
    chosen(classified([(n, "a" if n > 1 else "b", "") for n in range(8)]), folds=3)
    assert "The class 'b' has only 2 subjects, too few for 3 folds." in caplog.text
