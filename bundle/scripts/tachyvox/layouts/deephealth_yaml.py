"""Reads the dataset YAML of DeepHealth's ECVL."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tachyvox.errors import UserError, suggestion
from tachyvox.formats.documents import read_yaml
from tachyvox.formats.images import image_extension
from tachyvox.layouts.classes import class_names
from tachyvox.layouts.columns import plain_value
from tachyvox.layouts.sets import SET_WORDS

KEYS = ("location", "label", "values")

Lookup = dict[str, str]  # a name, or its index -> the name


@dataclass(frozen=True)
class ListedImage:
    planes: tuple[str, ...]
    mask: str | None
    classes: tuple[str, ...] | None  # None where it states none; an empty list is a statement
    columns: dict[str, str]
    sets: tuple[str, ...]


def read_samples(path: Path) -> tuple[list[ListedImage], tuple[str, ...]]:
    """The listed images, and the declared classes."""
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
    """A number is an index before it is a name, as in ECVL."""
    return {**{name: name for name in names}, **{str(index): name for index, name in enumerate(names)}}


def _class_lookup(classes: tuple[str, ...], labels: set[str]) -> Lookup:
    """Among the classes 1, 2 and 3, a label 3 shows that the labels 1 and 2 are names too."""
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
    """Values follow the features' order, or are keyed by their names or numbers. Real files have surplus ones."""
    pairs = values.items() if isinstance(values, dict) else enumerate(values if isinstance(values, list) else [values])
    named = ((features.get(str(key)), value) for key, value in pairs)
    return {name.lower(): plain_value(str(value)) for name, value in named if name and value not in (None, "")}
