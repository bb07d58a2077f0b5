"""Layouts that state classes. They read names only, so the images here are empty files."""

import logging

import pytest

from dicom_series import save_series
from layout_files import CLASSIFYING, PREDICTING, TRAINING, column, make, masks
from tachyvox.case import Query
from tachyvox.errors import UserError
from tachyvox.layouts import find_cases
from tachyvox.settings import parse_settings


def test_a_folder_per_class(tmp_path):
    make(tmp_path, "10/a_0000 10/a_0001 2/deep/a.nii.gz 2/a_superpixels notes.txt")
    found = find_cases([tmp_path], TRAINING)
    assert (found.task, found.info.classes, found.info.multi_label) == ("classification", ("2", "10"), False)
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
        ("path,class / /old/set/images/a.png,x / set/images/b.png,y / c.jpg,x", "x y x"),
        ("Label;Image / 1.0;a / 2;b / 1;.\\images\\c.PNG", "1 2 1"),
        ("n,name,type,age / 1,a,x,30 / 2,b,y,30 / 3,c,x,41 / 3,c,x,41", None),
        ("name,type,age / a,x,30 / b,y,30 / c,x,41 / c,x,41", "x y x"),
        ("file,labels / a,x|y / b,y; x / c,none", "x+y x+y none"),
        ('file,labels / a,"x, y" / b,y / c,x', "x+y y x"),
        ("file,labels / a,\"['x', 'y']\" / b,[] / c,['x']", "x+y none x"),
        ('file,dx / a,"x, early" / b,x / c,x', ["x, early", "x", "x"]),
        ("image,X,Y,UNK,score_weight / a,1.0,0.0,0.0,1 / b,0.0,1.0,0.0,1 / c,1,0,0,0", "X Y X"),
        ("image,p,q / a,1.0e+00,0e0 / b,FALSE,TRUE / c,0,1", "p q q"),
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
            with pytest.raises(UserError, match=r"any of n, type.*class_column"):
                find_cases([root], TRAINING)
            continue
        classes = expected.split() if isinstance(expected, str) else expected
        assert column(root) == dict(zip("abc", classes, strict=True))
        assert list(column(root, query=PREDICTING)) == ["a", "b", "c"]
        info = find_cases([root], TRAINING).info
        assert set(info.classes) == {name for each in classes for name in each.split("+")} - {"none"}
        assert info.multi_label == any("+" in each for each in classes)


def test_sets_above_the_class_folders(tmp_path):
    make(tmp_path, "train/x/1 train/x/2 train/y/1 Val/y/1 test/x/1 test/unknown")
    sets = {
        "Val/y/1": "validation",
        "test/x/1": "test",
        **dict.fromkeys(["train/x/1", "train/x/2", "train/y/1"], "train"),
    }
    assert column(tmp_path, "set") == sets
    assert set(column(tmp_path, query=PREDICTING)) == {*sets, "test/unknown"}


def test_dicom_series_are_cases(tmp_path):
    for folder in ("x/p1", "x/p2", "y"):
        (tmp_path / folder).parent.mkdir(exist_ok=True)
        save_series(tmp_path / folder)
    assert column(tmp_path) == {"x/p1": "x", "x/p2": "x", "y": "y"}
    make(tmp_path, "", labels_csv="scan,class / p1,a / x/p2/,b / y,a")
    assert column(tmp_path) == {"x/p1": "a", "x/p2": "b", "y": "a"}


@pytest.mark.parametrize(
    "images",
    [
        "imgs/a imgs/b annotations/a annotations/b",
        "ct/a ct/b mask/a mask/b",
        "train/images/a train/images/b val/images/c",
        "patient1/t1 patient1/t2 patient2/t1 patient2/t2",
        "anna/image anna/mask bert/image bert/mask",
        "anna/scan bert/scan",
        "only/a only/b",
    ],
)
def test_other_folders_are_not_taken_for_classes(tmp_path, images):
    with pytest.raises(UserError, match="is not a labelled dataset"):
        find_cases([make(tmp_path, images)], TRAINING)


def test_doubtful_folders_count_when_asked_for(tmp_path):
    assert column(make(tmp_path / "1", "mask/a no_mask/a"), query=CLASSIFYING) == {
        "mask/a": "mask",
        "no_mask/a": "no_mask",
    }
    assert column(make(tmp_path / "2", "images/x/a images/y/a"), query=CLASSIFYING) == {"x/a": "x", "y/a": "y"}


def test_class_folders_outrank_a_table_of_other_facts(tmp_path):
    make(tmp_path, "x/a x/b y/c", facts_csv="file,patient,smoker / a,7,1 / b,8,0 / c,7.0,1")
    assert column(tmp_path) == {"x/a": "x", "x/b": "x", "y/c": "y"}
    assert [case.subject for case in find_cases([tmp_path], TRAINING).cases] == ["7", "8", "7"]
    assert list(column(tmp_path, query=Query(True, class_column=("Smoker",))).values()) == ["1", "0", "1"]


def test_tables_are_joined(tmp_path, caplog):
    make(
        tmp_path,
        "x/007 x/7 y/c y/d y/e",
        train_csv="id,dx / 007,p / 7,q / d, / gone,p",
        val_tsv="id\tdx / c\tp",
        facts_csv="file,Patient ID,lesion_id,site / 007,01,a,s / 7,1,a,t / c,,b,s",
        submission_csv="id,dx / e,p",
    )
    cases = find_cases([tmp_path], TRAINING).cases
    assert [(c.name, c.subject, c.columns["set"], c.columns["site"], c.classes) for c in cases] == [
        ("x/007", "01", "train", "s", ("p",)),
        ("x/7", "1", "train", "t", ("q",)),
        ("y/c", "lesion_id b", "validation", "s", ("p",)),
    ]
    assert all(text in caplog.text for text in ("d.png: no class", "e.png: no class", "gone: listed in train.csv"))


