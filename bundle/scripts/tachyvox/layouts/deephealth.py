"""Reads the dataset YAML of DeepHealth's ECVL: images with masks or classes, features and a split."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tachyvox.case import Case, Cohort, DatasetInfo, Query, Source
from tachyvox.errors import UserError, listing, suggestion
from tachyvox.formats.documents import YAML_LIMIT_MB, read_yaml
from tachyvox.formats.images import image_extension
from tachyvox.formats.refusal import read_text
from tachyvox.layouts.classes import Classes, class_names, note_both_tasks
from tachyvox.layouts.columns import SET_WORDS, SETS, plain_value
from tachyvox.layouts.pairing import report_left_out
from tachyvox.layouts.sheet import BLANKS, PATIENT_COLUMN, SUBJECT_COLUMNS, FileIndex
from tachyvox.layouts.subjects import with_tables_beside

logger = logging.getLogger(__name__)

EXTENSIONS = (".yml", ".yaml")
LISTS_IMAGES = re.compile(r"""(^\{?images|["']images["']) *:(\s|#.*\n)*[-\[]""", re.MULTILINE)

KEYS = ("location", "label", "values")

Lookup = dict[str, str]  # a name, or its index -> the name


@dataclass(frozen=True)
class ListedImage:
    """An entry under `images` in the YAML."""

    planes: tuple[str, ...]
    mask: str | None
    classes: tuple[str, ...] | None  # None where it states none; an empty list is a statement
    columns: dict[str, str]
    sets: tuple[str, ...]


def recognises(root: Path) -> bool:
    """Returns whether `root` is a YAML file, or a folder that holds one that lists images."""
    return bool(_files(root))


def read(root: Path, query: Query) -> Cohort:
    """Returns the listed images as cases, with their masks or classes, their features and their sets."""
    path = _choose(root, query)
    samples, names = read_samples(path)
    has_masks = any(sample.mask for sample in samples)
    if has_masks and any(sample.classes for sample in samples):
        raise UserError(f"{path} gives some images a mask as their label, and others a class. Keep one kind in a file.")
    images, masks = FileIndex(path.parent, {}), FileIndex(path.parent, {})
    cases: dict[str, Case] = {}
    sets: dict[str, set[str]] = {}
    left_out = {}
    for sample in samples:
        case = _case(path, sample, images, masks if query.labelled else None)
        if isinstance(case, str):
            left_out[sample.planes[0]] = case
        elif replace(cases.setdefault(case.name, case), columns=case.columns) != case:
            raise UserError(f"{path} lists {sample.planes[0]} twice, with different labels or planes.")
        else:
            sets.setdefault(case.name, set()).update(sample.sets)
    found = _in_sets(path, list(cases.values()), sets)
    report_left_out(path, found, left_out, "")
    cohort = Cohort("deephealth", "segmentation", (root,), tuple(found), subjects_from=_origin(path, found, query))
    if query.labelled and names and not has_masks:
        classes = Classes(str(path), {case.name: case.classes for case in found}, names)
        info = DatasetInfo(classes=names, multi_label=query.multi_label or any(len(c.classes) != 1 for c in found))
        cohort = replace(cohort, task="classification", cases=tuple(map(classes.with_class_column, found)), info=info)
    return with_tables_beside(cohort, path.parent, query)


def _origin(path: Path, cases: Sequence[Case], query: Query) -> str:
    """Returns the feature that gives the subjects, in words. Every case needs its patient, if any has one."""
    for column in dict.fromkeys(column for case in cases for column in case.columns):
        if PATIENT_COLUMN.fullmatch(column):
            unknown = [case.name for case in cases if case.subject == case.name and column not in case.columns]
            if unknown and query.labelled and not query.is_continued:
                raise UserError(listing(f"{path} gives no {column} for these, so they could leak. Add it:", unknown))
            return f"the feature {column} of {path.name}"
    return ""


def _files(root: Path) -> list[Path]:
    if not root.is_dir():
        return [root] if root.suffix.lower() in EXTENSIONS else []
    paths = (path for path in root.iterdir() if path.suffix.lower() in EXTENSIONS and not path.name.startswith("."))
    # By its text, so that a list with a mistake in it is refused instead of passed over.
    return sorted(path for path in paths if path.is_file() and LISTS_IMAGES.search(read_text(path, YAML_LIMIT_MB)))


def _choose(root: Path, query: Query) -> Path:
    """Returns the YAML file to read. A folder may hold one for each task."""
    files = _files(root)
    if len(files) == 1:
        return files[0]
    with_masks = [path for path in files if any(sample.mask for sample in read_samples(path)[0])]
    others = [path for path in files if path not in with_masks]
    fitting = (others if query.task == "classification" else with_masks) or files
    if len(fitting) > 1:
        raise UserError(listing(f"{root} holds several datasets. Give one of these as dataset_dir:", map(str, fitting)))
    if query.labelled and not query.task:
        note_both_tasks(root, " and ".join(map(str, others)))
    return fitting[0]


def _case(path: Path, sample: ListedImage, images: FileIndex, masks: FileIndex | None) -> Case | str:
    """Returns the case, or why there is none. Without `masks` no label is needed."""
    names = [images.at(plane) for plane in sample.planes]
    if not any(names):
        return "listed, but absent"
    if None in names:
        raise UserError(f"{path} lists the plane {sample.planes[names.index(None)]}, which is absent.")
    name, *_ = found = [name for name in names if name]
    labels: tuple[tuple[Source, ...], ...] = ()
    if masks is not None and sample.mask:
        if (mask := masks.at(sample.mask)) is None:
            return f"its mask {Path(sample.mask).name} is absent"
        labels = ((masks.images[mask],),)
    elif masks is not None and sample.classes is None:
        return "no label"
    columns = {column: value for column, value in sample.columns.items() if value.lower() not in BLANKS}
    subjects = (value for pattern in SUBJECT_COLUMNS for column, value in columns.items() if pattern.fullmatch(column))
    classes = sample.classes if masks is not None else None
    return Case(name, next(subjects, name), tuple(images.images[n] for n in found), labels, columns, classes or ())


def _in_sets(path: Path, cases: Sequence[Case], sets: dict[str, set[str]]) -> list[Case]:
    if several := [name for name, found in sets.items() if len(found) > 1]:
        logger.warning(listing(f"{path} has these in several sets; test counts first, then validation:", several))
    last = {name: max(found, key=SETS.index) for name, found in sets.items() if found}
    return [replace(c, columns={**c.columns, "set": last[c.name]}) if c.name in last else c for c in cases]


def read_samples(path: Path) -> tuple[list[ListedImage], tuple[str, ...]]:
    """Reads the YAML file, and returns the images and the classes that it lists."""
    content = read_yaml(path)
    try:
        if not isinstance(content, dict) or not isinstance(content.get("images"), list) or not content["images"]:
            raise ValueError("expected a list under 'images', as in DeepHealth's dataset files")
        if "splits" in content:
            raise ValueError("the sets belong under 'split', not 'splits'")
        classes, features = _texts(content.get("classes")), _texts(content.get("features"))
        if repeated := [name for name, count in Counter(classes).items() if count > 1]:
            raise ValueError(f"the class '{repeated[0]}' is declared twice")
        sets = _sets(content.get("split") or {}, len(content["images"]))
        entries = [entry if isinstance(entry, dict) else {"location": entry} for entry in content["images"]]
        class_of = _class_lookup(classes, {label for entry in entries for label in _texts(entry.get("label"))})
        feature_of = _lookup(features)
        return [_sample(n, entry, class_of, feature_of, sets[n]) for n, entry in enumerate(entries)], classes
    except ValueError as error:
        raise UserError(f"{path}: {error}.") from error


def _texts(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [] if value is None else [value]
    if any(item is None or isinstance(item, list | dict) for item in items):
        raise ValueError(f"expected a name or a list of names, not {value!r:.80}")
    return tuple(plain_value(str(item)) for item in items)


def _sets(split: Any, count: int) -> list[tuple[str, ...]]:
    if not isinstance(split, dict):
        raise ValueError("'split' must hold lists under training, validation and test")
    sets: list[tuple[str, ...]] = [()] * count
    for key, numbers in split.items():
        if (name := SET_WORDS.get(str(key).lower())) is None:
            raise ValueError(f"'split' must hold training, validation and test, not '{key}'")
        for number in _texts(numbers):
            if not number.isdecimal() or int(number) >= count:
                raise ValueError(f"split: {key} lists {number}, but the images are numbered from 0 to {count - 1}")
            if name not in sets[int(number)]:
                sets[int(number)] += (name,)
    return sets


def _lookup(names: tuple[str, ...]) -> Lookup:
    """Returns each name under itself and under its index. A number is an index before it is a name, as in ECVL."""
    return {**{name: name for name in names}, **{str(index): name for index, name in enumerate(names)}}


def _class_lookup(classes: tuple[str, ...], labels: set[str]) -> Lookup:
    """Returns the class that each label means. Among the classes 1, 2 and 3, a label 3 shows that labels are names."""
    are_names = labels <= set(classes) and any(label.isdecimal() and int(label) >= len(classes) for label in labels)
    return {name: name for name in classes} if are_names else _lookup(classes)


def _sample(
    number: int, fields: dict[str, Any], classes: Lookup, features: Lookup, sets: tuple[str, ...]
) -> ListedImage:
    planes, labels = _texts(fields.get("location")), _texts(fields.get("label"))
    if not planes or not all(planes):
        unknown = next((str(key) for key in fields if key not in KEYS), None)
        hint = f", but has '{unknown}'. {suggestion(unknown, KEYS).rstrip('.?')}" if unknown else ""
        raise ValueError(f"image {number} needs a location{hint}")
    columns = _columns(fields.get("values"), features)
    if fields.get("label") in (None, ""):
        return ListedImage(planes, None, None, columns, sets)
    unknown_labels = [label for label in labels if label not in classes]
    if not unknown_labels:
        return ListedImage(planes, None, class_names([tuple(classes[label] for label in labels)]), columns, sets)
    if len(labels) == 1 and (image_extension(labels[0]) or not classes):
        return ListedImage(planes, labels[0], None, columns, sets)
    raise ValueError(
        f"the label '{unknown_labels[0]}' of {planes[0]} is neither one mask nor, by name or by number from 0, "
        f"one of the classes ({', '.join(dict.fromkeys(classes.values())) or 'none is declared'})"
    )


def _columns(values: Any, features: Lookup) -> dict[str, str]:
    """Returns the values by feature. They come in order, or keyed by name or number. Real files have surplus ones."""
    pairs = values.items() if isinstance(values, dict) else enumerate(values if isinstance(values, list) else [values])
    named = ((features.get(str(key)), value) for key, value in pairs)
    return {name.lower(): plain_value(str(value)) for name, value in named if name and value not in (None, "")}
