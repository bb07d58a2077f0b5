"""Layouts that state classes. They read names only, so the images here are empty files."""

import logging

import pytest

from tachyvox.case import Query
from tachyvox.data.layouts import find_cases
from tachyvox.errors import UserError
from test_formats_dicom import save_series

TRAINING = Query(labelled=True)
CLASSIFYING = Query(labelled=True, task="classification")
PREDICTING = Query(labelled=False, task="classification", channels=3)


def make(root, images, **texts):
    """`texts` are files: labels_csv is labels.csv, and " / " ends a line."""
    for name in images.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / (name if "." in name else f"{name}.png")).touch()
    for name, text in texts.items():
        (root / ".".join(name.rsplit("_", 1))).write_text(text.replace(" / ", "\n"))
    return root


def column(root, name="class", query=TRAINING):
    return {case.name: case.columns.get(name) for case in find_cases([root], query).cases}


def test_a_folder_per_class(tmp_path):
    make(tmp_path, "10/a_0000 10/a_0001 2/deep/a.nii.gz 2/a_superpixels notes.txt")
    found = find_cases([tmp_path], TRAINING)
    assert (found.task, found.declared.classes, found.declared.multi_label) == ("classification", ("2", "10"), False)
    assert [(c.name, c.classes, c.labels) for c in found.cases] == [
        ("10/a_0000", ("10",), ()),
        ("10/a_0001", ("10",), ()),
        ("2/deep/a", ("2",), ()),
    ]
    unlabelled = find_cases([tmp_path], PREDICTING)
    assert unlabelled.task == "classification"
    assert [(c.name, c.images) for c in unlabelled.cases] == [(c.name, c.images) for c in found.cases]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("file,class / a.png,x / images/b.png,y / C,x", "x y x"),
        ("Label;Image / 1.0;a / 2;b / 1;.\\images\\c.PNG", "1 2 1"),
        ("n,name,type,age / 1,a,x,30 / 2,b,y,30 / 3,c,x,41 / 3,c,x,41", None),
        ("name,type,age / a,x,30 / b,y,30 / c,x,41 / c,x,41", "x y x"),
        ("file,labels / a,x|y / b,y; x / c,none", "x+y x+y none"),
        ('file,labels / a,"x, y" / b,y / c,x', "x+y y x"),
        ("file,labels / a,\"['x', 'y']\" / b,[] / c,['x']", "x+y none x"),
        ('file,dx / a,"x, early" / b,x / c,x', ["x, early", "x", "x"]),
        ("image,X,Y,UNK,score_weight / a,1.0,0.0,0.0,1 / b,0.0,1.0,0.0,1 / c,1,0,0,0", "x y x"),
        ("image,p,q / a,1,0 / b,0,1 / c,0,0", "p q other"),
        ("image,p,q / a,1,1 / b,0,1 / c,0,0", "p+q q none"),
        ("image,p,q / a,1, / b,,1 / c,1,1", "p q p+q"),
        ("image,ill,sex / a,1,0 / b,0,1 / c,0,0", "1 0 0"),
        ("a,Benign / b,Malignant / c,Benign", "Benign Malignant Benign"),
    ],
)
def test_tables(tmp_path, table, expected):
    make(tmp_path, "images/a images/b images/c", labels_csv=table)
    for root in (tmp_path, tmp_path / "labels.csv"):
        if expected is None:
            with pytest.raises(UserError, match="any of n, type.*class_column"):
                find_cases([root], TRAINING)
            continue
        classes = expected.split() if isinstance(expected, str) else expected
        assert column(root) == dict(zip("abc", classes, strict=True))
        assert list(column(root, query=PREDICTING)) == ["a", "b", "c"]
        declared = find_cases([root], TRAINING).declared
        assert set(declared.classes) == {name for each in classes for name in each.split("+")} - {"none"}
        assert declared.multi_label == any("+" in each for each in classes)
