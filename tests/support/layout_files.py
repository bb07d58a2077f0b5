"""Makes folders of empty files, and asks a layout for their cases."""

from tachyvox.case import Query
from tachyvox.layouts import find_cases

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


def masks(root):
    found = find_cases([root], TRAINING)
    assert found.task == "segmentation"
    return {case.name: case.labels[0][0].path.name for case in found.cases}
