"""Makes a label value mean the same in every file, by the segments' names or the palettes' colours."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tachyvox.case import DatasetInfo, Source
from tachyvox.errors import UserError, listing
from tachyvox.formats.images import mask_colours, segment_names
from tachyvox.meanings import meaning, says_nothing

LEAST_SHADE = 32  # smaller label values number their classes, and are no greys

Renumbering = dict[int, int]


def harmonized(
    files: Iterable[Source], info: DatasetInfo, model: DatasetInfo
) -> tuple[dict[Source, Source], DatasetInfo]:
    """Returns how each label file is to be read, and the dataset with what their legends add to it."""
    sources = list(dict.fromkeys(files))
    by_name, info = _by_names(sources, info, model)
    by_colour, info = _by_colours(sources, info, model)
    changes = {source: sorted((by_name.get(source) or by_colour.get(source, {})).items()) for source in sources}
    return {
        source: replace(source, renumbering=tuple((old, new) for old, new in own if old != new))
        for source, own in changes.items()
    }, info


def _by_names(
    sources: list[Source], info: DatasetInfo, model: DatasetInfo
) -> tuple[dict[Source, Renumbering], DatasetInfo]:
    named = {source: names for source in sources if (names := segment_names(source))}
    if all(says_nothing(name) for names in named.values() for name in names.values()):
        return {}, info
    known = {meaning(name): own[0] for name, own in (info.labels or model.labels).items() if len(own) == 1}
    if info.labels:  # a name that it lacks keeps its value, unless another segment is moved there
        return {source: _as_in_dataset(source, names, known) for source, names in named.items()}, info

    uses = Counter((meaning(name), value) for names in named.values() for value, name in names.items())
    spellings = {meaning(name): name for names in reversed(named.values()) for name in names.values()}
    values = {key: value for key, value in known.items() if not says_nothing(key)}
    if len(spellings) > 1 and max(map(len, named.values())) == 1 and not spellings.keys() <= values.keys():
        heading = (
            "Each label file has one segment, but their names differ. Give them one name, or list the classes under "
            "'labels' in a dataset.json:"
        )
        raise UserError(listing(heading, sorted(spellings.values())))
    for (key, value), _ in uses.most_common():
        values.setdefault(key, value if value not in values.values() else max(values.values()) + 1)
    renumbered = {
        source: {old: values[meaning(name)] for old, name in names.items()} for source, names in named.items()
    }
    if len(named) < len(sources):  # the others' values can only mean what they do in these
        if any(old != new for own in renumbered.values() for old, new in own.items()):
            raise UserError(
                "The segments' numbers differ between the label files, and some files do not name theirs. "
                "List the classes under 'labels' in a dataset.json."
            )
        return {}, info
    labels = {name: (values[key],) for key, name in sorted(spellings.items(), key=lambda item: values[item[0]])}
    return renumbered, replace(info, labels=labels)


def _as_in_dataset(source: Source, names: Mapping[int, str], known: Mapping[str, int]) -> Renumbering:
    moved = {old: known[meaning(name)] for old, name in names.items() if meaning(name) in known}
    if clashes := [name for old, name in names.items() if old not in moved and old in moved.values()]:
        raise UserError(f"{source.path} has the segment '{clashes[0]}', which dataset.json does not declare.")
    return moved


def _by_colours(
    sources: list[Source], info: DatasetInfo, model: DatasetInfo
) -> tuple[dict[Source, Renumbering], DatasetInfo]:
    """Palettes that agree keep their indices. Else a class is a colour, as in a mask without a palette."""
    palettes = {source: own for source in sources if (own := mask_colours(source)) is not None}
    values = [value for own in model.labels.values() for value in own]
    known = {colour: value for value, colour in model.colours.items()} or {value: value for value in values}
    longest = max(palettes.values(), key=len, default=[])
    if model.colours or any(colour in known for colour in longest if colour >= LEAST_SHADE):
        return {source: _as_in_model(own, known) for source, own in palettes.items()}, info
    if all(own and own == longest[: len(own)] for own in palettes.values()):
        return {}, replace(info, colours=dict(enumerate(longest)))
    return {source: dict(enumerate(own)) for source, own in palettes.items()}, info


def _as_in_model(palette: list[int], known: Mapping[int, int]) -> Renumbering:
    """A palette with none of the model's colours says nothing, and keeps its indices."""
    if not palette:
        return dict(known)
    if all(known.get(colour, 0) == 0 for colour in palette):
        return {}
    return {index: known.get(colour, colour) for index, colour in enumerate(palette)}