@pytest.mark.parametrize(
    ("table", "columns", "message"),
    [
        ("file,class / a,x / a.png,y", (), "disagree on 'class':\n  p/a: x and y"),
        ("file,class,patient / a,x,1 / a,x,2", (), "disagree on 'patient'"),
        ("file,class,split / a,x,train / a,x,test", (), "disagree on 'set'"),
        ("file,class,split / a,x,train / b,x,tets", (), "not 'tets'"),
        ("file,class / twice,x", (), "twice: p/twice, q/twice"),
        ("file,class / a,Cat / b,cat", (), "differ only in capitals"),
        ("file,label,diagnosis / a,1,x / b,0,y", (), "any of label, diagnosis. Set class_column"),
        ("file,class / a,x", ("klass",), "Did you mean 'class'"),
        ("file,p,q / a,1,-1", ("p", "q"), "p/a: q is -1"),
        ("file,p,q / a,1,0 / b,0,0.5 / p/twice,0,1", (), "p/b: q is 0.5"),
        ("Scan,Truth, / file,p,q / a,1,0 / b,0,1", (), "two rows of column names"),
        ("file,age / a,1 / b,1", (), "no masks and no classes"),
        ("file,class / a, / b,", (), "no masks and no classes"),
        ("file,class / gone,x", (), "No column of"),
        ('file,class / a,"x', (), "quotation"),
    ],
)
def test_bad_tables_are_refused(tmp_path, table, columns, message):
    make(tmp_path, "p/a p/b p/twice q/twice", labels_csv=table)
    with pytest.raises(UserError, match=message):
        find_cases([tmp_path / "labels.csv"], Query(True, class_column=columns))


def test_a_multi_label_model_reads_zeros_as_no_class(tmp_path):
    make(tmp_path, "a b", labels_csv="file,p,q / a,1,0 / b,0,0")
    assert column(tmp_path, query=Query(True, multi_label=True)) == {"a": "p", "b": "none"}
    make(tmp_path, "", labels_csv="file,labels / a,p / b,none")
    assert [case.classes for case in find_cases([tmp_path], Query(True, multi_label=True)).cases] == [("p",), ()]


@pytest.mark.parametrize("folder", ["", "images/"])
def test_masks_beside_the_images_or_listed(tmp_path, folder):
    beside = make(tmp_path / "1", " ".join(folder + name for name in ("a", "a_Mask", "a_superpixels", "gone_mask")))
    assert masks(beside) == {"a": "a_Mask.png"}
    listed = make(tmp_path / "2", f"{folder}a {folder}b", pairs_csv=f"label,image / {folder}b.png,{folder}a.png")
    assert masks(listed) == masks(listed / "pairs.csv") == {"a": "b.png"}
    assert list(column(beside, query=PREDICTING)) == list(column(listed, query=PREDICTING)) == ["a"]


def test_masks_and_classes(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    make(
        tmp_path,
        "images/a images/b images/a_superpixels masks/a_seg masks/b_seg",
        t_csv="id,dx,patient / a,x,1 / b,y,1",
    )
    found = find_cases([tmp_path], TRAINING)
    assert (found.task, found.info.classes) == ("segmentation", ())
    assert [(c.subject, c.columns["class"], c.classes) for c in found.cases] == [("1", "x", ()), ("1", "y", ())]
    assert "takes segmentation" in caplog.text and "--task classification" in caplog.text and "Left" not in caplog.text
    assert [(c.classes, c.labels) for c in find_cases([tmp_path], CLASSIFYING).cases] == [(("x",), ()), (("y",), ())]
    assert list(column(tmp_path, query=PREDICTING)) == ["a", "b"]


def test_a_table_gives_subjects_to_cases_of_several_files(tmp_path):
    make(tmp_path, "images/a_0000.nii images/a_0001.nii labels/a.nii", facts_csv="case,patient / a,p")
    assert [case.subject for case in find_cases([tmp_path], TRAINING).cases] == ["p"]


@pytest.mark.parametrize("images", ["imagesTr/a.nii labelsTr/a.nii", "sub-1/anat/sub-1_T1w.nii", "a x/masks/a", "a"])
def test_a_classifier_takes_the_images_of_any_layout(tmp_path, images):
    found = find_cases([make(tmp_path, images)], PREDICTING)
    assert (found.task, len(found.cases)) == ("classification", 1)


def test_several_roots_pool_their_classes(tmp_path):
    found = find_cases([make(tmp_path / "1", "x/a x/b y/a"), make(tmp_path / "2", "x/a x/b z/a")], TRAINING)
    assert found.info.classes == ("x", "y", "z")


def test_a_description_is_read_in_any_letter_case(tmp_path):
    make(tmp_path, "imagesTr/a.nii labelsTr/a.nii", dataset_JSON='{"labels": {"background": 0, "liver": 1}}')
    assert find_cases([tmp_path], TRAINING).info.labels == {"liver": (1,)}


def test_brackets_enclose_numbers_but_belong_to_a_name():
    settings = parse_settings({"patch_size": "(8, 8, 8)", "class_column": "(a)"}, "training")
    assert (settings.patch_size, settings.class_column) == ((8, 8, 8), ("(a)",))
