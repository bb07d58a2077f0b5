"""Reads dataset.json, in the Decathlon's dialect and in nnU-Net's."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

from tachyvox.case import DatasetInfo
from tachyvox.errors import UserError
from tachyvox.formats.documents import read_json
from tachyvox.meanings import letters
from tachyvox.records import home_expanded

FILE_NAME = "dataset.json"
UNMARKED = re.compile(r"ignored?|(un|not)(labell?ed|annotated)")


@dataclass(frozen=True)
class ListedCase:
    """A case that dataset.json lists."""

    name: str | None
    images: tuple[Path, ...]
    label: Path | None


@dataclass(frozen=True)
class Description:
    """The content of a dataset.json: its channels and labels, and the cases that it lists."""

    info: DatasetInfo = field(default_factory=DatasetInfo)
    entries: tuple[ListedCase, ...] = ()


def read_description(root: Path) -> Description:
    """Reads the folder's dataset.json. Without one, the description is empty."""
    namesakes = (path for path in root.glob("[Dd]*") if path.name.lower() == FILE_NAME)
    path = max(namesakes, default=root / FILE_NAME)  # in any letter case; all lower case sorts last
    if not path.exists() and not path.is_symlink():
        return Description()
    content = read_json(path)
    try:
        if not isinstance(content, dict):
            raise ValueError("expected an object with keys such as 'labels'")
        return Description(_dataset_info(content), _entries(root, content))
    except ValueError as error:
        raise UserError(f"{path}: {error}.") from error


def foreground_names(named_values: Iterable[tuple[str, int]]) -> dict[str, tuple[int, ...]]:
    """Returns name -> value, ordered by value and without the background. A repeated name gets its value appended."""
    pairs = sorted((value, name) for name, value in named_values if value != 0)
    uses = Counter(name for _, name in pairs)
    return {name if uses[name] == 1 else f"{name} {value}": (value,) for value, name in pairs}


def label_value(value: Any) -> int:
    """Returns a label's value as an int. Raises ValueError unless it is a whole number from 0 up."""
    text = str(value).strip().removesuffix(".0")
    if not text.isdecimal():
        raise ValueError(f"a label value must be a whole number from 0 up, not {value!r}")
    return int(text)


def _dataset_info(content: dict[str, Any]) -> DatasetInfo:
    pairs = _labels(content.get("labels") or {})
    if any(name.lower() == "background" and values != (0,) for name, values in pairs):
        raise ValueError("the label 'background' must be 0")
    pairs = [(name, values) for name, values in pairs if values != (0,) or name == "ignore"]
    ignored = [value for name, values in pairs if UNMARKED.fullmatch(letters(name)) for value in values]
    pairs = [(name, values) for name, values in pairs if not UNMARKED.fullmatch(letters(name))]
    if len(ignored) > 1 or set(ignored) & {0, *(value for _, values in pairs for value in values)}:
        raise ValueError("the label 'ignore' must be one value that no other label uses")
    if any(len(values) > 1 for _, values in pairs):
        labels, order = dict(pairs), _region_order(content.get("regions_class_order"), len(pairs))
        _check_visible(pairs)
    elif len({values for _, values in pairs}) < len(pairs):
        raise ValueError("two labels have the same value")
    else:
        labels, order = foreground_names((name, values[0]) for name, values in pairs), ()
    channels = _channels(content.get("channel_names") or content.get("modality") or {})
    return DatasetInfo(channels, labels, order, ignored[0] if ignored else None)


def _labels(labels: Any) -> list[tuple[str, tuple[int, ...]]]:
    if not isinstance(labels, dict):
        raise ValueError("""'labels' must look like {"background": 0, "liver": 1}""")
    if all(key.strip().isdecimal() and isinstance(name, str) for key, name in labels.items()):
        return [(name, (int(key),)) for key, name in labels.items()]
    return [(name, tuple(dict.fromkeys(map(label_value, _as_list(values))))) for name, values in labels.items()]


def _region_order(order: Any, regions: int) -> tuple[int, ...]:
    if not isinstance(order, list) or len(order) != regions:
        raise ValueError(f"its labels are regions, so 'regions_class_order' must list {regions} values, one for each")
    return tuple(map(label_value, order))


def _check_visible(regions: list[tuple[str, tuple[int, ...]]]) -> None:
    """Refuses a region that a later one would paint over, as happens after a tool has sorted the JSON's keys."""
    for (first, inner), (later, outer) in combinations(regions, 2):
        if set(inner) <= set(outer):
            raise ValueError(f"the region '{later}' would be painted over all of '{first}'; list the larger one first")


def _channels(names: Any) -> tuple[str, ...]:
    if not isinstance(names, dict):
        return tuple(map(str, _as_list(names)))
    by_number = {int(key): str(name or key).strip() for key, name in names.items() if key.strip().isdecimal()}
    if sorted(by_number) != list(range(len(names))):
        raise ValueError(f"its channels must be numbered from 0 without gaps, not {', '.join(names)}")
    return tuple(by_number[number] for number in range(len(names)))


def _entries(root: Path, content: dict[str, Any]) -> tuple[ListedCase, ...]:
    if isinstance(content.get("dataset"), dict):
        return tuple(_entry(root, name, entry, "images") for name, entry in content["dataset"].items())
    if isinstance(content.get("training"), list):
        return tuple(_entry(root, None, entry, "image") for entry in content["training"])
    return ()


def _entry(root: Path, name: str | None, entry: Any, images_key: str) -> ListedCase:
    fields = entry if isinstance(entry, dict) else {}
    images, label = _as_list(fields.get(images_key)), fields.get("label")
    if not all(isinstance(path, str) for path in [*images, label or ""]):
        raise ValueError(f"each case that it lists needs paths under '{images_key}' and 'label', unlike {entry!r:.80}")
    if name is not None and {"", ".", ".."} & set(name.replace("\\", "/").split("/")):
        raise ValueError(f"the case name '{name}' cannot name an output file")
    return ListedCase(name, tuple(_path(root, path) for path in images), _path(root, label) if label else None)


def _path(root: Path, text: str) -> Path:
    return root / home_expanded(text.replace("\\", "/"))  # lists written on Windows


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) and value else [value]
